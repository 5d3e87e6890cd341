"""Lists of records whose length is data, in preallocated arrays."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dpmjax._kernels.arrays import Array, ceil_div, compact, settled, take
from dpmjax._kernels.loops import chunk_size, for_each_chunk, jobs_done, put
from dpmjax._runtime.devices import dense

_CPU_ROWS = 32
_DENSE_ROWS = 4096
_LONGEST_CHUNK = 512  # A CPU writes whole chunks, so a queue has room to spare for one.
_LONGEST_APPEND = 1024
_GROUP = 16


class Queue[Rows: Any](NamedTuple):
    """The first `count` rows of a pytree of arrays [capacity, ...].

    Whoever makes a queue gives it room for the worst case, so that nothing is ever dropped.
    """

    rows: Rows
    count: jax.Array  # type: ignore[assignment]

    @staticmethod
    def empty(like: Rows, room: int) -> "Queue[Rows]":
        """Returns room for rows that are shaped as those of `like` [n, ...]."""
        length = _length(room)
        rows = jax.tree.map(lambda row: jnp.zeros((length, *row.shape[1:]), row.dtype), like)
        return Queue(rows, jnp.zeros((), int))

    @staticmethod
    def of(rows: Rows, count: Array) -> "Queue[Rows]":
        """Returns a queue of the first `count` of some rows."""

        def padded(column: Array) -> jax.Array:
            spare = (0, _length(len(column)) - len(column))
            return jnp.pad(column, [spare] + [(0, 0)] * (column.ndim - 1))

        return Queue(jax.tree.map(padded, rows), jnp.asarray(count, int))

    @property
    def capacity(self) -> int:
        """The length of its arrays."""
        return len(jax.tree.leaves(self.rows)[0])

    def cleared(self) -> "Queue[Rows]":
        """Returns an empty queue in the same memory."""
        return Queue(self.rows, jnp.zeros_like(self.count))

    def extended(self, rows: Rows, keep: jax.Array) -> "Queue[Rows]":
        """Appends the `rows` [n, ...] where `keep` [n] holds."""
        if dense():
            slots = jnp.where(keep, self.count + jnp.cumsum(keep) - 1, self.capacity)
            rows = jax.tree.map(
                lambda old, new: old.at[slots].set(new, mode="drop"), self.rows, rows
            )
            return Queue(rows, self.count + keep.sum())
        rows, keep = settled((rows, keep))
        kept, added = compact(keep, 0)
        kept = settled(jnp.minimum(kept, len(keep) - 1))

        def append(old: jax.Array, new: jax.Array) -> jax.Array:
            return put(old, settled(take(new, kept).astype(old.dtype)), self.count)

        return Queue(jax.tree.map(append, self.rows, rows), self.count + added)

    def fold[State](
        self, step: Callable[[Rows, jax.Array, State], State], state: State, cpu: int = _CPU_ROWS
    ) -> State:
        """Folds `step(rows, live, state)` over chunks. `live` [n] says which rows are in use."""
        size = chunk_size(self.capacity, cpu, _DENSE_ROWS)

        def one(first: jax.Array, state: State) -> State:
            return step(*self._chunk(first, size), state)

        return for_each_chunk(self.count, self.capacity, size, one, state)

    def sift(
        self, step: Callable[[Rows, jax.Array], tuple[Rows, jax.Array]], cpu: int = _CPU_ROWS
    ) -> "Queue[Rows]":
        """Replaces each chunk, in place, by the rows to keep of `step(rows, live)`."""
        return self.sift_with(lambda rows, live, _: (*step(rows, live), None), None, cpu)[0]

    def sift_with[State](
        self, step: Callable[[Rows, jax.Array, State], tuple], state: State, cpu: int = _CPU_ROWS
    ) -> tuple["Queue[Rows]", State]:
        """Is `sift` with a step that also takes and returns a state."""
        size = chunk_size(self.capacity, cpu, _DENSE_ROWS)

        def one(first: jax.Array, carried: tuple[Queue[Rows], State]) -> tuple[Queue[Rows], State]:
            rows, live = Queue(carried[0].rows, self.count)._chunk(first, size)
            rows, keep, state = step(rows, live, carried[1])
            return carried[0].extended(rows, keep & live), state

        return for_each_chunk(self.count, self.capacity, size, one, (self.cleared(), state))

    def visited(self, cpu: int = _CPU_ROWS) -> jax.Array:
        """Returns how many rows one pass takes, padding included."""
        return jobs_done(self.count, self.capacity, chunk_size(self.capacity, cpu, _DENSE_ROWS))

    def _chunk(self, first: jax.Array, size: int) -> tuple[Rows, jax.Array]:
        rows = jax.tree.map(lambda column: lax.dynamic_slice_in_dim(column, first, size), self.rows)
        return settled((rows, first + jnp.arange(size) < self.count))


def listed(mask: jax.Array) -> Queue[jax.Array]:
    """Returns the flat indices at which `mask` holds, ascending."""
    mask = mask.reshape(-1)
    indices = Queue.empty(jnp.zeros(1, int), len(mask))
    if dense():
        return indices.extended(jnp.arange(len(mask)), mask)
    # Few hold, so look only into the groups that have one.
    groups = settled(jnp.pad(mask, (0, -len(mask) % _GROUP))).reshape(-1, _GROUP)
    occupied = Queue(*compact(reduce(jnp.logical_or, groups.T), _GROUP))

    def add(group: jax.Array, live: jax.Array, indices: Queue) -> Queue:
        group = jnp.where(live, group, 0)
        members = group[:, None] * _GROUP + jnp.arange(_GROUP)
        return indices.extended(members.ravel(), (take(groups, group) & live[:, None]).ravel())

    return occupied.fold(add, indices, _GROUP)


def shortlist(scores: jax.Array, least: Array, room: int | None) -> tuple[Queue, jax.Array]:
    """Lists the best of `scores` [n] above `least`, and returns the best that had no room []."""
    if room is None or room >= len(scores):
        return listed(scores > least), jnp.array(-jnp.inf, jnp.float32)
    best, indices = lax.top_k(scores, room + 1)
    queue = Queue.of(indices[:room], jnp.sum(best[:room] > least))
    return queue, jnp.where(best[room] > least, best[room], -jnp.inf)


def _length(room: int) -> int:
    if dense():
        return room if room <= _DENSE_ROWS else ceil_div(room, _DENSE_ROWS) * _DENSE_ROWS
    return room + min(max(room, _LONGEST_CHUNK), _LONGEST_APPEND)
