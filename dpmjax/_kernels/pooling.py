"""Maxima of values less costs, over short axes. Independent problems are the last axis."""

from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp

from dpmjax._kernels.arrays import Array, ceil_div, settled, take, total
from dpmjax._kernels.loops import repeat
from dpmjax._kernels.maps import TILE, Map, slot_terms
from dpmjax._runtime.devices import dense

NARROW_REACH = 4
BLOCK = 2 * NARROW_REACH + 1  # The places each way that a part is sought in at once.


def transposed(array: Array, *axes: int) -> jax.Array:
    """Returns a copy with its axes in a new order."""
    return settled(jnp.transpose(array, axes or None))


def maximum(values: jax.Array) -> jax.Array:
    """Returns the maximum over the first axis."""
    return values.max(axis=0) if dense() else settled(reduce(jnp.maximum, settled(values)))


def first_maximum(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the maximum over the first axis, and the first index that has it."""
    if dense():
        return values.max(axis=0), values.argmax(axis=0)
    rows = list(settled(values))
    best = reduce(jnp.maximum, rows)
    index = jnp.full(best.shape, len(rows) - 1)
    for position in reversed(range(len(rows) - 1)):
        index = jnp.where(rows[position] == best, position, index)
    return best, settled(index)


def first_maximum_2d(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the maximum [n] of [rows, columns, n], and the first (row, column) that has it."""
    by_row, columns = first_maximum(values.swapaxes(0, 1))
    best, row = first_maximum(by_row)
    return settled((best, jnp.stack([row, jnp.take_along_axis(columns, row[None], 0)[0]], axis=1)))


def max_plus(values: jax.Array, costs: Sequence[Array], axis: int) -> jax.Array:
    """Returns the best over k of `values` at index k of an axis, less `costs[k]`."""
    rows = jnp.split(settled(values), len(costs), axis)
    return reduce(jnp.maximum, (row - cost for row, cost in zip(rows, costs, strict=True)))


def halved_windows(values: jax.Array, side: int) -> jax.Array:
    """Cuts [k, rows, columns, n] to squares at every second place: [k, side, side, the rest]."""
    span = values.shape[1] - side + 1
    rows = jnp.stack([values[:, y : y + span : 2] for y in range(side)], axis=1)
    squares = jnp.stack([rows[:, :, :, x : x + span : 2] for x in range(side)], axis=2)
    return settled(squares.reshape(len(values), side, side, -1))


def less_costs(values: jax.Array, down: jax.Array, across: jax.Array) -> jax.Array:
    """Takes a cost for each row [rows, n] and each column [columns, n] off [rows, columns, n]."""
    down, across = settled((down, across))
    return values - across - down[:, None]


def enclosing(
    values: jax.Array, least: jax.Array, ends: tuple[jax.Array, jax.Array], box: tuple[Array, Array]
) -> tuple[jax.Array, jax.Array]:
    """Widens a box to hold the rows and columns of `values` [side, side, n] that reach `least` [n].

    Args:
        values: The values.
        least: What they must reach.
        ends: The first and last place [2, side, n] of each row and column.
        box: Its first and last place [2, n].
    """
    values, least = settled((values, least))
    tops = jnp.stack([reduce(jnp.maximum, each) for each in (values.swapaxes(0, 1), values)])
    kept, first, last = (each.swapaxes(0, 1) for each in (settled(tops) >= least, *ends))
    low = reduce(jnp.minimum, jnp.where(kept, first, box[0]), jnp.asarray(box[0]))
    return settled((low, reduce(jnp.maximum, jnp.where(kept, last, box[1]), jnp.asarray(box[1]))))


def sliding_best(
    scores: Map,
    level: jax.Array,
    places: Sequence[jax.Array],
    valid: Sequence[jax.Array],
    costs: Sequence[jax.Array],
) -> jax.Array:
    """Pools a map at every second place, first along rows and then along columns.

    Args:
        scores: The map.
        level: [n] the level of each tile of results.
        places: For y and for x, [n, 14 + taps] the places under the tile.
        valid: For both, [n, 14 + taps] which of them count.
        costs: For both, [taps, filters] the cost of each tap.

    Returns:
        [n, 8, 8, filters].
    """
    values = scores.values.reshape(-1, scores.values.shape[-1])
    down, across = slot_terms(scores.tiles, TILE, level[:, None], *places)
    barred = [jnp.where(each, 0, jnp.inf).astype(jnp.float32) for each in valid]
    down, across, costs, barred = settled((down, across, costs, barred))
    taps = [slice(tap, tap + 2 * TILE - 1, 2) for tap in range(len(costs[0]))]
    by_row = reduce(jnp.maximum, (
        take(values, down[..., None] + across[:, None, tap])
        - (cost + barred[1][:, None, tap, None])
        for tap, cost in zip(taps, costs[1], strict=True)
    ))  # fmt: skip
    by_row = jax.lax.optimization_barrier(by_row - barred[0][..., None, None])
    by_tap = (by_row[:, tap] - cost for tap, cost in zip(taps, costs[0], strict=True))
    return reduce(jnp.maximum, by_tap)


def over_blocks[State](
    extents: Array, side: int, wide: bool, step: Callable[[jax.Array, State], State], state: State
) -> State:
    """Folds `step(shift [2], state)` over squares, row by row, that cover `extents` [..., 2].

    Unless the extents are `wide`, one square covers them and there is no loop.
    """
    if not wide:
        return step(jnp.zeros(2, int), state)
    rows, columns = ceil_div(jnp.maximum(extents.reshape(-1, 2).max(axis=0), 0), side)

    def one(block: jax.Array, state: State) -> State:
        return step(side * jnp.stack(jnp.divmod(block, columns)), state)

    return repeat(rows * columns, one, state)


def cell_means(image: jax.Array, size: int) -> jax.Array:
    """Returns each colour's mean [3, rows, columns] in the cells of `image` [height, width, 3]."""
    colours = image.transpose(2, 0, 1)
    by_row = settled(total(colours[:, y::size] for y in range(size)))
    return settled(total(by_row[..., x::size] for x in range(size)) / size**2)
