"""Coarse-to-fine search (Pedersoli et al., sections 3.2 and 3.4), with an optional cascade."""

from functools import partial

import chex
import jax
import jax.numpy as jnp

from dpmjax.chunks import Array, compact, for_each_chunk
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.hierarchy import Component, parts_at
from dpmjax.scoring.filters import responses
from dpmjax.scoring.placement import part_levels
from dpmjax.scoring.siblings import first_maximum, place_children, unravel
from dpmjax.scoring.tiles import Tiles
from dpmjax.search.roots import Hypotheses

# Hypotheses in a chunk, by depth. The last chunk's unused slots are wasted, most so at depth.
_CHUNKS = (32, 16, 8, 2)


def search_cf(
    component: Component, pyramid: Pyramid, roots: Tiles, stage_thresholds: Array | None = None
) -> Hypotheses[jax.Array]:
    """Keeps the best root of each tile, then fixes each depth's parts before looking deeper.

    Args:
        component: The weights.
        pyramid: The features.
        roots: The root's places, in tiles of `root_block`.
        stage_thresholds: [depth - 1] a hypothesis goes deeper only while its score reaches these.
            Survivors are compacted, so pruned ones cost nothing.

    Returns:
        One slot for each tile, in the tiles' order.
    """
    geometry = component.geometry
    if stage_thresholds is None:
        stage_thresholds = jnp.full(geometry.depth - 1, -jnp.inf)
    chex.assert_shape(stage_thresholds, (geometry.depth - 1,))

    found = Hypotheses.empty(geometry, roots.capacity)
    chunk = _CHUNKS[0] * pyramid.lanes
    step = partial(_pick_roots, component, pyramid, roots, chunk)
    found = for_each_chunk(0, roots.count, chunk, step, found)
    for depth in range(1, geometry.depth):
        so_far = found.partial_scores[:, depth - 1]
        chunk = _CHUNKS[depth] * pyramid.lanes
        alive, count = compact((so_far > -jnp.inf) & (so_far >= stage_thresholds[depth - 1]), chunk)
        step = partial(_descend, component, pyramid, depth, alive, chunk)
        found = for_each_chunk(0, count, chunk, step, found)
    return found._replace(scores=found.partial_scores[:, -1])


def _pick_roots(
    component: Component,
    pyramid: Pyramid,
    roots: Tiles,
    chunk: int,
    first: jax.Array,
    found: Hypotheses[jax.Array],
) -> Hypotheses[jax.Array]:
    slots = first + jnp.arange(chunk)
    level, corner, valid = roots.locate(slots)
    values = responses(component.filters[:1], pyramid, level, corner[None], roots.side)[0]
    best, winner = first_maximum(jnp.where(valid, values, -jnp.inf).reshape(-1, chunk))
    return found._replace(
        levels=found.levels.at[slots].set(level, mode="drop"),
        places=found.places.at[slots, 0].set(corner + unravel(winner, roots.side), mode="drop"),
        partial_scores=found.partial_scores.at[slots, 0].set(best + component.bias, mode="drop"),
        evaluations=found.evaluations + values.size,
    )


def _descend(
    component: Component,
    pyramid: Pyramid,
    depth: int,
    alive: jax.Array,
    chunk: int,
    first: jax.Array,
    found: Hypotheses[jax.Array],
) -> Hypotheses[jax.Array]:
    geometry = component.geometry
    slots = jax.lax.dynamic_slice_in_dim(alive, first, chunk)
    children = parts_at(depth)
    level = part_levels(pyramid, found.levels[slots], depth + 1)[-1]
    parents = found.places[slots, parts_at(depth - 1)].swapaxes(0, 1)
    corners = 2 * parents.repeat(4, axis=0) + geometry.anchors[children, None] - geometry.reach
    values = responses(component.filters[children], pyramid, level, corners, geometry.window)
    gains, moves = place_children(component, depth, values)
    scores = found.partial_scores[slots, depth - 1] + gains.sum(axis=0)
    places, scores = jax.lax.optimization_barrier(((corners + moves).swapaxes(0, 1), scores))
    return found._replace(
        places=found.places.at[slots, children].set(places, mode="drop"),
        partial_scores=found.partial_scores.at[slots, depth].set(scores, mode="drop"),
        evaluations=found.evaluations + values.size,
    )
