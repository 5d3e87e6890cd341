"""Filter responses that are computed only where a search looks, and kept for the neighbours.

An accelerator filters a whole map sooner than it could list the places, so it gets a `Map`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.arrays import Array, settled, take
from dpmjax._kernels.correlate import FilterSet, convolve, correlate_own
from dpmjax._kernels.loops import only_if, scratch
from dpmjax._kernels.maps import PATCHES_PER_TILE, TILE, Map, fill_maps, locate_patches, slot_terms
from dpmjax._kernels.pooling import BLOCK, over_blocks
from dpmjax._kernels.queues import Queue
from dpmjax._kernels.tiles import Storage, Tiles
from dpmjax._kernels.toom_cook import PATCH, WINDOW
from dpmjax._runtime.devices import dense

_PATCHES_PER_CHUNK = 8


@dataclasses.dataclass(frozen=True)
class OnDemand:
    """Makes a map that is filled as it is needed.

    Attributes:
        filters: The filters.
        cells: [capacity, channels].
        storage: Where each level's cells are.
        tiles: The map's places.
        most_filters: How many filters one call of `covering` may ask for.
    """

    filters: FilterSet
    cells: Array
    storage: Storage
    tiles: Tiles
    most_filters: int

    def start(self) -> tuple["Map | PartialMap", jax.Array]:
        """Returns the map, and how many times a filter has been applied so far."""
        count, patches = len(self.filters.weights), self.tiles.capacity * PATCHES_PER_TILE
        if dense():
            [whole], places = fill_maps(self._convolve, self.storage, self.tiles, count)
            return whole, places * count
        values, claims = scratch((patches * count, PATCH**2)), jnp.zeros(patches * count, jnp.int16)
        return PartialMap(values, claims, self.tiles), jnp.zeros((), int)

    def cover(
        self, known: tuple[Any, jax.Array], queue: Queue, windows: Callable[[Any, jax.Array], Any]
    ) -> tuple[Any, jax.Array]:
        """Adds to what `start` returned all that lies in the `windows(rows, live)` of a queue."""
        (scores, applied), count = known, len(self.filters.weights)
        if isinstance(scores, Map):
            return known
        claims, missing = self._claim(queue, windows, scores.claims)

        def step(keys: jax.Array, live: jax.Array, values: jax.Array) -> jax.Array:
            patch, number = jnp.divmod(jnp.where(live, keys, 0), count)
            level, corner, _ = settled(locate_patches(self.tiles, patch))
            addresses = jnp.asarray(self.storage.addresses(level, corner, (WINDOW, WINDOW)))
            new = correlate_own(take(self.filters.weights, number), self.cells, addresses[:, None])
            rows = jnp.where(live, keys, len(values))
            return values.at[rows].set(new.reshape(len(keys), -1), mode="drop")

        values = missing.fold(step, scores.values, _PATCHES_PER_CHUNK)
        applied += missing.visited(_PATCHES_PER_CHUNK) * PATCH**2
        return PartialMap(values, claims, self.tiles), applied

    def _convolve(self, addresses: jax.Array) -> tuple[jax.Array]:
        return (convolve(self.filters.weights, take(self.cells, addresses)),)

    def _claim(self, queue: Queue, windows: Callable, claims: jax.Array) -> tuple[jax.Array, Queue]:
        """Lists, once each, the unclaimed pairs of a patch and a filter that windows touch."""
        count, steps = len(self.filters.weights), np.arange(0, BLOCK, PATCH)[:, None]

        def visit(rows: Any, live: jax.Array, state: tuple) -> tuple:
            window = settled(windows(rows, live))

            def block(shift: jax.Array, state: tuple[jax.Array, Queue]) -> tuple[jax.Array, Queue]:
                first = window.low + shift
                y, x = (jnp.minimum(first[:, a] + steps, window.high[:, a]) for a in (0, 1))
                down, across = settled(slot_terms(self.tiles, TILE // PATCH, window.level, y, x))
                keys = (down[:, None] + across) * count + window.filter
                wanted = (first <= window.high).all(axis=1) & (take(state[0], keys) == 0)
                keys, wanted = settled((keys.reshape(-1), wanted.reshape(-1)))

                def claim(state: tuple[jax.Array, Queue]) -> tuple[jax.Array, Queue]:
                    # Where several rows write their ticket to one entry, the one that stays wins.
                    (claims, missing), tickets = state, jnp.arange(1, len(keys) + 1, dtype="int16")
                    claims = claims.at[jnp.where(wanted, keys, len(claims))].set(
                        tickets, mode="drop"
                    )
                    return claims, missing.extended(keys, wanted & (take(claims, keys) == tickets))

                return only_if(wanted.any(), claim, state)

            extents = window.high - window.low + 1
            return over_blocks(extents, BLOCK, window.springs.wide, block, state)

        room = self.tiles.capacity * PATCHES_PER_TILE * self.most_filters
        return queue.fold(visit, (claims, Queue.empty(jnp.zeros(1, int), room)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PartialMap:
    """Values [patches * filters, 16], which are known where `claims` is not zero."""

    values: jax.Array
    claims: jax.Array
    tiles: Tiles

    def read(self, level: jax.Array, y: jax.Array, x: jax.Array, filters: jax.Array) -> jax.Array:
        """Is `Map.read`."""
        width = self.values.size // (self.tiles.capacity * PATCHES_PER_TILE)
        down, across = slot_terms(self.tiles, TILE // PATCH, level, y, x)
        row, column = slot_terms(self.tiles, TILE, level, y, x)
        down = down * width + filters * PATCH**2 + (row >> 3 & PATCH - 1) * PATCH
        down, across = settled((down, across * width + (column & PATCH - 1)))
        return take(self.values.reshape(-1), down[:, None] + across)
