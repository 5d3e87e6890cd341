"""Used device buffers. Faulting in the pages of a new one costs a CPU as much as filling it.

Kernels ask for large arrays with `lax.empty`. `hoisted` turns those into arguments, which the
program overwrites in place and returns, so that no pure function need know of them.
"""

import collections
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from dpmjax._runtime.devices import current_device, dense

_KEPT_BYTES = 256 * 2**20
_IN_PLACE = ("reshape", "scatter", "dynamic_update_slice")
_spares: collections.deque[jax.Array] = collections.deque()
_lock = threading.Lock()


def hoisted(function: Callable, *arrays: Any) -> tuple[Callable, list[jax.ShapeDtypeStruct]]:
    """Traces a function from arrays to a list of them.

    Returns:
        One from (buffers, *arrays) to its results and the buffers that are not among those; and
        what buffers it takes. Each has the shape that it ends in, so a result can be given back.
    """
    traced = jax.make_jaxpr(function)(*arrays)
    old, count = traced.jaxpr, len(traced.out_avals)
    empties = (each.outvars[0] for each in old.eqns if each.primitive.name == "empty")
    starts = {id(_last_version(old.eqns, each)): each for each in empties}
    made = [each for equation in old.eqns for each in equation.outvars if id(each) in starts]
    outputs = [*old.outvars, *(each for each in made if id(each) not in map(id, old.outvars))]
    # JAX pairs donated arguments with results of the same shape in their order.
    ends: list[Any] = list({id(each): each for each in outputs if id(each) in starts}.values())
    new = old.replace(
        invars=[*(starts[id(each)] for each in ends), *old.invars],
        outvars=outputs,
        eqns=[each for each in old.eqns if each.primitive.name != "empty"],
        debug_info=old.debug_info.with_unknown_names(),
    )

    def run(buffers: list[jax.Array], *arrays: Any) -> tuple[list, list]:
        buffers = [each.reshape(a.aval.shape) for each, a in zip(buffers, new.invars, strict=False)]
        results = core.jaxpr_as_fun(core.ClosedJaxpr(new, traced.consts))(*buffers, *arrays)
        return results[:count], results[count:]

    return run, [jax.ShapeDtypeStruct(each.aval.shape, each.aval.dtype) for each in ends]


def _last_version(equations: list, buffer: Any) -> Any:
    """Follows an array through the loops and writes that fill it."""
    for each in equations:
        if each.primitive.name in ("while", "optimization_barrier"):
            pairs = zip(each.invars[-len(each.outvars) :], each.outvars, strict=True)
            buffer = next((after for before, after in pairs if before is buffer), buffer)
        elif each.primitive.name in _IN_PLACE and each.invars[0] is buffer:
            buffer = each.outvars[0]
    return buffer


def take(like: Any) -> jax.Array:
    """Returns a used array of some shape and dtype on this thread's device, or else a new one."""
    device = current_device()
    with _lock:
        for age, spare in enumerate(_spares):
            if (spare.shape, spare.dtype, spare.device) == (like.shape, like.dtype, device):
                del _spares[age]
                return spare
    # Naming the device commits it there, as used ones are. Else each program compiles twice.
    return jax.device_put(np.zeros(like.shape, like.dtype), device, may_alias=False)


def give(*arrays: jax.Array) -> None:
    """Keeps arrays that nothing will read again. Only the CPU's kernels ever ask for any."""
    with _lock:
        _spares.extendleft(() if dense() else arrays)


def trim() -> None:
    """Frees those that have waited longest, down to a bounded total."""
    with _lock:
        while sum(each.nbytes for each in _spares) > _KEPT_BYTES * jax.local_device_count():
            _spares.pop()
