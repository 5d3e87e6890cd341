"""Lists of records whose length is data, in preallocated arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dpmjax.chunks import compact, for_each_chunk, take


class Queue[Rows: Any](NamedTuple):
    """The first `count` rows of a pytree of arrays [capacity, ...].

    The capacity must exceed the count by a chunk. Whoever makes a queue sizes it for the worst
    case, so that nothing is ever dropped.
    """

    rows: Rows
    count: jax.Array  # type: ignore[assignment]

    def cleared(self) -> "Queue[Rows]":
        """Returns an empty queue in the same memory."""
        return Queue(self.rows, jnp.zeros_like(self.count))

    def chunk(self, first: jax.Array, size: int) -> tuple[Rows, jax.Array]:
        """Returns `size` rows from `first`, and which of them [size] are in the queue."""
        rows = jax.tree.map(lambda column: lax.dynamic_slice_in_dim(column, first, size), self.rows)
        return lax.optimization_barrier((rows, first + jnp.arange(size) < self.count))

    def extended(self, rows: Rows, keep: jax.Array) -> "Queue[Rows]":
        """Appends the `rows` [n, ...] where `keep` [n] holds."""
        rows, keep = lax.optimization_barrier((rows, keep))
        kept, added = compact(keep, 0)
        kept = lax.optimization_barrier(jnp.minimum(kept, len(keep) - 1))

        def append(column: jax.Array, new: jax.Array) -> jax.Array:
            new = lax.optimization_barrier(take(new, kept).astype(column.dtype))
            return lax.dynamic_update_slice_in_dim(column, new, self.count, 0)

        return Queue(jax.tree.map(append, self.rows, rows), self.count + added)

    def fold[State](
        self, size: int, step: Callable[[Rows, jax.Array, State], State], state: State
    ) -> State:
        """Folds `step(rows, live, state)` over chunks of `size` rows."""
        return for_each_chunk(
            0, self.count, size, lambda first, state: step(*self.chunk(first, size), state), state
        )

    def sift(
        self, size: int, step: Callable[[Rows, jax.Array], tuple[Rows, jax.Array]]
    ) -> "Queue[Rows]":
        """Replaces each chunk, in place, by the rows to keep of `step(rows, live)`."""

        def one(first: jax.Array, kept: Queue[Rows]) -> Queue[Rows]:
            rows, live = Queue(kept.rows, self.count).chunk(first, size)
            rows, keep = step(rows, live)
            return kept.extended(rows, keep & live)

        return for_each_chunk(0, self.count, size, one, self.cleared())


def empty_queue[Rows: Any](rows: Rows) -> Queue[Rows]:
    """Returns an empty queue whose memory is `rows`."""
    return Queue(rows, jnp.zeros((), int))
