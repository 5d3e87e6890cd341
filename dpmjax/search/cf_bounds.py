"""The two papers joined: a coarse-to-fine search on lookups, pruned by Chebyshev's bound."""

from functools import partial

import jax
import jax.numpy as jnp

from dpmjax._kernels.arrays import take
from dpmjax._kernels.lookup import gathered, lookup_own
from dpmjax._kernels.loops import update_where
from dpmjax._kernels.pooling import transposed
from dpmjax._kernels.tiles import Tiles
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.hierarchy import Component, parts_at
from dpmjax.scoring.bounds import chebyshev_radius, error_variance
from dpmjax.search.cf import CHUNKS, Descent
from dpmjax.search.placements import LOOKED_UP, Placements, Query


def search_cf_bounds(
    component: Component, pyramid: Pyramid, roots: Tiles, query: Query
) -> Placements:
    """Runs `search_cf` on estimates first, and with full filters only in the tiles that it leaves.

    A running score is a sum of lookups, so Eq. 12 of the bounds paper gives it an upper bound, from
    the sum of its placed filters' variances. That must reach each depth's threshold.

    The query's aids are the filters' lookup table, p_e, and the thresholds [depth - 1] of the
    cascade. Its cells are quantised with the table's codebook.
    """
    (table, error_probability, stages), (codes, errors) = query.aids, query.encoded
    shape, storage = component.geometry.shape, pyramid.storage
    entries = transposed(table.scores, 3, 0, 1, 2)

    def estimates(depth: int, level: jax.Array, corners: jax.Array, side: int) -> jax.Array:
        addresses = storage.addresses(level, corners, (side + shape[0] - 1, side + shape[1] - 1))
        return lookup_own(entries[parts_at(depth)], codes, jnp.asarray(addresses))

    def placed_variance(found: Placements, depth: int, slots: jax.Array) -> jax.Array:
        def of_part(energies: jax.Array, own_errors: jax.Array) -> jax.Array:
            return error_variance(table._replace(energies=energies[..., None]), own_errors)

        level = pyramid.depth_levels(take(found.levels, slots), depth + 1)[-1]
        places = take(found.places, slots)[:, parts_at(depth)]
        under = gathered(errors, jnp.asarray(storage.addresses(level[:, None], places, shape)))
        each = jax.vmap(of_part, (2, 1))(table.energies[..., parts_at(depth)], under)
        return each.sum(axis=0).reshape(-1)

    rough = Descent(component, pyramid, roots, estimates, LOOKED_UP)
    found, alive, variance = rough.start(), rough.all_tiles, jnp.zeros(roots.capacity, jnp.float32)
    for depth, needed in enumerate([*stages, query.threshold]):
        found = rough.step(depth, alive, found)
        added = partial(placed_variance, found, depth)
        variance += update_where(alive, added, jnp.zeros_like(variance), CHUNKS[depth])[0]
        upper = found.scores + chebyshev_radius(variance, error_probability)
        alive &= (upper > -jnp.inf) & (upper >= needed)
    exact = Descent.with_filters(component, pyramid, roots).run(alive)
    return exact.replace(work=exact.work + found.work)
