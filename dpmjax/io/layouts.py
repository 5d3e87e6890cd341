"""Recognises a data set by its layout, and loads one split of it."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from dpmjax.errors import InputError
from dpmjax.io import coco, cvat, dlib, pascal_text, voc, yolo
from dpmjax.io.dataset import Dataset, Photo, Splits
from dpmjax.io.files import PathLike, entries, naming

TRAINING_SPLITS = ("train", "trainval")
TESTING_SPLITS = ("test", "val")

# The most distinctive come first.
_LAYOUTS = (
    pascal_text.inria_splits,
    voc.devkit_splits,
    yolo.configured_splits,
    dlib.splits,
    cvat.splits,
    coco.splits,
    voc.loose_splits,
    pascal_text.loose_splits,
    yolo.loose_splits,
)
_SYNONYMS = {"training": "train", "testing": "test", "valid": "val", "validation": "val"}


def load_dataset(
    path: PathLike,
    split: str | None = None,
    *,
    images: PathLike | None = None,
    prefer: Sequence[str] = TRAINING_SPLITS,
) -> Dataset:
    """Loads labels in the format of VOC, COCO, YOLO, CVAT, dlib or INRIA. Images are read later.

    Args:
        path: A folder or an annotation file.
        split: The split's name, in any letter case.
        images: The pictures' folder, if it is not where the layout says.
        prefer: Without `split`, the first of these that exists is taken. A lone split always is.
    """
    with naming(path):
        Path(path).stat()
        if not (splits := _splits_at(Path(path)) or _split_folders(Path(path))):
            raise InputError(
                "not a known layout: expected the labels of VOC, COCO, YOLO, CVAT, dlib or INRIA"
            )
        wanted = [split] if split else prefer
        chosen = next(filter(None, (_matching(name.lower(), splits) for name in wanted)), None)
        if chosen is None and len(splits) == 1 and not split:
            [chosen] = splits
        if chosen is None:
            raise InputError(
                f"no split named {' or '.join(wanted)}; choose from {', '.join(list(splits)[:12])}"
            )
    data = splits[chosen](Path(images) if images else None)
    if not data.photos:
        raise InputError(f"{data.name}: it lists no images")
    return dataclasses.replace(data, photos=_joined(data), split=_SYNONYMS.get(chosen, chosen))


def _splits_at(path: Path) -> Splits:
    return next(filter(None, (layout(path) for layout in _LAYOUTS)), {})


def _split_folders(path: Path) -> Splits:
    """Takes subfolders such as `train` and `valid` that each hold a data set of one split."""
    usual = (*TRAINING_SPLITS, *TESTING_SPLITS)
    found = {n: _splits_at(each) for n, each in entries(path).items() if _usual(n) in usual}
    return {name: read for name, own in found.items() if len(own) == 1 for read in own.values()}


def _matching(wanted: str, splits: Splits) -> str | None:
    if wanted in splits:
        return wanted
    alike = [name for name in splits if _usual(name) == _SYNONYMS.get(wanted, wanted)]
    if len(alike) > 1:
        raise InputError(f"the split {wanted} could be {' or '.join(alike)}: name one")
    return next(iter(alike), None)


def _usual(name: str) -> str:
    """Makes "valid" and "val2017" into "val"."""
    word = re.sub(r"[_-]?\d+$", "", name)
    return _SYNONYMS.get(word, word)


def _joined(data: Dataset) -> tuple[Photo, ...]:
    """Joins the entries of an image that is listed several times, each with some of its boxes."""
    photos: dict[Path, Photo] = {}
    for photo in data.photos:
        if (earlier := photos.setdefault(photo.path, photo)) is photo:
            continue
        if photo.shape != earlier.shape and photo.shape and earlier.shape:
            raise InputError(f"{data.name}: two entries of different sizes lead to {photo.path}")
        objects, crowds = (
            tuple(dict.fromkeys(getattr(earlier, name) + getattr(photo, name)))
            for name in ("objects", "crowds")
        )
        photos[photo.path] = dataclasses.replace(earlier, objects=objects, crowds=crowds)
    return tuple(photos.values())
