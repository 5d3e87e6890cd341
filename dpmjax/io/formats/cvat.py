"""Reads the XML that CVAT exports as "CVAT for images"."""

import collections
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from dpmjax.errors import InputError
from dpmjax.io.dataset import UNNAMED, Box
from dpmjax.io.files import naming
from dpmjax.io.labels import parsing
from dpmjax.io.labels.entries import Entry, Reading, Split, Splits
from dpmjax.io.labels.grouping import read_together, split_name
from dpmjax.io.labels.inventory import Inventory
from dpmjax.io.labels.parsing import flag, number

_WITH_AREA = ("box", "polygon", "mask", "ellipse", "cuboid")


def splits(inventory: Inventory, files: list[Path]) -> Splits:
    """Makes a split of each subset of a project, or else of each file."""
    found: dict[str, dict[Path, list[Element]]] = collections.defaultdict(dict)
    for file in files:
        with naming(file):
            root = parsing.read_xml(file)
            if root.find("track") is not None:
                raise InputError('it holds tracks: export it again as "CVAT for images"')
        own = split_name(inventory, file)
        for image in root.iterfind("image"):
            subset = image.get("subset", "").lower()
            # Tasks that were exported one by one all have the subset "default".
            name = own if not subset or (subset == "default" and len(files) > 1) else subset
            found[name].setdefault(file, []).append(image)
    return {
        name: Split(partial(read_together, name, list(images), partial(_read, images)))
        for name, images in found.items()
    }


def _read(images: dict[Path, list[Element]], path: Path) -> Reading:
    return Reading(str(path), [_entry(path, image) for image in images[path]])


def _entry(path: Path, image: Element) -> Entry:
    entry = Entry(path, [image.get("name", "")])
    with entry.reading():
        entry.shape = parsing.stated_shape(image.get("height"), image.get("width"))
    for shape in image:
        if shape.tag in _WITH_AREA:
            with entry.reading_box():
                _add(entry, shape)
        elif shape.tag != "tag":
            entry.skip_shape(shape.tag)
    return entry


def _add(entry: Entry, shape: Element) -> None:
    stated = {each.get("name", "").lower(): each.text for each in shape.iterfind("attribute")}
    difficult, ignore, crowd, is_crowd = (
        flag(stated.get(name), name) for name in ("difficult", "ignore", "iscrowd", "is_crowd")
    )
    label = shape.get("label", UNNAMED)
    entry.add(_box(shape), label, difficult=difficult or ignore, crowd=crowd or is_crowd)


def _box(shape: Element) -> Box:
    """Returns the upright box around a shape."""

    def numbers(*names: str) -> list[float]:
        return [number(shape.get(name), f"{name} of a <{shape.tag}>") for name in names]

    degrees = number(shape.get("rotation", 0), "a shape's rotation")
    match shape.tag:
        case "polygon":
            points = shape.get("points", "").replace(";", ",").split(",")
            return parsing.hull([number(each, "a polygon's point") for each in points])
        case "cuboid":
            corners = [f"{corner}{face}" for corner in ("tl", "bl", "tr", "br") for face in "12"]
            return parsing.hull(numbers(*(axis + corner for corner in corners for axis in "xy")))
        case "mask":
            x, y, width, height = numbers("left", "top", "width", "height")
            return x, y, x + width, y + height
        case "ellipse":
            x, y, across, down = numbers("cx", "cy", "rx", "ry")
            box = x - across, y - down, x + across, y + down
            return parsing.around_turned(box, degrees, ellipse=True)
    x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
    return parsing.around_turned((x1, y1, x2, y2), degrees)
