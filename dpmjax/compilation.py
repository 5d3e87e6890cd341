"""Compiles the library's top-level programs with options that suit the device."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import jax
import numpy as np

from dpmjax.program_cache import traced_once

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The first pass removes optimisation barriers before fusion on jax 0.10, which makes the pyramid
# four times slower. The second splits each small kernel between threads, which costs more than it
# saves: `detection.scan` gives each core a whole program instead.
_DISABLED_PASSES = ["cse_barrier_expander", "cpu-parallel-task-assigner"]
if jax.__version_info__ < (0, 12):
    # There this pass aborts the process if a small loop still holds a barrier.
    _DISABLED_PASSES.append("small-while-loop-hoisting")
_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": ",".join(_DISABLED_PASSES),
}


def on_cpu() -> bool:
    """Tells whether programs run on the host's cores rather than on an accelerator."""
    return jax.default_backend() == "cpu"


def compiled(function: Callable[Arguments, Result], **options: Any) -> Callable[Arguments, Result]:
    """Is `jax.jit` with the library's compiler options. The result cannot be nested in a `jit`."""

    # Asking for the backend starts it, which an import must not do.
    @functools.cache
    def jitted() -> Callable[Arguments, Result]:
        return jax.jit(
            traced_once(function), compiler_options=_CPU_OPTIONS if on_cpu() else None, **options
        )

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return jitted()(*args, **kwargs)

    return call


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundle(Generic[Result]):
    """A pytree of small integer arrays as one array, since a call pays for each argument."""

    values: np.ndarray
    structure: Any = dataclasses.field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(tree: Result) -> "Bundle[Result]":
        """Bundles arrays on the host."""
        arrays, structure = jax.tree.flatten(tree)
        values = np.concatenate(arrays, axis=None, dtype=np.int32)
        return Bundle(values, structure, tuple(array.shape for array in arrays))

    def opened(self) -> Result:
        """Returns the pytree, on the host or inside a program."""
        ends = itertools.pairwise(itertools.accumulate(map(math.prod, self.shapes), initial=0))
        arrays = [
            self.values[a:b].reshape(shape) for (a, b), shape in zip(ends, self.shapes, strict=True)
        ]
        return jax.tree.unflatten(self.structure, arrays)
