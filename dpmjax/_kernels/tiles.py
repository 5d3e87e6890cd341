"""Rectangles of different sizes, cut into equal jobs, so that shapes are static and sizes data."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax._kernels.arrays import Array, ceil_div, namespace, settled, take


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiling:
    """Numbers the tiles of several grids: grid after grid, each column by column.

    Attributes:
        first: [grids] the number of each grid's first tile.
        shape: [grids, 2] each grid's rows and columns of tiles.
        count: [] the number of tiles.
        capacity: How many a program has room for.
    """

    first: Array
    shape: Array
    count: Array
    capacity: int = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(shape: np.ndarray, usual: int = 0) -> "Tiling":
        """Numbers tiles on the host. The capacity is just enough, or else a doubling of `usual`."""
        counts = shape.prod(axis=1, dtype=np.int32)
        ends = np.cumsum(counts, dtype=np.int32)
        capacity = usual or int(ends[-1])
        while capacity < ends[-1]:
            capacity *= 2
        return Tiling(ends - counts, shape.astype(np.int32), np.asarray(ends[-1]), capacity)

    def locate(self, tiles: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the grid [n], (row, column) [n, 2] and existence [n] of numbered tiles [n]."""
        grid = jnp.sum(tiles[:, None] >= self.first[1:], axis=1)
        rows, rank = take(self.shape[:, 0], grid), tiles - take(self.first, grid)
        column = lax.div(rank, jnp.maximum(rows, 1).astype(rank.dtype))
        return grid, jnp.stack([rank - column * rows, column], axis=1), tiles < self.count


def capacities(tree: object) -> list[int]:
    """Lists the capacity of every `Tiling` in a pytree."""
    return [node.capacity for node in jax.tree.leaves(tree, _is_tiling) if _is_tiling(node)]


def with_capacities[Tree](tree: Tree, new: Iterable[int]) -> Tree:
    """Replaces them. Trees that agree in these share their compiled programs."""
    each = iter(new)
    return jax.tree.map(
        lambda node: dataclasses.replace(node, capacity=next(each)) if _is_tiling(node) else node,
        tree,
        is_leaf=_is_tiling,
    )


def _is_tiling(node: object) -> bool:
    return isinstance(node, Tiling)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """A rectangle of places in each level of a pyramid, in square tiles.

    Attributes:
        tiling: The tiles of each level.
        origin: [entries, 2] the first place in each level.
        extent: [entries, 2] the rows and columns of places in each level.
        side: The places along a tile's side.
    """

    tiling: Tiling
    origin: Array
    extent: Array
    side: int = dataclasses.field(metadata={"static": True})

    @staticmethod
    def covering(origin: np.ndarray, extent: np.ndarray, side: int, places: int = 0) -> "Tiles":
        """Tiles rectangles on the host, with room for about `places` and their padding."""
        usual = places and (places + 60 * math.isqrt(places)) // side**2 + 1
        tiling = Tiling.of(ceil_div(extent, side), usual)
        return Tiles(
            dataclasses.replace(tiling, capacity=max(tiling.capacity, 1)),
            np.broadcast_to(origin, extent.shape).astype(np.int32),
            extent.astype(np.int32),
            side,
        )

    @property
    def count(self) -> Array:
        """[] the number of tiles."""
        return self.tiling.count

    @property
    def capacity(self) -> int:
        """How many tiles a search has room for."""
        return self.tiling.capacity

    def slots(self, entry: int, first: Array, last: Array) -> np.ndarray:
        """Numbers a level's places from `first` to `last` [2], as in [tiles, side, side]."""
        places = np.mgrid[first[0] : last[0] + 1, first[1] : last[1] + 1]
        (row, column), (y, x) = np.divmod(places - self.origin[entry, :, None, None], self.side)
        tile = self.tiling.first[entry] + column * self.tiling.shape[entry, 0] + row
        return np.asarray((tile * self.side + y) * self.side + x, np.int32)

    def locate(self, tiles: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the level [n], first place [n, 2] and valid places [side, side, n] of tiles."""
        level, tile, exists = self.tiling.locate(tiles)
        room = jnp.where(exists[:, None], take(self.extent, level) - tile * self.side, 0)
        level, corner, room = settled((level, take(self.origin, level) + tile * self.side, room))
        steps = jnp.arange(self.side)[:, None]
        return level, corner, (steps < room[:, 0])[:, None] & (steps < room[:, 1])


class Storage(NamedTuple):
    """Where a pyramid's cells are: level after level, row by row.

    Attributes:
        first: [entries] the address of each level's first cell.
        stride: [entries] how far apart its rows are.
        shape: [entries, 2] its stored rows and columns.
        outside: The address of the cell that stands for all others.
        ring: [] how many of a level's outermost cells are not stored.
    """

    first: Array
    stride: Array
    shape: Array
    outside: int
    ring: Array

    def addresses(self, level: Array, corner: Array, shape: tuple[int, ...]) -> Array:
        """Returns those [..., rows, columns] of windows at some levels and corners [..., 2]."""
        return self.joined(*self.terms(level, corner, shape))

    def terms(self, level: Array, corner: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Returns `addresses` as a term for each row [..., rows] and column [..., columns]."""
        xp = namespace(self, level, corner)
        first, stride, stored = (xp.asarray(table)[level] for table in self[:3])
        y, x = (corner[..., axis, None] - self.ring + xp.arange(shape[axis]) for axis in (0, 1))
        starts = first[..., None] + y * stride[..., None]
        down = xp.where((y >= 0) & (y < stored[..., :1]), starts, self.outside)
        across = xp.where((x >= 0) & (x < stored[..., 1:]), x, self.outside)
        return (down, across) if xp is np else settled((down, across))

    def joined(self, down: Array, across: Array) -> Array:
        """Makes `addresses` of their terms."""
        return (down[..., :, None] + across[..., None, :]).clip(max=self.outside)
