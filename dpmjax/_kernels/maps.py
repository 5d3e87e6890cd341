"""Maps: a value for each place of each of many 6 x 6 filters, in tiles of 8 x 8 places."""

import dataclasses
from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.arrays import Array, compact, settled, take
from dpmjax._kernels.loops import scratch
from dpmjax._kernels.queues import Queue
from dpmjax._kernels.tiles import Storage, Tiles
from dpmjax._kernels.toom_cook import FILTER_SIDE, PATCH, WINDOW
from dpmjax._runtime.devices import dense

TILE_DEPTH = 3
TILE = 2**TILE_DEPTH
PATCHES_PER_TILE = (TILE // PATCH) ** 2
_PATCHES_PER_CHUNK = 8

# From cells' addresses [n, side + 5, side + 5] to values [n, side, side, filters] of each map.
Kernel = Callable[[jax.Array], tuple[jax.Array, ...]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Map:
    """Values [tiles, side, side, filters]. A side under 8 has a value for each square of places."""

    values: jax.Array
    tiles: Tiles

    def read(self, level: jax.Array, y: jax.Array, x: jax.Array, filters: jax.Array) -> jax.Array:
        """Returns [rows, columns, ...] for `y` [rows, ...], `x` [columns, ...] and [...] each."""
        width = self.values.shape[-1]
        down, across = slot_terms(self.tiles, self.values.shape[1], level, y, x)
        down, across = settled((down * width + filters, across * width))
        return take(self.values.reshape(-1), down[:, None] + across)

    def pooled(self, combine: Callable[[jax.Array, jax.Array], jax.Array]) -> "Map":
        """Combines each 2 x 2 values into one."""
        quarters = (self.values[:, y::2, x::2] for y, x in np.ndindex(2, 2))
        return Map(settled(reduce(combine, quarters)), self.tiles)


def plan_map(grid: np.ndarray, ring: Array, places: int) -> Tiles:
    """Tiles the places of a 6 x 6 filter in levels of `grid` [entries, 2] cells.

    They end one place past the last that touches the image. All further ones have its value.
    """
    extent = (grid + FILTER_SIDE + 1 - 2 * int(ring)) * grid.all(axis=1, keepdims=True)
    return Tiles.covering(np.array(ring - FILTER_SIDE), extent, TILE, places)


def slot_terms(
    tiles: Tiles, side: int, level: jax.Array, y: jax.Array, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns terms for rows and for columns that add up to an index into [tiles, side, side].

    A place beyond the map stands for the nearest one in it.
    """
    y, x = (
        jnp.minimum(at - take(tiles.origin[:, a], level), take(tiles.extent[:, a], level) - 1).clip(
            0
        )
        for a, at in enumerate((y, x))
    )
    row, column = ((at & TILE - 1) >> (TILE // side).bit_length() - 1 for at in (y, x))
    down = (take(tiles.tiling.first, level) + (y >> TILE_DEPTH)) * side**2 + row * side
    return down, take(tiles.tiling.shape[:, 0], level) * (x >> TILE_DEPTH) * side**2 + column


def fill_maps(
    kernel: Kernel, storage: Storage, tiles: Tiles, filters: int, count: int = 1
) -> tuple[list[Map], jax.Array]:
    """Returns the `count` maps of a kernel, and at how many places it ran for each filter."""
    if dense():
        level, corner, _ = tiles.locate(jnp.arange(tiles.capacity))
        whole = kernel(jnp.asarray(storage.addresses(level, corner, (TILE + FILTER_SIDE - 1,) * 2)))
        return [Map(each, tiles) for each in whole], jnp.asarray(tiles.capacity * TILE**2)

    # A CPU takes a patch of 4 x 4 places at a time, and skips those that lie beyond their level.
    *places, exists = locate_patches(tiles, jnp.arange(tiles.capacity * PATCHES_PER_TILE))
    patches, used = compact(exists, _PATCHES_PER_CHUNK)
    level, corner = settled([take(each, patches % len(exists)) for each in places])
    rows = ((patches >> 1) * 2 * PATCH + (patches & 1))[:, None] + 2 * np.arange(PATCH)
    jobs = Queue((rows, *storage.terms(level, corner, (WINDOW, WINDOW))), used)

    def step(job: tuple, _: jax.Array, values: list[jax.Array]) -> list[jax.Array]:
        rows, *terms = job
        new = settled(kernel(settled(jnp.asarray(storage.joined(*terms)))))
        pairs = zip(values, new, strict=True)
        return [old.at[rows].set(each.reshape(*rows.shape, -1), mode="drop") for old, each in pairs]

    empty = [scratch((tiles.capacity * TILE**2 // PATCH, PATCH * filters)) for _ in range(count)]
    values = jobs.fold(step, empty, _PATCHES_PER_CHUNK)
    maps = [Map(each.reshape(-1, TILE, TILE, filters), tiles) for each in values]
    return maps, jobs.visited(_PATCHES_PER_CHUNK) * PATCH**2


def locate_patches(tiles: Tiles, patches: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the level [n], first place [n, 2] and existence [n] of patches [n]."""
    level, tile, exists = tiles.tiling.locate(patches // PATCHES_PER_TILE)
    offset = tile * TILE + PATCH * jnp.stack([patches >> 1 & 1, patches & 1], axis=1)
    inside = offset < take(tiles.extent, level)
    return level, take(tiles.origin, level) + offset, exists & inside[:, 0] & inside[:, 1]
