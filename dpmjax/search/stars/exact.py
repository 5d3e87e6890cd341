"""Exact inference in a mixture of stars: all responses, then distance transforms."""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax

from dpmjax.chunks import Array, for_each_chunk, take
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.star import PART_SIDE
from dpmjax.queues import Queue
from dpmjax.scoring import maps
from dpmjax.scoring.maps import TILE
from dpmjax.scoring.products import product_kernel
from dpmjax.scoring.springs import Springs
from dpmjax.search.stars.bank import NARROW_REACH, Bank, Filters
from dpmjax.search.stars.parts import constant_stages, place_parts
from dpmjax.search.stars.records import Candidates, Found, MapTypes, Memory, blank_memory
from dpmjax.search.stars.responses import WholeMap
from dpmjax.search.stars.scene import ROUNDING, Batch, Scene
from dpmjax.search.stars.sites import Sites

FULL_MAPS: MapTypes = Filters(("float32",), ("float32",))
_TAPS = 2 * NARROW_REACH + 2
_TILES_PER_CHUNK = 2


def search_star_exact(
    bank: Bank,
    pyramid: Pyramid,
    sites: Sites,
    threshold: Array | float,
    memory: Memory | None = None,
) -> Found:
    """Finds the best placement at every root place, and returns those above `threshold`."""
    scene = Scene.of(bank, pyramid, sites)
    memory, filtered = full_maps(scene, memory)
    [blocks], [parts] = memory.blocks, memory.parts
    best_gains = distance_transform(scene, parts)

    def step(batch: Batch, queue: Queue[Candidates], _: None) -> tuple[Queue[Candidates], None]:
        roots = scene.root_scores(blocks, batch)
        totals = lax.optimization_barrier(roots + _part_sums(scene, best_gains, batch))
        needed = jnp.maximum(reduce(jnp.maximum, totals), threshold)
        # A caller's own features can give scores so large that a fixed margin would round away.
        needed -= ROUNDING * jnp.clip(jnp.abs(needed), 1, 1e30)
        # The transform keeps no arguments: only these few roots need to know where parts went.
        queue = scene.seed(queue, batch, totals > needed, roots)
        return place_parts(scene, queue, WholeMap(parts), constant_stages(scene, -jnp.inf))[0], None

    found, room, _ = scene.search(threshold, step, scene.no_placements(), memory.candidates, None)
    counts = filtered, jnp.zeros_like(filtered)
    return Found(*found, *counts, jnp.asarray(threshold), memory._replace(candidates=room))


def full_maps(scene: Scene, memory: Memory | None) -> tuple[Memory, jax.Array]:
    """Applies every filter everywhere. Returns the maps, and how often a filter was applied."""
    kernels = Filters(
        *(product_kernel(scene.pyramid.cells, each) for each in scene.bank.transformed)
    )
    memory = memory or blank_memory(scene.bank, scene.sites, scene.pyramid.lanes, FULL_MAPS)
    return scene.whole_maps(kernels, memory)


def distance_transform(scene: Scene, responses: jax.Array) -> jax.Array:
    """Returns each part's best gain [slots, filters] from each of its anchors.

    Roots are two cells apart for a part, so its anchors all have one parity along each axis, and
    only those are computed. The transform is separable: first along rows, then along columns.
    """
    sites, chunk = scene.sites, _TILES_PER_CHUNK * scene.pyramid.lanes
    springs = Springs(*(field.reshape(-1, 2) for field in scene.bank.springs))
    parity = scene.bank.anchors.reshape(-1, 2) % 2
    span = 2 * TILE - 1

    def step(first: jax.Array, gains: jax.Array) -> jax.Array:
        level, corner, _ = sites.anchors.locate(first + jnp.arange(chunk))
        last = take(scene.pyramid.levels.grid, level) + sites.padding - PART_SIDE
        reach = jnp.minimum(springs.reach.max(axis=0), last.max(axis=0) + sites.padding + PART_SIDE)

        def block(shift: jax.Array, best: jax.Array) -> jax.Array:
            places, costs, barred = [], [], []
            for axis in (0, 1):
                start = shift[axis] - reach[axis]
                moves = start + jnp.arange(_TAPS)[:, None] - parity[:, axis]
                costs.append(springs.along(axis).cost(moves))
                places.append(2 * corner[:, axis, None] + start + jnp.arange(span + _TAPS - 1))
                valid = (places[axis] >= -sites.padding[axis]) & (
                    places[axis] <= last[:, axis, None]
                )
                barred.append(jnp.where(valid, 0, jnp.inf).astype(jnp.float32))
            down, across = maps.slot_terms(sites.parts, level[:, None], *places)
            down, across, costs, barred = lax.optimization_barrier((down, across, costs, barred))
            taps = [slice(tap, tap + span, 2) for tap in range(_TAPS)]
            by_row = reduce(jnp.maximum, (
                take(responses, down[..., None] + across[:, None, tap])
                - (cost + barred[1][:, None, tap, None])
                for tap, cost in zip(taps, costs[1], strict=True)
            ))  # fmt: skip
            by_row = lax.optimization_barrier(by_row - barred[0][..., None, None])
            by_tap = (by_row[:, tap] - cost for tap, cost in zip(taps, costs[0], strict=True))
            return reduce(jnp.maximum, by_tap, best)

        best = jnp.full((chunk, TILE, TILE, responses.shape[1]), -jnp.inf, jnp.float32)
        best = lax.optimization_barrier(scene.fold_blocks(2 * reach + 2, _TAPS, block, best))
        best = lax.optimization_barrier(maps.in_z_order(best)).reshape(-1, responses.shape[1])
        return lax.dynamic_update_slice_in_dim(gains, best, first * TILE**2, 0)

    gains = jnp.zeros(((sites.anchors.capacity + chunk) * TILE**2, responses.shape[1]), jnp.float32)
    return for_each_chunk(0, sites.anchors.count, chunk, step, gains)


def _part_sums(scene: Scene, best_gains: jax.Array, batch: Batch) -> jax.Array:
    """Adds up the best gains of each root's parts, to [components, slots of the batch]."""
    bank = scene.bank
    level = jnp.maximum(take(scene.pyramid.levels.finer, batch.level), 0)
    corners = batch.corner + bank.anchors[:, :, None] // 2
    filters = jnp.arange(best_gains.shape[1]).reshape(bank.components, bank.parts, 1)
    gains = maps.read_tiles(best_gains, scene.sites.anchors, level, corners, filters)
    return maps.as_slots(reduce(jnp.add, (gains[:, part] for part in range(bank.parts))))
