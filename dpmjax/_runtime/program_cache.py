"""Keeps traced programs between processes.

JAX's compilation cache is keyed by a program's text, so a new process must still trace and lower
everything, which takes longer than detecting in a photo. This cache keeps that text.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import io
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from dpmjax._runtime.devices import on_cpu
from dpmjax._runtime.recycling import hoisted

# What `hoisted` returns, and the structure of the results.
Program = tuple[Callable, list[jax.ShapeDtypeStruct], Any]

_VERSIONED = ("dpmjax", "jax", "jaxlib", "numpy", "builtins", "copyreg", "functools")
_folder: Path | None = None


def keep_programs_in(folder: Path | None) -> None:
    """Turns the cache on or off. What it holds is code, so only its owner may write the folder."""
    global _folder
    _folder = folder


def traced_once(
    function: Callable, static: dict[str, Any], leaves: list, setting: tuple
) -> Program:
    """Traces a function, given its other arguments' leaves. `setting` begins with their tree."""
    (structure, *modes), kinds, results = setting, map(jax.typeof, leaves), []
    arrays = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in kinds]

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        given = inspect.signature(function).bind_partial()
        given.arguments.update(structure.unflatten(arrays), **static)
        outputs, tree = jax.tree.flatten(function(*given.args, **given.kwargs))
        results.append(tree)
        return outputs

    def trace() -> tuple[jax.export.Exported, Any]:
        run, buffers = hoisted(flat, *arrays)
        export = jax.export.export(jax.jit(run), platforms=["cpu"] if on_cpu() else None)
        return export(buffers, *arrays), (len(buffers), results[0])

    if not _folder or not (key := _key(function, static, structure, str(arrays), modes)):
        return *hoisted(flat, *arrays), results[0]
    program, (count, tree) = _stored(_folder / f"{key}.program", trace)
    buffers = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in program.in_avals[:count]]
    return lambda *arrays: program.call(*arrays), buffers, tree


def _key(function: Callable, *arguments: object) -> str | None:
    """Names a program, unless it depends on a closure or on code whose version is unknown."""
    name = f"{function.__module__}.{getattr(function, '__qualname__', '<')}"
    if not name.startswith("dpmjax.") or "<" in name or hasattr(function, "__self__"):
        return None
    versions = source_digest(), jax.__version__, ascii(sorted(jax.config.values.items()))
    describer = _Describer(text := io.BytesIO())
    describer.fast = True  # Else it would record which equal values are also the same object.
    try:
        describer.dump((versions, jax.default_backend(), name, arguments))
    except (pickle.PicklingError, AttributeError, TypeError, ValueError):
        return None
    return hashlib.sha256(text.getvalue()).hexdigest()


class _Describer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if (getattr(value, "__module__", None) or "builtins").partition(".")[0] not in _VERSIONED:
            raise pickle.PicklingError
        if dataclasses.is_dataclass(value) and not isinstance(value, type):  # No cached properties.
            return type(value), tuple(getattr(value, a.name) for a in dataclasses.fields(value))
        return NotImplemented


def _stored(path: Path, trace: Callable[[], tuple]) -> tuple:
    """Reads a program, or else traces and writes it. A cache that fails only costs time."""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            text, results = pickle.loads(content[32:])
            return jax.export.deserialize(text), results
    program, results = trace()
    text = program.serialize()
    content = pickle.dumps((text, results))
    with contextlib.suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(hashlib.sha256(content).digest() + content)
        Path(draft.name).replace(path)
    # The next process must lower the very same text, or JAX's own cache would miss.
    return jax.export.deserialize(text), results


@functools.cache
def source_digest() -> str:
    """Identifies this version of the package by its source."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
