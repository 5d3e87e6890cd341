"""Makes a data set of what the label files say, and accounts for all that is not in it."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from dpmjax._runtime.threads import progress
from dpmjax.errors import InputError
from dpmjax.io.dataset import UNNAMED, Dataset, Labelled, Photo, class_name
from dpmjax.io.images import Header, read_header
from dpmjax.io.labels import names
from dpmjax.io.labels.entries import Entry, Reading, Split
from dpmjax.io.labels.frames import onto_photos
from dpmjax.io.labels.inventory import Inventory
from dpmjax.io.labels.pairing import Match, Pool, best_claims
from dpmjax.notes import Notes

UNREADABLE = "# photo[/s] cannot be used, and [is/are] left out"
_BACKGROUND = "# photo[/s] [has/have] no label file, and count[s/] as background"
_BAD_BOXES = "# box[/es] cannot be read, and [is/are] left out; such a photo gives no background"


def assemble(
    reading: Reading,
    inventory: Inventory,
    split: str,
    rivals: Sequence[Split],
    *,
    ignore_exif: bool,
) -> Dataset:
    """Pairs the entries of a split with photos. The other splits are its `rivals`."""
    notes = Notes()
    paired = _paired(reading, inventory, split, rivals, notes)
    headers: dict[Path, Header] = {}
    for path, entries in progress(paired.items(), "opening photos"):
        if faults := [entry.fault for entry in entries if entry.fault]:
            notes.add("# photo[/s] [is/are] left out, since the labels cannot be read", faults[0])
            continue
        try:
            headers[path] = read_header(path)
        except InputError as error:
            notes.add(UNREADABLE, error)
    onto_photos([(e, p, h) for p, h in headers.items() for e in paired[p]], ignore_exif, notes)
    photos = tuple(filter(None, (_photo(path, paired[path], notes) for path in headers)))
    _note_boxes(photos, notes)

    bad_boxes = [cause for path in headers for entry in paired[path] for cause in entry.bad_boxes]
    notes.add(_BAD_BOXES, *bad_boxes)
    notes.extend(reading.notes)
    faults = [entry.fault for entry in reading.entries if entry.fault]
    if (bad_boxes or faults) and not any(photo.objects or photo.crowds for photo in photos):
        raise InputError([*bad_boxes, *faults][0])
    if not photos:
        raise InputError(f"{reading.name}: {'. '.join(notes) or 'it lists no photos'}")
    return Dataset(photos, reading.name, notes=tuple(notes), coco_ids=reading.coco_ids)


def _paired(
    reading: Reading, inventory: Inventory, split: str, rivals: Sequence[Split], notes: Notes
) -> dict[Path, list[Entry]]:
    """Returns the entries of each photo, in order. A background photo has none."""
    members, everyone = reading.members, [*reading.entries, *(reading.others or ())]
    matches, pool = inventory.pair(everyone, set(members or ()))
    if rivals and reading.others is None and not any(match.photos for match in matches):
        matches = _unclaimed_elsewhere(reading.entries, inventory, rivals)
    claims = best_claims(everyone, matches)
    # A photo that labels may be meant for is never background.
    spoken_for = {photo for match in matches for photo in match.photos}
    where = inventory.images or inventory.root
    paired: dict[Path, list[Entry]] = {}
    for entry, match in zip(reading.entries, matches, strict=False):
        if not match.photos:
            template = "the labels of # photo[/s] are left out, since [it/they] [is/are] missing"
            notes.add(f"{template} from {where} (--images names another folder)", entry)
        elif len(match.photos) > 1:
            both = f"{entry} could be {match.photos[0]} or {match.photos[1]}"
            notes.add("the labels of # photo[/s] fit several, and are left out", both)
        elif entry not in claims[photo := match.photos[0]]:
            notes.add(
                "the labels of # photo[/s] are left out, since the only photo of that name fits "
                "other labels as well or better",
                f"{entry} (not {photo})",
            )
        else:
            paired.setdefault(photo, []).append(entry)
            if match.guessed:
                template = "# photo[/s] [is/are] paired with labels under another name or folder"
                notes.add(template, f"{photo} with {entry}")

    if members is not None:
        notes.add(_BACKGROUND, *(photo for photo in members if photo not in spoken_for))
        return {p: paired.get(p, []) for p in members if p in paired or p not in spoken_for}
    paired |= {photo: [] for photo in reading.background if photo not in spoken_for}
    if pool and paired and inventory.path == inventory.root:
        rest = [p for p in pool.photos if p not in spoken_for and p not in paired]
        among_others = split if rivals else None
        paired |= {p: [] for p in _unlabelled(rest, paired, pool, reading, among_others, notes)}
    if reading.unlabelled_is_background:
        return dict(sorted(paired.items(), key=lambda item: (item[0].parent, item[0].name)))
    return paired


def _unclaimed_elsewhere(
    entries: list[Entry], inventory: Inventory, rivals: Sequence[Split]
) -> list[Match]:
    """Finds the photos of a list that was split in two while they stayed in one split's folder."""
    theirs = inventory.pair([entry for each in rivals for entry in each.read().entries])[0]
    taken = {photo for match in theirs for photo in match.photos}
    ours = inventory.pair([dataclasses.replace(entry, split="") for entry in entries])[0]
    if any(photo in taken for match in ours for photo in match.photos):
        return [Match()] * len(entries)
    return [match._replace(guessed=True) for match in ours]


def _unlabelled(
    rest: list[Path],
    paired: dict[Path, list[Entry]],
    pool: Pool,
    reading: Reading,
    split: str | None,
    notes: Notes,
) -> list[Path]:
    """Counts the photos that no entry names, but for other splits'. Returns the background."""
    homes = {photo.parent for photo in paired}
    ours = frozenset().union(*(pool.place(photo).splits for photo in paired))
    background = []
    for photo in rest:
        splits = pool.place(photo).splits
        if splits and (split or ours) and splits.isdisjoint(ours):
            continue
        in_split = (
            not split
            or names.named_split(split) in splits
            or split in map(names.plain, photo.parent.parts)
        )
        if in_split and reading.unlabelled_is_background and photo.parent in homes:
            background.append(photo)
        elif in_split or reading.others is not None:
            # Tools save nothing for a photo that nobody has looked at, so it may show the class.
            notes.add("# photo[/s] [has/have] no labels, and [is/are] left out", photo)
    notes.add(_BACKGROUND, *background)
    return background


def _photo(path: Path, entries: Sequence[Entry], notes: Notes) -> Photo | None:
    """Joins the entries of a photo, which may be listed several times with some boxes each."""
    if not entries:
        return Photo(path)
    if len(shapes := {entry.shape for entry in entries if entry.shape}) > 1:
        notes.add(UNREADABLE, f"{path}: two entries of different sizes lead to it")
        return None
    if len(entries) > 1:
        notes.add("# photo[/s] [has/have] several entries, which are joined", path)

    def distinct(boxes: list[Labelled]) -> tuple[Labelled, ...]:
        counts = collections.Counter(boxes)
        repeats = [path] * (len(boxes) - len(counts))
        notes.add("# box[/es] repeat[s/] another exactly, and [is/are] left out", *repeats)
        return tuple(counts)

    for entry in entries:
        notes.extend(entry.notes)
    first = entries[0]
    photo = Photo(
        path,
        distinct([each for entry in entries for each in entry.objects]),
        next(iter(shapes), None),
        any(e.exhaustive for e in entries) and not any(e.bad_boxes for e in entries),
        distinct([each for entry in entries for each in entry.crowds]),
    )
    return dataclasses.replace(photo, coco_id=first.coco_id, voc_id=first.voc_id)


def _note_boxes(photos: Sequence[Photo], notes: Notes) -> None:
    boxes = [(photo.path, each.label) for photo in photos for each in photo.objects]
    if len({class_name(label) for _, label in boxes} - {UNNAMED}) > 1:
        unnamed = (path for path, label in boxes if label == UNNAMED)
        notes.add(
            "# box[/es] [has/have] no class, and count[s/] for any that is asked for", *unnamed
        )
    crowds = (photo.path for photo in photos for _ in photo.crowds)
    notes.add(
        "# box[/es] [is/are] marked iscrowd, and [is/are] neither learned nor scored", *crowds
    )
