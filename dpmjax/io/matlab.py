"""Refuses a MATLAB file that would take far more memory than its size, before SciPy opens it.

Such a file is a header and then elements, each a tag with a type and a length, and its content.
Variables are compressed, and an array states its shape before any of its cells.
"""

import math
import struct
import zlib
from collections.abc import Iterator

from dpmjax.errors import InputError

MAX_EXPANDED_BYTES = 16 * 2**20
_MAX_CELLS = 200_000
_MAX_DEPTH = 32
_HEADER_BYTES = 128
_ARRAY, _COMPRESSED = 14, 15
_CELL_CLASS, _STRUCT_CLASS, _OBJECT_CLASS = 1, 2, 3


def only_variable(content: bytes, name: str) -> bytes:
    """Returns the content of a file that holds just one variable of this one, if it has it."""
    header, order = content[:_HEADER_BYTES], {b"IM": "<", b"MI": ">"}.get(content[126:128])
    if not order:
        raise ValueError("it has no header")
    if struct.unpack(f"{order}H", content[124:126]) != (0x100,):
        raise InputError("MATLAB's format 7.3 is not read: save it again with -v7")
    start = _HEADER_BYTES
    while start < len(content):
        kind, length = struct.unpack_from(f"{order}II", content, start)
        element, start = content[start : start + 8 + length], start + 8 + length
        if _name(_expanded(element, kind, 512), order) == name.encode():
            element = _expanded(element, kind, MAX_EXPANDED_BYTES + 1)
            whole = len(element) <= MAX_EXPANDED_BYTES
            if not whole or _cells(memoryview(element), order, _MAX_DEPTH) > _MAX_CELLS:
                raise InputError(
                    f"it is far larger than a model: the limits are {MAX_EXPANDED_BYTES >> 20} MB "
                    f"once expanded, {_MAX_CELLS:,} cells, and {_MAX_DEPTH} levels of nesting"
                )
            return header + element
    return header


def _expanded(element: bytes, kind: int, most: int) -> bytes:
    if kind == _COMPRESSED:
        return zlib.decompressobj().decompress(element[8:], most)
    return element[:most]


def _name(array: bytes, order: str) -> bytes:
    """Returns the third element of an array, of which the start is enough."""
    parts = _elements(memoryview(array)[8:], order)
    return next((bytes(body) for number, (_, body) in enumerate(parts) if number == 2), b"")


def _elements(content: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    start = 0
    while start < len(content):
        kind, length = struct.unpack_from(f"{order}II", content, start)
        if kind >> 16:  # Up to four bytes share their tag's eight.
            yield kind & 0xFFFF, content[start + 4 : start + 4 + (kind >> 16)]
            start += 8
        elif start + 8 + length > len(content):
            raise ValueError("it is cut off")
        else:
            yield kind, content[start + 8 : start + 8 + length]
            start += 8 + length + -length % 8


def _cells(content: memoryview, order: str, depth: int) -> float:
    """Counts the cells and fields that the arrays among some elements say they have."""
    total = 0.0
    for kind, body in _elements(content, order):
        if kind != _ARRAY or not body:
            continue
        if not depth or total > _MAX_CELLS:
            return math.inf
        parts = (part for _, part in _elements(body, order))
        flags, sides = next(parts, b""), next(parts, b"")
        array_class = struct.unpack_from(f"{order}I", flags)[0] & 0xFF
        count = math.prod(side for (side,) in struct.iter_unpack(f"{order}I", sides[:128]))
        if array_class in (_STRUCT_CLASS, _OBJECT_CLASS):
            *_, width, fields = (next(parts, b"") for _ in range(array_class + 1))
            count *= max(len(fields) // max(*struct.unpack_from(f"{order}I", width), 1), 1)
        # Numbers and letters cost no more than their bytes, if those are there.
        if array_class <= _OBJECT_CLASS or count > len(body):
            total += count
        total += 1 + _cells(body, order, depth - 1)
    return total
