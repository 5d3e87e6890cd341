"""Reads YOLO's text files: a line for each box, with its class and fractions of the photo."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dpmjax.errors import InputError
from dpmjax.io.dataset import UNNAMED, Box
from dpmjax.io.files import naming
from dpmjax.io.formats import yolo_config
from dpmjax.io.formats.yolo_config import Classes
from dpmjax.io.labels import grouping, parsing
from dpmjax.io.labels.entries import Entry, Reading, Splits
from dpmjax.io.labels.inventory import Inventory, entries_of
from dpmjax.io.labels.parsing import number

_NAME_FILES = ("classes.txt", "labels.txt", "_darknet.labels", "predefined_classes.txt")
_FURTHEST = 2  # A box may cross the border a little. Much larger numbers are pixels.
_NUMERIC = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")


class _Row(NamedTuple):
    """A line of a label file: its class as it is written, and the fields after that."""

    entry: Entry
    kind: str
    values: list[float]


def loose_splits(inventory: Inventory, files: list[Path]) -> Splits:
    """Goes by the names of the folders. Each file takes the nearest list of classes."""
    files = grouping.with_damaged(inventory, files)
    inventory.understood.update(filter(_lists_names, inventory.files))

    @functools.cache
    def classes_near(folder: Path, levels_above_root: int = 2) -> Classes:
        for file in entries_of(folder):
            if _lists_names(file) and file not in files:
                with naming(file):
                    return Classes(yolo_config.listed_names(file))
        if classes := yolo_config.classes_in(folder, inventory):
            return classes
        if inventory.root in folder.parents:
            return classes_near(folder.parent)
        above = folder.absolute().resolve().parent
        return classes_near(above, levels_above_root - 1) if levels_above_root else Classes({})

    def read(own: list[Entry]) -> Reading:
        fill(own, [classes_near(entry.source.parent) for entry in own], files)
        return Reading(str(inventory.path), own, unlabelled_is_background=True)

    return grouping.file_for_each_photo(inventory, files, read)


def _lists_names(file: Path) -> bool:
    return file.name.lower() in _NAME_FILES or file.suffix.lower() == ".names"


def fill(entries: list[Entry], classes: Sequence[Classes], all_files: Sequence[Path]) -> None:
    """Reads each entry's file with its classes. `all_files` are the label files of every split."""
    rows = _rows(entries)
    classes_of = dict(zip(entries, classes, strict=True))
    undeclared = [row for row in rows if classes_of[row.entry].key_points is None]
    poses = _are_poses([row.values for row in undeclared if len(row.values) > 5])
    lone = False
    if not any(each.names for each in classes):
        # Another split may show that there is more than one class.
        own = {entry.source for entry in entries}
        others = _rows([grouping.own_entry(file) for file in all_files if file not in own])
        lone = len({_class_key(row.kind) for row in [*rows, *others]}) == 1
    for entry, kind, values in rows:
        known = classes_of[entry]
        with entry.reading_box():
            label = _label(entry, kind, known.names)
            guessed = known.key_points is None and len(values) > 5
            box = _box(values, poses if guessed else bool(known.key_points))
            if lone and label.isdigit():
                label = UNNAMED
                template = "no file names the class of # box[/es], so it is whichever is asked for"
                entry.notes.add(template, entry)
            entry.add(box, label)
            if guessed:
                taken = "boxes with key points" if poses else "polygons"
                entry.notes.add(
                    f"# long line[/s], with no YAML to say, [is/are] read as {taken}", entry
                )


def _rows(entries: list[Entry]) -> list[_Row]:
    rows = []

    def read(entry: Entry) -> None:
        entry.fractions = True
        for line in parsing.read_lines(entry.source):
            line = line.partition("#")[0].strip()
            if not line or line.startswith(("imagesource:", "gsd:")):  # DOTA's header.
                continue
            fields = re.split(r"[,;]?\s+|;" if len(line.split()) > 1 else "[,;]", line.rstrip(",;"))
            with entry.reading_box():
                if len(fields) >= 9 and not _NUMERIC.fullmatch(fields[8]):
                    _add_dota(entry, fields)
                else:
                    values = [number(field, "a field of a line") for field in fields[1:]]
                    rows.append(_Row(entry, fields[0], values))

    grouping.filled(entries, read)
    return rows


def _add_dota(entry: Entry, fields: list[str]) -> None:
    """Reads the form of YOLOv5's turned boxes: four corners in pixels, a name and a difficulty."""
    box = parsing.hull([number(field, "a field of a line") for field in fields[:8]])
    *words, last = fields[8:]
    flagged = bool(words) and last.isdigit()
    entry.add(box, " ".join(words if flagged else fields[8:]), difficult=flagged and last != "0")
    entry.fractions = False


def _class_key(kind: str) -> str:
    return re.sub(r"[.,]0*(e[-+]?0+)?$", "", kind.lower())


def _label(entry: Entry, kind: str, names: dict[int, str]) -> str:
    if not _NUMERIC.fullmatch(kind):
        return kind
    index = number(kind, "a line's class")
    if not index.is_integer() or index < 0 or (names and index not in names):
        raise InputError(f"a line has the class {kind}, and {len(names)} are named, from 0")
    if names and not names[int(index)]:
        template = "# box[/es] [is/are] of a class whose name is blank, and go[es/] by its number"
        entry.notes.add(template, entry)
    return names.get(int(index)) or str(int(index))


def _box(values: list[float], key_points: bool) -> Box:
    """After a box may come key points, and after a box or a polygon a confidence."""
    if len(values) < 4:
        raise InputError(f"a line has {len(values) + 1} fields, not a class and four numbers")
    if len(values) <= 5 or key_points:
        x, y, width, height = values[:4]
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    else:
        box = parsing.hull(values[: len(values) // 2 * 2])
    if max(map(abs, box)) > _FURTHEST:
        written = " ".join(f"{value:g}" for value in values[:4])
        raise InputError(f"the line with {written} is not in fractions of the image")
    return box


def _are_poses(rows: list[list[float]]) -> bool:
    """Tells boxes with key points from polygons, by what holds for a whole set of lines."""
    if len({len(values) for values in rows}) != 1:
        return False
    if (len(rows[0]) - 4) % 3 == 0 and {v for values in rows for v in values[6::3]} <= {0, 1, 2}:
        return True  # Every third value says whether a point is visible.

    def in_box(values: list[float], x: float, y: float) -> bool:
        return abs(x - values[0]) <= 0.55 * values[2] and abs(y - values[1]) <= 0.55 * values[3]

    def holds_its_points(values: list[float]) -> bool:
        points = zip(values[4::2], values[5::2], strict=False)
        in_photo = all(-0.05 <= edge <= 1.05 for edge in _box(values[:4], True))
        return in_photo and all(in_box(values, x, y) or x == y == 0 for x, y in points)

    # As a polygon's second corner, the width and height would lie with the others.
    return (
        max(abs(value) for values in rows for value in values) <= 1.05
        and sum(map(holds_its_points, rows)) >= 0.9 * len(rows)
        and not all(in_box(values, *values[2:4]) for values in rows)
    )
