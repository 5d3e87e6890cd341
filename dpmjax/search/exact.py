"""Exact inference in a hierarchy by dynamic programming (Pedersoli et al., section 3.4)."""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.arrays import Array, take
from dpmjax._kernels.loops import update_where
from dpmjax._kernels.pooling import halved_windows
from dpmjax._kernels.tiles import Tiles
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.hierarchy import Component, Geometry, parts_at
from dpmjax.scoring.filters import responses
from dpmjax.scoring.siblings import place_children
from dpmjax.search.placements import FILTERED, Placements, Query

# Neighbouring tiles both filter their common border, and larger tiles overshoot small levels.
# Between four and eight roots a side the two wastes balance.
EXACT_TILE = 6
_MOST_TILES = 128  # At once on an accelerator, which bounds its memory.


class Solved(NamedTuple):
    """The best placements of n roots: scores [n], places [n, parts, 2], responses [n, parts]."""

    scores: jax.Array
    places: jax.Array
    responses: jax.Array


def search_exact(
    component: Component, pyramid: Pyramid, roots: Tiles, query: Query | None = None
) -> Placements:
    """Finds the best placement of the parts for every root.

    Returns:
        `roots.side` squared slots for each tile, row by row, in the tiles' order.
    """
    geometry, area, tiles = component.geometry, roots.side**2, jnp.arange(roots.capacity)

    def solve(tiles: jax.Array) -> tuple[jax.Array, jax.Array]:
        level, corner, valid = roots.locate(tiles)
        scores, places, _ = solve_tiles(component, pyramid, level, corner, roots.side)
        scores = jnp.where(valid.reshape(area, -1).T, scores.reshape(-1, area), -jnp.inf)
        return scores, places.reshape(len(tiles), -1)

    found = Placements.empty(roots.capacity * area, geometry.filter_count, geometry.depth)
    rows = found.scores.reshape(len(tiles), -1), found.places.reshape(len(tiles), -1)
    (scores, places), ran = update_where(tiles < roots.count, solve, rows, 1, _MOST_TILES)
    return found.replace(
        scores=scores.reshape(-1),
        levels=roots.tiling.locate(tiles)[0].repeat(area),
        places=places.reshape(found.places.shape),
        count=roots.count * area,
        work=_work(geometry, roots.side) * ran,
    )


def rescore_exact(
    component: Component, pyramid: Pyramid, roots: Tiles, found: Placements, chosen: Array
) -> Placements:
    """Places the parts of the `chosen` [slots] exactly. Their roots, and the others, stay."""
    chex.assert_equal_shape([chosen, found.scores])

    def solve(slots: jax.Array) -> tuple[jax.Array, jax.Array]:
        level, root = take(found.levels, slots), take(found.places, slots)[:, 0]
        return solve_tiles(component, pyramid, level, root, 1)[:2]

    rows = jnp.asarray(found.scores), jnp.asarray(found.places)
    (scores, places), ran = update_where(jnp.asarray(chosen), solve, rows, 1, _MOST_TILES)
    work = found.work + _work(component.geometry, 1) * ran
    return found.replace(scores=scores, places=places, work=work)


def exact_maps(component: Component, pyramid: Pyramid, roots: Tiles) -> jax.Array:
    """Returns [1 view, slots, 1 + parts] each root's score, and its filters' responses."""
    level, corner, _ = roots.locate(jnp.arange(roots.capacity))
    solved = solve_tiles(component, pyramid, level, corner, roots.side)
    return jnp.column_stack([solved.scores, solved.responses])[None]


def solve_tiles(
    component: Component, pyramid: Pyramid, level: jax.Array, corner: jax.Array, side: int
) -> Solved:
    """Solves tiles of side x side roots, given their levels [tiles] and first places [tiles, 2]."""
    geometry, sides = component.geometry, _sides(component.geometry, side)

    # Down: score each filter wherever it can be.
    corners = [corner[None]]
    for depth in range(1, geometry.depth):
        anchors = geometry.anchors[parts_at(depth), None]
        corners.append(2 * corners[-1].repeat(4, axis=0) + anchors - geometry.reach)
    own = [
        responses(component.filters[parts_at(depth)], pyramid, finer, corners[depth], sides[depth])
        for depth, finer in enumerate(pyramid.depth_levels(level, geometry.depth))
    ]

    # Up: each place of a parent gains the best arrangement of its subtree.
    values, moves = own[-1], {}
    for depth in range(geometry.depth - 1, 0, -1):
        gains, move = place_children(component, depth, halved_windows(values, geometry.window))
        values = own[depth - 1] + gains.reshape(own[depth - 1].shape)
        moves[depth] = move.reshape(4**depth, *values.shape[1:], 2)

    # Down again: follow the best moves from every root.
    tile, *root = np.indices((len(level), side, side)).reshape(3, -1)
    within = [jnp.stack(root, axis=-1)[None]]

    def at(table: jax.Array, place: jax.Array) -> jax.Array:
        return table[np.arange(len(table))[:, None], place[..., 0], place[..., 1], tile]

    for depth in range(1, geometry.depth):
        parent = within[-1].repeat(4, axis=0)
        within.append(2 * parent + at(moves[depth], parent))
    places = jnp.concatenate(within) + jnp.concatenate(corners)[:, tile]
    scores = values[0].transpose(2, 0, 1).reshape(-1) + component.bias
    placed = jnp.concatenate(list(map(at, own, within)))
    return Solved(scores, places.swapaxes(0, 1).astype(jnp.int32), placed.T)


def _sides(geometry: Geometry, side: int) -> list[int]:
    """Returns the places a side that each depth's filters can take under a tile of roots."""
    return [2**d * (side - 1) + (2**d - 1) * 2 * geometry.reach + 1 for d in range(geometry.depth)]


def _work(geometry: Geometry, side: int) -> np.ndarray:
    places = sum(4**depth * each**2 for depth, each in enumerate(_sides(geometry, side)))
    return FILTERED * places * math.prod(geometry.shape)
