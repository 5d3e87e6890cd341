"""Coarse-to-fine search (Pedersoli et al., sections 3.2 and 3.4), with an optional cascade."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax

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

# Is `responses` for the filters of one depth: from that, levels, corners and a side to scores.
Scorer = Callable[[int, jax.Array, jax.Array, int], jax.Array]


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
    descent = Descent.with_filters(component, pyramid, roots)
    return descent.run(descent.all_tiles, stage_thresholds)


class Descent(NamedTuple):
    """The steps of the search, with any way to score the filters."""

    component: Component
    pyramid: Pyramid
    roots: Tiles
    scorer: Scorer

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

    def run(self, chosen: jax.Array, stage_thresholds: Array | None) -> Hypotheses[jax.Array]:
        """Is `search_cf` in the `chosen` [slots] tiles."""
        geometry = self.component.geometry
        if stage_thresholds is None:
            stage_thresholds = jnp.full(geometry.depth - 1, -jnp.inf)
        chex.assert_shape(stage_thresholds, (geometry.depth - 1,))
        found = self.step(0, chosen, Hypotheses.empty(geometry, self.roots.capacity))
        for depth in range(1, geometry.depth):
            so_far = found.partial_scores[:, depth - 1]
            alive = (so_far > -jnp.inf) & (so_far >= stage_thresholds[depth - 1])
            found = self.step(depth, alive, found)
        return found._replace(scores=found.partial_scores[:, -1])

    def step(
        self, depth: int, alive: jax.Array, found: Hypotheses[jax.Array]
    ) -> Hypotheses[jax.Array]:
        """Places the filters of one depth, for the hypotheses that are `alive` [slots]."""

        def place(slots: jax.Array, found: Hypotheses[jax.Array]) -> Hypotheses[jax.Array]:
            return self._descend(depth, slots, found) if depth else self._pick_roots(slots, found)

        return self.fold(depth, alive, place, found)

    def fold[State](
        self, depth: int, alive: jax.Array, step: Callable[[jax.Array, State], State], state: State
    ) -> State:
        """Folds `step(slots, state)` over chunks of the living. Unused slots are out of range."""
        chunk = _CHUNKS[depth] * self.pyramid.lanes
        slots, count = compact(alive, chunk)

        def one(first: jax.Array, state: State) -> State:
            return step(lax.dynamic_slice_in_dim(slots, first, chunk), state)

        return for_each_chunk(0, count, chunk, one, state)

    def _pick_roots(self, slots: jax.Array, found: Hypotheses[jax.Array]) -> Hypotheses[jax.Array]:
        side = self.roots.side
        level, corner, valid = self.roots.locate(slots)
        values = self.scorer(0, level, corner[None], side)[0]
        best, winner = first_maximum(jnp.where(valid, values, -jnp.inf).reshape(-1, len(slots)))
        scores = best + self.component.bias
        return found._replace(
            levels=found.levels.at[slots].set(level, mode="drop"),
            places=found.places.at[slots, 0].set(corner + unravel(winner, side), mode="drop"),
            partial_scores=found.partial_scores.at[slots, 0].set(scores, mode="drop"),
            evaluations=found.evaluations + values.size,
        )

    def _descend(
        self, depth: int, slots: jax.Array, found: Hypotheses[jax.Array]
    ) -> Hypotheses[jax.Array]:
        geometry, children = self.component.geometry, parts_at(depth)
        level = part_levels(self.pyramid, found.levels[slots], depth + 1)[-1]
        parents = found.places[slots, parts_at(depth - 1)].swapaxes(0, 1)
        corners = 2 * parents.repeat(4, axis=0) + geometry.anchors[children, None] - geometry.reach
        values = self.scorer(depth, level, corners, geometry.window)
        gains, moves = place_children(self.component, depth, values)
        scores = found.partial_scores[slots, depth - 1] + gains.sum(axis=0)
        places, scores = lax.optimization_barrier(((corners + moves).swapaxes(0, 1), scores))
        return found._replace(
            places=found.places.at[slots, children].set(places, mode="drop"),
            partial_scores=found.partial_scores.at[slots, depth].set(scores, mode="drop"),
            evaluations=found.evaluations + values.size,
        )
