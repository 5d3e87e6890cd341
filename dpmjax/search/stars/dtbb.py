"""The methods `dtbb` and `dtbb-bounds`: branch and bound on exact scores, or on their bounds."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax.chunks import Array
from dpmjax.features.pyramid import Pyramid
from dpmjax.queues import Queue
from dpmjax.scoring import bounds
from dpmjax.scoring.bounds import Quantised, RoundedTable
from dpmjax.scoring.maps import Kernel, in_units
from dpmjax.search.stars.bank import Bank, Filters
from dpmjax.search.stars.exact import full_maps
from dpmjax.search.stars.parts import constant_stages, filter_roots, place_parts
from dpmjax.search.stars.records import (
    Candidates,
    Found,
    MapTypes,
    Memory,
    blank_memory,
)
from dpmjax.search.stars.responses import LazyProducts, WholeMap
from dpmjax.search.stars.scene import Batch, Scene
from dpmjax.search.stars.sites import Sites
from dpmjax.search.stars.trees import PartTrees, bound_nodes, branch, narrow_part

BOUND_MAPS: MapTypes = Filters(("float32", "float32"), ("int16", "int16", "float32"))
# The search for the best k lowers its threshold in these steps, and then all the way.
_DESCENT = np.float32([*np.arange(2, -0.4, -0.4), *np.arange(-0.4, -1.5, -0.15), -np.inf])


def search_dtbb(
    bank: Bank,
    pyramid: Pyramid,
    sites: Sites,
    threshold: Array | float,
    best: Array | int = 0,
    memory: Memory | None = None,
) -> Found:
    """Returns what `search_star_exact` does, without a distance transform.

    Given `best`, it may stop at a higher floor that at least this many placements beat.
    """
    scene = Scene.of(bank, pyramid, sites)
    memory, filtered = full_maps(scene, memory)
    [blocks], [parts] = memory.blocks, memory.parts
    trees = PartTrees.of(parts, parts)

    def step(floor: jax.Array, batch: Batch, queue: Queue, _: None) -> tuple[Queue, None]:
        queue = branch(scene, trees, batch, scene.root_scores(blocks, batch), floor, queue)
        return place_parts(scene, queue, WholeMap(parts), constant_stages(scene, floor))[0], None

    found, room, _, floor = _descend(scene, step, memory.candidates, None, threshold, best)
    return Found(
        *found, filtered, jnp.zeros_like(filtered), floor, memory._replace(candidates=room)
    )


def search_dtbb_bounds(
    bank: Bank,
    pyramid: Pyramid,
    sites: Sites,
    tables: Filters[RoundedTable],
    cells: Quantised,
    error_probability: Array | float,
    threshold: Array | float,
    best: Array | int = 0,
    memory: Memory | None = None,
) -> Found:
    """Runs `search_dtbb` on Chebyshev bounds, and full filters on its shortlist (section 4.1).

    Args:
        bank: The model.
        pyramid: The features.
        sites: Where its filters may stand.
        tables: The rounded lookup tables of `bank.filters`.
        cells: The pyramid, quantised with the tables' codebook.
        error_probability: The chance p_e that one filter's bound fails at one place.
        threshold: The score to beat.
        best: As for `search_dtbb`.
        memory: That of an earlier result, to be overwritten.
    """
    scene = Scene.of(bank, pyramid, sites)

    def intervals(addresses: jax.Array) -> tuple[jax.Array, jax.Array]:
        estimate, variance, rounding = bounds.patch_lookups(tables.parts, cells, addresses)
        radius = lax.optimization_barrier(jnp.sqrt(variance * (1 / error_probability)) + rounding)
        return in_units(estimate + radius, bank.unit), -in_units(radius - estimate, bank.unit)

    def moments(addresses: jax.Array) -> tuple[jax.Array, jax.Array]:
        # A root's blocks add their variances before the root's one interval is formed.
        estimate, variance, rounding = bounds.patch_lookups(tables.blocks, cells, addresses)
        return estimate + rounding, variance

    kernels: Filters[Kernel] = Filters(moments, intervals)
    memory = memory or blank_memory(bank, sites, pyramid.lanes, BOUND_MAPS)
    *intervals_memory, exact_memory = memory.parts
    memory, looked_up = scene.whole_maps(kernels, memory._replace(parts=tuple(intervals_memory)))
    (estimates, variances), (upper, lower) = memory.blocks, memory.parts
    trees = PartTrees.of(upper, lower, bank.unit)
    # The heaviest parts have the widest intervals, so knowing them prunes most.
    order = jnp.argsort(-tables.parts.energies.sum(axis=(0, 1)).reshape(bank.components, -1))

    def step(
        floor: jax.Array, batch: Batch, queue: Queue, exact: LazyProducts
    ) -> tuple[Queue, LazyProducts]:
        radius = jnp.sqrt(scene.root_sums(variances, batch) / error_probability)
        queue = branch(
            scene, trees, batch, scene.root_scores(estimates, batch) + radius, floor, queue
        )
        stages = constant_stages(scene, floor)
        queue, filtered = filter_roots(scene, queue, stages)
        queue = queue.sift(scene.chunk, partial(bound_nodes, scene, trees, 0, floor))
        exact = exact._replace(filtered=exact.filtered + filtered)
        return place_parts(
            scene, queue, exact, stages, order, partial(narrow_part, scene, trees, floor)
        )

    exact = LazyProducts.empty(exact_memory)
    found, room, exact, floor = _descend(scene, step, memory.candidates, exact, threshold, best)
    memory = Memory(room, memory.blocks, (*memory.parts, exact.values))
    return Found(*found, exact.filtered, looked_up, floor, memory)


def _descend[State](
    scene: Scene,
    step: Callable[[jax.Array, Batch, Queue, State], tuple[Queue, State]],
    room: Candidates,
    state: State,
    threshold: Array | float,
    best: Array | int,
) -> tuple[Queue, Candidates, State, jax.Array]:
    """Searches at falling floors until one yields `best` placements, or is the threshold.

    The work of a search grows so fast as its floor falls that the last one dominates.
    """
    floors = jnp.maximum(jnp.where(best > 0, _DESCENT, -jnp.inf), threshold)

    def unfinished(carried: tuple) -> jax.Array:
        found, *_, done = carried
        return (done == 0) | ((found.count < best) & (floors[done - 1] > floors[-1]))

    def one(carried: tuple) -> tuple:
        found, room, state, done = carried
        results = scene.search(floors[done], partial(step, floors[done]), found, room, state)
        return *results, done + 1

    found, room, state, done = lax.while_loop(
        unfinished, one, (scene.no_placements(), room, state, 0)
    )
    return found, room, state, floors[done - 1]
