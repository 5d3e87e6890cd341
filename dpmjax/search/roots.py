"""Where roots may stand, and the hypotheses that a search makes of them."""

from collections.abc import Container
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax.features.plan import Levels, has_finer
from dpmjax.models.hierarchy import Geometry
from dpmjax.scoring.tiles import Tiles


class Hypotheses[Stored: (jax.Array, np.ndarray)](NamedTuple):
    """Placements in preallocated slots, on the device or on the host.

    Attributes:
        scores: [slots] minus infinity where a slot is unused or its hypothesis was pruned.
        levels: [slots] the root's entry in the table of levels.
        places: [slots, parts, 2] each filter's top left cell.
        partial_scores: [slots, depth] the score after each depth. Only `cf` fills it.
        evaluations: [] how many times a filter was applied, in unused slots too.
    """

    scores: Stored
    levels: Stored
    places: Stored
    partial_scores: Stored
    evaluations: Stored

    @staticmethod
    def empty(geometry: Geometry, slots: int) -> "Hypotheses[jax.Array]":
        """Returns unused slots."""
        return Hypotheses(
            scores=jnp.full(slots, -jnp.inf, jnp.float32),
            levels=jnp.zeros(slots, int),
            places=jnp.zeros((slots, geometry.parts, 2), int),
            partial_scores=jnp.full((slots, geometry.depth), -jnp.inf, jnp.float32),
            evaluations=jnp.zeros((), int),
        )


def plan_roots(
    geometry: Geometry,
    levels: Levels,
    side: int,
    *,
    numbers: Container[int] | None = None,
    around: tuple[float, float] | None = None,
    min_capacity: int = 1,
) -> Tiles:
    """Lists the roots of every level that has all the finer ones that its parts need.

    Args:
        geometry: The component's structure.
        levels: A plan's or a pyramid's table of levels. It must be concrete, not traced.
        side: The side of a tile: `geometry.root_block` for `cf`, any for `exact`.
        numbers: If given, the only level numbers to use.
        around: If given, use only the 3 x 3 places that centre the root nearest this pixel (y, x).
        min_capacity: The capacity is this times a power of two, so that few shapes occur.
    """
    usable = has_finer(levels, geometry.depth)
    if numbers is not None:
        usable &= [number in numbers for number in np.asarray(levels.number).tolist()]
    grid = np.asarray(levels.grid)
    usable &= (grid > 2).all(axis=1)
    origin = np.zeros_like(grid) - geometry.overhang
    end = grid - geometry.shape + geometry.overhang + 1
    if around is not None:
        cell_size = np.where(usable, levels.cell_size, 1)[:, None]
        nearest = np.round(np.divide(around, cell_size) - np.divide(geometry.shape, 2))
        origin, end = np.maximum(origin, nearest - 1), np.minimum(end, nearest + 2)
    extent = np.maximum(end - origin, 0) * usable[:, None]
    return Tiles.covering(origin, extent, side, min_capacity)
