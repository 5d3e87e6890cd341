"""The text, numbers and shapes in label files."""

import io
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from dpmjax.errors import InputError
from dpmjax.io.dataset import Box

MAX_ANNOTATION_BYTES = 256 * 2**20
MAX_XML_DEPTH = 64
_NOT_UTF8 = "its text is not UTF-8: save it again with that encoding"
# In "1,234" the comma may group thousands.
_DECIMAL_COMMA = re.compile(r"\s*[-+]?(?![1-9]\d{0,2},\d{3}\s*$)\d+,\d+([eE][-+]?\d+)?\s*")


def read_annotation(path: Path) -> bytes:
    """Returns the bytes of a label file, unless it is past the limit."""
    if path.stat().st_size > MAX_ANNOTATION_BYTES:
        raise InputError(f"annotation files may have at most {MAX_ANNOTATION_BYTES >> 20} MB")
    return path.read_bytes()


def read_text(path: Path) -> str:
    """Returns the text of a UTF-8 file."""
    try:
        return read_annotation(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(_NOT_UTF8) from error


def read_lines(path: Path) -> list[str]:
    """Returns the lines of a text file, without the space around each."""
    return [line.strip() for line in read_text(path).splitlines()]


def read_json(path: Path) -> Any:
    """Returns the content of a JSON file."""
    content = read_annotation(path)
    try:
        return json.loads(content)
    except RecursionError as error:
        raise InputError("its JSON is nested too deeply") from error
    except UnicodeDecodeError as error:
        raise InputError(_NOT_UTF8) from error
    except ValueError as error:
        raise InputError(f"not valid JSON ({error})") from error


def read_xml(path: Path, encoding: str | None = None) -> ElementTree.Element:
    """Returns the root of an XML file. Names of tags and attributes are in lower case.

    `encoding` overrides the one that the file declares.
    """
    content, depth = read_annotation(path).lstrip(), 0
    parser = ElementTree.XMLParser(encoding=encoding)
    try:
        for event, element in ElementTree.iterparse(io.BytesIO(content), ("start", "end"), parser):
            depth += 1 if event == "start" else -1
            if depth > MAX_XML_DEPTH:
                raise InputError(f"XML may be nested at most {MAX_XML_DEPTH} deep")
            if event == "end":
                element.tag = element.tag.rpartition("}")[2].lower()
                element.attrib = {name.lower(): value for name, value in element.items()}
    except InputError:
        raise
    except (LookupError, ValueError) as error:
        declared = re.search(rb"encoding\W+([\w-]+)", content[:200])
        name = declared[1].decode() if declared else "unknown"
        raise InputError(f"its encoding, {name}, is not read: save it as UTF-8") from error
    except ElementTree.ParseError as error:
        hint = "" if is_utf8(content) else f", and {_NOT_UTF8}"
        raise InputError(f"not valid XML ({error}){hint}") from error
    return element


def is_utf8(content: bytes) -> bool:
    """Tells whether bytes are valid UTF-8."""
    return content.decode(errors="replace").encode() == content


def records(value: Any, what: str) -> list[dict[str, Any]]:
    """Checks a field of JSON that should list objects, and may be null."""
    value = value or []
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise InputError(f'"{what}" must be a list of objects')
    return value


def number(value: Any, what: str) -> float:
    """Parses a coordinate or a size, from text or from JSON."""
    if value is None:
        raise InputError(f"{what} is missing")
    text = str(value)
    try:
        parsed = float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
        if math.isfinite(parsed):
            return parsed
    except ValueError:
        pass
    raise InputError(f"{what} is {text[:40]!r}, not a number such as 12 or 12.5")


def flag(value: Any, what: str) -> bool:
    """Parses a yes-or-no field, which is no when absent."""
    word = str(value or "").strip().lower()
    if word in ("", "false", "no", "unspecified"):
        return False
    return word in ("true", "yes") or number(value, what) != 0


def stated_shape(height: Any, width: Any) -> tuple[int, int] | None:
    """Parses an image's size. Tools that do not know it leave it out or write zeros."""
    shape = (
        round(number(str(height or "").strip() or 0, "the height")),
        round(number(str(width or "").strip() or 0, "the width")),
    )
    return shape if min(shape) > 0 else None


def hull(points: Sequence[float]) -> Box:
    """Returns the box around points x, y, x, y, ..."""
    if len(points) % 2 or not points:
        raise InputError(f"a polygon has {len(points)} coordinates")
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def coordinates(points: Any) -> list[float]:
    """Parses JSON's [[x, y], ...], or several polygons [[x, y, x, y, ...], ...], into one list."""
    if not isinstance(points, list):
        raise InputError("a shape has no list of points")
    nested = (each if isinstance(each, list) else [each] for each in points)
    return [number(value, "a point's coordinate") for each in nested for value in each]


def around_turned(box: Box, degrees: float, *, ellipse: bool = False) -> Box:
    """Returns the upright box around a box, or the ellipse in it, turned about its middle."""
    if not degrees:
        return box
    x1, y1, x2, y2 = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = abs(x2 - x1), abs(y2 - y1)
    across, down = (
        math.hypot(*terms) if ellipse else sum(terms)
        for terms in ((width * cos, height * sin), (height * cos, width * sin))
    )
    return (
        (x1 + x2 - across) / 2,
        (y1 + y2 - down) / 2,
        (x1 + x2 + across) / 2,
        (y1 + y2 + down) / 2,
    )
