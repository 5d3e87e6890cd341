"""Exact inference in a hierarchy by dynamic programming (Pedersoli et al., section 3.4)."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from dpmjax.chunks import Array, compact, for_each_chunk
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.hierarchy import Component, parts_at
from dpmjax.scoring.filters import responses
from dpmjax.scoring.placement import part_levels
from dpmjax.scoring.siblings import place_children
from dpmjax.scoring.tiles import Tiles
from dpmjax.search.roots import Hypotheses

# Neighbouring tiles both filter their common border, and larger tiles overshoot small levels.
# Between four and eight roots a side the two wastes balance.
EXACT_TILE = 6


def search_exact(component: Component, pyramid: Pyramid, roots: Tiles) -> Hypotheses[jax.Array]:
    """Finds the best placement of the parts for every root.

    Returns:
        `roots.side` squared slots for each tile, row by row, in the tiles' order.
    """
    area = roots.side**2

    def step(first: jax.Array, found: Hypotheses[jax.Array]) -> Hypotheses[jax.Array]:
        level, corner, valid = roots.locate(first + jnp.arange(pyramid.lanes))
        scores, places, evaluations = _solve_tiles(component, pyramid, level, corner, roots.side)
        slots = first * area + jnp.arange(pyramid.lanes * area)
        scores = jnp.where(valid.transpose(2, 0, 1).reshape(-1), scores, -jnp.inf)
        return found._replace(
            scores=found.scores.at[slots].set(scores, mode="drop"),
            levels=found.levels.at[slots].set(level.repeat(area), mode="drop"),
            places=found.places.at[slots].set(places, mode="drop"),
            evaluations=found.evaluations + evaluations,
        )

    found = Hypotheses.empty(component.geometry, roots.capacity * area)
    return for_each_chunk(0, roots.count, pyramid.lanes, step, found)


def rescore_exact(
    component: Component, pyramid: Pyramid, found: Hypotheses, chosen: Array
) -> Hypotheses[jax.Array]:
    """Places the parts of the `chosen` [slots] hypotheses exactly. The others stay as they are.

    Each root stays where it is. After `search_cf`, this is the method `cf-exact`.
    """
    chex.assert_equal_shape([chosen, found.scores])
    found = jax.tree.map(jnp.asarray, found)
    indices, count = compact(jnp.asarray(chosen), pyramid.lanes)

    def step(first: jax.Array, exact: Hypotheses[jax.Array]) -> Hypotheses[jax.Array]:
        slots = jax.lax.dynamic_slice_in_dim(indices, first, pyramid.lanes)
        level, root = found.levels[slots], found.places[slots, 0]
        scores, places, evaluations = _solve_tiles(component, pyramid, level, root, 1)
        return exact._replace(
            scores=exact.scores.at[slots].set(scores, mode="drop"),
            places=exact.places.at[slots].set(places, mode="drop"),
            evaluations=exact.evaluations + evaluations,
        )

    return for_each_chunk(0, count, pyramid.lanes, step, found)


def _solve_tiles(
    component: Component, pyramid: Pyramid, level: jax.Array, corner: jax.Array, side: int
) -> tuple[jax.Array, jax.Array, int]:
    """Solves n tiles of side x side roots, given their levels [n] and first places [n, 2].

    Returns:
        Scores [n * side²], places [n * side², parts, 2], and the number of filter evaluations.
    """
    geometry = component.geometry
    n, window = len(level), geometry.window

    # Down: score each filter wherever it can be, in a square that about doubles at each depth.
    corners, sides = [corner[None]], [side]
    for depth in range(1, geometry.depth):
        anchors = geometry.anchors[parts_at(depth), None]
        corners.append(2 * corners[-1].repeat(4, axis=0) + anchors - geometry.reach)
        sides.append(2 * (sides[-1] - 1) + window)
    values = [
        responses(component.filters[parts_at(depth)], pyramid, finer, corners[depth], sides[depth])
        for depth, finer in enumerate(part_levels(pyramid, level, geometry.depth))
    ]
    evaluations = sum(value.size for value in values)

    # Up: each place of a parent gains the best arrangement of its subtree.
    moves = {}
    for depth in range(geometry.depth - 1, 0, -1):
        span = 2 * sides[depth - 1] - 1
        rows = jnp.stack([values[depth][:, y : y + span : 2] for y in range(window)], axis=1)
        shifts = jnp.stack([rows[:, :, :, x : x + span : 2] for x in range(window)], axis=2)
        shifts = jax.lax.optimization_barrier(shifts.reshape(4**depth, window, window, -1))
        gains, move = place_children(component, depth, shifts)
        gains = gains.reshape(values[depth - 1].shape)
        values[depth - 1] = values[depth - 1] + gains
        moves[depth] = move.reshape(4**depth, *gains.shape[1:], 2)

    # Down again: follow the best moves from every root.
    tile, *root = np.indices((n, side, side)).reshape(3, -1)
    within = [jnp.stack(root, axis=-1)[None]]
    for depth in range(1, geometry.depth):
        parent = within[-1].repeat(4, axis=0)
        part = np.arange(4**depth)[:, None]
        within.append(2 * parent + moves[depth][part, parent[..., 0], parent[..., 1], tile])
    places = jnp.concatenate(within) + jnp.concatenate(corners)[:, tile]
    scores = values[0][0].transpose(2, 0, 1).reshape(-1) + component.bias
    return scores, places.swapaxes(0, 1), evaluations
