"""The HOG pyramid: every level in one flat buffer.

A level is cut into vertical strips of equal width, and all strips are stacked into one tall
ribbon. So levels of any shape are computed by the same loop, with little padding.
"""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax.chunks import Array, ceil_div, for_each_chunk, read_runs
from dpmjax.features.hog import (
    CHANNELS,
    OUTSIDE_CELL,
    cell_features,
    gradient_votes,
    voters,
)
from dpmjax.features.plan import (
    BRICK,
    CELL_SIZE,
    STRIP_COLUMNS,
    STRIP_HALO,
    STRIP_ROWS_PER_CHUNK,
    Levels,
    Plan,
    capacity,
    plan_pyramid,
    reference_levels,
    row_stride,
)
from dpmjax.features.resample import resample, run_starts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pyramid:
    """HOG features at several scales.

    Cell (y, x) of a level covers the photo from (y, x) to (y + 1, x + 1) times its cell size.
    The outermost cells, and all beyond them, read as `OUTSIDE_CELL`: padding takes no memory.

    Attributes:
        cells: [capacity, channels]. The last is that outside cell.
        levels: The table of levels.
        lanes: A factor on the chunk sizes of the searches that run on it.
    """

    cells: Array
    levels: Levels
    lanes: int = dataclasses.field(metadata={"static": True})

    def addresses(self, level: Array, corner: Array, shape: tuple[int, int]) -> Array:
        """Returns the indices into `cells` [..., rows, columns] of windows of the given shape.

        Args:
            level: [...] entries of the table of levels, or a shape that broadcasts to it.
            corner: [..., 2] each window's top left cell.
            shape: The windows' rows and columns.
        """
        return self.joined(*self.address_terms(level, corner, shape))

    def address_terms(
        self, level: Array, corner: Array, shape: tuple[int, int]
    ) -> tuple[Array, Array]:
        """Returns `addresses` as a term for each row [..., rows] and column [..., columns]."""
        # A pyramid on the host stays there, so that looking at its levels compiles nothing.
        xp = self.cells.__array_namespace__()
        stored = xp.asarray(self.levels.grid)[level] - 2
        y, x = (corner[..., axis, None] - 1 + xp.arange(shape[axis]) for axis in (0, 1))
        strip = xp.maximum(x, 0) // STRIP_COLUMNS
        first_row = xp.asarray(self.levels.first_row)[level][..., None]
        across = (first_row + strip * (stored[..., :1] + STRIP_HALO - 1)) * STRIP_COLUMNS + x
        outside = len(self.cells) - 1
        across = xp.where((x >= 0) & (x < stored[..., 1:]), across, outside)
        down = xp.where((y >= 0) & (y < stored[..., :1]), y * STRIP_COLUMNS, outside)
        return (down, across) if xp is np else lax.optimization_barrier((down, across))

    def joined(self, down: Array, across: Array) -> Array:
        """Makes `addresses` of their terms."""
        return (down[..., :, None] + across[..., None, :]).clip(max=len(self.cells) - 1)

    @property
    def used_cells(self) -> jax.Array:
        """[] how many of `cells` hold levels. The rest, but for the last, are never read."""
        rows, columns = jnp.maximum(jnp.asarray(self.levels.grid) - 2, 0).T
        strip_rows = (rows + STRIP_HALO) * ceil_div(columns, STRIP_COLUMNS)
        return jnp.max(self.levels.first_row + strip_rows) * STRIP_COLUMNS

    @property
    def scales(self) -> np.ndarray:
        """[levels] each level's scale, as voc-release5 counts it: 1 where cells have 8 pixels."""
        sizes = np.asarray(self.levels.cell_size)
        return CELL_SIZE / sizes[sizes > 0]

    def level(self, entry: int, padding: tuple[int, int] = (0, 0)) -> np.ndarray:
        """Copies a level [rows, columns, 32] to the host, padded as voc-release5's (pady, padx)."""
        host = jax.device_get(self)
        rows, columns = host.levels.grid[entry] + 2 * np.array(padding)
        return host.cells[host.addresses(np.array(entry), -np.array(padding), (rows, columns))]


def hog_pyramid(
    image: Array, *, levels_per_octave: int = 10, extra_octave: bool = False
) -> Pyramid:
    """Computes voc-release5's pyramid of `image` [height, width, 3], RGB from 0 to 255.

    The table of levels follows from the image's shape alone, so it stays concrete under `jit`.
    """
    chex.assert_shape(image, (None, None, 3))
    shape = (image.shape[0], image.shape[1])
    levels = reference_levels(shape, levels_per_octave, extra_octave)
    plan = plan_pyramid(shape, levels, levels_per_octave, extra_octave=extra_octave)
    cells = jax.jit(build_pyramid)(pack_photo(image, plan.bucket), plan).cells
    return Pyramid(cells, plan.levels, plan.lanes)


def pyramid_from_levels(
    levels: Mapping[int, Array], *, levels_per_octave: int = 10, outside: Array | None = None
) -> Pyramid:
    """Makes a pyramid of your own features. Differentiable in them.

    Args:
        levels: Features [rows, columns, channels] by level number k, whose cells have
            8 * 2^(k / levels_per_octave) pixels. Like `hog`'s, they start one cell into the image.
        levels_per_octave: How much the number grows as the cells double.
        outside: [channels] the features of every cell beyond a level. By default HOG's if there
            are 32 channels, and else zeros.
    """
    numbers = sorted(levels)
    if outside is None:
        channels = levels[numbers[0]].shape[-1]
        outside = OUTSIDE_CELL if channels == CHANNELS else np.zeros(channels, np.float32)
    chex.assert_shape(list(levels.values()), (None, None, len(outside)))
    xp = levels[numbers[0]].__array_namespace__()
    ribbons = []
    for number in numbers:
        rows, columns, channels = levels[number].shape
        padded = xp.pad(levels[number], [(0, STRIP_HALO), (0, -columns % STRIP_COLUMNS), (0, 0)])
        strips = padded.reshape(rows + STRIP_HALO, -1, STRIP_COLUMNS, channels).swapaxes(0, 1)
        ribbons.append(strips.reshape(-1, channels))
    finer = [number - levels_per_octave for number in numbers]
    table = Levels(
        number=np.array(numbers, np.int32),
        grid=np.array([levels[number].shape[:2] for number in numbers], np.int32) + 2,
        cell_size=np.array([CELL_SIZE * 2 ** (k / levels_per_octave) for k in numbers], np.float32),
        finer=np.array([numbers.index(k) if k in levels else -1 for k in finer], np.int32),
        first_row=np.cumsum([0, *map(len, ribbons[:-1])], dtype=np.int32) // STRIP_COLUMNS,
    )
    return Pyramid(xp.concat([*ribbons, outside[None]]).astype(np.float32), table, 1)


def pack_photo(image: Array, bucket: int) -> Array:
    """Flattens `image` [height, width, 3] into a bucket's buffer, each row colour by colour."""
    xp = image.__array_namespace__()
    spare = xp.zeros(capacity(bucket).photo - image.size, dtype=image.dtype)
    return xp.concat([image.transpose(0, 2, 1).reshape(-1), spare])


class Buffers(NamedTuple):
    """The memory that building a pyramid fills: resampled pixels, and cells."""

    pixels: jax.Array
    cells: jax.Array


def buffer_shapes(bucket: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns the shapes of a bucket's `Buffers`, which hold float32."""
    sizes = capacity(bucket)
    return (sizes.pixels // BRICK[1], BRICK[1]), (sizes.strip_rows * STRIP_COLUMNS + 1, CHANNELS)


def build_pyramid(photo: Array, plan: Plan) -> Pyramid:
    """Computes the levels of `plan` from a photo that `pack_photo` has packed."""
    buffers = Buffers(*(jnp.zeros(shape, jnp.float32) for shape in buffer_shapes(plan.bucket)))
    return Pyramid(fill_buffers(photo, plan, buffers).cells, plan.levels, plan.lanes)


def fill_buffers(photo: Array, plan: Plan, buffers: Buffers) -> Buffers:
    """Is `build_pyramid` for a caller that donates used buffers, to save allocating new ones."""
    chex.assert_shape(photo, (capacity(plan.bucket).photo,))
    pixels = resample(jnp.asarray(photo), plan, buffers.pixels)
    cells = buffers.cells.at[-1].set(OUTSIDE_CELL)
    for index, cell_size in enumerate(plan.cell_sizes):
        start, stop = plan.strip_passes[index], plan.strip_passes[index + 1]
        fill = partial(_fill_strips, pixels.reshape(-1), plan, cell_size)
        cells = for_each_chunk(start, stop, STRIP_ROWS_PER_CHUNK * plan.lanes, fill, cells)
    return Buffers(pixels, cells)


def _fill_strips(
    pixels: jax.Array, plan: Plan, cell_size: int, first: jax.Array, cells: jax.Array
) -> jax.Array:
    """Computes a chunk of the ribbon. Rows that straddle two strips are junk, and never read."""
    jobs = STRIP_ROWS_PER_CHUNK * plan.lanes + STRIP_HALO
    level, place, _ = plan.strips.locate(first + jnp.arange(jobs))
    image = jnp.asarray(plan.level_images)[level]
    shape = jnp.asarray(plan.images.shape)[image]
    slot = place * np.array([1, STRIP_COLUMNS]) * cell_size
    top, left = (slot - cell_size // 2).T
    needed = (STRIP_COLUMNS + STRIP_HALO) * cell_size
    # Columns past the last whole vector would go one by one, with a branch for every vote.
    columns = needed + (spare := -needed % 8)

    rows = jnp.clip(top[:, None] + jnp.arange(-1, cell_size + 1), 0, shape[:, :1] - 1)
    origin = jnp.asarray(plan.images.offset)[image] + left - 1
    starts = lax.optimization_barrier(run_starts(origin, row_stride(shape[:, 1]), rows))
    votes = gradient_votes(lax.optimization_barrier(read_runs(pixels, starts, columns + 2)))
    votes = lax.optimization_barrier(votes).reshape(-1)

    # Slots past the last pixel that has a gradient repeat its vote.
    y, row_votes = voters(slot[:, :1] + jnp.arange(cell_size), shape[:, :1], cell_size)
    x, column_votes = voters(slot[:, 1:] + jnp.arange(columns), shape[:, 1:], cell_size)
    row = y + (jnp.arange(jobs) * cell_size - top)[:, None]
    starts = jnp.clip(row, 0, jobs * cell_size - 1) * columns
    last = jnp.clip(x[:, -1:] - left[:, None], 0, columns - 1)
    starts, edge, repeats, row_votes, column_votes = lax.optimization_barrier(
        (starts, votes[starts + last], jnp.arange(columns) > last, row_votes, column_votes)
    )
    votes = jnp.where(repeats[:, None], edge[..., None], read_runs(votes, starts, columns))
    votes = jnp.where(row_votes[..., None] & column_votes[:, None], votes, 0)

    features = cell_features(votes.reshape(-1, columns), cell_size, spare).reshape(-1, CHANNELS)
    start = first * STRIP_COLUMNS
    return lax.dynamic_update_slice_in_dim(cells, features, start, 0, allow_negative_indices=False)
