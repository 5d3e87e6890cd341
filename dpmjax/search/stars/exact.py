"""Exact inference in a mixture of stars: all responses, then distance transforms."""

import chex
import jax
import jax.numpy as jnp

from dpmjax._kernels.arrays import Array, take, total
from dpmjax._kernels.loops import tabulate
from dpmjax._kernels.maps import TILE, Map
from dpmjax._kernels.pooling import first_maximum, transposed
from dpmjax._kernels.queues import Queue, shortlist
from dpmjax.features.pyramid import Pyramid
from dpmjax.scoring.springs import best_place, distance_transform
from dpmjax.search.placements import FILTERED, Placements, Query
from dpmjax.search.stars.bank import Bank
from dpmjax.search.stars.parts import (
    all_windows,
    cells_met,
    constant_stages,
    filter_roots,
    place_parts,
)
from dpmjax.search.stars.scene import ROUNDING, TILES_PER_BATCH, Candidates, Scene, as_placements
from dpmjax.search.stars.sites import Sites

_PLACED_PER_CHUNK = 8


def search_star_exact(bank: Bank, pyramid: Pyramid, sites: Sites, query: Query) -> Placements:
    """Finds the best component and placement at every root place that beats the threshold."""
    scene, roots = Scene.of(bank, pyramid, sites), sites.roots
    bank, (blocks, parts, cells) = scene.bank, scene.full_maps()
    parity, limits = bank.anchors.reshape(-1, 2) % 2, (-scene.sites.padding, scene.last_places)
    gains = distance_transform(parts, bank.springs, parity, scene.sites.anchors, *limits)
    filters = jnp.arange(len(parity)).reshape(bank.components, bank.parts).T

    def best_components(tiles: jax.Array) -> tuple[jax.Array, ...]:
        batch = scene.batch(tiles)
        own, shifts = scene.root_scores(blocks, batch), bank.anchors.swapaxes(0, 1) // 2
        terms = batch.read(gains, scene.part_level(batch.level), shifts, filters)
        totals = total([own, *(terms[:, :, part] for part in range(bank.parts))])
        best, component = first_maximum(jnp.moveaxis(totals, 2, 0))
        own = jnp.take_along_axis(own, component[:, :, None], 2, mode="promise_in_bounds")[:, :, 0]
        return tuple(transposed(each, 2, 0, 1) for each in (best, component, own))

    blank = tuple(jnp.zeros((TILE, TILE), kind) for kind in (jnp.float32, int, jnp.float32))
    tables = tabulate(best_components, roots.count, roots.capacity, TILES_PER_BATCH, blank)
    scores, components, root_gains = (each[: roots.capacity].ravel() for each in tables)
    level, corner, _ = roots.locate(jnp.arange(roots.capacity))
    scores = jnp.where(jnp.arange(len(scores)) < roots.count * TILE**2, scores, -jnp.inf)
    # A caller's own features can give scores so large that a fixed margin would round away.
    least = query.threshold - ROUNDING * jnp.clip(jnp.abs(query.threshold), 1, 1e30)
    chosen, floor = shortlist(scores, least, query.room)

    # The transform keeps no arguments: only these few roots need to know where their parts went.
    def place(slots: jax.Array, live: jax.Array, found: Queue) -> Queue:
        slots = jnp.where(live, slots, 0)
        rows = scene.in_slots(level, corner, slots, jnp.where(live, take(components, slots), 0))
        rows = _with_best_parts(scene, parts, rows.with_root_gain(take(root_gains, slots)))
        return found.extended(rows.placed, live & (rows.scores > query.threshold))

    found = chosen.fold(place, scene.no_placements(query.room), _PLACED_PER_CHUNK)
    return as_placements(found, FILTERED * cells, floor)


def rescore_star(
    bank: Bank, pyramid: Pyramid, sites: Sites, found: Placements, chosen: Array
) -> Placements:
    """Places the parts of the `chosen` [slots] anew. Their roots, and the others, stay.

    A root that leaves some part no place scores minus infinity.
    """
    chex.assert_shape(found.places, (len(chosen), 1 + bank.parts, 2))
    scene, slots = Scene.of(bank, pyramid, sites), jnp.arange(len(chosen))
    rows = scene.candidates(slots, found.views, found.levels, found.places[:, 0])
    queue = Queue.empty(rows, len(slots)).extended(rows, jnp.asarray(chosen))
    stages = constant_stages(scene, -jnp.inf)
    queue, known = filter_roots(scene, queue, scene.exact_parts.start(), stages)
    (placed, count), known = place_parts(scene, queue, known, stages)
    targets = jnp.where(jnp.arange(len(placed.slot)) < count, placed.slot, len(slots))
    found = found.replace(scores=jnp.where(chosen, -jnp.inf, found.scores))
    new = {
        name: jnp.asarray(found.rows[name]).at[targets].set(column, mode="drop")
        for name, column in placed.placed.items()
    }
    return found.replace(**new, work=found.work + FILTERED * cells_met(known))


def star_maps(bank: Bank, pyramid: Pyramid, sites: Sites) -> jax.Array:
    """Returns [components, slots, 2 + parts] each root's score, and its filters' responses."""
    scene = Scene.of(bank, pyramid, sites)
    (blocks, parts, _), batch = scene.full_maps(), scene.batch(jnp.arange(sites.roots.capacity))
    roots = scene.root_sums(blocks, batch).transpose(2, 3, 0, 1).reshape(bank.components, -1)
    slots = jnp.arange(roots.shape[1])

    def of_component(component: jax.Array, root: jax.Array) -> jax.Array:
        rows = scene.in_slots(*batch[:2], slots, jnp.full_like(slots, component))
        window = all_windows(scene, rows)
        # The best places are constant near the weights, so gradients need not follow the search.
        gain, place = best_place(*jax.lax.stop_gradient((parts, window)))
        own = parts.read(window.level, place[None, :, 0], place[None, :, 1], window.filter)[0, 0]
        cost = jnp.where(
            gain > -jnp.inf, window.springs.cost(place - window.anchor).sum(1), jnp.inf
        )
        gains = (own - cost).reshape(len(slots), -1).sum(axis=1) + scene.bias(component, rows.level)
        return jnp.column_stack([root + gains, root, own.reshape(len(slots), -1)])

    return jax.lax.map(lambda each: of_component(*each), (jnp.arange(len(roots)), roots))


def _with_best_parts(scene: Scene, parts: Map, rows: Candidates) -> Candidates:
    gain, place = best_place(parts, all_windows(scene, rows))
    gains = jnp.concatenate([rows.gains[:, :1], gain.reshape(len(rows.slot), -1)], axis=1)
    return rows._replace(gains=gains, low=place.reshape(rows.low.shape))
