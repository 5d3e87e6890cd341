"""Where a star's roots and parts may stand in a pyramid, planned on the host.

As in voc-release5, each level is padded by the largest root's size. A filter must lie within the
padded level, and so must the smallest filter if put at any of a root's anchors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dpmjax._kernels.arrays import Array, ceil_div
from dpmjax._kernels.maps import TILE, plan_map
from dpmjax._kernels.tiles import Tiles
from dpmjax.features.plan import Levels, has_cells
from dpmjax.models.star import PART_SIDE, StarGeometry
from dpmjax.search.roots import Region

# Pixels of a photo for each place of a root, of an anchor and of a part, over all octaves.
_PIXELS_PER_PLACE = np.array([36, 28, 11])


class Sites(NamedTuple):
    """The places of one model in one pyramid. Each field is indexed by entries of its table.

    Attributes:
        roots: The places where some component's root may stand.
        first_root: [entries, components, 2] the first place of each root.
        last_root: [entries, components, 2] the last. It is less where the component skips a level.
        octave: [entries] 0 where cells have from 8 up to 16 pixels, and 1 more for each doubling.
        blocks: The map of the roots' blocks.
        parts: The map of the parts.
        padding: [2] how many cells a part may stand before a level's first, or end past its last.
        anchors: The places where parts rest, halved and rounded down, in the parts' levels.
    """

    roots: Tiles
    first_root: Array
    last_root: Array
    octave: Array
    blocks: Tiles
    parts: Tiles
    padding: Array
    anchors: Tiles


def plan_sites(
    geometries: Sequence[StarGeometry],
    levels: Levels,
    regions: Sequence[Region] | None = None,
    pixels: int = 0,
) -> Sites:
    """Plans a model's places in every level that has one an octave finer.

    Args:
        geometries: The structure of each component.
        levels: A plan's or a pyramid's table of levels. It must be concrete, not traced.
        regions: If given, the only places for each component's root.
        pixels: Leaves room for a photo of this size, so that few array shapes occur.
    """
    number, grid, finer = map(np.asarray, (levels.number, levels.grid, levels.finer))
    shapes = np.array([each.shape for each in geometries])
    anchors = np.array([each.anchors for each in geometries])
    padding, smallest = shapes.max(axis=0), np.minimum(shapes.min(axis=0), PART_SIDE)

    first = np.maximum(-padding, ceil_div(-padding - anchors.min(axis=1), 2))
    last = np.minimum(
        grid[:, None] + padding - shapes,
        (grid[finer, None] + padding - smallest - anchors.max(axis=1)) // 2,
    )
    if border := geometries[0].border:  # Pooled levels are small, and would be mostly padding.
        first, last = first.clip(-border), np.minimum(last, grid[:, None] + border - shapes)
    low, high = np.stack(regions or [Region.of(levels)], axis=2)
    first, last = np.maximum(first, low), np.minimum(last, high - 1)
    used = ((finer >= 0) & has_cells(levels))[:, None] & (last >= first).all(axis=2)
    origin = np.min(first, axis=1, where=used[..., None], initial=first.max())
    last = np.where(used[..., None], last, origin[:, None] - 1)
    first = np.where(used[..., None], first, origin[:, None])
    has_roots = used.any(axis=1, keepdims=True)
    part_grid = np.zeros_like(grid)
    part_grid[finer[has_roots[:, 0]]] = grid[finer[has_roots[:, 0]]]

    roots, halves, parts = (pixels // _PIXELS_PER_PLACE).tolist()
    start = -padding // 2
    half_extent = ((part_grid + padding - smallest) // 2 + 1 - start) * (part_grid > 0)
    per_octave = np.max(number - number[finer], where=finer >= 0, initial=1)
    return Sites(
        roots=Tiles.covering(origin, (last.max(axis=1) + 1 - origin) * has_roots, TILE, roots),
        first_root=first.astype(np.int32),
        last_root=last.astype(np.int32),
        octave=(number // per_octave).astype(np.int32),
        blocks=plan_map(grid * has_roots, levels.ring, roots),
        parts=plan_map(part_grid, levels.ring, parts),
        padding=padding.astype(np.int32),
        anchors=Tiles.covering(start, half_extent, TILE, halves),
    )
