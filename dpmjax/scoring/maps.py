"""Maps: a value for each place of each of many 6 x 6 filters, as an array [slots, filters].

A map follows some `Tiles` of 8 x 8 places. Within a tile, slots run in Z order: each aligned
square of side 2^d takes 4^d slots in a row. So a map is also the leaves of a forest of quadtrees.
Values are computed for a patch of 4 x 4 places at a time.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax.chunks import Array, ceil_div, compact, take
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.star import PART_SIDE
from dpmjax.queues import Queue
from dpmjax.scoring.tiles import Tiles

DEPTH = 3
TILE = 2**DEPTH
PATCH = 4
PATCH_SLOTS = PATCH**2
PATCHES_PER_TILE = (TILE // PATCH) ** 2
MOST_UNITS = 32_000
_PATCHES_PER_CHUNK = 8
WINDOW = PATCH + PART_SIDE - 1
# [64, 2] the place of each slot in its tile: the bits of y and x alternate.
Z_ORDER = np.array(
    [[int(f"{slot:06b}"[axis::2], 2) for axis in (0, 1)] for slot in range(TILE**2)], np.int32
)

Values = tuple[jax.Array, ...]
# From the addresses of cells [n, 9, 9] to an array [n, 4, 4, filters] for each of some maps.
Kernel = Callable[[jax.Array], Values]


def plan_map(grid: np.ndarray, min_capacity: int) -> Tiles:
    """Tiles the places of a 6 x 6 filter in levels of `grid` [entries, 2] cells.

    They end one place past the last that touches the image. All further ones have its value.
    """
    extent = (grid + PART_SIDE - 1) * grid.all(axis=1, keepdims=True)
    return Tiles.covering(np.array(1 - PART_SIDE), extent, TILE, min_capacity)


def slot_terms(tiles: Tiles, level: jax.Array, y: jax.Array, x: jax.Array) -> list[jax.Array]:
    """Returns a term for rows `y` and one for columns `x`. Their sum is the slot of (y, x).

    A place beyond the map stands for the nearest one in it. `level` broadcasts to both.
    """
    terms = []
    for axis, place in enumerate((y, x)):
        origin, extent = (take(table[:, axis], level) for table in (tiles.origin, tiles.extent))
        offset = jnp.maximum(jnp.minimum(place - origin, extent - 1), 0)
        spread = sum((offset & (1 << bit)) << (bit + 1 - axis) for bit in range(DEPTH))
        if axis == 0:
            tile = take(tiles.tiling.first, level) + (offset >> DEPTH)
        else:
            tile = take(tiles.tiling.shape[:, 0], level) * (offset >> DEPTH)
        terms.append(tile * TILE**2 + spread)
    return terms


def read_tiles(
    values: jax.Array, tiles: Tiles, level: jax.Array, corners: jax.Array, filters: jax.Array
) -> jax.Array:
    """Reads squares [..., 8, 8] of a map from any `corners` [..., 2], each for one filter [...]."""
    y, x = (corners[..., axis, None] + np.arange(TILE) for axis in (0, 1))
    down, across = slot_terms(tiles, level[..., None], y, x)
    width = values.shape[1]
    down, across = lax.optimization_barrier((down * width + filters[..., None], across * width))
    return take(values.reshape(-1), down[..., None] + across[..., None, :])


def as_slots(squares: jax.Array) -> jax.Array:
    """Turns squares [k, tiles, 8, 8] into the tiles' slots [k, tiles * 64]."""
    by_tile = lax.optimization_barrier(squares).reshape(*squares.shape[:2], -1)
    return by_tile[..., Z_ORDER @ (TILE, 1)].reshape(len(squares), -1)


def in_z_order(squares: jax.Array) -> jax.Array:
    """Turns squares [n, side, side, filters] into consecutive slots [n, side², filters]."""
    n, side, _, filters = squares.shape
    bits = side.bit_length() - 1
    interleaved = [axis * bits + bit + 1 for bit in range(bits) for axis in (0, 1)]
    split = squares.reshape(n, *[2] * (2 * bits), filters)
    return split.transpose(0, *interleaved, 2 * bits + 1).reshape(n, -1, filters)


def in_units(upper: jax.Array, unit: Array) -> jax.Array:
    """Rounds upper bounds up to 16-bit multiples of `unit`, which halves a map's memory traffic."""
    whole = jnp.clip(jnp.ceil(upper * (1 / unit)), -MOST_UNITS, MOST_UNITS)
    # This sum has the number in its last bits. A conversion would check the range again.
    return (whole + 1.5 * 2**23).astype(jnp.float32).view(jnp.int32).astype(jnp.int16)


def locate_patches(tiles: Tiles, patches: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the level [n], first place [n, 2] and existence [n] of patches [n]."""
    level, tile, exists = tiles.tiling.locate(patches // PATCHES_PER_TILE)
    offset = tile * TILE + take(Z_ORDER[::PATCH_SLOTS], patches % PATCHES_PER_TILE)
    inside = offset < take(tiles.extent, level)
    return level, take(tiles.origin, level) + offset, exists & inside[:, 0] & inside[:, 1]


def fill_map(
    values: Values, kernel: Kernel, pyramid: Pyramid, tiles: Tiles
) -> tuple[Values, jax.Array]:
    """Overwrites maps. Returns them, and the number of places at which the kernel ran."""
    chunk = _PATCHES_PER_CHUNK * pyramid.lanes
    *places, exists = locate_patches(tiles, jnp.arange(tiles.capacity * PATCHES_PER_TILE))
    patches, count = compact(exists, chunk)
    level, corner = lax.optimization_barrier([take(each, patches % len(exists)) for each in places])
    jobs = Queue((patches, *pyramid.address_terms(level, corner, (WINDOW, WINDOW))), count)

    def step(rows: tuple, _: jax.Array, values: Values) -> Values:
        patches, *terms = rows

        def write(old: jax.Array, new: jax.Array) -> jax.Array:
            by_patch = old.reshape(-1, PATCH_SLOTS, old.shape[1])
            new = lax.optimization_barrier(in_z_order(new))
            return by_patch.at[patches].set(new, mode="drop").reshape(old.shape)

        addresses = lax.optimization_barrier(pyramid.joined(*terms))
        return jax.tree.map(write, values, kernel(addresses))

    return jobs.fold(chunk, step, values), ceil_div(count, chunk) * chunk * PATCH_SLOTS
