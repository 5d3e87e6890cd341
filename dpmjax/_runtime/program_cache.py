"""Keeps traced programs between processes.

JAX's compilation cache is keyed by a program's text, so a new process must still trace and lower
everything, which takes longer than detecting in a photo. This cache keeps that text.
"""

import contextlib
import functools
import hashlib
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from dpmjax._runtime.recycling import hoisted

_folder: Path | None = None


class Program(NamedTuple):
    """What `hoisted` returns, and the structure of the results."""

    run: Callable
    buffers: list[jax.ShapeDtypeStruct]
    results: Any


def keep_programs_in(folder: Path | None) -> None:
    """Turns the cache on or off. What it holds is code, so only its owner may write the folder."""
    global _folder
    _folder = folder


def traced_once(
    function: Callable, static: dict[str, Any], setting: tuple, arrays: list
) -> Program:
    """Traces a function, whose other arguments are `arrays` in the structure `setting[0]`."""
    structure, results = setting[0], []

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        outputs, tree = jax.tree.flatten(function(**structure.unflatten(arrays), **static))
        results.append(tree)
        return outputs

    def named(run: Callable) -> Callable:
        run.__name__ = function.__name__
        return run

    # Only our own source is part of the key.
    if _folder is None or not all(map(_is_ours, [function, *static.values(), *_types(structure)])):
        run, buffers = hoisted(flat, *arrays)
        return Program(named(run), buffers, results[0])

    def trace() -> tuple[jax.export.Exported, Any]:
        run, buffers = hoisted(flat, *arrays)
        return jax.export.export(jax.jit(run))(buffers, *arrays), (len(buffers), results[0])

    names = [getattr(each, "__qualname__", each) for each in (function, *static.values())]
    versions = source_digest(), jax.__version__, jax.default_backend()
    key = ascii((versions, sorted(jax.config.values.items()), function.__module__, names, setting))
    path = _folder / f"{hashlib.sha256(key.encode()).hexdigest()}.program"
    program, (count, tree) = _stored(path, trace)
    buffers = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in program.in_avals[:count]]
    return Program(named(lambda *arrays: program.call(*arrays)), buffers, tree)


def _is_ours(value: object) -> bool:
    return getattr(value, "__module__", "builtins").partition(".")[0] in ("dpmjax", "builtins")


def _types(structure: Any) -> list[type]:
    own = structure.node_data() or ()
    return [*own[:1], *(each for child in structure.children() for each in _types(child))]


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
