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
from typing import Any

import jax

_folder: Path | None = None


def keep_programs_in(folder: Path | None) -> None:
    """Turns the cache on or off. What it holds is code, so only its owner may write the folder."""
    global _folder
    _folder = folder


def traced_once(function: Callable) -> Callable:
    """Wraps a function that is about to be jitted. Arguments that are not traced are static."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Only our own source is part of the key.
        if _folder is None or not getattr(function, "__module__", "").startswith("dpmjax."):
            return function(*args, **kwargs)
        leaves, structure = jax.tree.flatten((args, kwargs))
        traced = [index for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
        signature = [jax.typeof(leaf) if i in traced else leaf for i, leaf in enumerate(leaves)]
        name = function.__module__, function.__qualname__, function.__name__
        setting = jax.__version__, jax.default_backend(), sorted(jax.config.values.items())
        key = ascii((source_digest(), setting, name, structure, signature))
        path = _folder / f"{hashlib.sha256(key.encode()).hexdigest()}.program"
        arrays = [leaves[index] for index in traced]

        def trace() -> tuple[jax.export.Exported, Any]:
            results = []

            def flat(*arrays: jax.Array) -> list[jax.Array]:
                given = dict(zip(traced, arrays, strict=True))
                args, kwargs = jax.tree.unflatten(
                    structure, (given.get(i, old) for i, old in enumerate(leaves))
                )
                outputs, tree = jax.tree.flatten(function(*args, **kwargs))
                results.append(tree)
                return outputs

            return jax.export.export(jax.jit(flat))(*arrays), results[0]

        program, results = _stored(path, trace)
        return results.unflatten(program.call(*arrays))

    return call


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
