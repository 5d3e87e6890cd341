"""What every search of a star works on: candidates, taken a batch of root tiles at a time.

A batch's queues have room for every root of every component in it, so none can overflow.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpmjax._kernels.arrays import Array, take, total, unravel
from dpmjax._kernels.loops import chunk_size, for_each_chunk, repeat
from dpmjax._kernels.maps import TILE, Kernel, Map, fill_maps
from dpmjax._kernels.on_demand import OnDemand
from dpmjax._kernels.queues import Queue
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.star import PART_SIDE
from dpmjax.scoring.filters import response_kernel
from dpmjax.search.placements import Placements
from dpmjax.search.stars.bank import Bank, Filters
from dpmjax.search.stars.sites import Sites

# Sums in another order round differently. Whatever is this near a threshold is not pruned.
ROUNDING = 1e-4
TILES_PER_BATCH = 32
_MOST_TILES = 1024  # At once on an accelerator, which bounds its memory.


class Candidates(NamedTuple):
    """Roots of one component each, with what is known of their parts.

    Attributes:
        slot: [n] the root's number in its batch: tile after tile, each row by row.
        component: [n].
        level: [n] the root's entry in the table of levels.
        root: [n, 2] its top left cell.
        gains: [n, 1 + parts] what the root with the bias, and each part less its move, adds to the
            score. Until a filter has been applied this is an upper bound, or zero.
        low: [n, parts, 2] the first place that each part may still take.
        high: [n, parts, 2] the last. Once a part is placed, both are its place.
    """

    slot: jax.Array
    component: jax.Array
    level: jax.Array
    root: jax.Array
    gains: jax.Array
    low: jax.Array
    high: jax.Array

    @property
    def scores(self) -> jax.Array:
        """[n] the sum of the gains, in the same order for every method."""
        return total(self.gains[:, term] for term in range(self.gains.shape[1]))

    @property
    def placed(self) -> dict[str, jax.Array]:
        """The rows of `Placements`, once all the parts are placed."""
        return {
            "scores": self.scores,
            "views": self.component,
            "levels": self.level,
            "places": jnp.concatenate([self.root[:, None], self.low], axis=1),
            "partial_scores": jnp.stack(list(itertools.accumulate(self.gains.T)), axis=1),
        }

    def with_root_gain(self, gain: jax.Array) -> "Candidates":
        """Returns them with other gains [n] of their roots."""
        return self._replace(gains=jnp.concatenate([gain[:, None], self.gains[:, 1:]], axis=1))


class Batch(NamedTuple):
    """Some tiles of roots: each one's level [tiles], first place [tiles, 2] and validity.

    `valid` [8, 8, components, tiles] says where each component's root may stand.
    """

    level: jax.Array
    corner: jax.Array
    valid: jax.Array

    def read(self, values: Map, level: jax.Array, shift: Array, filters: Array) -> jax.Array:
        """Returns [8, 8, ..., tiles] for `filters` [...] at `shift` [..., 2] from each root."""
        steps = jnp.arange(TILE).reshape(-1, *[1] * shift.ndim)
        y, x = (self.corner[:, axis] + shift[..., axis, None] + steps for axis in (0, 1))
        return values.read(level, y, x, jnp.asarray(filters)[..., None])


class Scene(NamedTuple):
    """A model and a pyramid, with the steps that all searches share."""

    bank: Bank
    pyramid: Pyramid
    sites: Sites

    @staticmethod
    def of(bank: Bank, pyramid: Pyramid, sites: Sites) -> "Scene":
        """Returns a scene whose arrays can be indexed by traced values."""
        bank, pyramid, sites = jax.tree.map(jnp.asarray, (bank, pyramid, sites))
        if bank.springs.wide:
            # Stopping where no response can pay for the move leaves the search exact.
            cells = pyramid.cells
            used = jnp.where(jnp.arange(len(cells))[:, None] < pyramid.used_cells, cells, cells[-1])
            spread = abs(bank.filters.parts.weights) * jnp.ptp(used, axis=0)
            reach = bank.springs.useful_reach(spread.sum(axis=(1, 2, 3))[:, None], PART_SIDE)
            bank = dataclasses.replace(bank, springs=dataclasses.replace(bank.springs, reach=reach))
        return Scene(bank, pyramid, sites)

    @property
    def batch_tiles(self) -> int:
        """The tiles of roots in a batch."""
        return chunk_size(self.sites.roots.capacity, TILES_PER_BATCH, _MOST_TILES)

    @property
    def last_places(self) -> jax.Array:
        """[entries, 2] the last place that a part may take in each level."""
        return jnp.asarray(self.pyramid.levels.grid + self.sites.padding - PART_SIDE)

    @property
    def exact_parts(self) -> OnDemand:
        """The parts' full responses, to be computed where they are needed."""
        bank, (cells, storage) = self.bank, (self.pyramid.cells, self.pyramid.storage)
        return OnDemand(bank.filters.parts, cells, storage, self.sites.parts, bank.components)

    def maps(
        self, kernels: Filters[Kernel], count: int = 1
    ) -> tuple[list[Map], list[Map], jax.Array]:
        """Returns `count` maps of the root blocks, as many of the parts, and the cells met."""
        places, sizes = (self.sites.blocks, self.sites.parts), self.bank.filters
        filled, cells = [], jnp.zeros((), jnp.float32)
        for kernel, tiles, (filters, _) in zip(kernels, places, sizes, strict=True):
            maps, ran = fill_maps(kernel, self.pyramid.storage, tiles, len(filters), count)
            filled.append(maps)
            cells += ran * float(len(filters) * PART_SIDE**2)
        return filled[0], filled[1], cells

    def full_maps(self) -> tuple[Map, Map, jax.Array]:
        """Is `maps` with the full filters."""
        kernels = (response_kernel(each, self.pyramid.cells) for each in self.bank.filters)
        [blocks], [parts], cells = self.maps(Filters(*kernels))
        return blocks, parts, cells

    def batch(self, tiles: jax.Array) -> Batch:
        """Returns some numbered tiles [n] of roots."""
        level, corner, inside = self.sites.roots.locate(tiles)
        low, high = (take(ends, level).T - corner.T[:, None] for ends in self.sites[1:3])
        steps = jnp.arange(TILE)[:, None, None, None]
        down, across = ((low <= steps) & (steps <= high)).swapaxes(0, 1)
        return Batch(level, corner, down[:, None] & across & inside[:, :, None])

    def sum_blocks(
        self, components: jax.Array, term: Callable[[jax.Array], jax.Array], start: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Adds `term(blocks)` over the roots of some components. Also counts the terms."""
        first, end = (take(self.bank.first_blocks, components + shift) for shift in (0, 1))

        def add(number: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple:
            value = term(jnp.minimum(first + number, end - 1))
            return state[0] + jnp.where(first + number < end, value, 0), state[1] + 1

        return repeat(jnp.max(end - first), add, (start, jnp.zeros((), int)), self.bank.most_blocks)

    def root_sums(self, blocks: Map, batch: Batch) -> jax.Array:
        """Adds up a map of root blocks to [8, 8, components, tiles]."""

        def term(block: jax.Array) -> jax.Array:
            offsets = take(self.bank.block_offsets, block[:, 0])
            return batch.read(blocks, batch.level, offsets, block[:, 0])

        start = jnp.zeros(batch.valid.shape, jnp.float32)
        return self.sum_blocks(jnp.arange(self.bank.components)[:, None], term, start)[0]

    def root_scores(self, blocks: Map, batch: Batch) -> jax.Array:
        """Is `root_sums` plus the bias, and minus infinity where a root may not stand."""
        bias = self.bias(jnp.arange(self.bank.components)[:, None], batch.level)
        return jnp.where(batch.valid, self.root_sums(blocks, batch) + bias, -jnp.inf)

    def bias(self, component: jax.Array, level: jax.Array) -> jax.Array:
        """Returns the bias of components at levels, which broadcast."""
        finest, other = (take(self.bank.biases[:, octave], component) for octave in (0, 1))
        return jnp.where(take(self.sites.octave, level) <= self.bank.finest_octave, finest, other)

    def part_level(self, level: jax.Array) -> jax.Array:
        """Returns the level of the parts, given the root's."""
        return self.pyramid.depth_levels(level, 2)[1]

    def candidates(
        self, slot: Array, component: Array, level: Array, root: Array, side: int = 1
    ) -> Candidates:
        """Returns squares of roots with no gains, whose parts may take any valid place in reach."""
        slot, component, level, root = (jnp.int32(a) for a in (slot, component, level, root))
        bank, gains = self.bank, jnp.zeros((len(slot), 1 + self.bank.parts), jnp.float32)
        anchors = 2 * root[:, None] + take(bank.anchors, component)
        reach = take(bank.springs.reach.reshape(bank.anchors.shape), component)
        last = take(self.last_places, self.part_level(level))[:, None]
        low = jnp.maximum(anchors - reach, -self.sites.padding)
        high = jnp.minimum(anchors + 2 * (side - 1) + reach, last)
        return Candidates(slot, component, level, root, gains, low, high)

    def in_slots(
        self, level: jax.Array, corner: jax.Array, slot: jax.Array, component: Array, side: int = 1
    ) -> Candidates:
        """Is `candidates` at slots [n] of the tiles that have some levels and first places."""
        tile, within = unravel(slot, TILE**2).T
        root = take(corner, tile) + unravel(within, TILE)
        return self.candidates(slot, component, take(level, tile), root, side)

    def no_candidates(self, depth: int = 0) -> Queue[Candidates]:
        """Returns room for all the squares of 2^depth roots a side in a batch."""
        zero = jnp.zeros(1, int)
        room = self.bank.components * self.batch_tiles * TILE**2 // 4**depth
        return Queue.empty(self.candidates(zero, zero, zero, jnp.zeros((1, 2), int)), room)

    def no_placements(self, room: int | None = None) -> Queue[dict[str, jax.Array]]:
        """Returns room for so many, and at most one at every root place."""
        places, filters = self.sites.roots.capacity * TILE**2, 1 + self.bank.parts
        return Queue.empty(Placements.empty(1, filters, filters).rows, min(room or places, places))

    def search[State](
        self,
        threshold: Array,
        step: Callable[[Batch, Queue[Candidates], State], tuple[Queue[Candidates], State]],
        found: Queue,
        state: State,
    ) -> tuple[Queue, State]:
        """Runs `step(batch, spare queue, state)` on each batch. It returns placed candidates.

        Refills `found` with the best component at each root place, where it beats `threshold`.
        """
        roots, size = self.sites.roots, self.batch_tiles

        def one(first: jax.Array, carried: tuple) -> tuple:
            found, queue, state = carried
            queue, state = step(self.batch(first + jnp.arange(size)), queue, state)
            return self._collect(found, queue, threshold), queue, state

        start = found.cleared(), self.no_candidates(), state
        found, _, state = for_each_chunk(roots.count, roots.capacity, size, one, start)
        return found, state

    def _collect(self, found: Queue, queue: Queue[Candidates], threshold: Array) -> Queue:
        """Appends the best of the components at each root, and of equal ones the first."""

        def note(rows: Candidates, live: jax.Array, table: jax.Array) -> jax.Array:
            slot = jnp.where(live, rows.slot, len(table))
            return table.at[slot, rows.component].set(rows.scores, mode="drop")

        shape = self.batch_tiles * TILE**2, self.bank.components
        table = queue.fold(note, jnp.full(shape, -jnp.inf, jnp.float32))

        def add(rows: Candidates, live: jax.Array, found: Queue) -> Queue:
            wins = take(table, rows.slot).argmax(axis=1) == rows.component
            return found.extended(rows.placed, live & wins & (rows.scores > threshold))

        return queue.fold(add, found)


def as_placements(found: Queue, work: Array, floor: Array | float = -jnp.inf) -> Placements:
    """Returns a queue of `Candidates.placed` as the result of a search."""
    scores = jnp.where(jnp.arange(found.capacity) < found.count, found.rows["scores"], -jnp.inf)
    rows = found.rows | {"scores": scores}
    return Placements(**rows, count=found.count, floor=jnp.float32(floor), work=work)
