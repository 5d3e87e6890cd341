"""Results as bytes, for other hosts and for later runs. Unpacking them never runs code."""

import io
import json
from typing import Any

import numpy as np

from dpmjax.errors import InputError

_RECORDS: dict[str, type] = {}


def packable[Record: type](record: Record) -> Record:
    """Lets `pack` take a named tuple or a dataclass."""
    _RECORDS[record.__name__] = record
    return record


def pack(value: Any) -> bytes:
    """Encodes arrays, plain values, errors and `packable` records, in lists, tuples and dicts."""
    arrays = io.BytesIO()

    def described(value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if hasattr(value, "__array__"):
            np.save(arrays, np.asarray(value), allow_pickle=False)
            return ["array", []]
        if isinstance(value, InputError):
            return ["error", [str(value)]]
        if isinstance(value, dict):
            value, name = value.items(), "dict"
        elif type(value) in (list, tuple, *_RECORDS.values()):
            name = type(value).__name__
            value = value if isinstance(value, list | tuple) else vars(value).values()
        else:
            raise TypeError(f"cannot pack {type(value).__name__}")
        return [name, list(map(described, value))]

    text = json.dumps(described(value))
    return text.encode() + b"\n" + arrays.getvalue()


def unpack(content: bytes) -> Any:
    """Is the inverse of `pack`."""
    stream = io.BytesIO(content)

    def rebuilt(description: Any) -> Any:
        if not isinstance(description, list):
            return description
        name, fields = description
        if name == "array":
            return np.lib.format.read_array(stream, allow_pickle=False)[()]
        if container := {"list": list, "tuple": tuple, "dict": dict}.get(name):
            return container(map(rebuilt, fields))
        return (InputError if name == "error" else _RECORDS[name])(*map(rebuilt, fields))

    try:
        return rebuilt(json.loads(stream.readline()))
    except (ValueError, TypeError, KeyError, EOFError, RecursionError) as error:
        raise InputError(f"not results of this version of dpmjax ({error!r})") from error
