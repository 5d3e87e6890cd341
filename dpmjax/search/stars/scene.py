"""What every search of a star works on: candidates, taken a batch of root tiles at a time.

A batch's queues have room for every root of every component in it, so none can overflow, and their
size does not depend on the photo's.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax.chunks import Array, ceil_div, compact, for_each_chunk, take
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.star import PART_SIDE
from dpmjax.queues import Queue, empty_queue
from dpmjax.scoring import maps
from dpmjax.scoring.maps import TILE, Z_ORDER
from dpmjax.search.stars.bank import Bank, Filters
from dpmjax.search.stars.records import (
    CANDIDATES_PER_CHUNK,
    TILES_PER_BATCH,
    Candidates,
    Memory,
    Placements,
)
from dpmjax.search.stars.sites import Sites

# Sums in another order round differently. Whatever is this near a threshold is not pruned.
ROUNDING = 1e-4
_GROUP = 16


class Batch(NamedTuple):
    """Some tiles of roots: each one's level [tiles], first place [tiles, 2] and validity.

    `valid` [components, slots] says where each component's root may stand.
    """

    level: jax.Array
    corner: jax.Array
    valid: jax.Array


class Scene(NamedTuple):
    """A model and a pyramid, with the steps that all searches share."""

    bank: Bank
    pyramid: Pyramid
    sites: Sites

    @staticmethod
    def of(bank: Bank, pyramid: Pyramid, sites: Sites) -> "Scene":
        """Returns a scene whose arrays can be indexed by traced values."""
        return jax.tree.map(jnp.asarray, Scene(bank, pyramid, sites))

    @property
    def chunk(self) -> int:
        """The candidates that one step of a loop takes."""
        return CANDIDATES_PER_CHUNK * self.pyramid.lanes

    @property
    def batch_tiles(self) -> int:
        """The tiles of roots in a batch."""
        return TILES_PER_BATCH * self.pyramid.lanes

    @property
    def block_owners(self) -> jax.Array:
        """[components, blocks] 1 where a block is of a component's root, and else 0."""
        first, numbers = self.bank.first_blocks[:, None], jnp.arange(len(self.bank.block_offsets))
        return jnp.asarray((first[:-1] <= numbers) & (numbers < first[1:]), jnp.float32)

    def fold_blocks[State](
        self, extents: Array, side: int, step: Callable[[jax.Array, State], State], state: State
    ) -> State:
        """Folds `step(shift [2], state)` over square blocks that cover all `extents` [..., 2].

        One block covers any window of a model that is not wide, and then there is no loop.
        """
        if not self.bank.wide:
            return step(jnp.zeros(2, int), state)
        rows, columns = ceil_div(jnp.maximum(extents.reshape(-1, 2).max(axis=0), 0), side)

        def one(block: jax.Array, state: State) -> State:
            return step(side * jnp.stack(jnp.divmod(block, columns)), state)

        return lax.fori_loop(0, rows * columns, one, state)

    def whole_maps(self, kernels: Filters[maps.Kernel], memory: Memory) -> tuple[Memory, jax.Array]:
        """Fills the maps of root blocks and of parts, and counts how often a filter was applied."""
        blocks, block_places = maps.fill_map(
            memory.blocks, kernels.blocks, self.pyramid, self.sites.blocks
        )
        parts, part_places = maps.fill_map(
            memory.parts, kernels.parts, self.pyramid, self.sites.parts
        )
        applied = block_places * blocks[0].shape[1] + part_places * parts[0].shape[1]
        return memory._replace(blocks=blocks, parts=parts), applied

    def root_sums(self, blocks: jax.Array, batch: Batch) -> jax.Array:
        """Adds up a map of root blocks [slots, blocks] to [components, slots of the batch]."""
        first, end = self.bank.first_blocks[:-1], self.bank.first_blocks[1:]

        def add(number: jax.Array, sums: jax.Array) -> jax.Array:
            block = jnp.minimum(first + number, end - 1)
            # Each block's value comes from the place that is its offset away from the root's.
            corners = batch.corner + take(self.bank.block_offsets, block)[:, None]
            values = maps.read_tiles(
                blocks, self.sites.blocks, batch.level, corners, block[:, None]
            )
            return sums + jnp.where((first + number < end)[:, None, None, None], values, 0)

        shape = self.bank.components, self.batch_tiles, TILE, TILE
        sums = lax.fori_loop(0, jnp.max(end - first), add, jnp.zeros(shape, blocks.dtype))
        return maps.as_slots(sums)

    def root_scores(self, blocks: jax.Array, batch: Batch) -> jax.Array:
        """Is `root_sums` plus the bias, and minus infinity where a root may not stand."""
        bias = self.bias(jnp.arange(self.bank.components)[:, None], batch.level)
        scores = self.root_sums(blocks, batch) + bias.repeat(TILE**2, axis=1)
        return lax.optimization_barrier(jnp.where(batch.valid, scores, -jnp.inf))

    def bias(self, component: jax.Array, level: jax.Array) -> jax.Array:
        """Returns the bias of components at levels, which broadcast."""
        finest, other = (take(self.bank.biases[:, octave], component) for octave in (0, 1))
        return jnp.where(take(self.sites.octave, level) <= self.bank.finest_octave, finest, other)

    def with_all_moves(self, rows: Candidates, side: int = 1) -> Candidates:
        """Allows each part every valid place within reach of a square of roots."""
        anchors = 2 * rows.root[:, None] + take(self.bank.anchors, rows.component)
        reach = take(self.bank.springs.reach, rows.component)
        grid = take(self.pyramid.levels.grid, self.part_level(rows))[:, None]
        return rows._replace(
            low=jnp.maximum(anchors - reach, -self.sites.padding),
            high=jnp.minimum(
                anchors + 2 * (side - 1) + reach, grid + self.sites.padding - PART_SIDE
            ),
        )

    def part_level(self, rows: Candidates) -> jax.Array:
        """Returns the level [n] of the candidates' parts."""
        return jnp.maximum(take(self.pyramid.levels.finer, rows.level), 0)

    def seed(
        self,
        queue: Queue[Candidates],
        batch: Batch,
        chosen: jax.Array,
        gains: jax.Array,
    ) -> Queue[Candidates]:
        """Refills a queue with the `chosen` roots. Both arrays are [components, slots]."""
        # Most roots are not chosen, so look only into the groups that hold one.
        groups = lax.optimization_barrier(chosen).reshape(-1, _GROUP)
        size = self.chunk * 8 // _GROUP
        occupied = Queue(*compact(reduce(jnp.logical_or, groups.T), size))

        def list_roots(group: jax.Array, live: jax.Array, roots: Queue) -> Queue:
            numbers = group[:, None] * _GROUP + jnp.arange(_GROUP)
            keep = take(groups, jnp.minimum(group, len(groups) - 1)) & live[:, None]
            return roots.extended(numbers.reshape(-1), keep.reshape(-1))

        roots = occupied.fold(
            size, list_roots, empty_queue(jnp.zeros(chosen.size + size * _GROUP, int))
        )

        def add(numbers: jax.Array, live: jax.Array, queue: Queue[Candidates]) -> Queue[Candidates]:
            numbers = jnp.where(live, numbers, 0)
            rows = self.candidates(batch, *jnp.divmod(numbers, chosen.shape[1]))
            rows = rows._replace(gains=rows.gains.at[:, 0].set(take(gains.reshape(-1), numbers)))
            return queue.extended(rows, live)

        return roots.fold(self.chunk, add, queue.cleared())

    def candidates(
        self, batch: Batch, component: jax.Array, slot: jax.Array, side: int = 1
    ) -> Candidates:
        """Returns the squares of roots that start at some slots [n] of a batch, with no gains."""
        tile, within = jnp.divmod(slot, TILE**2)
        root = take(batch.corner, tile) + take(Z_ORDER, within)
        gains = jnp.zeros((len(slot), 1 + self.bank.parts), jnp.float32)
        rows = Candidates(slot, component, take(batch.level, tile), root, gains, root, root)
        return self.with_all_moves(lax.optimization_barrier(rows), side)

    def search[State](
        self,
        threshold: Array | float,
        step: Callable[[Batch, Queue[Candidates], State], tuple[Queue[Candidates], State]],
        found: Queue[Placements[jax.Array]],
        room: Candidates,
        state: State,
    ) -> tuple[Queue[Placements[jax.Array]], Candidates, State]:
        """Runs `step(batch, spare queue, state)` on each batch. It returns placed candidates.

        Returns:
            The best component at each root place, where it beats `threshold`; the queue's memory,
            which was `room`; and the state.
        """

        def one(first: jax.Array, carried: tuple) -> tuple:
            found, queue, state = carried
            queue, state = step(self._batch(first), queue, state)
            return self._collect(found, queue, threshold), queue, state

        start = found.cleared(), empty_queue(room), state
        found, queue, state = for_each_chunk(
            0, self.sites.roots.count, self.batch_tiles, one, start
        )
        return found, queue.rows, state

    def no_placements(self) -> Queue[Placements[jax.Array]]:
        """Returns room for a placement at every root place."""
        size, filters = self.sites.roots.capacity * TILE**2 + self.chunk, 1 + self.bank.parts
        scores, gains = (jnp.zeros((size, *shape), jnp.float32) for shape in [(), (filters,)])
        components, levels, places = (jnp.zeros((size, *s), int) for s in [(), (), (filters, 2)])
        return empty_queue(Placements(scores, components, levels, places, gains))

    def _batch(self, first: jax.Array) -> Batch:
        tiles = self.sites.roots
        level, tile, exists = tiles.tiling.locate(first + jnp.arange(self.batch_tiles))
        corner = take(tiles.origin, level) + tile * TILE
        low = self.sites.first_root[:, None] - corner
        high = take(self.sites.last_root, level).swapaxes(0, 1) - corner
        level, corner, low, high, exists = lax.optimization_barrier(
            (level, corner, low, high, exists)
        )
        valid = exists[:, None]
        for axis, within in enumerate(np.ascontiguousarray(Z_ORDER.T)):
            valid &= (low[..., axis, None] <= within) & (within <= high[..., axis, None])
        return Batch(level, corner, lax.optimization_barrier(valid.reshape(len(valid), -1)))

    def _collect(
        self,
        found: Queue[Placements[jax.Array]],
        queue: Queue[Candidates],
        threshold: Array | float,
    ) -> Queue[Placements[jax.Array]]:
        """Appends the best of the components at each root, and of equal ones the first."""

        def note(rows: Candidates, live: jax.Array, table: jax.Array) -> jax.Array:
            slot = jnp.where(live, rows.slot, len(table))
            return table.at[slot, rows.component].set(rows.scores, mode="drop")

        shape = self.batch_tiles * TILE**2, self.bank.components
        table = queue.fold(self.chunk, note, jnp.full(shape, -jnp.inf, jnp.float32))

        def add(rows: Candidates, live: jax.Array, found: Queue) -> Queue:
            wins = take(table, rows.slot).argmax(axis=1) == rows.component
            return found.extended(rows.placements, live & wins & (rows.scores > threshold))

        return queue.fold(self.chunk, add, found)
