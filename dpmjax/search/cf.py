"""Coarse-to-fine search (Pedersoli et al., sections 3.2 and 3.4), with an optional cascade."""

import math
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from dpmjax._kernels.arrays import Array, take, unravel
from dpmjax._kernels.loops import update_where
from dpmjax._kernels.pooling import first_maximum
from dpmjax._kernels.tiles import Tiles
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.hierarchy import Component, parts_at
from dpmjax.scoring.filters import responses
from dpmjax.scoring.siblings import place_children
from dpmjax.search.placements import FILTERED, Placements, Query

# Hypotheses in a CPU's chunk, by depth. The last chunk's unused slots are wasted, most so at depth.
CHUNKS = (32, 16, 8, 2)

# Is `responses` for the filters of one depth: from that, levels, corners and a side to scores.
Scorer = Callable[[int, jax.Array, jax.Array, int], jax.Array]


def search_cf(
    component: Component, pyramid: Pyramid, roots: Tiles, query: Query | None = None
) -> Placements:
    """Keeps the best root of each tile, then fixes each depth's parts before looking deeper.

    Args:
        component: The weights.
        pyramid: The features.
        roots: The root's places, in tiles of `root_block`.
        query: Its aids, if any, are the scores [depth - 1] that a hypothesis needs to go deeper.

    Returns:
        One slot for each tile, in the tiles' order.
    """
    descent = Descent.with_filters(component, pyramid, roots)
    return descent.run(descent.all_tiles, query.aids if query else None)


class Descent(NamedTuple):
    """The steps of the search, with any way to score the filters, and the kind of work it is."""

    component: Component
    pyramid: Pyramid
    roots: Tiles
    scorer: Scorer
    work: Array = FILTERED

    @staticmethod
    def with_filters(component: Component, pyramid: Pyramid, roots: Tiles) -> "Descent":
        """Returns the search that applies the full filters."""

        def scorer(depth: int, level: jax.Array, corners: jax.Array, side: int) -> jax.Array:
            return responses(component.filters[parts_at(depth)], pyramid, level, corners, side)

        return Descent(component, pyramid, roots, scorer)

    @property
    def all_tiles(self) -> jax.Array:
        """[slots] which slots have a tile."""
        return jnp.arange(self.roots.capacity) < self.roots.count

    def start(self) -> Placements:
        """Returns a slot for each tile, in which nothing is placed yet."""
        geometry, slots = self.component.geometry, self.roots.capacity
        levels, _, _ = self.roots.tiling.locate(jnp.arange(slots))
        empty = Placements.empty(slots, geometry.filter_count, geometry.depth)
        return empty.replace(levels=levels, count=self.roots.count)

    def run(self, chosen: jax.Array, stage_thresholds: Array | None = None) -> Placements:
        """Is `search_cf` in the `chosen` [slots] tiles."""
        depths = self.component.geometry.depth
        needed = jnp.full(depths - 1, -jnp.inf) if stage_thresholds is None else stage_thresholds
        chex.assert_shape(needed, (depths - 1,))
        found = self.step(0, chosen, self.start())
        for depth in range(1, depths):
            alive = (found.scores > -jnp.inf) & (found.scores >= needed[depth - 1])
            found = self.step(depth, alive, found)
        return found

    def step(self, depth: int, alive: jax.Array, found: Placements) -> Placements:
        """Places one depth's filters for the hypotheses `alive` [slots], and prunes the rest."""
        geometry, own = self.component.geometry, parts_at(depth)

        def place(slots: jax.Array) -> tuple[jax.Array, jax.Array]:
            return self._descend(depth, slots, found) if depth else self._pick_roots(slots)

        pruned = jnp.full_like(found.scores, -jnp.inf), found.places[:, own]
        (scores, places), ran = update_where(alive, place, pruned, CHUNKS[depth])
        side = geometry.window if depth else self.roots.side
        return found.replace(
            scores=scores,
            places=found.places.at[:, own].set(places),
            partial_scores=found.partial_scores.at[:, depth].set(scores),
            work=found.work + self.work * (4**depth * side**2 * math.prod(geometry.shape)) * ran,
        )

    def _pick_roots(self, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
        side = self.roots.side
        level, corner, valid = self.roots.locate(slots)
        values = self.scorer(0, level, corner[None], side)[0]
        best, winner = first_maximum(jnp.where(valid, values, -jnp.inf).reshape(-1, len(slots)))
        return best + self.component.bias, (corner + unravel(winner, side))[:, None]

    def _descend(
        self, depth: int, slots: jax.Array, found: Placements
    ) -> tuple[jax.Array, jax.Array]:
        geometry = self.component.geometry
        level = self.pyramid.depth_levels(take(found.levels, slots), depth + 1)[-1]
        parents = take(found.places, slots)[:, parts_at(depth - 1)].swapaxes(0, 1)
        anchors = 2 * parents.repeat(4, axis=0) + geometry.anchors[parts_at(depth), None]
        corners = (anchors - geometry.reach).astype(jnp.int32)
        values = self.scorer(depth, level, corners, geometry.window)
        gains, moves = place_children(self.component, depth, values)
        places = (corners + moves).swapaxes(0, 1)
        return take(found.scores, slots) + gains.sum(axis=0), places
