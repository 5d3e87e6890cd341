"""Computes the cells of levels of any shape with one program.

Each level is cut into vertical strips of equal width, and all strips are stacked into one tall
ribbon. A strip has some further rows, its halo, and the cells that straddle two strips are dropped.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.arrays import read_runs, settled, take
from dpmjax._kernels.loops import chunk_size, for_each_chunk
from dpmjax._kernels.resample import row_stride, run_starts
from dpmjax._kernels.tiles import Storage, Tiling

STRIP_COLUMNS = 30  # With a neighbour on each side, 32 histograms: whole vector registers.
_ROWS_PER_CHUNK = 32


class Ribbon(NamedTuple):
    """Some consecutive rows of cells of the ribbon, halo included.

    Attributes:
        pixels: The buffer of all images.
        offset: [rows] where each row's image starts in it.
        shape: [rows, 2] that image's height and width.
        corner: [rows, 2] the pixel (y, x) that is one cell up and left of the row's first cell.
        cell_size: The side of a cell in pixels.
    """

    pixels: jax.Array
    offset: jax.Array
    shape: jax.Array
    corner: jax.Array
    cell_size: int

    def read(self, start: jax.Array, rows: int, columns: int) -> jax.Array:
        """Returns [n, rows, 3, columns] from pixels `start` [n, 2]. Beside the image is junk."""
        y = jnp.clip(start[:, :1] + jnp.arange(rows), 0, self.shape[:, :1] - 1)
        starts = run_starts(self.offset + start[:, 1], row_stride(self.shape[:, 1]), y)
        return read_runs(self.pixels, settled(starts), columns)

    def image(self, context: int) -> jax.Array:
        """Returns [height, width, 3], from `context` cells before each strip. Edges repeat."""
        size, width = self.cell_size, self.shape[:, 1]
        start, columns = self.corner + (1 - context) * size, (STRIP_COLUMNS + 2 * context) * size
        x = (start[:, 1:] + jnp.arange(columns))[:, None, None]
        left, right = settled([self.read(start.at[:, 1].set(at), size, 1) for at in (0, width - 1)])
        inside = jnp.where(x < 0, left, self.read(start, size, columns))
        rows = jnp.where(x < width[:, None, None, None], inside, right)
        return settled(rows).reshape(-1, 3, columns).swapaxes(1, 2)


def fill_strips(
    cells: jax.Array,
    storage: Storage,
    strips: Tiling,
    levels: Ribbon,
    halo: int,
    features: Callable[[Ribbon], jax.Array],
) -> jax.Array:
    """Writes the levels of one cell size into `cells` [rows of strips, 30 * channels].

    Args:
        cells: The pyramid so far.
        storage: Where each level goes.
        strips: A job for each row of each strip.
        levels: A ribbon with one row for each entry of the table of levels.
        halo: How many more rows `features` takes than it returns.
        features: Returns the cells [rows - halo, 30, channels] of a ribbon.
    """
    size = chunk_size(strips.capacity, _ROWS_PER_CHUNK)

    def step(first: jax.Array, cells: jax.Array) -> jax.Array:
        level, place, exists = strips.locate(first + jnp.arange(size + halo))
        place = jnp.where(exists[:, None], place, 0) * np.array([1, STRIP_COLUMNS])
        offset, shape = take(levels.offset, level), take(levels.shape, level)
        new = features(levels._replace(offset=offset, shape=shape, corner=place * levels.cell_size))
        y, x = place.T
        address = take(storage.first, level) + y * take(storage.stride, level) + x
        stored = exists & (y < take(storage.shape[:, 0], level))
        rows = jnp.where(stored, address // STRIP_COLUMNS, len(cells))[:size]
        new = new.astype(jnp.float32).reshape(size, -1)
        return cells.at[settled(rows)].set(new, mode="drop", unique_indices=True)

    return for_each_chunk(strips.count, strips.capacity, size, step, cells) if size else cells
