"""Lays a pyramid out in flat buffers, on the host, from the image's size alone.

Level number k has cells of 8 * 2^(k / levels_per_octave) photo pixels. Levels from 0 up use 8-pixel
cells on a shrunken photo, the octave below uses 4-pixel cells on the same images, and still finer
levels use an enlarged photo. A level does not depend on which others are planned with it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from dpmjax.chunks import Array, Tiling, ceil_div
from dpmjax.errors import InputError
from dpmjax.features.hog import cell_count

CELL_SIZE = 8
MAX_PIXELS = 70_000_000  # What phones call 64 megapixels is a little more.
MAX_SIDE = 30_000  # Resampling multiplies two sides in 32-bit integers.

BRICK = (16, 64)  # The pixels of one resampling job.
BRICKS_PER_CHUNK = 8
STRIP_COLUMNS = 30  # With a neighbour on each side, 32 histograms: whole vector registers.
STRIP_HALO = 3  # A strip of n rows of cells takes the votes of n + 3.
STRIP_ROWS_PER_CHUNK = 24
MARGIN = 8 * BRICK[1]  # Spare pixels at both ends of a buffer, for reads that overshoot a row.

_SMALLEST_BUCKET = 640 * 512
_SMALLEST_TABLE = 32


class Levels(NamedTuple):
    """The table of a pyramid's levels, finest first. Unused entries have a grid of zero.

    Attributes:
        number: [entries] the level number k.
        grid: [entries, 2] rows and columns of cells, counting the outermost, which HOG drops.
        cell_size: [entries] the side of a cell in photo pixels.
        finer: [entries] the entry an octave finer, or -1.
        first_row: [entries] where the level's first strip starts in the buffer of cells.
    """

    number: Array
    grid: Array
    cell_size: Array
    finer: Array
    first_row: Array


class Images(NamedTuple):
    """The table of resampled images. Each is stored as [height, 3, width rounded up to a brick].

    Attributes:
        shape: [entries, 2] height and width.
        offset: [entries] where each starts in the buffer of pixels.
        source: [entries] the entry that it halves, or -1 - n if it comes from photo n of the batch.
    """

    shape: Array
    offset: Array
    source: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """Where everything goes. Plans with equal static fields share one compiled program.

    Attributes:
        photo_shape: [2] the photo's height and width.
        images: The images to resample.
        bricks: The resampling jobs of each image.
        brick_passes: [3] bounds of the jobs that read the photo, then of those that halve.
        levels: The levels to compute.
        level_images: [entries] the image of each level.
        strips: The HOG jobs of each level: one for each row of cells in each strip.
        strip_passes: [len(cell_sizes) + 1] bounds of the jobs of each cell size.
        cell_sizes: The cell sizes in use, ascending.
        bucket: The capacity in pixels, from which all buffer sizes follow.
        lanes: A factor on all chunk sizes: 1 suits a CPU's cache, accelerators want more.
    """

    photo_shape: Array
    images: Images
    bricks: Tiling
    brick_passes: Array
    levels: Levels
    level_images: Array
    strips: Tiling
    strip_passes: Array
    cell_sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    bucket: int = dataclasses.field(metadata={"static": True})
    lanes: int = dataclasses.field(metadata={"static": True})

    @property
    def strip_rows(self) -> int:
        """The rows of cells in all strips of all levels."""
        return int(self.strip_passes[-1])

    def fill(self, bucket: int) -> float:
        """Returns the larger of the shares of a bucket's pixels and cells that the plan needs."""
        pixels = sum(3 * height * row_stride(width) for height, width in self.images.shape.tolist())
        room = capacity(bucket)
        return max(pixels / room.pixels, self.strip_rows / room.strip_rows)


class Capacity(NamedTuple):
    """Buffer sizes: bytes of photo, resampled values, and rows of strips."""

    photo: int
    pixels: int
    strip_rows: int


def capacity(bucket: int) -> Capacity:
    """Returns buffer sizes that fit one level in each octave of a photo of `bucket` pixels."""
    return Capacity(3 * bucket, 9 * bucket // 2, bucket // 280)


def reference_levels(
    photo_shape: Sequence[int], levels_per_octave: int = 10, extra_octave: bool = False
) -> range:
    """Returns the level numbers of voc-release5's pyramid, which ends at five cells."""
    last = math.floor(levels_per_octave * math.log2(min(photo_shape) / (5 * CELL_SIZE)))
    return range(-levels_per_octave * (2 if extra_octave else 1), last + 1)


@functools.lru_cache(maxsize=1024)
def plan_pyramid(
    photo_shape: tuple[int, int],
    levels: Sequence[int],
    levels_per_octave: int = 10,
    *,
    extra_octave: bool = False,
    min_bucket: int = _SMALLEST_BUCKET,
    lanes: int = 1,
    batch: int = 1,
) -> Plan:
    """Plans the given levels of a photo's pyramid in the smallest bucket that holds them.

    Args:
        photo_shape: Height and width.
        levels: Level numbers, ascending, as a tuple or a range.
        levels_per_octave: The steps in which the cell size doubles.
        extra_octave: Whether 2-pixel cells give one more octave before the photo is enlarged.
        min_bucket: The smallest bucket to use.
        lanes: See `Plan`.
        batch: How many photos of this shape to plan for, packed one under the other. Entry e of the
            table of levels is of photo e % batch, and searches need not know that.
    """
    cell_sizes = (2, 4, 8) if extra_octave else (4, 8)
    # An image is named (halvings, step, photo), and scaled by 2^-(halvings + step / per octave).
    level_names, level_cells = [], []
    keys = list(itertools.product(levels, range(batch)))
    for number, photo in keys:
        octave, step = divmod(number, levels_per_octave)
        smaller_cells = min(max(-octave, 0), len(cell_sizes) - 1)
        level_names.append((octave + smaller_cells, step, photo))
        level_cells.append(CELL_SIZE >> smaller_cells)
    ancestors = {(fewer, *rest) for halvings, *rest in level_names for fewer in range(halvings)}
    names = sorted({*level_names, *ancestors})
    shapes = [_image_shape(photo_shape, n, step, levels_per_octave) for n, step, _ in names]
    check_size(photo_shape)
    check_size(
        max(shapes, default=photo_shape), " once enlarged to find small objects (raise min_size)"
    )

    brick_grids = [(ceil_div(h, BRICK[0]), ceil_div(w, BRICK[1])) for h, w in shapes]
    depths = [max(halvings, 0) for halvings, *_ in names]
    first_bricks = _starts(list(map(math.prod, brick_grids)), depths, BRICKS_PER_CHUNK * lanes)
    offsets = MARGIN + np.cumsum([0] + [3 * h * row_stride(w) for h, w in shapes])

    level_images = [names.index(name) for name in level_names]
    grids = [
        tuple(cell_count(side, cell) for side in shapes[image])
        for image, cell in zip(level_images, level_cells, strict=True)
    ]
    strip_grids = [
        (rows - 2 + STRIP_HALO, ceil_div(columns - 2, STRIP_COLUMNS)) if rows > 2 else (0, 0)
        for rows, columns in grids
    ]
    first_rows = np.cumsum([0, *map(math.prod, strip_grids)])

    needed = Capacity(
        3 * batch * math.prod(photo_shape) + MARGIN,
        int(offsets[-1]) + MARGIN,
        first_rows[-1] + STRIP_ROWS_PER_CHUNK * lanes,
    )
    bucket = min_bucket
    while np.any(np.greater(needed, capacity(bucket))):
        bucket = _next_bucket(bucket)

    entries = _SMALLEST_TABLE
    while entries < max(len(names), len(keys)):
        entries *= 2

    def table(values: Sequence | np.ndarray, fill: int = 0, dtype: type = np.int32) -> np.ndarray:
        padded: np.ndarray = np.full(entries, fill, dtype)
        padded[: len(values)] = values
        return padded

    def pairs(values: Sequence[tuple[int, ...]]) -> np.ndarray:
        return np.array([*values, *[(0, 0)] * (entries - len(values))], np.int32)

    cell_pixels = [CELL_SIZE * 2 ** (number / levels_per_octave) for number, _ in keys]
    never = np.iinfo(np.int32).max
    finer = [(number - levels_per_octave, photo) for number, photo in keys]
    return Plan(
        photo_shape=np.array(photo_shape, np.int32),
        images=Images(
            shape=pairs(shapes),
            offset=table(offsets[:-1]),
            source=table(
                [names.index((n - 1, step, i)) if n > 0 else -1 - i for n, step, i in names]
            ),
        ),
        bricks=Tiling(table(first_bricks[:-1], never), pairs(brick_grids)),
        brick_passes=np.array(first_bricks, np.int32)[[0, depths.count(0), -1]],
        levels=Levels(
            number=table([number for number, _ in keys]),
            grid=pairs(grids),
            cell_size=table(cell_pixels, 0, np.float32),
            finer=table([keys.index(key) if key in keys else -1 for key in finer], -1),
            first_row=table(first_rows[:-1]),
        ),
        level_images=table(level_images),
        strips=Tiling(table(first_rows[:-1], never), pairs(strip_grids)),
        strip_passes=first_rows[np.searchsorted(level_cells, [*cell_sizes, never])].astype("i4"),
        cell_sizes=cell_sizes,
        bucket=bucket,
        lanes=lanes,
    )


def has_finer(levels: Levels, depths: int) -> np.ndarray:
    """Tells which entries [entries] are the coarsest of `depths` levels an octave apart."""
    finer = np.asarray(levels.finer)
    finest = np.arange(len(finer))
    for _ in range(1, depths):
        finest = np.where(finest >= 0, finer[finest], -1)
    return finest >= 0


def check_size(shape: tuple[int, int], when: str = "") -> None:
    """Refuses an image whose height and width are past the limits."""
    if math.prod(shape) > MAX_PIXELS or max(shape) > MAX_SIDE:
        raise InputError(
            f"the image has {shape[1]}x{shape[0]} pixels{when}; "
            f"the limits are {MAX_PIXELS // 10**6} megapixels and {MAX_SIDE} pixels a side"
        )


def row_stride[Number: (int, jax.Array)](width: Number) -> Number:
    """Returns the stored length of one colour of one row of a resampled image."""
    return ceil_div(width, BRICK[1]) * BRICK[1]


def _next_bucket(bucket: int) -> int:
    """Doubles small buckets, to compile few. Large ones grow by quarters, to waste less memory."""
    octave = _SMALLEST_BUCKET << max((bucket // _SMALLEST_BUCKET).bit_length() - 1, 0)
    return 2 * bucket if bucket < 16 * _SMALLEST_BUCKET else bucket + octave // 4


def _image_shape(
    photo_shape: tuple[int, int], halvings: int, step: int, levels_per_octave: int
) -> tuple[int, int]:
    scale = 2 ** -(min(halvings, 0) + step / levels_per_octave)
    # Halving again and again, with halves rounded up, is one division rounded up.
    height, width = (
        ceil_div(math.floor(side * scale + 0.5), 2 ** max(halvings, 0)) for side in photo_shape
    )
    return height, width


def _starts(counts: list[int], depths: list[int], chunk: int) -> list[int]:
    """Numbers the bricks so that no chunk holds both an image and the one that it halves."""
    starts = [0]
    for count, depth, following in zip(counts, depths, [*depths[1:], None], strict=False):
        end = starts[-1] + count
        starts.append(end if following == depth else ceil_div(end, chunk) * chunk)
    return starts
