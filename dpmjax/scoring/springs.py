"""What a star's part gains at its best place (Kokkinos, Eq. 15), and bounds on that (16 and 17)."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpmjax._kernels.arrays import Array, take
from dpmjax._kernels.loops import tabulate
from dpmjax._kernels.maps import TILE, Map
from dpmjax._kernels.on_demand import PartialMap
from dpmjax._kernels.pooling import BLOCK, first_maximum_2d, less_costs, over_blocks, sliding_best
from dpmjax._kernels.tiles import Tiles

_TILES_PER_CHUNK = 2
_TAPS = BLOCK + 1  # Parts whose anchors are odd and even share their taps.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Springs:
    """Convex costs spring * d² + slope * d, infinite where |d| > reach. The arrays broadcast.

    Unless they are `wide`, all of a part's places fit one block of the kernels.
    """

    spring: Array
    slope: Array
    reach: Array
    wide: bool = dataclasses.field(metadata={"static": True})

    def each(self, change: Callable[[Array], Array]) -> "Springs":
        """Selects from, or reshapes, all three arrays."""
        return jax.tree.map(change, self)

    def along(self, axis: int) -> "Springs":
        """Selects y or x from arrays [..., 2]."""
        return self.each(lambda array: array[..., axis])

    def cost(self, move: Array) -> jax.Array:
        """Returns the cost of whole moves."""
        cells = jnp.asarray(move, jnp.float32)
        return jnp.where(
            jnp.abs(move) <= self.reach, (self.spring * cells + self.slope) * cells, jnp.inf
        )

    def least_cost(self, low: Array, high: Array) -> jax.Array:
        """Returns the least cost of the moves from `low` to `high`, or infinity for none."""
        cheapest = jnp.clip(jnp.round(self._rest), -self.reach, self.reach).astype(low.dtype)
        return jnp.where(low <= high, self.cost(jnp.clip(cheapest, low, high)), jnp.inf)

    def affordable(self, budget: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the first and last move that cost at most `budget`. With none, first > last."""
        squared = self._rest**2 + budget / self.spring
        radius = jnp.where(squared >= 0, jnp.sqrt(jnp.abs(squared)) + 1e-3, -1)
        low = jnp.clip(jnp.ceil(self._rest - radius), -self.reach, self.reach + 1)
        high = jnp.clip(jnp.floor(self._rest + radius), -self.reach - 1, self.reach)
        return low.astype(int), high.astype(int)

    def useful_reach(self, spread: Array, slack: int) -> jax.Array:
        """Returns the distance beyond which no gain of up to `spread` can pay for the move.

        There must be a valid place within `slack` cells of the anchor.
        """
        rest = jnp.abs(self._rest)
        useful = jnp.ceil(rest + jnp.sqrt(spread / self.spring + (slack + rest) ** 2))
        return jnp.minimum(useful, self.reach).astype(jnp.int32)

    @property
    def _rest(self) -> Array:
        return -self.slope / (2 * self.spring)


class Window(NamedTuple):
    """Where n parts are sought.

    Attributes:
        filter: [n] the part's number among those of all components.
        level: [n] its entry in the table of levels.
        anchor: [n, 2] where it rests.
        low: [n, 2] its first place.
        high: [n, 2] its last. Rows that are not in use have no places.
        springs: [n, 2] each.
    """

    filter: jax.Array
    level: jax.Array
    anchor: jax.Array
    low: jax.Array
    high: jax.Array
    springs: Springs


def best_place(scores: Map | PartialMap, window: Window) -> tuple[jax.Array, jax.Array]:
    """Returns max s[x'] - cost(x' - anchor) [n] (Eq. 15), and x' [n, 2]: of equals the top left."""
    steps = jnp.arange(BLOCK)[:, None]

    def block(shift: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first = window.low + shift
        y, x = (first[:, axis] + steps for axis in (0, 1))
        down, across = (
            jnp.where(
                place <= window.high[:, axis],
                window.springs.along(axis).cost(place - window.anchor[:, axis]),
                jnp.inf,
            )
            for axis, place in enumerate((y, x))
        )
        values = scores.read(window.level, y, x, window.filter)
        gain, offset = first_maximum_2d(less_costs(values, down, across))
        place = first + offset
        # Blocks come row by row, so a later one is further up or left only if it is further up.
        better = (gain > best[0]) | ((gain == best[0]) & (place[:, 0] < best[1][:, 0]))
        return jnp.where(better, gain, best[0]), jnp.where(better[:, None], place, best[1])

    start = jnp.full(len(window.low), -jnp.inf, jnp.float32), window.low
    return over_blocks(window.high - window.low + 1, BLOCK, window.springs.wide, block, start)


def distance_transform(
    scores: Map, springs: Springs, parity: Array, anchors: Tiles, low: Array, high: Array
) -> Map:
    """Is the gain of `best_place` for every part at every anchor, one axis at a time.

    Args:
        scores: The parts' responses.
        springs: [filters, 2] each.
        parity: [filters, 2]. Roots are two cells apart for a part, so its anchors all have one.
        anchors: The anchors, halved and rounded down.
        low: [2] the first place that a part may take.
        high: [entries, 2] the last, in each level.
    """
    blank = jnp.full((TILE, TILE, len(parity)), -jnp.inf, jnp.float32)

    def transform(tiles: jax.Array) -> jax.Array:
        level, corner, _ = anchors.locate(tiles)
        last = take(high, level)
        reach = jnp.minimum(springs.reach.max(axis=0), last.max(axis=0) - low + BLOCK)

        def block(shift: jax.Array, best: jax.Array) -> jax.Array:
            moves = [shift[a] - reach[a] + jnp.arange(2 * TILE - 2 + _TAPS) for a in (0, 1)]
            costs = [springs.along(a).cost(moves[a][:_TAPS, None] - parity[:, a]) for a in (0, 1)]
            places = [2 * corner[:, a, None] + moves[a] for a in (0, 1)]
            valid = [(low[a] <= places[a]) & (places[a] <= last[:, a, None]) for a in (0, 1)]
            return jnp.maximum(best, sliding_best(scores, level, places, valid, costs))

        start = jnp.broadcast_to(blank, (len(tiles), *blank.shape))
        return over_blocks(2 * reach + 2, _TAPS, springs.wide, block, start)

    gains = tabulate(transform, anchors.count, anchors.capacity, _TILES_PER_CHUNK, blank)
    return Map(gains, anchors)


def upper_gain(
    upper: jax.Array, springs: Springs, places: tuple[Array, Array], anchors: tuple[Array, Array]
) -> jax.Array:
    """Returns μ (Eq. 16): no anchor of a square gains more from a node of the part's places.

    Args:
        upper: [rows, columns, n] at least the score of any place in each node.
        springs: [2, 1, n] each.
        places: The nodes' first and last places [2, rows or columns, n] along both axes.
        anchors: The square's first and last anchors [2, 1, n].
    """
    (first, last), (near, far) = places, anchors
    least = jnp.where(first <= last, springs.least_cost(first - far, last - near), jnp.inf)
    return less_costs(upper, *least)


def lower_gain(
    lower: jax.Array, springs: Springs, places: tuple[Array, Array], anchors: tuple[Array, Array]
) -> jax.Array:
    """Returns λ (Eq. 17): every anchor gains at least this, given the least score in each node."""
    # The cost of the best move is convex in the anchor, so it is worst at one end.
    first, last = places
    most = jnp.maximum(*(springs.least_cost(first - end, last - end) for end in anchors))
    return less_costs(lower, *most)
