"""Says what is read from a data set, and all that is left out, and why.

Usage:   dpmjax inspect --data=PATH [flags]
Example: dpmjax inspect --data=labelled --draw=boxes
"""

import collections
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from absl import flags

from dpmjax._runtime.threads import in_parallel, progress
from dpmjax.cli import shared_flags
from dpmjax.cli.command import Command
from dpmjax.cli.drawn_copies import DrawnCopies
from dpmjax.errors import InputError
from dpmjax.io.dataset import Dataset, Photo, class_name
from dpmjax.io.layouts import describe_dataset, other_split, photos_at
from dpmjax.io.provenance import fingerprint
from dpmjax.learning.survey import readable
from dpmjax.notes import Note, counted, note, say
from dpmjax.plots.detections import draw_labels


def main(command: Command) -> None:
    """Runs the command."""
    shared_flags.declare_data(command, ["every split"])
    command.flag(flags.DEFINE_string, "draw", None, "A folder for copies with the boxes drawn.")
    command.parse(required=["data"])
    given = command.flags
    folder = given.draw and command.outputs.folder(given.draw)
    origin, missing = describe_dataset(given.data, given.images, ignore_exif=given.ignore_exif)
    splits: list[Dataset] = []
    usable: list[Photo] = []
    errors = []
    for name in [given.split] if given.split else origin.splits:
        try:
            splits.append(other_split(origin, name))
        except InputError as error:
            errors.append((name, error))
    if not splits:
        raise errors[0][1] if errors else InputError(f"{given.data}: {missing[0]}")

    print(f"{given.data}: {origin.format}, with the splits {', '.join(origin.splits)}")
    for data in splits:
        whole, unreadable = readable(data)
        usable += whole.photos
        print("", *_contents(whole), *_in_full([*data.notes, *unreadable]), sep="\n")
    notes = [*missing, *(f"the split {name} cannot be read: {error}" for name, error in errors)]
    if len(splits) > 1:
        notes += _between_splits(splits, photos_at(origin))
    if notes:
        print("", "all splits:", *_in_full(notes), sep="\n")
    if folder:
        _draw(list({photo.path: photo for photo in usable}.values()), folder)


def _contents(data: Dataset) -> Iterator[str]:
    """Describes a split, and each class's boxes."""
    background = sum(p.exhaustive and not p.objects and not p.crowds for p in data.photos)
    yield f"{data.split}: {counted('# photo[/s]', len(data))}, {background} of them background"
    by_class = collections.defaultdict(list)
    for number, photo in enumerate(data.photos):
        for (x1, y1, x2, y2), label, difficult in photo.objects:
            name = class_name(label) or "(no name)"
            by_class[name if name.isprintable() else repr(name)].append(
                (number, difficult, y2 - y1, x2 - x1)
            )
    width = max(map(len, ["class", *by_class]))
    if by_class:
        sizes = f"{'height':18}width (least, median, most)"
        yield f"  {'class':{width}}  photos  boxes  difficult  {sizes}"
    for name, rows in sorted(by_class.items()):
        numbers, difficult, *sides = np.array(rows).T
        high, wide = (
            "{:.0f}, {:.0f}, {:.0f}".format(*np.percentile(each, [0, 50, 100])) for each in sides
        )
        counts = f"{len(set(numbers)):6}  {np.sum(difficult == 0):5}  {difficult.sum():9.0f}"
        yield f"  {name:{width}}  {counts}  {high:18}{wide}"


def _in_full(notes: list[str]) -> Iterator[str]:
    for each in notes:
        yield f"  {each.summary}:" if isinstance(each, Note) else f"  {each}"
        for case, count in collections.Counter(getattr(each, "cases", ())).items():
            yield f"    {case}" + (f" ({count} times)" if count > 1 else "")


def _between_splits(splits: list[Dataset], photos: list[Path]) -> list[str]:
    """Names the photos that are in no split, and those that would flatter a test."""
    homes: dict[str, dict[str, Path]] = collections.defaultdict(dict)
    for data in splits:
        if data.split != "trainval":  # It repeats two others on purpose.
            for photo in data.photos:
                homes[fingerprint(photo)][data.split] = photo.path
    shared = (
        " and ".join(f"{path} ({split})" for split, path in own.items())
        for own in homes.values()
        if len(own) > 1
    )
    used = {photo.path.resolve() for data in splits for photo in data.photos}
    return [
        *note("# photo[/s] [is/are] in several splits", shared),
        *note("# photo[/s] [is/are] in no split", (p for p in photos if p.resolve() not in used)),
    ]


def _draw(photos: list[Photo], folder: Path) -> None:
    copies = DrawnCopies(folder, [photo.path for photo in photos])
    drawn = in_parallel(lambda photo: copies.write(photo.path, draw_labels(photo)), photos)
    count = len(list(progress(drawn, "drawing", len(photos))))
    say(f"wrote {counted('# picture[/s]', count)} in {folder}")
