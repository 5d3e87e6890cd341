"""Recognises the format of a data set, and loads one split of it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from dpmjax.errors import InputError
from dpmjax.io.dataset import Dataset, Origin
from dpmjax.io.files import PathLike, as_path, files_in, naming
from dpmjax.io.folders import is_photo, skipped
from dpmjax.io.formats import (
    coco,
    cvat,
    dlib,
    label_studio,
    labelme,
    pascal_text,
    tensorflow_csv,
    voc,
    yolo,
    yolo_splits,
)
from dpmjax.io.labels import grouping, names
from dpmjax.io.labels.assembly import assemble
from dpmjax.io.labels.entries import Entry, Reading, Splits
from dpmjax.io.labels.inventory import Inventory
from dpmjax.io.labels.pairing import Place
from dpmjax.notes import note

DataLike = Dataset | PathLike

TRAINING_SPLITS = ("train", "trainval")
TESTING_SPLITS = ("test", "val")
CALIBRATION_SPLITS = ("val", *TRAINING_SPLITS)

# Of two formats that lie equally deep in a folder, the earlier is read.
_READERS: dict[str, Callable[[Inventory, list[Path]], Splits]] = {
    "dlib": partial(grouping.file_for_each_split, read=dlib.read),
    "CVAT": cvat.splits,
    "COCO": coco.splits,
    "VOC": partial(grouping.plain_files, fill=voc.fill),
    "PASCAL": pascal_text.splits,
    "YOLO": yolo.loose_splits,
    "LabelMe": partial(grouping.plain_files, fill=labelme.fill),
    "Label Studio": partial(grouping.file_for_each_split, read=label_studio.read),
    "CSV": partial(grouping.file_for_each_split, read=tensorflow_csv.read),
}
# Of these, it is the one with the most files.
_FILE_FOR_EACH_PHOTO = ("VOC", "PASCAL", "YOLO", "LabelMe")
FORMATS = "VOC, COCO, YOLO, CVAT, LabelMe, Label Studio, TensorFlow's CSV, dlib or INRIA"
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
_SHOWN_AS = {"training": "train", "testing": "test", "valid": "val", "validation": "val"}


def load_dataset(
    path: PathLike,
    split: str | None = None,
    *,
    images: PathLike | None = None,
    prefer: Sequence[str] = TRAINING_SPLITS,
    ignore_exif: bool = False,
) -> Dataset:
    """Loads labelled photos. Their pixels are read later.

    Whatever is left out, guessed or mended has a sentence in the result's `notes`.

    Args:
        path: A folder or a label file, in a format that docs/data.md lists.
        split: The split's name, in any letter case.
        images: The photos' folder, if it is not where the layout says.
        prefer: Without `split`, the first of these that exists is taken. A lone split always is.
        ignore_exif: Whether the boxes were drawn on the stored pixels of photos that their EXIF
            tag turns. It matters only where the labels do not show that themselves.
    """
    path = as_path(path, "the path of a data set")
    with naming(path):
        inventory = Inventory(path, Path(images) if images else None)
        kind, splits, ignored = _recognised(inventory)
        chosen, notes = _chosen(splits, split, prefer)
        reading = splits[chosen].read()
        if not split and not reading.entries and not reading.members and len(_present(splits)) > 1:
            splits[chosen] = splits[chosen]._replace(missing=f"its {chosen} split has no photos")
            chosen, notes = _chosen(splits, split, prefer)
            reading = splits[chosen].read()
    rivals = [splits[name] for name in _present(splits) if name != chosen]
    data = assemble(reading, inventory, chosen, rivals, ignore_exif=ignore_exif)

    notes += data.notes
    for other in ignored:
        template = f"# file[/s] of {other} labels [is/are] left out, since {kind} labels are read"
        notes += note(
            f"{template} (to change that, name their file or folder)", inventory.labels[other]
        )
    accounted = inventory.understood.union(*inventory.labels.values())
    accounted.update(entry.source for entry in [*reading.entries, *(reading.others or ())])
    rest = (file for file in inventory.files if file not in accounted and not is_photo(file))
    notes += skipped(rest, "neither photos nor labels")
    origin = Origin(path, kind, _present(splits), inventory.images, ignore_exif)
    return dataclasses.replace(
        data, split=_SHOWN_AS.get(chosen, chosen), notes=tuple(notes), origin=origin
    )


def describe_dataset(
    path: PathLike, images: PathLike | None = None, *, ignore_exif: bool = False
) -> tuple[Origin, list[str]]:
    """Finds the format and the splits. Also returns a sentence on each split that is missing."""
    with naming(path):
        inventory = Inventory(Path(path), Path(images) if images else None)
        kind, splits, _ = _recognised(inventory)
    origin = Origin(Path(path), kind, _present(splits), inventory.images, ignore_exif)
    return origin, [each.missing for each in splits.values() if each.missing]


def photos_at(origin: Origin) -> list[Path]:
    """Lists the photos in the folder of a data set, whether or not a split has them."""
    folder = origin.images or origin.path
    return list(filter(is_photo, files_in(folder))) if folder.is_dir() else []


def as_dataset(data: DataLike, prefer: Sequence[str]) -> Dataset:
    """Returns a data set as it is, or loads the preferred split of a path."""
    if isinstance(data, Dataset):
        return data
    return load_dataset(as_path(data, "a data set or its path"), prefer=prefer)


def other_split(origin: Origin, split: str) -> Dataset:
    """Loads a split of the data set that another came from."""
    return load_dataset(origin.path, split, images=origin.images, ignore_exif=origin.ignore_exif)


def with_boxes(default: Dataset) -> Dataset:
    """Moves on from a default test split whose labels are withheld to the validation split."""
    withheld = names.named_split(default.split) == "test" and not default.labels
    if not withheld or not default.origin or not (val := split_like(default, "val")):
        return default
    data = other_split(default.origin, val)
    return data.with_photos(
        data.photos, [f"its {default.split} split has no boxes, so {val} is taken"]
    )


def split_like(data: Dataset, usual: str) -> str | None:
    """Names the one split of the set that `data` came from that is a "train", "val" or "test"."""
    alike = _alike(usual, data.origin.splits) if data.origin else []
    return alike[0] if len(alike) == 1 else None


def _recognised(inventory: Inventory) -> tuple[str, Splits, list[str]]:
    """Returns the format to read, its splits, and the other formats that are there."""
    labels = inventory.labels

    def remoteness(kind: str) -> float:
        # Any table of numbers looks like YOLO's labels, but is not named like a photo.
        if kind == "YOLO" and len(labels) > 1:
            matches, _ = inventory.pair(list(map(grouping.own_entry, labels[kind])))
            if not any(match.photos for match in matches):
                return math.inf
        folders = {inventory.folders_of(file) for file in labels[kind]}
        return min(len(Place.of(each).telling) for each in folders)

    def rank(kind: str) -> tuple[int, int]:
        if kind not in _FILE_FOR_EACH_PHOTO:
            return list(_READERS).index(kind), 0
        return list(_READERS).index("VOC"), -len(labels[kind])

    def split_folders(kind: str) -> set[str | None]:
        return {grouping.split_folder(inventory, file) for file in labels[kind]}

    kinds = [kind for kind in _READERS if kind in labels]
    devkit = voc.devkit_splits(inventory) if "VOC" in kinds or not kinds else {}
    if splits := devkit or yolo_splits.configured_splits(inventory):
        kind = "VOC" if devkit else "YOLO"
        return kind, splits, [each for each in kinds if each != kind]
    if not kinds:
        return "no labels", _without_labels(inventory), []
    read, *others = sorted(kinds, key=lambda kind: (remoteness(kind), rank(kind)))
    if not (splits := _READERS[read](inventory, labels[read])):
        raise InputError("it lists no photos")
    ignored = []
    for kind in others:
        # Each split's folder may have a format of its own.
        own = split_folders(kind)
        if None in own | split_folders(read) or not own.isdisjoint(splits):
            ignored.append(kind)
        else:
            more = _READERS[kind](inventory, labels[kind]).items()
            splits |= {name: each for name, each in more if not each.extra}
    return read, splits, ignored


def _without_labels(inventory: Inventory) -> Splits:
    """Takes photos that have no labels, which is enough for some of calibration."""
    if "OpenCV" in inventory.labels:
        raise InputError(
            f"OpenCV's list of samples, {inventory.labels['OpenCV'][0].name}, is not read: "
            "write it as a CSV file with the columns filename, class, xmin, ymin, xmax and ymax"
        )
    photos = list(filter(is_photo, inventory.files))
    if not photos:
        if archive := next((f for f in inventory.files if f.suffix.lower() in _ARCHIVES), None):
            raise InputError(f"{archive.name} is an archive: unpack it, and name the folder")
        raise InputError(f"not a known layout: expected the labels of {FORMATS}")

    def read(entries: list[Entry]) -> Reading:
        for entry in entries:
            entry.names, entry.exhaustive = [entry.source.name], False
        reading = Reading(str(inventory.path), entries)
        reading.notes.add(f"no label file of {FORMATS} was found for # photo[/s]", *entries)
        return reading

    return grouping.file_for_each_photo(inventory, photos, read)


def _present(splits: Splits) -> tuple[str, ...]:
    return tuple(name for name, each in splits.items() if not each.extra and not each.missing)


def _chosen(splits: Splits, split: str | None, prefer: Sequence[str]) -> tuple[str, list[str]]:
    """Returns the name of the split to read, and what a user should know of that choice."""
    listed = [name for name, each in splits.items() if not each.extra]
    present = _present(splits)
    missing: list[str] = []
    for wanted in [split] if split else prefer:
        alike = [wanted.lower()] if split and split.lower() in splits else _alike(wanted, listed)
        if len(alike) > 1:
            raise InputError(f"the split {wanted} could be {' or '.join(alike)}: name one")
        if alike and not splits[alike[0]].missing:
            return alike[0], [f"{each}, so {alike[0]} is taken" for each in missing]
        missing += [splits[name].missing for name in alike]
    absent = missing[0] if missing else f"no split named {split or ' or '.join(prefer)}"
    if split or len(present) != 1:
        raise InputError(f"{absent}; choose from {', '.join(present[:12])}" if present else absent)
    misleading = missing or names.named_split(present[0])
    return present[0], [f"{absent}, so {present[0]} is taken"] if misleading else []


def _alike(wanted: str, splits: Sequence[str]) -> list[str]:
    """Returns the splits that a name may mean: "val" finds "valid", "val2017" and "kite_val"."""
    wanted = wanted.lower()
    if wanted in splits:
        return [wanted]
    # A name such as val2014 is too particular to stand for another.
    usual = names.folder_split(wanted) if wanted.isalpha() else None
    plain = [name for name in splits if usual and names.folder_split(name) == usual]
    return plain or [name for name in splits if usual and names.named_split(name) == usual]
