"""A pyramid whose levels are all pooled from one feature map.

A level divides the photo into some rows and some columns of cells, each the mean of the map under
it. Rows and columns vary apart, so one root meets objects of every aspect ratio. The level of r
rows and c columns has the number 1000 r + c, and the one an octave finer has twice that number.
"""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.arrays import FILTER_PRECISION, Array, namespace
from dpmjax._kernels.loops import put, scratch
from dpmjax.errors import InputError
from dpmjax.features.networks.network import SHAPE_CHANNELS
from dpmjax.features.plan import Levels, Shape

POOLED_LEVELS = 2  # In an octave, by default.
ROW = 1000  # What a row adds to a level's number.
FINEST_ROOT_CELL = 0.65  # In cells of the map. Under that, a root would see nothing new.
_SMALLEST_TABLE = 128
_SMALLEST_CAPACITY, _MOST_CELLS = 3 * 2**13, 3 * 2**20
_USUAL_OCTAVES = 1.4  # A root's cell on an object of middling size, from the map's.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PooledPlan:
    """The rows of all levels, crossed with the columns of all. Each level is a rectangle of that.

    Attributes:
        down: [rows, the map's rows] what each row takes from the map.
        across: [columns, the map's columns] the same.
        heights: [rows] each row's height, in octaves from a cell of the map.
        widths: [columns] the same.
        levels: The table of levels.
        capacity: The cells that the pyramid has room for.
    """

    down: Array
    across: Array
    heights: Array
    widths: Array
    levels: Levels
    capacity: int = dataclasses.field(metadata={"static": True})

    @property
    def grid(self) -> Shape:
        """The rows and columns of the map."""
        return self.down.shape[-1], self.across.shape[-1]


def divisions(per_octave: int, least: int, most: float) -> list[int]:
    """Returns how many cells a side is divided into: at 2 an octave, 3, 4, 6, 8, 12 and so on."""
    # Those with few significant bits, so that every one's double is among them.
    counts = range(least, min(int(most), ROW // 2 - 1) + 1)
    return [count for count in counts if count // (count & -count) < 2 * per_octave]


def all_levels(grid: Shape, per_octave: int) -> list[int]:
    """Returns the numbers of all levels that a root, or the parts an octave finer, can need."""
    rows, columns = (divisions(per_octave, 3, 2 * side / FINEST_ROOT_CELL) for side in grid)
    return [ROW * row + column for row in rows for column in columns]


def plan_pooled(
    photo_shape: Shape, grid: Shape, numbers: Collection[int], per_octave: int
) -> PooledPlan:
    """Plans the levels of some numbers, for a photo whose map has a `grid`."""
    numbers = sorted(numbers, reverse=True)
    counts = np.stack(np.divmod(numbers, ROW), axis=1)
    # All coarser rows and columns cost little, and with them few shapes are compiled.
    rows, columns = (sorted({*divisions(per_octave, 2, own.max()), *own}) for own in counts.T)
    if (cells := sum(rows) * sum(columns) + 1) > _MOST_CELLS:
        raise InputError("a network's pyramid would be too large: lower levels_per_octave")
    capacity = _SMALLEST_CAPACITY << ((cells - 1) // _SMALLEST_CAPACITY).bit_length()
    entries = max(_SMALLEST_TABLE, 1 << (len(numbers) - 1).bit_length())

    def table(values: object, dtype: type = np.int32) -> np.ndarray:
        array: np.ndarray = np.asarray(values, dtype)
        return np.concatenate([array, np.zeros((entries - len(array), *array.shape[1:]), dtype)])

    def along(each: list[int], own: np.ndarray, side: int) -> tuple[np.ndarray, ...]:
        sizes = side / np.repeat(each, each).astype(np.float32)
        starts = np.concatenate([np.arange(count, dtype=np.float32) for count in each]) * sizes
        first = (np.cumsum(each) - each)[np.searchsorted(each, own)]
        return np.asarray(shares(starts, sizes, side)), np.log2(sizes), first

    (down, heights, top), (across, widths, left) = map(along, (rows, columns), counts.T, grid)
    entry = {number: index for index, number in enumerate(numbers)}
    levels = Levels(
        number=table(numbers),
        grid=table(counts),
        cell_size=table(photo_shape[0] / counts[:, 0], np.float32),
        cell_width=table(photo_shape[1] / counts[:, 1], np.float32),
        finer=table([entry.get(2 * number, -1) + 1 for number in numbers]) - 1,
        first=table(top * len(across) + left),
        stride=table([len(across)] * len(numbers)),
        origin=table(0 * counts),
        ring=np.zeros((), np.int32),
    )
    return PooledPlan(down, across, heights, widths, levels, capacity)


def pooled_cells(feature_map: Array, plan: PooledPlan) -> jax.Array:
    """Returns the cells [capacity, channels] of a plan, given a map [rows, columns, channels]."""
    channels = feature_map.shape[-1]
    columns = jnp.einsum("Xx,yxc->yXc", plan.across, feature_map, precision=FILTER_PRECISION)
    cells = jnp.einsum("Yy,yXc->YXc", plan.down, columns, precision=FILTER_PRECISION)
    cells = jnp.asarray(with_shapes(cells, plan.heights[:, None], plan.widths))
    buffer = put(scratch((plan.capacity, channels)), cells.reshape(-1, channels), 0)
    return put(buffer, jnp.zeros((1, channels), jnp.float32), plan.capacity - 1)


def with_shapes(cells: Array, heights: Array, widths: Array) -> Array:
    """Tells pooled cells [..., channels] their heights and widths [...], in octaves.

    Small cells are noisier than large ones, and far more. With these channels a filter learns a
    bias for each size and aspect ratio.
    """
    size, aspect = (heights + widths) / 2 - _USUAL_OCTAVES, widths - heights
    slots = np.eye(cells.shape[-1], dtype=np.float32)[-SHAPE_CHANNELS:]
    terms = size / 3, size**2 / 6, aspect / 3, aspect**2 / 6
    told = sum(term[..., None] * slot for term, slot in zip(terms, slots, strict=True))
    return (
        cells + told * cells[..., -SHAPE_CHANNELS - 1, None]
    )  # That one is zero outside the photo.


def shares(starts: Array, sizes: Array, length: int) -> Array:
    """Returns what intervals [...] take [..., length] from each cell along a side of the map.

    One that is shorter than a cell interpolates. The part of one that lies outside counts as zero.
    """
    xp, cells = namespace(starts, sizes), np.arange(length, dtype=np.float32)
    middle, reach = (starts + sizes / 2)[..., None], xp.maximum(sizes, 1)[..., None] / 2
    overlaps = (xp.minimum(middle + reach, cells + 1) - xp.maximum(middle - reach, cells)).clip(0)
    inside = (xp.minimum(starts + sizes, length) - xp.maximum(starts, 0)).clip(0) / sizes
    return overlaps * (inside / xp.maximum(overlaps.sum(axis=-1), 1e-6))[..., None]


def box_shares(
    boxes: Array,
    photo_shape: Array | tuple[int, ...],
    grid: tuple[int, ...],
    shape: Shape,
    border: int,
) -> tuple[Array, Array]:
    """Lays windows of `shape` cells on boxes [n, 4], with a `border` of cells outside each.

    Returns:
        The `shares` of their rows [n, rows, the map's rows], and those of their columns.
    """

    def along(axis: int) -> Array:
        low, high = (
            boxes[:, side - axis, None] * grid[axis] / photo_shape[axis] for side in (1, 3)
        )
        size = (high - low).clip(1e-3) / (shape[axis] - 2 * border)
        steps = np.arange(-border, shape[axis] - border, dtype=np.float32)
        return shares(low + size * steps, size, grid[axis])

    return along(0), along(1)


def box_windows(
    feature_map: np.ndarray,
    boxes: np.ndarray,
    photo_shape: tuple[int, ...],
    shape: Shape,
    border: int,
) -> np.ndarray:
    """Returns the cells [n, rows, columns, channels] of the windows of `box_shares`."""
    down, across = box_shares(
        boxes.astype(np.float32), photo_shape, feature_map.shape, shape, border
    )
    rows = np.tensordot(down, feature_map, 1)
    return np.asarray(across[:, None] @ rows)
