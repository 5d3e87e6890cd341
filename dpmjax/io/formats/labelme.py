"""Reads LabelMe's JSON: a file of shapes for each photo."""

import math
from typing import Any

from dpmjax.errors import InputError
from dpmjax.io.dataset import UNNAMED
from dpmjax.io.labels import parsing
from dpmjax.io.labels.entries import Entry

_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def fill(entry: Entry) -> None:
    """Reads an entry's file into it."""
    content = parsing.read_json(entry.source)
    if not isinstance(content, dict) or "shapes" not in content:
        raise InputError('not LabelMe\'s JSON: there is no list of "shapes"')
    entry.shape = parsing.stated_shape(content.get("imageHeight"), content.get("imageWidth"))
    entry.also_named(str(content.get("imagePath") or ""))
    for shape in parsing.records(content["shapes"], "shapes"):
        if (kind := shape.get("shape_type")) in _WITHOUT_AREA:
            entry.skip_shape(str(kind))
        else:
            with entry.reading_box():
                _add(entry, shape)


def _add(entry: Entry, shape: dict[str, Any]) -> None:
    points = parsing.coordinates(shape.get("points"))
    if len(points) < 4:
        raise InputError("a shape has fewer than two points")
    if shape.get("shape_type") == "circle":
        (x, y), radius = points[:2], math.dist(points[:2], points[2:4])
        points = [x - radius, y - radius, x + radius, y + radius]
    fields = shape | (shape["flags"] if isinstance(shape.get("flags"), dict) else {})
    difficult, ignore, crowd = (
        parsing.flag(fields.get(name), name) for name in ("difficult", "ignore", "iscrowd")
    )
    label = str(shape.get("label") or UNNAMED)
    entry.add(parsing.hull(points), label, difficult=difficult or ignore, crowd=crowd)
