"""The best placement of the parts for given roots."""

import chex
import jax
import jax.numpy as jnp

from dpmjax.chunks import Array
from dpmjax.features.pyramid import Pyramid
from dpmjax.queues import Queue
from dpmjax.scoring.maps import TILE
from dpmjax.search.stars.bank import Bank
from dpmjax.search.stars.parts import constant_stages, filter_roots, place_parts
from dpmjax.search.stars.records import Candidates, Placements
from dpmjax.search.stars.responses import LazyProducts
from dpmjax.search.stars.scene import Scene
from dpmjax.search.stars.sites import Sites


def rescore_star(
    bank: Bank, pyramid: Pyramid, sites: Sites, roots: Placements, count: Array | int
) -> Placements[jax.Array]:
    """Places the parts of the first `count` placements anew. Their roots stay where they are.

    The filters and the cells may have any number of channels. Rows that are not in use, or that
    leave some part no place, score minus infinity.
    """
    chex.assert_shape(roots.places, (len(roots.scores), 1 + bank.parts, 2))
    scene, size = Scene.of(bank, pyramid, sites), len(roots.scores)
    root, gains = jnp.asarray(roots.places)[:, 0], jnp.zeros(roots.gains.shape, jnp.float32)
    rows = Candidates(jnp.arange(size), roots.components, roots.levels, root, gains, root, root)
    spare = jax.tree.map(
        lambda column: jnp.pad(column, [(0, scene.chunk)] + [(0, 0)] * (column.ndim - 1)),
        scene.with_all_moves(rows),
    )
    stages = constant_stages(scene, -jnp.inf)
    queue, _ = filter_roots(scene, Queue(spare, jnp.asarray(count, int)), stages)
    memory = jnp.zeros((sites.parts.capacity * TILE**2, len(bank.filters.parts)), jnp.float32)
    (placed, count), _ = place_parts(scene, queue, LazyProducts.empty(memory), stages)

    slots = jnp.where(jnp.arange(len(placed.slot)) < count, placed.slot, size)
    unplaced = roots._replace(scores=jnp.full(size, -jnp.inf, jnp.float32))
    return jax.tree.map(
        lambda old, new: jnp.asarray(old).at[slots].set(new, mode="drop"),
        unplaced,
        placed.placements,
    )
