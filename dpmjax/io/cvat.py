"""Reads the XML that CVAT exports as "CVAT for images"."""

import math
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from dpmjax.errors import InputError
from dpmjax.io.dataset import (
    UNNAMED,
    Dataset,
    Labelled,
    Photo,
    Splits,
    checked_box,
    flag,
    hull,
    number,
    stated_shape,
)
from dpmjax.io.files import naming, read_xml, xml_files
from dpmjax.io.pictures import Pictures


def splits(path: Path) -> Splits:
    """Returns the subsets of a project's file, or else each file."""
    found: Splits = {}
    for file in xml_files(path, "annotations"):
        with naming(file):
            root = read_xml(file)
            if root.find("track") is not None:
                raise InputError('it holds tracks: export it again as "CVAT for images"')
        for subset in dict.fromkeys(image.get("subset") for image in root.iterfind("image")):
            listed = [image for image in root.iterfind("image") if image.get("subset") == subset]
            name = subset.lower() if subset and subset.lower() not in found else file.stem.lower()
            found[name] = partial(_read, file, name, listed)
    return found


def _read(path: Path, split: str, listed: list[Element], images: Path | None) -> Dataset:
    with naming(path):
        pictures = Pictures.near(path.parent, images, [split])
        return Dataset(tuple(_photo(image, pictures) for image in listed), str(path))


def _photo(image: Element, pictures: Pictures) -> Photo:
    objects: tuple[list, list] = [], []
    for shape in image:
        if shape.tag in ("ellipse", "cuboid"):
            raise InputError(
                f"{image.get('name')} has an <{shape.tag}>: only boxes, polygons and masks are read"
            )
        if shape.tag in ("box", "polygon", "mask"):
            stated = {
                each.get("name", "").lower(): each.text for each in shape.iterfind("attribute")
            }
            difficult, ignore, crowd, is_crowd = (
                flag(stated.get(name), name)
                for name in ("difficult", "ignore", "iscrowd", "is_crowd")
            )
            labelled = Labelled(_box(shape), shape.get("label", UNNAMED), difficult or ignore)
            objects[crowd or is_crowd].append(labelled)
    size = stated_shape(image.get("height"), image.get("width"))
    return Photo(
        pictures.find(image.get("name", "")), tuple(objects[0]), size, crowds=tuple(objects[1])
    )


def _box(shape: Element) -> tuple[float, float, float, float]:
    """Returns the upright box around a shape."""

    def numbers(*names: str) -> list[float]:
        return [number(shape.get(name), f"{name} of a <{shape.tag}>") for name in names]

    if shape.tag == "polygon":
        points = shape.get("points", "").replace(";", ",").split(",")
        return hull([number(each, "a polygon's point") for each in points])
    if shape.tag == "mask":
        x, y, width, height = numbers("left", "top", "width", "height")
        return checked_box(x, y, x + width, y + height)
    x1, y1, x2, y2 = checked_box(*numbers("xtl", "ytl", "xbr", "ybr"))
    angle = math.radians(number(shape.get("rotation", "0"), "a box's rotation"))
    cos, sin, width, height = abs(math.cos(angle)), abs(math.sin(angle)), x2 - x1, y2 - y1
    wider, higher = (width * (cos - 1) + height * sin) / 2, (height * (cos - 1) + width * sin) / 2
    return x1 - wider, y1 - higher, x2 + wider, y2 + higher
