"""What the searches of a star keep in their arrays, and what they return."""

import math
from functools import reduce
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax.scoring.maps import TILE, Values
from dpmjax.search.stars.bank import Bank, Filters
from dpmjax.search.stars.sites import Sites

TILES_PER_BATCH = 32
CANDIDATES_PER_CHUNK = 32

MapTypes = Filters[tuple[str, ...]]


class Candidates(NamedTuple):
    """Roots of one component each, with what is known of their parts.

    Attributes:
        slot: [n] the root's slot in its batch, in Z order.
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
        return reduce(jnp.add, (self.gains[:, term] for term in range(self.gains.shape[1])))

    @property
    def placements(self) -> "Placements[jax.Array]":
        """The same rows, once all their parts are placed."""
        places = jnp.concatenate([self.root[:, None], self.low], axis=1)
        return Placements(self.scores, self.component, self.level, places, self.gains)


class Placements[Stored: (jax.Array, np.ndarray)](NamedTuple):
    """Whole placements of a star, on the device or on the host.

    Attributes:
        scores: [n].
        components: [n].
        levels: [n] the root's entry in the table of levels.
        places: [n, 1 + parts, 2] the top left cell of the root, then of each part an octave finer.
        gains: [n, 1 + parts] the terms of the score.
    """

    scores: Stored
    components: Stored
    levels: Stored
    places: Stored
    gains: Stored


class Memory(NamedTuple):
    """The large arrays that a search fills. What they hold beforehand never changes its result.

    Clearing them would take longer than a whole cascade, so `detect` hands each search the last
    one's, to be overwritten in place.
    """

    candidates: Candidates
    blocks: Values
    parts: Values


class Found(NamedTuple):
    """The result of a search: the best component at each root place that beats the threshold.

    Attributes:
        placements: The first `count` rows are in use.
        count: [].
        filtered: [] how many times a full 6 x 6 filter was applied, in unused slots too.
        approximated: [] the same for lookups, or for products in the PCA's space.
        floor: [] nothing above this score is missing. Only a search for the best k raises it.
        memory: For the next search by the same method.
    """

    placements: Placements[jax.Array]
    count: jax.Array  # type: ignore[assignment]
    filtered: jax.Array
    approximated: jax.Array
    floor: jax.Array
    memory: Memory


def blank_candidates(bank: Bank, lanes: int, depth: int = 0, xp: ModuleType = jnp) -> Candidates:
    """Returns room for all the squares of 2^depth roots a side in a batch of tiles."""
    size = lanes * (
        bank.components * TILES_PER_BATCH * TILE**2 // 4**depth + 4 * CANDIDATES_PER_CHUNK
    )
    pairs = bank.parts, 2
    slot, component, level, root, low, high = (
        xp.zeros((size, *shape), int) for shape in [(), (), (), (2,), pairs, pairs]
    )
    gains = xp.zeros((size, 1 + bank.parts), "float32")
    return Candidates(slot, component, level, root, gains, low, high)


def blank_memory(
    bank: Bank, sites: Sites, lanes: int, types: MapTypes, xp: ModuleType = jnp
) -> Memory:
    """Returns memory with a map of root blocks, and one of parts, for each of their `types`."""
    blocks, parts = (
        tuple(xp.zeros(shape, dtype) for dtype in dtypes)
        for shape, dtypes in zip(_map_shapes(bank, sites), types, strict=True)
    )
    return Memory(blank_candidates(bank, lanes, xp=xp), blocks, parts)


def map_bytes(bank: Bank, sites: Sites, types: MapTypes) -> int:
    """Returns the size of the maps of `blank_memory`."""
    pairs = zip(_map_shapes(bank, sites), types, strict=True)
    return sum(math.prod(shape) * jnp.dtype(e).itemsize for shape, dtypes in pairs for e in dtypes)


def _map_shapes(bank: Bank, sites: Sites) -> list[tuple[int, int]]:
    pairs = zip((sites.blocks, sites.parts), bank.filters, strict=True)
    return [(tiles.capacity * TILE**2, len(filters)) for tiles, filters in pairs]
