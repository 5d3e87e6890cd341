"""Compiles the library's top-level programs with options that suit the device."""

import dataclasses
import functools
import gc
import itertools
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpmjax._runtime.devices import on_cpu
from dpmjax._runtime.program_cache import traced_once

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # The first pass removes the optimisation barriers. The second splits each small kernel between
    # threads, which costs more than it saves: `detection.scan` gives each core a whole program.
    "xla_disable_hlo_passes": "cse_barrier_expander,cpu-parallel-task-assigner",
}
_MOST_PROGRAMS = 500
# A program takes from ten to hundreds of memory maps, and Linux kills a process at 65,530.
_MOST_MAPS = 14_000
_MAPS = Path("/proc/self/maps")


class _Programs:
    """Holds every compiled program, and lets all go when they have become too many.

    Those that are still in use compile again. Knowing which they are would slow every call.
    """

    def __init__(self) -> None:
        self.jitted: dict[Callable, Callable] = {}
        self._count, self._other_maps, self._lock = 0, math.inf, threading.Lock()

    def make_room(self) -> None:
        """Counts a program that is about to be compiled."""
        with self._lock:
            # The fewest since the last release, at which some programs were still running.
            self._other_maps = min(self._other_maps, maps := self._maps())
            if self._count >= _MOST_PROGRAMS or maps - self._other_maps > _MOST_MAPS:
                self.jitted.clear()
                gc.collect()
                self._count, self._other_maps = 0, math.inf
            self._count += 1

    @staticmethod
    def _maps() -> int:
        return _MAPS.read_bytes().count(b"\n") if _MAPS.exists() else 0


_programs = _Programs()


def compiled[**Arguments, Result](
    function: Callable[Arguments, Result], **options: Any
) -> Callable[Arguments, Result]:
    """Is `jax.jit` with the library's compiler options, which an outer `jit` ignores."""

    def jit() -> Callable[Arguments, Result]:
        # JAX keeps programs for as long as the function that it traced lives.
        @functools.wraps(function)
        def traced(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            _programs.make_room()
            return traced_once(function)(*args, **kwargs)

        return jax.jit(traced, compiler_options=_CPU_OPTIONS if on_cpu() else None, **options)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # Asking for the backend starts it, which an import must not do.
        jitted = _programs.jitted.get(call) or _programs.jitted.setdefault(call, jit())
        return jitted(*args, **kwargs)

    return call


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundle[Result]:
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
