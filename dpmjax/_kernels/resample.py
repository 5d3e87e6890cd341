"""Resamples a photo to many images: area averages down, bilinear up.

All images share one flat buffer. Each is stored as [height, 3, width rounded up to a brick].
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax._kernels.arrays import Array, ceil_div, namespace, read_runs, settled, take
from dpmjax._kernels.loops import chunk_size, for_each_chunk, repeat, scratch
from dpmjax._kernels.tiles import Tiling
from dpmjax._runtime.devices import dense

BRICK = (16, 64)  # The pixels of one job.
MARGIN = 16 * BRICK[1]  # Spare values at both ends of a buffer, for reads that overshoot a row.

_BRICKS_PER_CHUNK = 8
_CACHE_LINE = 64
# No step shrinks by more than half, so an output pixel overlaps at most three source pixels a side.
_TAPS = 3
_SOURCE_COLUMNS = 2 * BRICK[1] + 16


class Images(NamedTuple):
    """The table of resampled images. Of a large one, a plan may hold only a crop.

    Attributes:
        shape: [entries, 2] the height and width that is held.
        offset: [entries] where each starts in the buffer.
        source: [entries] the entry that it halves, or -1 for the photo.
        scales: [entries, 2, 3] for each axis: the whole source's length, the whole image's, and how
            far the crop starts after its source's, in the units of `_taps`.
    """

    shape: Array
    offset: Array
    source: Array
    scales: Array


def pack_photo(image: Array, pixels: int, into: np.ndarray | None = None) -> Array:
    """Flattens `image` [height, width, 3] into a buffer with room for so many pixels."""
    # An accelerator's host has no time to spare for a transposition.
    ordered = image if dense() else image.transpose(0, 2, 1)
    if namespace(image) is jnp:
        return jnp.pad(ordered.reshape(-1), (0, 3 * pixels + MARGIN - image.size))
    if (flat := into) is None:
        # A CPU's program reads an array where it is, if that is at the start of a cache line.
        spare = np.zeros(3 * pixels + MARGIN + _CACHE_LINE, image.dtype)
        flat = spare[-spare.ctypes.data % _CACHE_LINE // spare.itemsize :][: 3 * pixels + MARGIN]
    flat[: image.size].reshape(ordered.shape)[...] = ordered
    return flat


def resample(photo: Array, shape: Array, images: Images, passes: tuple[Tiling, ...]) -> jax.Array:
    """Returns the buffer of images.

    Args:
        photo: From `pack_photo`.
        shape: [2] its height and width.
        images: What to make.
        passes: The bricks that read the photo, then those that halve their images, and so on.
    """
    bricks = sum(each.capacity for each in passes)
    segments = scratch((3 * BRICK[0] * bricks + 2 * MARGIN // BRICK[1], BRICK[1]))

    def fill(from_photo: bool, tiling: Tiling, segments: jax.Array) -> jax.Array:
        if not tiling.capacity:
            return segments
        size = chunk_size(tiling.capacity, _BRICKS_PER_CHUNK)
        step = partial(_fill_bricks, (photo, shape) if from_photo else None, images, tiling, size)
        return for_each_chunk(tiling.count, tiling.capacity, size, step, segments)

    segments = fill(True, passes[0], segments)
    if dense():
        for tiling in passes[1:]:
            segments = fill(False, tiling, segments)
        return segments.reshape(-1)

    # One loop for all halvings compiles sooner.
    tables = [jnp.stack(each) for each in zip(*map(jax.tree.leaves, passes[1:]), strict=True)]

    def halve(number: jax.Array, segments: jax.Array) -> jax.Array:
        first, grids, count = (table[number] for table in tables)
        return fill(False, Tiling(first, grids, count, bricks), segments)

    return repeat(jnp.sum(tables[-1] > 0), halve, segments).reshape(-1)


def image_in(buffer: Array, offset: int, shape: tuple[int, int]) -> Array:
    """Returns one image [height, width, 3] of the buffer."""
    height, stride = shape[0], row_stride(shape[1])
    rows = buffer[offset : offset + 3 * height * stride].reshape(height, 3, stride)
    return rows[..., : shape[1]].transpose(0, 2, 1)


def row_stride[Number: (int, jax.Array)](width: Number) -> Number:
    """Returns the stored length of one colour of one row."""
    return ceil_div(width, BRICK[1]) * BRICK[1]


def run_starts(origin: jax.Array, stride: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns where each colour of `rows` [n, rows] starts [n, rows, 3], from `origin` [n]."""
    return origin[:, None, None] + (3 * rows[..., None] + jnp.arange(3)) * stride[:, None, None]


def _fill_bricks(
    photo: tuple[Array, Array] | None,
    images: Images,
    tiling: Tiling,
    size: int,
    first: jax.Array,
    segments: jax.Array,
) -> jax.Array:
    image, brick, exists = tiling.locate(first + jnp.arange(size))
    shape, offset, parent, scales = (take(table, image) for table in images)
    if photo:
        source, source_shape = jnp.asarray(photo[0]), jnp.broadcast_to(photo[1], shape.shape)
        start, stride = jnp.zeros_like(offset), source_shape[:, 1]
    else:
        source, source_shape = segments.reshape(-1), take(images.shape, parent.clip(0))
        start, stride = take(images.offset, parent.clip(0)), row_stride(source_shape[:, 1])

    y, x = (brick[:, axis, None] * BRICK[axis] + jnp.arange(BRICK[axis]) for axis in (0, 1))
    (top, row_weights), (left, column_weights) = (
        _taps(jnp.minimum(at, shape[:, [axis]] - 1), source_shape[:, [axis]], scales[:, axis])
        for axis, at in enumerate((y, x))
    )
    rows = [jnp.minimum(top + tap, source_shape[:, :1] - 1) for tap in range(_TAPS)]
    if photo and dense():
        starts = [3 * (left[:, :1] + row * stride[:, None]) for row in rows]
    else:
        starts = [run_starts(start + left[:, 0], stride, row) for row in rows]
    starts, left, room, row_weights, column_weights = lax.optimization_barrier(
        (starts, left - left[:, :1], source_shape[:, 1:] - left[:, :1], row_weights, column_weights)
    )
    if photo and dense():
        runs = [read_runs(source, each, 3 * _SOURCE_COLUMNS) for each in starts]
        runs = [each.reshape(*top.shape, -1, 3).swapaxes(2, 3) for each in runs]
    else:
        runs = [read_runs(source, each, _SOURCE_COLUMNS) for each in starts]
    band = _blend(
        [each.astype(jnp.float32) for each in runs], [w[:, :, None, None] for w in row_weights]
    )
    if source.dtype != np.uint8:  # Past the last column may lie a NaN, which no weight would hide.
        band = jnp.where((np.arange(_SOURCE_COLUMNS) < room)[:, None, None], band, 0)
    pixels = _blend(_columns(settled(band), left), [w[:, None, None] for w in column_weights])

    targets = run_starts(offset + x[:, 0], row_stride(shape[:, 1]), y)
    inside = exists[:, None] & (y < shape[:, :1])
    targets = jnp.where(inside[..., None], targets // BRICK[1], len(segments))
    return segments.at[settled(targets)].set(pixels, mode="drop", unique_indices=True)


def _columns(band: jax.Array, first: jax.Array) -> list[jax.Array]:
    """Picks each tap's columns, from `first` [n, width], in `band` [n, rows, 3, source width]."""
    if dense():
        pick = jax.vmap(lambda rows, columns: jnp.take(rows, columns, axis=-1, mode="clip"))
        return [pick(band, first + tap) for tap in range(_TAPS)]
    # XLA clamps every index. Shifting the source lets the taps share one, and unsigned is cheaper.
    rows = jnp.arange(0, band.size, band.shape[-1], "uint32").reshape(*band.shape[:-1], 1)
    starts, flat = rows + first[:, None, None].astype("uint32"), band.reshape(-1)
    shifted = (flat[tap : band.size - _TAPS + 1 + tap] for tap in range(_TAPS))
    return [read_runs(each, starts, 1)[..., 0] for each in shifted]


def _taps(
    positions: jax.Array, held: jax.Array, scales: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns the first source pixel under each output pixel, and the next two pixels' weights."""
    # In units of which a source pixel has 2 * size, every edge is a whole number.
    source_size, size, shift = scales.T[..., None]
    pixel, radius = jnp.maximum(2 * size, 1), jnp.maximum(source_size, size)
    centre = (2 * positions + 1) * source_size + shift
    low = jnp.clip(centre - radius, 0, jnp.maximum(pixel * held - 1, 0))
    high = jnp.maximum(jnp.minimum(centre + radius, pixel * held), low + 1)
    first = settled(lax.div(low, pixel.astype(low.dtype)))
    overlaps = [jnp.clip(high - (first + tap) * pixel, 0, pixel) for tap in range(1, _TAPS)]
    length = (high - low).astype(jnp.float32)
    return first, [overlap.astype(jnp.float32) / length for overlap in overlaps]


def _blend(taps: list[jax.Array], weights: list[jax.Array]) -> jax.Array:
    # Blending differences keeps a flat region exactly flat. HOG would amplify any rounding there.
    first, second, third = taps
    return first + (weights[0] * (second - first) + weights[1] * (third - first))
