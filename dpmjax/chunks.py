"""Work whose amount is data, done in chunks whose shape is static.

Pyramid levels differ in size, and so do the sets of hypotheses that survive pruning. Each is
flattened into a list of equal jobs, and a loop takes a chunk of them at a time. The loop's length
is a value, so one compiled program serves all sizes and its cost follows the real work.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array = jax.Array | np.ndarray


def ceil_div[Number: Any](dividend: Number, divisor: int) -> Number:
    """Divides and rounds up."""
    return -(-dividend // divisor)


class Tiling(NamedTuple):
    """Numbers the tiles of several grids: grid after grid, each column by column.

    Attributes:
        first: [grids] the number of each grid's first tile, ascending. Gaps are allowed.
        shape: [grids, 2] each grid's rows and columns of tiles.
    """

    first: Array
    shape: Array

    def locate(self, tiles: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the grid [n], (row, column) [n, 2] and existence [n] of numbered tiles [n]."""
        grid = jnp.sum(tiles[:, None] >= self.first[1:], axis=1)
        rows, columns = jnp.asarray(self.shape)[grid].T
        rank = tiles - jnp.asarray(self.first)[grid]
        column = lax.div(rank, jnp.maximum(rows, 1).astype(rank.dtype))
        return grid, jnp.stack([rank - column * rows, column], axis=1), rank < rows * columns


def for_each_chunk[State](
    start: Array | int,
    stop: Array | int,
    size: int,
    step: Callable[[jax.Array, State], State],
    state: State,
) -> State:
    """Folds `step(first_job, state)` over chunks of `size` jobs. The last may run past `stop`."""
    return lax.fori_loop(
        0,
        ceil_div(stop - start, size),
        lambda chunk, state: step(start + chunk * size, state),
        state,
    )


def only_if[State](condition: jax.Array, step: Callable[[State], State], state: State) -> State:
    """Applies `step` if the condition holds. Unlike `lax.cond`, it updates the state in place."""
    return lax.fori_loop(0, condition.astype(int), lambda _, state: step(state), state)


def compact(mask: jax.Array, slack: int) -> tuple[jax.Array, jax.Array]:
    """Returns the indices where `mask` [n] holds, then out-of-range ones [n + slack]; the count."""
    size = len(mask)
    rank = jnp.cumsum(mask)
    indices = jnp.full(size + slack, size)
    slots = jnp.where(mask, rank - 1, len(indices))
    return indices.at[slots].set(jnp.arange(size), mode="drop"), rank[-1]


def read_runs(flat: jax.Array, starts: jax.Array, length: int) -> jax.Array:
    """Returns `flat[start : start + length]` for each of `starts` [...], as [..., length]."""
    dimensions = lax.GatherDimensionNumbers((starts.ndim,), (), (0,))
    return lax.gather(flat, starts[..., None], dimensions, (length,), mode="promise_in_bounds")


def take(table: Array, indices: Array) -> jax.Array:
    """Is `table[indices]` for indices known to be in range, which XLA fuses and vectorises."""
    return jnp.asarray(table).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def interleaved_sum(terms: Sequence[Array]) -> jax.Array:
    """Adds arrays in four independent chains, so that additions do not wait for one another."""
    chains = (reduce(jnp.add, terms[first::4]) for first in range(len(terms[:4])))
    return jnp.asarray(reduce(jnp.add, chains))
