"""Where the searches of a star get the scores of parts.

They come from a whole map, or are computed on demand and kept, since neighbouring candidates need
mostly the same ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax.chunks import Array, ceil_div, only_if, take
from dpmjax.queues import Queue, empty_queue
from dpmjax.scoring import maps
from dpmjax.scoring.filters import responses
from dpmjax.scoring.springs import Springs
from dpmjax.search.stars.bank import NARROW_REACH
from dpmjax.search.stars.records import Candidates
from dpmjax.search.stars.scene import Scene

WINDOW_SIDE = 2 * NARROW_REACH + 1
_PATCHES_PER_CHUNK = 8


class Window(NamedTuple):
    """The places where one part of each of n candidates is sought.

    Attributes:
        filter: [n] the part's number among those of all components.
        level: [n] its entry in the table of levels.
        anchor: [n, 2] where it rests.
        low: [n, 2] its first place.
        high: [n, 2] its last. Rows that are not in use have no places.
        springs: [n, 2] each.
    """

    filter: jax.Array
    level: jax.Array
    anchor: jax.Array
    low: jax.Array
    high: jax.Array
    springs: Springs


Windows = Callable[[Candidates, jax.Array], Window]


class WholeMap(NamedTuple):
    """Responses that are all known: [slots, filters], in multiples of `unit`."""

    values: jax.Array
    unit: Array | float = 1.0

    def prepared(self, scene: Scene, queue: Queue[Candidates], windows: Windows) -> "WholeMap":
        """Returns responses that hold the window of every candidate."""
        return self

    def read(self, down: jax.Array, across: jax.Array, filters: jax.Array) -> jax.Array:
        """Returns scores [rows, columns, n], given slot terms [rows, n] and [columns, n]."""
        width = self.values.shape[1]
        return _read(self.values, down * width + filters, across * width) * self.unit


class LazyProducts(NamedTuple):
    """Exact responses, computed for one filter at a time in the patches that its windows touch.

    Attributes:
        values: As large as a map, but in the order [patches, filters, 16].
        claims: [patches, filters] not zero where they have been computed.
        filtered: [] how many times a filter has been applied.
    """

    values: jax.Array
    claims: jax.Array
    filtered: jax.Array

    @staticmethod
    def empty(memory: jax.Array) -> "LazyProducts":
        """Returns responses of which none is known yet, in the memory of a map."""
        claims = jnp.zeros((len(memory) // maps.PATCH_SLOTS, memory.shape[1]), jnp.int16)
        return LazyProducts(memory, claims, jnp.zeros((), int))

    def prepared(self, scene: Scene, queue: Queue[Candidates], windows: Windows) -> "LazyProducts":
        """See `WholeMap`."""
        filters = scene.bank.filters.parts
        chunk = _PATCHES_PER_CHUNK * scene.pyramid.lanes
        claims, missing = _claim(scene, queue, windows, self.claims)

        def step(keys: jax.Array, live: jax.Array, values: jax.Array) -> jax.Array:
            patch, part = jnp.divmod(jnp.where(live, keys, 0), len(filters))
            level, corner, _ = maps.locate_patches(scene.sites.parts, patch)
            weights, level, corner = lax.optimization_barrier((take(filters, part), level, corner))
            scores = responses(weights, scene.pyramid, level[:, None], corner[:, None], maps.PATCH)
            scores = lax.optimization_barrier(maps.in_z_order(scores)[..., 0])
            return values.at[jnp.where(live, patch, len(values)), part].set(scores, mode="drop")

        places = ceil_div(missing.count, chunk) * chunk * maps.PATCH_SLOTS
        values = missing.fold(chunk, step, self.values.reshape(*claims.shape, -1))
        return LazyProducts(values.reshape(self.values.shape), claims, self.filtered + places)

    def read(self, down: jax.Array, across: jax.Array, filters: jax.Array) -> jax.Array:
        """See `WholeMap`."""
        count, size = self.values.shape[1], maps.PATCH_SLOTS
        down, across = ((term & -size) * count + (term & size - 1) for term in (down, across))
        return _read(self.values, down + filters * size, across)


def _read(values: jax.Array, down: jax.Array, across: jax.Array) -> jax.Array:
    down, across = lax.optimization_barrier((down, across))
    return take(values.reshape(-1), down[:, None] + across).astype(jnp.float32)


def _claim(
    scene: Scene, queue: Queue[Candidates], windows: Windows, claims: jax.Array
) -> tuple[jax.Array, Queue[jax.Array]]:
    """Lists, once each, the unclaimed entries of `claims` [patches, filters] under windows."""
    patches, width = claims.shape
    steps = np.arange(0, WINDOW_SIDE, maps.PATCH)[:, None]

    def visit(rows: Candidates, live: jax.Array, state: tuple) -> tuple:
        window = windows(rows, live)

        def block(shift: jax.Array, state: tuple[jax.Array, Queue]) -> tuple[jax.Array, Queue]:
            claims, missing = state
            first = window.low + shift
            y, x = (jnp.minimum(first[:, a] + steps, window.high[:, a]) for a in (0, 1))
            down, across = lax.optimization_barrier(
                maps.slot_terms(scene.sites.parts, window.level, y, x)
            )
            keys = (down[:, None] + across) // maps.PATCH_SLOTS * width + window.filter
            wanted = (first <= window.high).all(axis=1) & (take(claims, keys) == 0)
            keys, wanted = lax.optimization_barrier((keys.reshape(-1), wanted.reshape(-1)))

            def claim(state: tuple[jax.Array, Queue]) -> tuple[jax.Array, Queue]:
                # Where several rows write their ticket to one entry, the one that stays wins it.
                tickets = jnp.arange(1, len(keys) + 1, dtype=jnp.int16)
                claims = (
                    state[0].at[jnp.where(wanted, keys, len(state[0]))].set(tickets, mode="drop")
                )
                return claims, state[1].extended(keys, wanted & (take(claims, keys) == tickets))

            return only_if(wanted.any(), claim, (claims, missing))

        return scene.fold_blocks(window.high - window.low + 1, WINDOW_SIDE, block, state)

    # All the windows of a component are those of one filter.
    size = patches * scene.bank.components + len(steps) ** 2 * scene.chunk
    start = claims.reshape(-1), empty_queue(jnp.zeros(size, int))
    flat, missing = queue.fold(scene.chunk, visit, start)
    return flat.reshape(claims.shape), missing
