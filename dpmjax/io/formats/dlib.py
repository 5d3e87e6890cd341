"""Reads the XML of dlib's imglab: one file that lists images and their boxes."""

from pathlib import Path
from xml.etree.ElementTree import Element

from dpmjax.io.dataset import UNNAMED
from dpmjax.io.labels import parsing
from dpmjax.io.labels.entries import Entry, Reading
from dpmjax.io.labels.parsing import flag, number


def read(path: Path) -> Reading:
    """Reads the images that one file lists."""
    # imglab always declares ISO-8859-1, but writes the system's own bytes.
    encoding = "utf-8" if parsing.is_utf8(parsing.read_annotation(path)) else None
    listed = parsing.read_xml(path, encoding).iterfind("images/image")
    return Reading(str(path), [_entry(path, image) for image in listed])


def _entry(path: Path, image: Element) -> Entry:
    entry = Entry(path, [image.get("file", "").strip() or "an <image> with no file"], stored=True)
    with entry.reading():
        entry.shape = parsing.stated_shape(image.get("height"), image.get("width"))
    for box in image.iterfind("box"):
        with entry.reading_box():
            x, y, width, height = (
                number(box.get(name), f"a box's {name}")
                for name in ("left", "top", "width", "height")
            )
            ignored = any(flag(box.get(n), f"a box's {n}") for n in ("ignore", "difficult"))
            label = box.findtext("label", UNNAMED)
            entry.add((x, y, x + width, y + height), label, difficult=ignored)
    return entry
