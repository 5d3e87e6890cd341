"""The methods `dtbb` and `dtbb-bounds`: branch and bound on exact scores, or on their bounds."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.loops import while_loop
from dpmjax._kernels.maps import Kernel
from dpmjax._kernels.queues import Queue
from dpmjax.features.pyramid import Pyramid
from dpmjax.scoring.bounds import chebyshev_radius, moments
from dpmjax.search.placements import FILTERED, LOOKED_UP, Placements, Query
from dpmjax.search.stars.bank import Bank, Filters
from dpmjax.search.stars.parts import Known, cells_met, constant_stages, filter_roots, place_parts
from dpmjax.search.stars.scene import Batch, Scene, as_placements
from dpmjax.search.stars.sites import Sites
from dpmjax.search.stars.trees import PartTrees, bound_nodes, branch, narrow_part

# The search for the best k lowers its threshold in these steps, and then all the way.
_DESCENT = np.float32([*np.arange(2, -0.4, -0.4), *np.arange(-0.4, -1.5, -0.15), -np.inf])


def search_dtbb(bank: Bank, pyramid: Pyramid, sites: Sites, query: Query) -> Placements:
    """Returns what `search_star_exact` does, without a distance transform."""
    scene = Scene.of(bank, pyramid, sites)
    blocks, parts, cells = scene.full_maps()
    trees, known = PartTrees.of(parts, parts), (parts, jnp.zeros((), int))

    def step(floor: jax.Array, batch: Batch, queue: Queue, _: None) -> tuple[Queue, None]:
        queue = branch(scene, trees, batch, scene.root_scores(blocks, batch), floor, queue)
        return place_parts(scene, queue, known, constant_stages(scene, floor))[0], None

    found, _, floor = _descend(scene, step, None, query)
    return as_placements(found, FILTERED * cells, floor)


def search_dtbb_bounds(bank: Bank, pyramid: Pyramid, sites: Sites, query: Query) -> Placements:
    """Runs `search_dtbb` on Chebyshev bounds, and full filters on its shortlist (section 4.1).

    The query's aids are the filters' rounded lookup tables, and the chance p_e that one filter's
    bound fails at one place. Its cells are quantised with the tables' codebook.
    """
    scene, (tables, error_probability) = Scene.of(bank, pyramid, sites), query.aids

    def of_blocks(addresses: jax.Array) -> tuple[jax.Array, jax.Array]:
        # A root's blocks add their variances before the root's one interval is formed.
        estimate, variance = moments(tables.blocks, query.encoded, addresses)
        return estimate + tables.blocks.scores.rounding, variance

    def of_parts(addresses: jax.Array) -> tuple[jax.Array, jax.Array]:
        estimate, variance = moments(tables.parts, query.encoded, addresses)
        radius = chebyshev_radius(variance, error_probability) + tables.parts.scores.rounding
        return estimate + radius, estimate - radius

    kernels: Filters[Kernel] = Filters(of_blocks, of_parts)
    (estimates, variances), intervals, cells = scene.maps(kernels, count=2)
    trees = PartTrees.of(*intervals)
    # The heaviest parts have the widest intervals, so knowing them prunes most.
    order = jnp.argsort(-tables.parts.energies.sum(axis=(0, 1)).reshape(bank.components, -1))

    def step(floor: jax.Array, batch: Batch, queue: Queue, exact: Known) -> tuple[Queue, Known]:
        radius = chebyshev_radius(scene.root_sums(variances, batch), error_probability)
        roots = jnp.where(batch.valid, scene.root_scores(estimates, batch) + radius, -jnp.inf)
        queue, stages = (
            branch(scene, trees, batch, roots, floor, queue),
            constant_stages(scene, floor),
        )
        queue, exact = filter_roots(scene, queue, exact, stages)
        queue = queue.sift(partial(bound_nodes, scene, trees, 0, floor))
        narrow = partial(narrow_part, scene, trees, floor)
        return place_parts(scene, queue, exact, stages, order, narrow)

    found, exact, floor = _descend(scene, step, scene.exact_parts.start(), query)
    return as_placements(found, FILTERED * cells_met(exact) + LOOKED_UP * cells, floor)


def _descend[State](
    scene: Scene,
    step: Callable[[jax.Array, Batch, Queue, State], tuple[Queue, State]],
    state: State,
    query: Query,
) -> tuple[Queue, State, jax.Array]:
    """Searches at falling floors until one yields enough placements, or is the threshold.

    The work of a search grows so fast as its floor falls that the last one dominates.
    """
    floors = jnp.maximum(jnp.where(query.enough > 0, _DESCENT, -jnp.inf), query.threshold)

    def unfinished(carried: tuple) -> jax.Array:
        found, _, done = carried
        return (done == 0) | ((found.count < query.enough) & (floors[done - 1] > floors[-1]))

    def one(carried: tuple) -> tuple:
        found, state, done = carried
        return *scene.search(floors[done], partial(step, floors[done]), found, state), done + 1

    start = scene.no_placements(), state, jnp.zeros((), int)
    found, state, done = while_loop(unfinished, one, start)
    return found, state, floors[done - 1]
