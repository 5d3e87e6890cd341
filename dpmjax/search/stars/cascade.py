"""The cascade of parts, in two passes: first with cheap scores, then with full filters.

voc-release5's roots let a third of all places through, and those need nearly every cheap score. So
cheap scores are computed everywhere, and the first pass starts on whole squares of roots, as branch
and bound does. It keeps the same roots as it would one by one, several times sooner.
"""

import itertools
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax

from dpmjax.chunks import Array, take
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.star import Stages
from dpmjax.queues import Queue
from dpmjax.scoring import bounds, maps
from dpmjax.scoring.bounds import Quantised, RoundedTable
from dpmjax.scoring.products import product_kernel
from dpmjax.search.stars.bank import Bank, Filters
from dpmjax.search.stars.parts import filter_roots, place_parts
from dpmjax.search.stars.records import Candidates, Found, MapTypes, Memory, blank_memory
from dpmjax.search.stars.responses import LazyProducts, WholeMap
from dpmjax.search.stars.scene import ROUNDING, Batch, Scene
from dpmjax.search.stars.sites import Sites
from dpmjax.search.stars.trees import PartTrees, branch

CASCADE_MAPS: MapTypes = Filters(("float32",), ("int16", "float32"))
_TYPICAL_ERROR = 0.15  # |e|² with 256 codewords. Any value keeps the bound valid.


def search_cascade_pca(
    bank: Bank,
    pyramid: Pyramid,
    sites: Sites,
    projected: Filters[Array],
    cells: Array,
    order: Array,
    stages: tuple[Stages, Stages],
    threshold: Array | float,
    memory: Memory | None = None,
) -> Found:
    """The cascade of Felzenszwalb, Girshick and McAllester, whose first pass works in a subspace.

    Args:
        bank: The model.
        pyramid: The features.
        sites: Where its filters may stand.
        projected: `bank.projected(axes).transformed`, for the PCA's axes.
        cells: `pyramid.cells` times the same axes.
        order: [components, parts] the order of the parts.
        stages: The thresholds of the full filters, and those of the projected ones.
        threshold: The score to beat.
        memory: That of an earlier result, to be overwritten.
    """
    kernels = Filters(*(product_kernel(cells, filters) for filters in projected))
    return _cascade(Scene.of(bank, pyramid, sites), kernels, order, *stages, threshold, memory)


def search_cascade_bounds(
    bank: Bank,
    pyramid: Pyramid,
    sites: Sites,
    tables: Filters[RoundedTable],
    cells: Quantised,
    error_probability: Array | float,
    order: Array,
    stages: Stages,
    threshold: Array | float,
    memory: Memory | None = None,
) -> Found:
    """The cascade whose first pass holds upper bounds against the full thresholds (section 4.2).

    A running score is itself a sum of lookups, so Eq. 12 applies to it as a whole, with M the sum
    of its filters' m. Its radius sqrt(M / p_e) is at most the tangent (M / t + t) / (2 sqrt(p_e))
    for any t. That is linear in M, so each filter can carry its own share.

    Args:
        bank: The model.
        pyramid: The features.
        sites: Where its filters may stand.
        tables: The rounded lookup tables of `bank.filters`.
        cells: The pyramid, quantised with the tables' codebook.
        error_probability: The p_e of the bound on a running score.
        order: [components, parts] the order of the parts.
        stages: The thresholds of the full filters.
        threshold: The score to beat.
        memory: That of an earlier result, to be overwritten.
    """
    scene = Scene.of(bank, pyramid, sites)
    owns = scene.block_owners
    blocks, parts = (table.energies.sum(axis=(0, 1)) for table in tables)
    energy = jnp.sum(owns * blocks, axis=1) + parts.reshape(bank.components, -1).sum(axis=1)
    touch = jnp.sqrt(energy * _TYPICAL_ERROR / pyramid.cells.shape[1]) + 1e-12
    half = 1 / (2 * jnp.sqrt(error_probability))
    slopes = half * jnp.sum(owns / touch[:, None], axis=0), half / touch.repeat(bank.parts)

    def upper(table: RoundedTable, slope: jax.Array, addresses: jax.Array) -> tuple[jax.Array]:
        estimate, variance, rounding = bounds.patch_lookups(table, cells, addresses)
        return (estimate + rounding + slope * variance,)

    kernels: Filters[maps.Kernel] = Filters(
        *(
            partial(upper, *pair)
            for pair in zip(tables, lax.optimization_barrier(slopes), strict=True)
        )
    )
    lowered = jax.tree.map(lambda needed: needed - half * touch[:, None], stages)
    return _cascade(scene, kernels, order, stages, lowered, threshold, memory)


def project_pyramid(axes: Array, pyramid: Pyramid) -> jax.Array:
    """Returns the pyramid's cells [capacity, k] in the coordinates of `axes` [32, k]."""
    return jnp.dot(pyramid.cells, axes, precision=lax.Precision.HIGH)


def _cascade(
    scene: Scene,
    kernels: Filters[maps.Kernel],
    order: Array,
    full: Stages,
    first: Stages,
    threshold: Array | float,
    memory: Memory | None,
) -> Found:
    order, full, first = jax.tree.map(jnp.asarray, (order, full, first))
    memory = memory or blank_memory(scene.bank, scene.sites, scene.pyramid.lanes, CASCADE_MAPS)
    exact = LazyProducts.empty(memory.parts[1])

    def parts_kernel(addresses: jax.Array) -> tuple[jax.Array]:
        return (maps.in_units(kernels.parts(addresses)[0], scene.bank.unit),)

    memory, approximated = scene.whole_maps(
        kernels._replace(parts=parts_kernel), memory._replace(parts=memory.parts[:1])
    )
    [blocks], [cheap] = memory.blocks, memory.parts
    trees = PartTrees.of(cheap, None, scene.bank.unit)

    def admits(rows: Candidates) -> jax.Array:
        in_order = jnp.take_along_axis(rows.gains[:, 1:], take(order, rows.component), axis=1)
        running = itertools.accumulate([rows.gains[:, 0], *lax.optimization_barrier(in_order).T])
        needed = take(first.scores, rows.component).T - ROUNDING
        return reduce(jnp.logical_and, map(jnp.greater_equal, running, needed))

    def from_root(rows: Candidates, live: jax.Array) -> tuple[Candidates, jax.Array]:
        return rows._replace(gains=rows.gains.at[:, 1:].set(0)), live

    def afresh(rows: Candidates, live: jax.Array) -> tuple[Candidates, jax.Array]:
        return from_root(scene.with_all_moves(rows), live)

    def step(batch: Batch, queue: Queue, exact: LazyProducts) -> tuple[Queue, LazyProducts]:
        roots = scene.root_scores(blocks, batch)
        queue = branch(scene, trees, batch, roots, first.scores[:, -1], queue, admits)
        queue, _ = place_parts(
            scene, queue.sift(scene.chunk, from_root), WholeMap(cheap, trees.unit), first, order
        )
        queue, filtered = filter_roots(scene, queue.sift(scene.chunk, afresh), full)
        exact = exact._replace(filtered=exact.filtered + filtered)
        return place_parts(scene, queue, exact, full, order)

    found, room, exact = scene.search(
        threshold, step, scene.no_placements(), memory.candidates, exact
    )
    memory = Memory(room, memory.blocks, (cheap, exact.values))
    return Found(*found, exact.filtered, approximated, jnp.asarray(threshold), memory)
