"""The two papers joined: a coarse-to-fine search on lookups, pruned by Chebyshev's bound."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax.chunks import Array, interleaved_sum, take
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.hierarchy import Component, parts_at
from dpmjax.scoring.bounds import LookupTable, Quantised
from dpmjax.scoring.placement import part_levels
from dpmjax.scoring.tiles import Tiles
from dpmjax.search.cf import Descent
from dpmjax.search.roots import Hypotheses


def search_cf_bounds(
    component: Component,
    pyramid: Pyramid,
    roots: Tiles,
    table: LookupTable,
    cells: Quantised,
    error_probability: Array | float,
    threshold: Array | float,
    stage_thresholds: Array | None = None,
) -> tuple[Hypotheses[jax.Array], jax.Array]:
    """Runs `search_cf` on estimates first, and with full filters only in the tiles that it leaves.

    The estimates rank the places of each window. A running score is a sum of lookups, so Eq. 12 of
    the bounds paper gives it an upper bound, from the sum of its placed filters' variances.

    Args:
        component: The weights.
        pyramid: The features.
        roots: The root's places, in tiles of `root_block`.
        table: The lookup table of `component.filters`.
        cells: The pyramid, quantised with the table's codebook.
        error_probability: The p_e of the bound on a running score.
        threshold: What the last upper bound must beat for its tile to be shortlisted.
        stage_thresholds: [depth - 1] what the earlier ones must reach, if anything.

    Returns:
        What `search_cf` finds in the shortlisted tiles; and how many times a filter was looked up.
    """
    geometry = component.geometry
    chex.assert_shape(table.energies, (*geometry.shape, geometry.parts))
    pyramid, table, cells = jax.tree.map(jnp.asarray, (pyramid, table, cells))
    if stage_thresholds is None:
        stage_thresholds = jnp.full(geometry.depth - 1, -jnp.inf)
    needed = jnp.append(stage_thresholds, threshold)
    # One filter's entries lie together, so that its lookups stay in the cache.
    entries = lax.optimization_barrier(table.scores.transpose(3, 0, 1, 2))
    rough = Descent(component, pyramid, roots, partial(_estimates, entries, cells, pyramid))

    found = Hypotheses.empty(geometry, roots.capacity)
    alive, variances = rough.all_tiles, jnp.zeros(roots.capacity, jnp.float32)
    for depth in range(geometry.depth):
        found = rough.step(depth, alive, found)
        add = partial(_add_variances, table, cells, pyramid, found, depth)
        variances = rough.fold(depth, alive, add, variances)
        upper = found.partial_scores[:, depth] + jnp.sqrt(variances / error_probability)
        alive &= (upper > -jnp.inf) & (upper >= needed[depth])
    return Descent.with_filters(component, pyramid, roots).run(alive, None), found.evaluations


def _estimates(
    entries: jax.Array,
    cells: Quantised,
    pyramid: Pyramid,
    depth: int,
    level: jax.Array,
    corners: jax.Array,
    side: int,
) -> jax.Array:
    """Is a `Scorer` that adds up `entries` [parts, rows, columns, K]."""
    _, rows, columns, _ = entries.shape
    addresses = pyramid.addresses(level, corners, (side + rows - 1, side + columns - 1))
    codes = take(cells.codes, lax.optimization_barrier(addresses.transpose(0, 2, 3, 1)))
    codes = lax.optimization_barrier(codes.astype(jnp.int32))
    starts = np.arange(entries.size, dtype=np.int32).reshape(entries.shape)[parts_at(depth)]
    terms = [
        take(
            entries.reshape(-1),
            codes[:, y : y + side, x : x + side] + starts[:, y, x, :1, None, None],
        )
        for y, x in np.ndindex(rows, columns)
    ]
    return lax.optimization_barrier(interleaved_sum(terms))


def _add_variances(
    table: LookupTable,
    cells: Quantised,
    pyramid: Pyramid,
    found: Hypotheses[jax.Array],
    depth: int,
    slots: jax.Array,
    variances: jax.Array,
) -> jax.Array:
    """Adds m (Eq. 14) of one depth's filters, at the places that they took."""
    rows, columns, _ = table.energies.shape
    level = part_levels(pyramid, found.levels[slots], depth + 1)[-1]
    places = found.places[slots, parts_at(depth)]
    errors = take(cells.errors, pyramid.addresses(level[:, None], places, (rows, columns)))
    weights = table.energies[..., parts_at(depth)].transpose(2, 0, 1) / table.channels
    own = jnp.sum(lax.optimization_barrier(errors * weights).reshape(len(slots), -1), axis=1)
    return variances.at[slots].add(own, mode="drop")
