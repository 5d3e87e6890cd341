"""Where roots may stand, planned on the host."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from dpmjax._kernels.arrays import ceil_div
from dpmjax._kernels.tiles import Tiles
from dpmjax.features.plan import Levels, has_cells, has_finer
from dpmjax.models.hierarchy import Geometry

_FAR = 2**24


class Region(NamedTuple):
    """A rectangle in each level: its first place [entries, 2], and the one past its last."""

    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def of(levels: Levels, numbers: Container[int] | None = None) -> "Region":
        """Returns all places of all levels, or of those that have some numbers."""
        chosen = [numbers is None or k in numbers for k in np.asarray(levels.number).tolist()]
        high = np.outer(chosen, [_FAR, _FAR])
        return Region(-high, high)

    def within(self, low: np.ndarray, high: np.ndarray) -> "Region":
        """Returns the places that also lie from `low` up to `high`."""
        return Region(np.maximum(self.low, low), np.minimum(self.high, high))


def plan_roots(
    geometry: Geometry, levels: Levels, side: int, region: Region | None = None, places: int = 0
) -> Tiles:
    """Tiles a hierarchy's roots in every level that has all the finer ones that its parts need.

    Args:
        geometry: The component's structure.
        levels: A plan's or a pyramid's table of levels. It must be concrete, not traced.
        side: The side of a tile: `geometry.root_block` for `cf`, any for `exact`.
        region: If given, only the tiles that start in it. Tiles lie as in the whole level.
        places: Leaves room for about so many, or a doubling of that, so that few shapes occur.
    """
    grid, first = np.asarray(levels.grid), -np.add(geometry.overhang, levels.origin)
    snapped = (first + ceil_div(end - first, side) * side for end in region or Region.of(levels))
    low, high = Region(*snapped).within(first, grid - geometry.shape + geometry.overhang + 1)
    usable = has_finer(levels, geometry.depth) & has_cells(levels)
    return Tiles.covering(low, np.maximum(high - low, 0) * usable[:, None], side, places)
