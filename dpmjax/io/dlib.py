"""Reads the XML of dlib's imglab: one file that lists images and their boxes."""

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
    number,
    stated_shape,
)
from dpmjax.io.files import naming, read_xml, xml_files
from dpmjax.io.pictures import Pictures


def splits(path: Path) -> Splits:
    """Returns `path` if it is such a file, or else those in it."""
    return {file.stem.lower(): partial(_read, file) for file in xml_files(path, "dataset")}


def _read(path: Path, images: Path | None) -> Dataset:
    with naming(path):
        # Names are relative to the file, so its own folder comes first.
        pictures = Pictures([images or path.parent, *Pictures.near(path.parent, images).folders])
        listed = read_xml(path).iterfind("images/image")
        return Dataset(tuple(_photo(image, pictures) for image in listed), str(path))


def _photo(image: Element, pictures: Pictures) -> Photo:
    if not (name := image.get("file", "").strip()):
        raise InputError("an <image> has no file attribute")
    shape = stated_shape(image.get("height"), image.get("width"))
    return Photo(pictures.find(name), tuple(map(_object, image.iterfind("box"))), shape)


def _object(box: Element) -> Labelled:
    x, y, width, height = (
        number(box.get(name), f"a box's {name}") for name in ("left", "top", "width", "height")
    )
    ignored = any(flag(box.get(name), f"a box's {name}") for name in ("ignore", "difficult"))
    return Labelled(
        checked_box(x, y, x + width, y + height), box.findtext("label", UNNAMED), ignored
    )
