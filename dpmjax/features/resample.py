"""Resamples a photo to all the images of a plan: area averages down, bilinear up."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from dpmjax.chunks import for_each_chunk, read_runs
from dpmjax.features.plan import BRICK, BRICKS_PER_CHUNK, Plan, row_stride

# No step shrinks by more than half, so an output pixel overlaps at most three source pixels a side.
_TAPS = 3
_SOURCE_COLUMNS = 2 * BRICK[1] + 16


def resample(photo: jax.Array, plan: Plan, segments: jax.Array) -> jax.Array:
    """Writes the plan's images into `segments` [n, brick width], from a packed photo."""
    images = jax.tree.map(jnp.asarray, plan.images)
    chunk = BRICKS_PER_CHUNK * plan.lanes

    def fill(from_photo: bool, first: jax.Array, segments: jax.Array) -> jax.Array:
        image, brick, exists = plan.bricks.locate(first + jnp.arange(chunk))
        shape = images.shape[image]
        if from_photo:
            number = jnp.maximum(-1 - images.source[image], 0)
            source, offset = photo, 3 * number * plan.photo_shape[0] * plan.photo_shape[1]
            source_shape = jnp.broadcast_to(plan.photo_shape, shape.shape)
            stride = source_shape[:, 1]
        else:
            source, offset = segments.reshape(-1), images.offset[images.source[image]]
            source_shape = images.shape[images.source[image]]
            stride = row_stride(source_shape[:, 1])

        y, x = (brick[:, axis, None] * BRICK[axis] + jnp.arange(BRICK[axis]) for axis in (0, 1))
        top, row_weights = _taps(y, source_shape[:, :1], shape[:, :1])
        left, column_weights = _taps(x, source_shape[:, 1:], shape[:, 1:])
        rows = [jnp.minimum(top + tap, source_shape[:, :1] - 1) for tap in range(_TAPS)]
        starts = [run_starts(offset + left[:, 0], stride, row) for row in rows]
        starts, left, row_weights, column_weights = lax.optimization_barrier(
            (starts, left - left[:, :1], row_weights, column_weights)
        )
        band = _blend(
            [read_runs(source, start, _SOURCE_COLUMNS).astype(jnp.float32) for start in starts],
            [weight[:, :, None, None] for weight in row_weights],
        )
        band = lax.optimization_barrier(band)
        pixels = _blend(_columns(band, left), [weight[:, None, None] for weight in column_weights])

        targets = run_starts(images.offset[image] + x[:, 0], row_stride(shape[:, 1]), y)
        inside = exists[:, None] & (y < shape[:, :1])
        targets = jnp.where(inside[..., None], targets // BRICK[1], len(segments))
        pixels, targets = lax.optimization_barrier((pixels, targets))
        return segments.at[targets].set(pixels, mode="drop")

    start, middle, stop = plan.brick_passes
    segments = for_each_chunk(start, middle, chunk, partial(fill, True), segments)
    return for_each_chunk(middle, stop, chunk, partial(fill, False), segments)


def run_starts(origin: jax.Array, stride: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns where each colour of `rows` [n, rows] starts [n, rows, 3], from `origin` [n]."""
    return origin[:, None, None] + (3 * rows[..., None] + jnp.arange(3)) * stride[:, None, None]


def _columns(band: jax.Array, first: jax.Array) -> list[jax.Array]:
    """Picks each tap's columns, from `first` [n, width], in `band` [n, rows, 3, source width]."""
    # XLA clamps every index. Shifting the source lets the taps share one, and unsigned is cheaper.
    rows = jnp.arange(0, band.size, band.shape[-1], "uint32").reshape(*band.shape[:-1], 1)
    starts, flat = rows + first[:, None, None].astype("uint32"), band.reshape(-1)
    shifted = (flat[tap : band.size - _TAPS + 1 + tap] for tap in range(_TAPS))
    return [read_runs(each, starts, 1)[..., 0] for each in shifted]


def _taps(
    positions: jax.Array, source_size: jax.Array, size: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns the first source pixel under each output pixel, and the next two pixels' weights."""
    # In units of which a source pixel has 2 * size, every edge is a whole number.
    pixel = 2 * size
    centre = (2 * jnp.minimum(positions, size - 1) + 1) * source_size
    radius = jnp.maximum(source_size, size)
    low, high = jnp.maximum(centre - radius, 0), jnp.minimum(centre + radius, pixel * source_size)
    first = lax.optimization_barrier(lax.div(low, pixel.astype(low.dtype)))
    overlaps = [jnp.clip(high - (first + tap) * pixel, 0, pixel) for tap in range(1, _TAPS)]
    length = (high - low).astype(jnp.float32)
    return first, [overlap.astype(jnp.float32) / length for overlap in overlaps]


def _blend(taps: list[jax.Array], weights: list[jax.Array]) -> jax.Array:
    # Blending differences keeps a flat region exactly flat. HOG would amplify any rounding there.
    first, second, third = taps
    return first + (weights[0] * (second - first) + weights[1] * (third - first))
