"""The loop of greedy suppression."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax

from dpmjax._kernels.arrays import Array, settled
from dpmjax._kernels.loops import chunk_size, for_each_chunk, put, while_loop
from dpmjax._kernels.queues import Queue
from dpmjax._runtime.devices import dense

_BOXES_PER_CHUNK = 128


def keep_greedily(
    boxes: jax.Array, alive: jax.Array, covers: Callable[[jax.Array, jax.Array], Array]
) -> jax.Array:
    """Keeps [n] each of `boxes` [n, 4], in order, that is `alive` and that no kept one `covers`."""

    def choose(rows: jax.Array, alive: jax.Array) -> jax.Array:
        def keep_first(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            alive, chosen = state
            best = jnp.arange(len(rows)) == jnp.argmax(alive)
            return alive & ~best & ~covers(rows[jnp.argmax(alive)], rows), chosen | best

        return while_loop(lambda state: state[0].any(), keep_first, (alive, alive & False))[1]

    if dense():
        return choose(boxes, alive)
    count, size = len(boxes), chunk_size(len(boxes), _BOXES_PER_CHUNK)
    boxes, alive = jnp.pad(boxes, [(0, size), (0, 0)]), jnp.pad(alive, (0, size))

    def step(first: jax.Array, state: tuple[Queue, jax.Array]) -> tuple[Queue, jax.Array]:
        kept, verdicts = state
        rows, live = (lax.dynamic_slice_in_dim(each, first, size) for each in (boxes, alive))
        # With the coordinates as the first axis in memory, each comparison fills vector registers.
        rows = settled(rows.T).T

        def against_kept(earlier: jax.Array, used: jax.Array, live: jax.Array) -> jax.Array:
            hits = (covers(earlier[k], rows) & used[k] for k in range(len(used)))
            return live & ~reduce(jnp.logical_or, hits)

        chosen = choose(rows, kept.fold(against_kept, live, 8))
        return kept.extended(rows, chosen), put(verdicts, chosen, first)

    end = jnp.max(jnp.where(alive, jnp.arange(len(alive)) + 1, 0))
    start = Queue.empty(boxes, count), jnp.zeros(len(alive), bool)
    return for_each_chunk(end, count, size, step, start)[1][:count]
