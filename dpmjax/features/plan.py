"""Lays a pyramid out in flat buffers, on the host, from the image's size alone.

Level number k has cells of 8 * 2^(k / levels_per_octave) photo pixels. Levels from 0 up use 8-pixel
cells on a shrunken photo, the octave below uses 4-pixel cells on the same images, and still finer
levels use an enlarged photo. A level does not depend on which others are planned with it.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from dpmjax._kernels.arrays import Array, ceil_div
from dpmjax._kernels.histograms import cell_count
from dpmjax._kernels.resample import BRICK, MARGIN, Images
from dpmjax._kernels.strips import STRIP_COLUMNS
from dpmjax._kernels.tiles import Tiling, capacities, with_capacities
from dpmjax.errors import InputError
from dpmjax.features.base import Features

CELL_SIZE = 8
MAX_LEVELS_PER_OCTAVE = 32
MAX_PIXELS = 120_000_000  # What phones call 108 megapixels is a little more.
MAX_SIDE = 30_000  # Resampling multiplies two sides in 32-bit integers.

_SHORTEST_SIDE = 20  # A halved image needs three cells a side to store one.
_PASSES = 10  # Halvings that take the largest photo under that.
_SMALLEST_BUCKET = 640 * 512
_SMALLEST_TABLE = 32
_PIXELS_PER_STRIP_ROW = {2: 90, 4: 340, 8: 1000}

Shape = tuple[int, int]


class Levels(NamedTuple):
    """The table of a pyramid's levels, finest first. Unused entries have a grid of zero.

    Attributes:
        number: [entries] the level number k.
        grid: [entries, 2] rows and columns of cells, counting those of the `ring`.
        cell_size: [entries] the height of a cell in photo pixels.
        cell_width: [entries] its width, which differs only in a pooled pyramid.
        finer: [entries] the entry an octave finer, or -1.
        first: [entries] the address of its first stored cell.
        stride: [entries] how far apart the addresses of its rows are.
        origin: [entries, 2] where it starts in the whole level, if it is a crop of that.
        ring: [] how many of a level's outermost cells are not stored: 1, or 0 in a pooled pyramid.
    """

    number: Array
    grid: Array
    cell_size: Array
    cell_width: Array
    finer: Array
    first: Array
    stride: Array
    origin: Array
    ring: Array


class Scales(NamedTuple):
    """How a pyramid is sampled. With an `extra_octave`, 2-pixel cells come before enlarging."""

    per_octave: int = 10
    extra_octave: bool = False

    def source(self, number: int) -> tuple[int, int, int]:
        """Returns a level's halvings and step, which name its image, and its cell size there.

        The image is the photo scaled by 2^-(halvings + step / per_octave).
        """
        octave, step = divmod(number, self.per_octave)
        smaller_cells = min(max(-octave, 0), 1 + self.extra_octave)
        return octave + smaller_cells, step, CELL_SIZE >> smaller_cells

    def image_shape(self, photo_shape: Shape, halvings: int, step: int) -> Shape:
        """Returns the height and width of an image."""
        scale = 2 ** -(min(halvings, 0) + step / self.per_octave)
        # Halving again and again, with halves rounded up, is one division rounded up.
        height, width = (
            ceil_div(math.floor(side * scale + 0.5), 2 ** max(halvings, 0)) for side in photo_shape
        )
        return height, width

    def reference_levels(self, photo_shape: Shape) -> range:
        """Returns the level numbers of voc-release5's pyramid, which ends at five cells."""
        last = math.floor(self.per_octave * math.log2(min(photo_shape) / (5 * CELL_SIZE)))
        return range(-self.per_octave * (1 + self.extra_octave), last + 1)


class Crop(NamedTuple):
    """The part of some levels, whole octaves apart, that lies under a rectangle of the coarsest.

    A cell equals the whole level's if more cells than the features' reach lie between it and a cut.

    Attributes:
        low: The rectangle's first cell (y, x).
        high: The one past its last. From the level's own last on, nothing is cut off.
        halvings: Unless 0, the plan starts from this image of those levels, and not the photo.
    """

    low: Shape
    high: Shape
    halvings: int = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """Where everything goes. Plans with equal capacities share one compiled program.

    Attributes:
        window: [2, 2] the first pixel of the photo that is read, and the one past the last.
        images: The images to resample.
        bricks: The resampling jobs that read the photo, then those of each halving.
        levels: The levels to compute.
        level_images: [entries] the image of each level.
        strips: For each cell size, the jobs that compute cells.
        wholes: For features that are not local: each level's image's offset and shape, its cell
            size, and its address.
    """

    window: Array
    images: Images
    bricks: tuple[Tiling, ...]
    levels: Levels
    level_images: Array
    strips: dict[int, Tiling]
    wholes: tuple[tuple[int, Shape, int, int], ...] = dataclasses.field(metadata={"static": True})

    def fill(self, bucket: int) -> float:
        """Returns the largest share that it takes of any of a bucket's capacities."""
        return float(np.divide(capacities(self), np.maximum(self._room(bucket), 0.5)).max())

    @property
    def pixels_read(self) -> int:
        """The area of its window."""
        return int(np.diff(self.window, axis=0).prod(dtype=int))

    def smallest_bucket(self, least: int = 0) -> int:
        """Returns a size in pixels. Small ones double, to compile few; large ones waste less.

        It holds the window, or given a `least` size, a quarter of the window.
        """
        bucket, least = _SMALLEST_BUCKET, max(least or self.pixels_read, self.pixels_read // 4 + 1)
        while bucket < least or self.fill(bucket) > 1:
            octave = _SMALLEST_BUCKET << (bucket // _SMALLEST_BUCKET).bit_length() - 1
            bucket += bucket if bucket < 16 * _SMALLEST_BUCKET else octave // 4
        return bucket

    def in_bucket(self, bucket: int) -> "Plan":
        """Returns the plan with room for one level in each octave of a photo of `bucket` pixels."""
        return with_capacities(self, self._room(bucket))

    def _room(self, bucket: int) -> list[int]:
        areas = (bucket // 4**halvings for halvings in range(1, _PASSES))
        halved = (area // 600 + 32 if area >= (_SHORTEST_SIDE - 1) ** 2 else 0 for area in areas)
        return [bucket // 750, *halved, *(bucket // _PIXELS_PER_STRIP_ROW[c] for c in self.strips)]


def plan_pyramid(
    photo_shape: Shape,
    numbers: Sequence[int],
    scales: Scales,
    features: Features,
    crop: Crop | None = None,
) -> Plan:
    """Plans the levels of some ascending numbers, with no room to spare."""
    sources = [scales.source(number) for number in numbers]
    start = crop.halvings if crop else 0
    if crop and (features.reach is None or len({step for _, step, _ in sources}) != 1):
        raise InputError("only local features, at levels whole octaves apart, can be cropped")
    if start and start > sources[0][0]:
        raise InputError(f"level {numbers[0]} is finer than an image halved {start} times")
    names = sorted({(n, step) for top, step, _ in sources for n in range(min(top, start), top + 1)})
    entries = max(_SMALLEST_TABLE, 1 << (max(len(names), len(numbers), 1) - 1).bit_length())

    def table(values: Sequence | np.ndarray, *shape: int, dtype: type = np.int32) -> np.ndarray:
        padded: np.ndarray = np.zeros((entries, *shape), dtype)
        padded[: len(values)] = np.reshape(values, (-1, *shape))
        return padded

    whole = table([scales.image_shape(photo_shape, *name) for name in names], 2).astype(int)
    low, high = np.zeros_like(whole), whole
    if crop:
        top, step, cell = sources[-1]
        zoom = table([cell << top - halvings for halvings, _ in names])[:, None]
        to_the_end = crop.high >= cell_count(whole[names.index((top, step))], cell)
        low = (zoom * crop.low).clip(0, whole)
        high = np.where(to_the_end, whole, zoom * crop.high).clip(low, whole)
    depths = table([max(halvings - start, 0) for halvings, _ in names])
    parents = table([names.index((n - 1, step)) + 1 if n > start else 0 for n, step in names]) - 1
    source_shape = np.array(whole[0] if start else photo_shape)
    window = np.array([(0, 0), source_shape])
    if crop:
        reads = np.flatnonzero(parents[: len(names)] < 0)
        starts, ends = (edge[reads] * source_shape // whole[reads].clip(1) for edge in (low, high))
        # Two pixels to spare hold every tap.
        window = np.array([starts.min(axis=0) - 2, ends.max(axis=0) + 3]).clip(0, source_shape)
    parent_whole, parent_low, parent_high = (
        np.vstack(each)[parents]
        for each in zip((whole, low, high), (source_shape, *window), strict=True)
    )
    shapes = (high - low).astype(np.int32)
    needed = (depths == 0) | (shapes.min(axis=1) >= _SHORTEST_SIDE)
    bricks = ceil_div(shapes, np.array(BRICK)) * needed[:, None]
    sizes = 3 * shapes[:, 0] * bricks[:, 1] * BRICK[1]
    shift = 2 * (low * parent_whole - parent_low * whole)
    # Addresses and the edges of pixels are 32-bit integers.
    edges = 2 * whole * (parent_high - parent_low + 4)
    if max(sizes.sum() + 2 * MARGIN, edges.max()) >= 2**31:
        raise InputError(f"levels of {shapes[0, 1]}x{shapes[0, 0]} pixels are too large to hold")
    images = Images(
        shapes,
        table(MARGIN + sizes.cumsum() - sizes),
        parents,
        np.stack([parent_whole, whole, shift], axis=-1).astype(np.int32),
    )

    own = table([names.index((halvings, step)) for halvings, step, _ in sources])
    cells = table([cell for *_, cell in sources])[:, None]
    grid = cell_count(shapes[own], cells.clip(min=1)) * (cells > 0)
    stored = (grid - 2) * (grid > 2).all(axis=1, keepdims=True)
    strips = np.column_stack([stored[:, 0] + features.halo, ceil_div(stored[:, 1], STRIP_COLUMNS)])
    stride = strips[:, 1] * STRIP_COLUMNS
    first = np.cumsum(stored[:, 0] * stride) - stored[:, 0] * stride
    finer = [number - scales.per_octave for number in numbers]
    sides = table([CELL_SIZE * 2 ** (k / scales.per_octave) for k in numbers], dtype=np.float32)
    levels = Levels(
        number=table(numbers),
        grid=grid,
        cell_size=sides,
        cell_width=sides,
        finer=table([numbers.index(k) + 1 if k in numbers else 0 for k in finer]) - 1,
        first=table(first),
        stride=stride,
        origin=table(low[own] // cells.clip(min=1), 2),
        ring=np.ones((), np.int32),
    )
    wholes = (
        (int(images.offset[own[e]]), tuple(shapes[own[e]].tolist()), sources[e][2], int(first[e]))
        for e in np.flatnonzero(stride)
    )
    return Plan(
        window=window.astype(np.int32),
        images=images,
        bricks=tuple(Tiling.of(bricks * (depths == depth)[:, None]) for depth in range(_PASSES)),
        levels=levels,
        level_images=own,
        strips={c: Tiling.of(strips * (cells == c)) for c in (2, 4, 8)[not scales.extra_octave :]},
        wholes=tuple(wholes) if features.reach is None else (),
    )


def has_cells(levels: Levels) -> np.ndarray:
    """Tells which entries [entries] store any cell."""
    return (np.asarray(levels.grid) > 2 * np.asarray(levels.ring)).all(axis=1)


def has_finer(levels: Levels, depths: int) -> np.ndarray:
    """Tells which entries [entries] are the coarsest of `depths` levels an octave apart."""
    finer = np.asarray(levels.finer)
    finest = np.arange(len(finer))
    for _ in range(1, depths):
        finest = np.where(finest >= 0, finer[finest], -1)
    return finest >= 0


def check_size(shape: Shape, when: str = "") -> None:
    """Refuses an image whose height and width are past the limits."""
    if math.prod(shape) > MAX_PIXELS or max(shape) > MAX_SIDE:
        raise InputError(
            f"the image has {shape[1]}x{shape[0]} pixels{when}; "
            f"the limits are {MAX_PIXELS // 10**6} megapixels and {MAX_SIDE} pixels a side"
        )
