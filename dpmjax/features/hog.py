"""Histograms of oriented gradients, with the conventions of voc-release5.

A cell has 32 channels: 18 signed orientations, 9 unsigned ones, 4 measures of texture, and a
truncation feature that is 0 in the image and 1 outside it.

Arrays keep image columns as their last axis and sums over short axes are written out term by
term, because XLA vectorises elementwise work far better than reductions.
"""

from collections.abc import Iterable
from functools import partial, reduce

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax._runtime.compilation import compiled
from dpmjax.chunks import Array, interleaved_sum
from dpmjax.errors import InputError

CHANNELS = 32
ORIENTATIONS = 18
OUTSIDE_CELL = np.eye(CHANNELS, dtype=np.float32)[-1]
# The channel that each channel becomes when the image is flipped left to right.
MIRRORED_CHANNELS = np.array(
    [(9 - signed) % 18 for signed in range(18)]
    + [18 + -unsigned % 9 for unsigned in range(9)]
    + [29, 30, 27, 28, 31]
)

_CLIP = 0.2
_NORM_EPSILON = 1e-4
_TEXTURE_WEIGHT = 0.2357
# Every channel lies between zero and these.
CHANNEL_MAXIMA = np.repeat(
    np.float32([2 * _CLIP, ORIENTATIONS * _CLIP * _TEXTURE_WEIGHT, 1]), [27, 4, 1]
)
# Normals of the borders between the first quadrant's bins. The reference rounds its unit vectors
# to four decimals; as whole numbers they make the comparison exact on 8-bit pixels.
_ANGLES = np.arange(5) * np.pi / 9
_BORDERS = np.abs(np.diff(np.round(1e4 * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1)), axis=0))
# A vertical gradient lies exactly between two bins. Treating a smaller dx as zero stops the
# rounding noise of resampling, which differs between devices, from choosing the bin.
_NOISE = 1e-3
_ORIENTATION_BITS = 0b11111


@partial(compiled, static_argnames="cell_size")
def hog(image: Array, cell_size: int = 8) -> jax.Array:
    """Computes the HOG features of one image.

    Args:
        image: [height, width, 3] RGB from 0 to 255, of any dtype.
        cell_size: The side of a cell in pixels.

    Returns:
        [rows, columns, 32], where rows = round(height / cell_size) - 2: the outermost cells only
        serve to normalise their neighbours.
    """
    chex.assert_shape(image, (None, None, 3))
    chex.assert_scalar_positive(cell_size)
    height, width, _ = image.shape
    rows, columns = cell_count(height, cell_size), cell_count(width, cell_size)
    if min(rows, columns) <= 2:
        return jnp.zeros((max(rows - 2, 0), max(columns - 2, 0), CHANNELS), jnp.float32)

    votes = gradient_votes(jnp.asarray(image, jnp.float32).transpose(0, 2, 1))
    y, row_votes = voters(jnp.arange((rows + 1) * cell_size), height, cell_size)
    x, column_votes = voters(jnp.arange((columns + 1) * cell_size), width, cell_size)
    votes = jnp.where(row_votes[:, None] & column_votes, votes[y - 1][:, x - 1], 0)
    return cell_features(votes, cell_size)


def mirror_cells(cells: Array) -> Array:
    """Flips HOG features or filters [..., rows, columns, 32] left to right."""
    if cells.shape[-1] != CHANNELS:
        raise InputError(f"only HOG can be mirrored, not features of {cells.shape[-1]} channels")
    return cells[..., ::-1, :][..., MIRRORED_CHANNELS]


def cell_count[Size: (int, jax.Array)](pixels: Size, cell_size: int) -> Size:
    """Returns round(pixels / cell_size), with halves rounded up."""
    return (2 * pixels + cell_size) // (2 * cell_size)


def voters[Size: (int, jax.Array)](
    slots: jax.Array, pixels: Size, cell_size: int
) -> tuple[jax.Array, jax.Array]:
    """Maps slots along one axis of `cell_features`' input to pixels of an image.

    Returns the pixel whose gradient fills each slot, and whether that slot votes at all.
    """
    position = slots - cell_size // 2
    last = cell_count(pixels, cell_size) * cell_size - 2
    return jnp.clip(position, 1, pixels - 2), (position >= 1) & (position <= last)


def gradient_votes(pixels: jax.Array) -> jax.Array:
    """Computes each inner pixel's vote from the colour with the strongest gradient.

    Args:
        pixels: [..., rows + 2, 3, columns + 2].

    Returns:
        [..., rows, columns] gradient magnitudes, whose last five bits hold the orientation. That
        changes them by at most four millionths, and spares XLA a second pass over the pixels.
    """

    def gradient(colour: int) -> list[jax.Array]:
        dy = pixels[..., 2:, colour, 1:-1] - pixels[..., :-2, colour, 1:-1]
        dx = pixels[..., 1:-1, colour, 2:] - pixels[..., 1:-1, colour, :-2]
        return [dx * dx + dy * dy, dy, dx]

    def stronger(best: list[jax.Array], other: list[jax.Array]) -> list[jax.Array]:
        return [jnp.where(other[0] > best[0], *pair) for pair in zip(other, best, strict=True)]

    energy, dy, dx = reduce(stronger, map(gradient, range(3)))
    steepness = _total(
        (jnp.abs(dy) * float(rise) > jnp.abs(dx) * float(run)).astype(jnp.int32)
        for run, rise in _BORDERS
    )
    upward = dy < 0
    obtuse = jnp.where(upward, dx, -dx) > _NOISE
    orientation = jnp.where(obtuse, 9 - steepness, steepness) + jnp.where(upward, 9, 0)
    orientation = jnp.where(orientation == ORIENTATIONS, 0, orientation)
    # The floor keeps the derivative finite where the image is flat.
    magnitude = jnp.sqrt(jnp.maximum(energy, 1e-24))
    return _with_orientation(magnitude, orientation)


@jax.custom_jvp
def _with_orientation(magnitude: jax.Array, orientation: jax.Array) -> jax.Array:
    return (magnitude.view(jnp.int32) & ~_ORIENTATION_BITS | orientation).view(jnp.float32)


_with_orientation.defjvps(lambda tangent, *_: tangent, None)


def cell_features(votes: jax.Array, cell_size: int, spare: int = 0) -> jax.Array:
    """Pools and normalises votes.

    Args:
        votes: [(rows + 3) * cell_size, (columns + 3) * cell_size], starting half a cell before
            the first of the outermost cells.
        cell_size: The side of a cell in pixels.
        spare: How many further columns `votes` has, which are ignored.

    Returns:
        [rows, columns, 32].
    """
    # Without the barriers XLA fuses each stage into the next and recomputes it for every tap.
    votes = lax.optimization_barrier(votes)
    orientation = votes.view(jnp.int32) & _ORIENTATION_BITS
    bins = jnp.arange(ORIENTATIONS)[:, None]
    by_row = interleaved_sum([
        jnp.where(orientation[taps, None] == bins, weight * votes[taps, None], 0)
        for taps, weight in _tent(len(votes), cell_size)
    ])  # fmt: skip
    by_row = lax.optimization_barrier(by_row)
    histograms = interleaved_sum(
        [weight * by_row[..., taps] for taps, weight in _tent(votes.shape[1] - spare, cell_size)]
    )
    return _normalise(lax.optimization_barrier(histograms))


def _tent(slots: int, cell_size: int) -> list[tuple[slice, float]]:
    """Lists the taps of bilinear pooling: which slot of every cell, and its weight."""
    cells = slots // cell_size - 1
    centre = cell_size // 2 + (cell_size - 1) / 2
    return [
        (slice(tap, tap + (cells - 1) * cell_size + 1, cell_size), weight)
        for tap in range(2 * cell_size)
        if (weight := 1 - abs(tap - centre) / cell_size) > 0
    ]


def _normalise(histograms: jax.Array) -> jax.Array:
    """Turns histograms [rows + 2, 18, columns + 2] into features [rows, columns, 32]."""
    energy = _total((histograms[:, bin] + histograms[:, bin + 9]) ** 2 for bin in range(9))
    energy = lax.optimization_barrier(energy)
    blocks = energy[:-1, :-1] + energy[1:, :-1] + energy[:-1, 1:] + energy[1:, 1:]
    scale = lax.optimization_barrier(1 / jnp.sqrt(blocks + _NORM_EPSILON))
    # The four 2x2 blocks around a cell: down-right, up-right, down-left, up-left.
    scales = [scale[1:, 1:], scale[:-1, 1:], scale[1:, :-1], scale[:-1, :-1]]

    def averaged(bins: jax.Array) -> jax.Array:
        return 0.5 * _total(jnp.minimum(bins * scale[:, None], _CLIP) for scale in scales)

    signed = histograms[1:-1, :, 1:-1]
    stacked = lax.optimization_barrier(jnp.stack(scales, axis=1))
    texture = _total(jnp.minimum(signed[:, bin, None] * stacked, _CLIP) for bin in range(18))
    groups = [
        averaged(signed),
        averaged(signed[:, :9] + signed[:, 9:]),
        _TEXTURE_WEIGHT * texture,
        jnp.zeros_like(signed[:, :1]),
    ]
    features = lax.optimization_barrier(jnp.concatenate(lax.optimization_barrier(groups), axis=1))
    return features.transpose(0, 2, 1)


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return reduce(jnp.add, terms)
