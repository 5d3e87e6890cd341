"""HOG's gradients, histograms and normalisation, with the conventions of voc-release5.

Arrays keep image columns as their last axis and sums over short axes are written out term by
term, because XLA vectorises elementwise work far better than reductions.
"""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax._kernels.arrays import interleaved_sum, read_runs, settled, take, total
from dpmjax._kernels.strips import STRIP_COLUMNS, Ribbon

HALO = 3  # n rows of cells take the votes of n + 3.

_ORIENTATIONS = 18
_CLIP = 0.2
_NORM_EPSILON = 1e-4
_TEXTURE_WEIGHT = 0.2357
# Normals of the borders between the first quadrant's bins. The reference rounds its unit vectors
# to four decimals; as whole numbers they make the comparison exact on 8-bit pixels.
_ANGLES = np.arange(5) * np.pi / 9
_BORDERS = np.abs(np.diff(np.round(1e4 * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1)), axis=0))
# A vertical gradient lies exactly between two bins. Treating a smaller dx as zero stops the
# rounding noise of resampling, which differs between devices, from choosing the bin.
_NOISE = 1e-3
_ORIENTATION_BITS = 0b11111


def hog_of_image(image: jax.Array, cell_size: int) -> jax.Array:
    """Returns the cells [rows, columns, 32] of an image [height, width, 3], but the outermost."""
    height, width, _ = image.shape
    rows, columns = cell_count(height, cell_size), cell_count(width, cell_size)
    if min(rows, columns) <= 2:
        return jnp.zeros((max(rows - 2, 0), max(columns - 2, 0), 32), jnp.float32)
    votes = _gradient_votes(image.transpose(0, 2, 1))
    y, row_votes = _voters(jnp.arange((rows + 1) * cell_size), height, cell_size)
    x, column_votes = _voters(jnp.arange((columns + 1) * cell_size), width, cell_size)
    votes = jnp.where(row_votes[:, None] & column_votes, votes[y - 1][:, x - 1], 0)
    return _normalise(_histograms(votes, cell_size, columns))


def hog_of_ribbon(ribbon: Ribbon) -> jax.Array:
    """Returns the cells [rows - 3, 30, 32] of a ribbon."""
    size, shape, jobs = ribbon.cell_size, ribbon.shape, len(ribbon.corner)
    start = ribbon.corner - size // 2
    # Columns past the last whole vector would go one by one, with a branch for every vote.
    columns = -(-(STRIP_COLUMNS + HALO) * size // 8) * 8
    votes = _gradient_votes(ribbon.read(start - 1, size + 2, columns + 2))
    votes = lax.optimization_barrier(votes).reshape(-1)

    # Slots past the last pixel that has a gradient repeat its vote.
    y, row_votes = _voters(ribbon.corner[:, :1] + jnp.arange(size), shape[:, :1], size)
    x, column_votes = _voters(ribbon.corner[:, 1:] + jnp.arange(columns), shape[:, 1:], size)
    row = y + (jnp.arange(jobs) * size - start[:, 0])[:, None]
    starts = jnp.clip(row, 0, jobs * size - 1) * columns
    last = jnp.clip(x[:, -1:] - start[:, 1:], 0, columns - 1)
    starts, edge, repeats, row_votes, column_votes = lax.optimization_barrier(
        (starts, take(votes, starts + last), jnp.arange(columns) > last, row_votes, column_votes)
    )
    votes = jnp.where(repeats[:, None], edge[..., None], read_runs(votes, starts, columns))
    votes = jnp.where(row_votes[..., None] & column_votes[:, None], votes, 0)
    return _normalise(_histograms(votes.reshape(-1, columns), size, STRIP_COLUMNS + 2))


def cell_count[Size: (int, jax.Array, np.ndarray)](pixels: Size, cell_size: Size | int) -> Size:
    """Returns round(pixels / cell_size), with halves rounded up."""
    return (2 * pixels + cell_size) // (2 * cell_size)


def _voters[Size: (int, jax.Array)](
    slots: jax.Array, pixels: Size, cell_size: int
) -> tuple[jax.Array, jax.Array]:
    """Maps slots along one axis of `_histograms`' input to pixels of an image.

    Returns the pixel whose gradient fills each slot, and whether that slot votes at all.
    """
    position = slots - cell_size // 2
    last = cell_count(pixels, cell_size) * cell_size - 2
    return jnp.clip(position, 1, pixels - 2), (position >= 1) & (position <= last)


def _gradient_votes(pixels: jax.Array) -> jax.Array:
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
    steepness = total(
        (jnp.abs(dy) * float(rise) > jnp.abs(dx) * float(run)).astype(jnp.int32)
        for run, rise in _BORDERS
    )
    upward = dy < 0
    obtuse = jnp.where(upward, dx, -dx) > _NOISE
    orientation = jnp.where(obtuse, 9 - steepness, steepness) + jnp.where(upward, 9, 0)
    orientation = jnp.where(orientation == _ORIENTATIONS, 0, orientation)
    # The floor keeps the derivative finite where the image is flat.
    magnitude = jnp.sqrt(jnp.maximum(energy, 1e-24))
    return _with_orientation(magnitude, orientation)


@jax.custom_jvp
def _with_orientation(magnitude: jax.Array, orientation: jax.Array) -> jax.Array:
    return (magnitude.view(jnp.int32) & ~_ORIENTATION_BITS | orientation).view(jnp.float32)


_with_orientation.defjvps(lambda tangent, *_: tangent, None)


def _histograms(votes: jax.Array, cell_size: int, columns: int) -> jax.Array:
    """Pools votes that start half a cell before the first cell, to [rows, 18, columns]."""
    votes = lax.optimization_barrier(votes)
    orientation = votes.view(jnp.int32) & _ORIENTATION_BITS
    bins, rows = jnp.arange(_ORIENTATIONS)[:, None], len(votes) // cell_size - 1
    # Each pixel's vote is shared between its nearest cells, bilinearly.
    centre = cell_size // 2 + (cell_size - 1) / 2
    tent = np.float32(1 - abs(np.arange(2 * cell_size) - centre) / cell_size).clip(0)

    def taps(cells: int) -> list[tuple[slice, float]]:
        span = (cells - 1) * cell_size + 1
        return [(slice(k, k + span, cell_size), w) for k, w in enumerate(tent.tolist()) if w]

    by_row = lax.optimization_barrier(interleaved_sum([
        jnp.where(orientation[tap, None] == bins, weight * votes[tap, None], 0)
        for tap, weight in taps(rows)
    ]))  # fmt: skip
    return interleaved_sum([weight * by_row[..., tap] for tap, weight in taps(columns)])


def _normalise(histograms: jax.Array) -> jax.Array:
    """Turns histograms [rows + 2, 18, columns + 2] into features [rows, columns, 32]."""
    histograms = lax.optimization_barrier(histograms)
    energy = total((histograms[:, bin] + histograms[:, bin + 9]) ** 2 for bin in range(9))
    energy = settled(energy)
    blocks = energy[:-1, :-1] + energy[1:, :-1] + energy[:-1, 1:] + energy[1:, 1:]
    scale = lax.optimization_barrier(1 / jnp.sqrt(blocks + _NORM_EPSILON))
    # The four 2x2 blocks around a cell: down-right, up-right, down-left, up-left.
    scales = [scale[1:, 1:], scale[:-1, 1:], scale[1:, :-1], scale[:-1, :-1]]

    def averaged(bins: jax.Array) -> jax.Array:
        return 0.5 * total(jnp.minimum(bins * scale[:, None], _CLIP) for scale in scales)

    signed = histograms[1:-1, :, 1:-1]
    stacked = settled(jnp.stack(scales, axis=1))
    texture = total(jnp.minimum(signed[:, bin, None] * stacked, _CLIP) for bin in range(18))
    groups = [
        averaged(signed),
        averaged(signed[:, :9] + signed[:, 9:]),
        _TEXTURE_WEIGHT * texture,
        jnp.zeros_like(signed[:, :1]),
    ]
    features = settled(jnp.concatenate(groups, axis=1))
    return features.transpose(0, 2, 1)
