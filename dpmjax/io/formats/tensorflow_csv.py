"""Reads TensorFlow's CSV: a header, then a row for each box, with the name of its photo."""

import csv
import io
import re
from pathlib import Path

from dpmjax.errors import InputError
from dpmjax.io.dataset import UNNAMED
from dpmjax.io.labels import parsing
from dpmjax.io.labels.entries import Entry, Reading

_EDGES = ("xmin", "ymin", "xmax", "ymax")
_PHOTO = ("filename", "file", "image", "imagename", "imagepath", "filepath", "path", "imageid")
_CLASS = ("class", "label", "classname", "labelname", "category", "name")
# Spreadsheets differ in what parts the columns, and the header shows which it is.
_HEADER = re.compile(r"(?im)^.*?(?:([,;\t])[ \"]*x[_ ]?min\b|\bx[_ ]?min[ \"]*([,;\t]))")


def read(path: Path) -> Reading:
    """Reads one table, from its header on."""
    text = io.StringIO(parsing.read_text(path), newline=None).read()
    if not (start := _HEADER.search(text)):
        raise InputError(f"it has no header with the columns filename, class, {', '.join(_EDGES)}")
    lines = io.StringIO(text[start.start() :])
    try:
        header, *rows = csv.reader(lines, delimiter=start[1] or start[2], skipinitialspace=True)
    except csv.Error as error:
        raise InputError(f"not valid CSV ({error})") from error
    columns = [re.sub(r"[\W_]", "", name.lower()) for name in header]
    photo, label = (next((n for n in each if n in columns), None) for each in (_PHOTO, _CLASS))
    for name in (photo or _PHOTO[0], *_EDGES, *filter(None, [label])):
        if columns.count(name) != 1:
            raise InputError(f"its header needs one column named {name}")
    reading, entries = Reading(str(path), []), {}
    if not label:
        reading.notes.add("# file[/s] [has/have] no column named class, so no box has one", path)
    for row in rows:
        if row == header or not "".join(row).strip():
            continue
        fields = dict(zip(columns, map(str.strip, row), strict=False))
        name = fields.get(photo or "") or "a row with no file name"
        if name not in entries:
            entries[name] = Entry(path, [name])
        with entries[name].reading_box():
            cut_short = len(row) < len(header) and any(map(fields.get, _EDGES))
            if cut_short or "".join(row[len(header) :]).strip():
                raise InputError(f"a row has {len(row)} fields, and the header {len(header)}")
            _add(entries[name], fields, label)
    reading.entries += entries.values()
    return reading


def _add(entry: Entry, fields: dict[str, str], label: str | None) -> None:
    sides = (fields.get(side) or fields.get(f"image{side}") for side in ("height", "width"))
    shape = parsing.stated_shape(*sides)
    # A row with no box lists a photo that shows no object.
    if any(map(fields.get, _EDGES)):
        x1, y1, x2, y2 = (parsing.number(fields.get(name) or None, name) for name in _EDGES)
        if label and not fields.get(label):
            raise InputError("a box has no class")
        difficult = parsing.flag(fields.get("difficult"), "difficult")
        entry.add((x1, y1, x2, y2), fields[label] if label else UNNAMED, difficult=difficult)
        # Some converters put the box's own size in these columns.
        if shape and max(abs(shape[0] - abs(y2 - y1)), abs(shape[1] - abs(x2 - x1))) > 1:
            entry.shape = shape
