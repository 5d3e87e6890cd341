"""Compiles the library's top-level programs with options that suit the device."""

import dataclasses
import functools
import gc
import inspect
import itertools
import math
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from dpmjax._runtime import recycling
from dpmjax._runtime.devices import dense, on_cpu
from dpmjax._runtime.program_cache import Program, traced_once

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # The first pass removes the optimisation barriers. The second splits each small kernel between
    # threads, which costs more than it saves: `detection.scan` gives each core a whole program.
    "xla_disable_hlo_passes": "cse_barrier_expander,cpu-parallel-task-assigner",
}
# Eigen's convolutions are a fifth faster than the default library's, and its products as fast.
_NETWORK_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}
_MOST_PROGRAMS = 500
# A program takes from ten to hundreds of memory maps, and Linux kills a process at 65,530.
_MOST_MAPS = 14_000
_MAPS = Path("/proc/self/maps")


class _Programs:
    """Holds every compiled program, and lets all go when they have become too many.

    Those that are still in use compile again. Knowing which they are would slow every call.
    """

    def __init__(self) -> None:
        self._held: dict[Hashable, Program] = {}
        # Tracing holds the interpreter anyway. Programs compile side by side, when first called.
        self._other_maps, self._lock = math.inf, threading.RLock()

    def get(self, key: Hashable, trace: Callable[[], Program]) -> Program:
        """Returns the program of a key, which is traced only once."""
        if known := self._held.get(key):
            return known
        with self._lock:
            if key not in self._held:
                # The fewest since the last release, at which some programs were still running.
                self._other_maps = min(self._other_maps, maps := self._maps())
                if len(self._held) >= _MOST_PROGRAMS or maps - self._other_maps > _MOST_MAPS:
                    self._held, self._other_maps = {}, math.inf
                    gc.collect()
                self._held[key] = trace()
            return self._held[key]

    @staticmethod
    def _maps() -> int:
        return _MAPS.read_bytes().count(b"\n") if _MAPS.exists() else 0


_programs = _Programs()


def compiled[**Arguments, Result](
    function: Callable[Arguments, Result],
    *,
    static_argnames: str | tuple[str, ...] = (),
    network: bool = False,
) -> Callable[Arguments, Result]:
    """Is `jax.jit` with the library's compiler options, its caches, and recycled memory.

    A `network` has few, large kernels, which XLA then spreads over all cores.
    """
    names = (static_argnames,) if isinstance(static_argnames, str) else static_argnames
    signature = inspect.signature(function)
    # Inside another program, which takes over its buffers and has options of its own.
    inlined = jax.jit(function, static_argnames=names, inline=True)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if type(core.find_top_trace(())).__name__ != "EvalTrace":
            return inlined(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        static = {name: given.pop(name) for name in names if name in given}
        arrays, structure = jax.tree.flatten(given)
        setting = structure, dense(), on_cpu(), jax.enable_x64.value
        # Asking JAX for the type of a host array is slow.
        kinds = ((a.shape, a.dtype) if type(a) is np.ndarray else jax.typeof(a) for a in arrays)

        def trace() -> Program:
            run, buffers, results = traced_once(function, static, arrays, setting)
            run.__name__ = getattr(function, "__name__", "program")
            options = (_NETWORK_OPTIONS if network else _CPU_OPTIONS) if on_cpu() else None
            return jax.jit(run, donate_argnums=0, compiler_options=options), buffers, results

        run, buffers, results = _programs.get((call, *static.items(), setting, *kinds), trace)
        outputs, spent = run(list(map(recycling.take, buffers)), *arrays)
        # A thread that took a buffer which is still being filled would wait for this program.
        recycling.give(*(each.block_until_ready() for each in spent))
        return results.unflatten(outputs)

    return call


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundle[Tree]:
    """A pytree of small 32-bit arrays as one array, since a call pays for each argument."""

    values: np.ndarray
    structure: Any = dataclasses.field(metadata={"static": True})
    kinds: tuple[tuple[tuple[int, ...], str], ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(tree: Tree) -> "Bundle[Tree]":
        """Bundles arrays on the host."""
        arrays, structure = jax.tree.flatten(tree)
        values = np.concatenate([each.view(np.int32) for each in arrays], axis=None)
        return Bundle(values, structure, tuple((each.shape, each.dtype.name) for each in arrays))

    def opened(self) -> Tree:
        """Returns the pytree inside a program."""
        sizes = (math.prod(shape) for shape, _ in self.kinds)
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        arrays = [
            self.values[a:b].view(dtype).reshape(shape)
            for (a, b), (shape, dtype) in zip(ends, self.kinds, strict=True)
        ]
        return jax.tree.unflatten(self.structure, jax.lax.optimization_barrier(arrays))
