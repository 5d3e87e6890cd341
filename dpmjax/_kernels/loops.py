"""The loop driver: work whose amount is data, in chunks whose shape is static.

A CPU takes small chunks that stay in its cache, as many as the data needs. An accelerator takes all
that there is room for in one pass, and masks what is not in use.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dpmjax._kernels.arrays import Array, ceil_div, compact, settled
from dpmjax._runtime.devices import chosen_kernels, dense, use_kernels


def on_any_device[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls a function with the kernels of whichever device a caller's program is compiled for."""

    def dense_body(*arguments: Any) -> Result:
        with use_kernels("dense"):
            return varying(function(*arguments))

    # In step with the others of a batch, a CPU's loops would copy all their buffers at every turn.
    @jax.custom_batching.sequential_vmap
    def cpu_body(*arguments: Any) -> Result:
        with use_kernels("cpu"):
            return varying(function(*arguments))

    if not any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(arguments)):
        return function(*arguments)
    if kernels := chosen_kernels():
        return (dense_body if kernels == "dense" else cpu_body)(*arguments)
    return lax.platform_dependent(*arguments, cpu=cpu_body, default=dense_body)


def while_loop[State](
    unfinished: Callable[[State], Array], step: Callable[[State], State], state: State
) -> State:
    """Is `lax.while_loop`. Under `shard_map`, the state may start equal on all devices."""
    return lax.while_loop(unfinished, lambda state: varying(step(state)), varying(state))


def varying[Tree](tree: Tree) -> Tree:
    """Marks arrays as differing between the devices of any enclosing `shard_map`."""
    axes = jax.sharding.get_abstract_mesh().manual_axes

    def mark(array: Array) -> Array:
        missing = tuple(axis for axis in axes if axis not in jax.typeof(array).mat.varying)
        return lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(mark, tree) if axes else tree


def repeat[State](
    count: Array, step: Callable[[Any, State], State], state: State, most: int | None = None
) -> State:
    """Folds `step(number, state)` `count` times. A dense body may go on up to `most`."""
    if most is not None and (dense() or most == 1):
        for number in range(most):
            state = step(number, state)
        return state
    return while_loop(
        lambda carried: carried[0] < count,
        lambda carried: (carried[0] + 1, step(*carried)),
        (jnp.zeros((), int), state),
    )[1]


def only_if[State](condition: jax.Array, step: Callable[[State], State], state: State) -> State:
    """Skips a step that would change nothing. Unlike `lax.cond`, it updates the state in place."""
    if dense():
        return step(state)
    return repeat(condition.astype(int), lambda _, state: step(state), state)


def chunk_size(capacity: int, cpu: int, most: int | None = None) -> int:
    """Returns how many of `capacity` jobs one step takes: `cpu`, or if dense, up to `most`."""
    return min(capacity, most or capacity) if dense() else cpu


def for_each_chunk[State](
    count: Array, capacity: int, size: int, step: Callable[[Any, State], State], state: State
) -> State:
    """Folds `step(first job, state)` over chunks of `count` jobs. The last may run past them."""
    if dense() and size >= capacity:
        return step(0, state)
    return repeat(ceil_div(count, size), lambda chunk, state: step(chunk * size, state), state)


def jobs_done(count: Array, capacity: int, size: int) -> jax.Array:
    """Returns how many jobs `for_each_chunk` runs, padding included."""
    return jnp.asarray(capacity if dense() and size >= capacity else ceil_div(count, size) * size)


def scratch(shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
    """Returns a large array to be filled. `compiled` gives a CPU used memory for it."""
    return jnp.zeros(shape, dtype) if dense() else lax.empty(shape, dtype)


def tabulate[Rows](
    function: Callable[[jax.Array], Rows], count: Array, capacity: int, cpu: int, blank: Rows
) -> Rows:
    """Returns `function(numbers [n])` of the first `count` jobs, in at least `capacity` rows.

    `blank` gives the shape and dtype of one job's row. Rows past `count` hold anything.
    """
    if dense():
        return function(jnp.arange(capacity))

    def step(first: jax.Array, table: Rows) -> Rows:
        rows = settled(function(first + jnp.arange(cpu)))
        return jax.tree.map(lambda old, new: put(old, new, first), table, rows)

    length = ceil_div(capacity, cpu) * cpu
    table = jax.tree.map(lambda row: scratch((length, *row.shape), row.dtype), blank)
    return for_each_chunk(count, capacity, cpu, step, table)


def map_rows[Rows](
    function: Callable[[jax.Array], Rows], rows: jax.Array, count: Array, cpu: int
) -> Rows:
    """Applies a function of rows [n, ...] to the first `count` and the last. Others are junk."""
    if dense() or len(rows) <= cpu:
        return function(rows)

    def step(first: jax.Array, done: Rows) -> Rows:
        new = function(lax.dynamic_slice_in_dim(rows, first, cpu))
        return jax.tree.map(lambda old, new: put(old, new, first), done, new)

    last = jax.tree.map(lambda row: row.repeat(len(rows), axis=0), function(rows[-1:]))
    return for_each_chunk(count, len(rows), cpu, step, last)


def update_where[Rows](
    alive: jax.Array,
    function: Callable[[jax.Array], Rows],
    rows: Rows,
    cpu: int,
    most: int | None = None,
) -> tuple[Rows, jax.Array]:
    """Replaces the `rows` [slots, ...] that are `alive` [slots] by `function(slots [n])`.

    A CPU compacts the living, so that the others cost nothing. Also returns how many slots ran.
    """
    capacity = len(alive)
    size = chunk_size(capacity, cpu, most)
    if dense() and size == capacity:
        new = function(jnp.arange(capacity))
        masked = jax.tree.map(lambda a, b: jnp.where(alive, a.T, b.T).T, new, rows)
        return masked, jnp.asarray(capacity)
    living, count = compact(alive, size)

    def step(first: jax.Array, rows: Rows) -> Rows:
        slots = lax.dynamic_slice_in_dim(living, first, size)
        new = settled(function(settled(jnp.minimum(slots, capacity - 1))))
        return jax.tree.map(lambda a, b: a.at[slots].set(b, mode="drop"), rows, new)

    return for_each_chunk(count, capacity, size, step, rows), jobs_done(count, capacity, size)


def put(table: jax.Array, rows: jax.Array, first: Array | int) -> jax.Array:
    """Overwrites consecutive rows."""
    return lax.dynamic_update_slice_in_dim(table, rows, first, 0, allow_negative_indices=False)
