"""Reads PASCAL 1.00 text: the annotations of INRIA, Penn-Fudan and VOC 2005."""

import re
from functools import partial
from pathlib import Path

from dpmjax.errors import InputError
from dpmjax.io.labels import grouping, parsing
from dpmjax.io.labels.entries import Entry, Reading, Split, Splits
from dpmjax.io.labels.inventory import Inventory, entries_of

_PAIR = r"\(([^(),]*),([^(),]*)\)"
_BOX = re.compile(rf'"([^"]*)"[^:]*:\s*{_PAIR}\s*-\s*{_PAIR}')
_SIZE = re.compile(r"image\s+size[^:\n]*:\s*(\d+)\s*x\s*(\d+)", re.IGNORECASE)
_COUNT = re.compile(r"objects\s+with\s+ground\s+truth\s*:\s*(\d+)", re.IGNORECASE)
_ORIGIN = re.compile(r"top\s+left\s+pixel[^:\n]*:\s*\(\s*(\d)", re.IGNORECASE)


def splits(inventory: Inventory, files: list[Path]) -> Splits:
    """Makes a split of each folder that has `annotations` and `pos`, or else goes by names."""
    inria = {
        folder.parent.resolve().name.lower(): Split(partial(_read_inria, inventory, folder, files))
        for folder in dict.fromkeys(file.parent for file in files)
        if folder != inventory.root and _inside(folder.parent, "pos")
    }
    return inria or grouping.plain_files(inventory, files, _fill)


def _read_inria(inventory: Inventory, annotations: Path, files: list[Path]) -> Reading:
    # INRIA labels only upright, mostly visible people.
    entries = [
        Entry(file, [f"pos/{file.stem}"], exhaustive=False)
        for file in grouping.with_damaged(inventory, files)
        if file.parent == annotations
    ]
    negatives = [
        p for each in _inside(annotations.parent, "neg") for p in inventory.photos_in(each)
    ]
    return Reading(str(annotations.parent), grouping.filled(entries, _fill), background=negatives)


def _inside(folder: Path, name: str) -> list[Path]:
    return [each for each in entries_of(folder) if each.name.lower() == name]


def _fill(entry: Entry) -> None:
    text = parsing.read_annotation(entry.source).decode("latin-1")
    size, count, origin = (pattern.search(text) for pattern in (_SIZE, _COUNT, _ORIGIN))
    if not size:
        raise InputError("not a PASCAL 1.00 annotation in Latin-1: it has no 'Image size' line")
    entry.shape = parsing.stated_shape(size[2], size[1])
    first_pixel = int(origin[1]) if origin else 1
    lines = [n for n in text.splitlines() if n.lower().split()[:2] == ["bounding", "box"]]
    if count and int(count[1]) != len(lines):
        raise InputError(f"it announces {count[1]} objects but has {len(lines)} boxes")
    for line in lines:
        with entry.reading_box():
            if not (match := _BOX.search(line)):
                raise InputError(f"cannot read the box in {line.strip()!r}")
            edges = [parsing.number(v, "a coordinate") - first_pixel for v in match.groups()[1:]]
            entry.add_inclusive(edges, match[1])
