"""Reads PASCAL 1.00 text: the annotations of INRIA, Penn-Fudan and VOC 2005."""

import re
from functools import partial
from pathlib import Path

from dpmjax.errors import InputError
from dpmjax.io.dataset import Dataset, Labelled, Photo, Splits, checked_box, number, stated_shape
from dpmjax.io.files import entries, naming, read_annotation
from dpmjax.io.images import images_in
from dpmjax.io.pictures import Pictures

_PAIR = r"\(([^(),]*),([^(),]*)\)"
_BOX = re.compile(rf'"([^"]*)"[^:]*:\s*{_PAIR}\s*-\s*{_PAIR}')
_SIZE = re.compile(r"image\s+size[^:\n]*:\s*(\d+)\s*x\s*(\d+)", re.IGNORECASE)
_COUNT = re.compile(r"objects\s+with\s+ground\s+truth\s*:\s*(\d+)", re.IGNORECASE)
_ORIGIN = re.compile(r"top\s+left\s+pixel[^:\n]*:\s*\(\s*(\d)", re.IGNORECASE)


def inria_splits(path: Path) -> Splits:
    """Returns the folders at or under `path` that have `annotations` and `pos`."""
    candidates = {path.resolve().name.lower(): path, **entries(path)}
    return {
        name: partial(_read_inria, folder)
        for name, folder in candidates.items()
        if {"annotations", "pos"} <= entries(folder).keys()
    }


def loose_splits(path: Path) -> Splits:
    """Takes the text files in `path`, or under its folder of annotations, as one split."""
    folders = [each for name, each in entries(path).items() if name.startswith("annotation")]
    nested = [each for folder in folders for each in entries(folder).values() if each.is_dir()]
    for places in ([path], [*folders, *nested]):
        files = [file for place in places for file in _text_files(place)]
        if any(map(_is_annotation, files[:20])):
            return {"all": partial(_read_loose, places[0], list(filter(_is_annotation, files)))}
    return {}


def _read_inria(folder: Path, images: Path | None) -> Dataset:
    inside = entries(folder)
    pictures = Pictures([images or inside["pos"]])
    # INRIA labels only upright, mostly visible people.
    photos = [
        _read_photo(file, pictures, exhaustive=False) for file in _text_files(inside["annotations"])
    ]
    negatives = map(Photo, images_in(inside.get("neg", folder / "neg")))
    return Dataset((*photos, *negatives), str(folder))


def _read_loose(place: Path, files: list[Path], images: Path | None) -> Dataset:
    with naming(place):
        pictures = Pictures.near(place if place.is_dir() else place.parent, images)
    return Dataset(
        tuple(_read_photo(file, pictures, exhaustive=True) for file in files), str(place)
    )


def _text_files(place: Path) -> list[Path]:
    files = [place] if place.is_file() else entries(place).values()
    return [file for file in files if file.suffix.lower() == ".txt"]


def _is_annotation(file: Path) -> bool:
    return bool(_SIZE.search(read_annotation(file).decode("latin-1")))


def _read_photo(path: Path, pictures: Pictures, *, exhaustive: bool) -> Photo:
    with naming(path):
        objects, shape = _parse(path)
        return Photo(pictures.find(f"{path.parent.name}/{path.stem}"), objects, shape, exhaustive)


def _parse(path: Path) -> tuple[tuple[Labelled, ...], tuple[int, int] | None]:
    text = read_annotation(path).decode("latin-1")
    size, count, origin = (pattern.search(text) for pattern in (_SIZE, _COUNT, _ORIGIN))
    if not size:
        raise InputError("not a PASCAL 1.00 annotation in Latin-1: it has no 'Image size' line")
    first_pixel = int(origin[1]) if origin else 1
    objects = []
    for line in text.splitlines():
        if " ".join(line.lower().split()[:2]) == "bounding box":
            if not (match := _BOX.search(line)):
                raise InputError(f"cannot read the box in {line.strip()!r}")
            x1, y1, x2, y2 = (number(v, "a coordinate") - first_pixel for v in match.groups()[1:])
            objects.append(Labelled(checked_box(x1, y1, x2 + 1, y2 + 1), match[1]))
    if count and int(count[1]) != len(objects):
        raise InputError(f"it announces {count[1]} objects but has {len(objects)} boxes")
    return tuple(objects), stated_shape(size[2], size[1])
