"""The cascade of parts, in two passes: first with cheap scores, then with full filters.

voc-release5's roots let a third of all places through, and those need nearly every cheap score. So
cheap scores are computed everywhere, and the first pass starts on whole squares of roots, as branch
and bound does. It keeps the same roots as it would one by one, several times sooner.
"""

import itertools
from functools import partial, reduce

import jax
import jax.numpy as jnp

from dpmjax._kernels.arrays import Array, take
from dpmjax._kernels.lookup import gathered
from dpmjax._kernels.maps import Kernel
from dpmjax._kernels.queues import Queue
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.cascades import Stages
from dpmjax.scoring.bounds import LookupTable, chebyshev_radius, moments
from dpmjax.scoring.filters import response_kernel
from dpmjax.search.placements import FILTERED, LOOKED_UP, PROJECTED, Placements, Query
from dpmjax.search.stars.bank import Bank, Filters
from dpmjax.search.stars.parts import Known, cells_met, filter_roots, place_parts
from dpmjax.search.stars.scene import ROUNDING, Batch, Candidates, Scene, as_placements
from dpmjax.search.stars.sites import Sites
from dpmjax.search.stars.trees import PartTrees, branch

_TYPICAL_ERROR = 0.15  # |e|² of HOG with 256 codewords. Any value keeps the bound valid.


def search_cascade_pca(bank: Bank, pyramid: Pyramid, sites: Sites, query: Query) -> Placements:
    """The cascade of Felzenszwalb, Girshick and McAllester, whose first pass works in a subspace.

    The query's aids are the projected filters, the order [components, parts] of the parts, and the
    thresholds of the full and of the projected filters. Its cells are projected too.
    """
    projected, order, full, first = query.aids
    kernels = Filters(*(response_kernel(filters, query.encoded) for filters in projected))
    scene = Scene.of(bank, pyramid, sites)
    return _cascade(scene, kernels, PROJECTED, order, (first, full), query.threshold)


def search_cascade_bounds(bank: Bank, pyramid: Pyramid, sites: Sites, query: Query) -> Placements:
    """The cascade whose first pass holds upper bounds against the full thresholds (section 4.2).

    A running score is itself a sum of lookups, so Eq. 12 applies to it as a whole, with the sum of
    its filters' m. That radius is concave, so it lies under any of its tangents. A tangent is
    linear in m, so each filter can carry its own share.

    The query's aids are the filters' rounded lookup tables, p_e, the order of the parts, and the
    thresholds of the full filters. Its cells are quantised with the tables' codebook.
    """
    scene, (tables, error_probability, order, full) = Scene.of(bank, pyramid, sites), query.aids
    blocks, parts = (table.energies.sum(axis=(0, 1)) for table in tables)
    owner = jnp.sum(jnp.arange(len(blocks))[:, None] >= bank.first_blocks[1:-1], axis=1)
    owns = owner == jnp.arange(bank.components)[:, None]
    energy = jnp.sum(owns * blocks, axis=1) + parts.reshape(bank.components, -1).sum(axis=1)
    typical = energy * _TYPICAL_ERROR / tables.parts.channels + 1e-24
    radius, slope = jax.vmap(jax.value_and_grad(chebyshev_radius), (0, None))(
        typical, error_probability
    )

    def upper(table: LookupTable, slope: jax.Array, addresses: jax.Array) -> tuple[jax.Array]:
        estimate, variance = moments(table, query.encoded, addresses)
        return (estimate + table.scores.rounding + slope * variance,)

    kernels: Filters[Kernel] = Filters(
        partial(upper, tables.blocks, gathered(slope, owner)),
        partial(upper, tables.parts, gathered(slope, jnp.arange(len(parts)) // bank.parts)),
    )
    lowered = jax.tree.map(lambda needed: needed - (radius - slope * typical)[:, None], full)
    return _cascade(scene, kernels, LOOKED_UP, order, (lowered, full), query.threshold)


def _cascade(
    scene: Scene,
    kernels: Filters[Kernel],
    cheap_work: Array,
    order: Array,
    stages: tuple[Stages, Stages],
    threshold: Array,
) -> Placements:
    order, (first, full) = jax.tree.map(jnp.asarray, (order, stages))
    [blocks], [cheap], cells = scene.maps(kernels)
    trees = PartTrees.of(cheap)

    def admits(rows: Candidates) -> jax.Array:
        terms = jnp.arange(len(rows.slot)) * rows.gains.shape[1] + take(order, rows.component).T
        running = itertools.accumulate([rows.gains[:, 0], *gathered(rows.gains.ravel(), terms + 1)])
        needed = take(first.scores, rows.component).T - ROUNDING
        return reduce(jnp.logical_and, map(jnp.greater_equal, running, needed))

    def from_root(rows: Candidates, live: jax.Array) -> tuple[Candidates, jax.Array]:
        return rows._replace(gains=rows.gains.at[:, 1:].set(0)), live

    def step(batch: Batch, queue: Queue, exact: Known) -> tuple[Queue, Known]:
        roots = scene.root_scores(blocks, batch)
        queue = branch(scene, trees, batch, roots, first.scores[:, -1], queue, admits)
        queue, _ = place_parts(scene, queue.sift(from_root), (cheap, exact[1]), first, order)
        afresh = queue.sift(lambda rows, live: (scene.candidates(*rows[:4]), live))
        return place_parts(scene, *filter_roots(scene, afresh, exact, full), full, order)

    found, exact = scene.search(threshold, step, scene.no_placements(), scene.exact_parts.start())
    return as_placements(found, FILTERED * cells_met(exact) + cheap_work * cells)
