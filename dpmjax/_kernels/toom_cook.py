"""Many 6 x 6 filters at 4 x 4 places each, with a seventh of the multiplications.

Correlation is the transpose of multiplying polynomials, and a product of degree 8 is fixed by its
values at 9 points (Toom and Cook; Winograd). So a 9 x 9 window and a filter are each transformed,
multiplied point by point, and transformed back: 81 products a channel instead of 576. Points spread
evenly over the projective line keep the rounding error of a score near 1e-5.

Everything is elementwise float32, which on a CPU is three times faster than one matrix product
over all windows.
"""

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.arrays import Array, interleaved_sum, settled, take

FILTER_SIDE = 6
PATCH = 4
WINDOW = PATCH + FILTER_SIDE - 1

_VECTOR = 16  # Numbers in the widest register.
_CHANNELS_PER_PASS = 8  # So few that their weights stay in registers from window to window.


def _evaluation(terms: int) -> np.ndarray:
    """Returns [9, terms]: the homogeneous monomials of degree terms - 1 at the nine points."""
    angles, powers = np.arange(WINDOW)[:, None] * np.pi / WINDOW, np.arange(terms)
    return np.cos(angles) ** powers[::-1] * np.sin(angles) ** powers


_FILTER = np.kron(*2 * [_evaluation(FILTER_SIDE)]).astype(np.float32)
_WINDOW = np.linalg.inv(_evaluation(WINDOW)).T.astype(np.float32)
_BACK = _evaluation(PATCH).T.astype(np.float32)


def transform_filters(filters: Array) -> Array:
    """Turns filters [filters, 6, 6, channels] into [9, 9, channels, filters]."""
    taps = filters.transpose(1, 2, 3, 0)
    with jax.default_matmul_precision("highest"):
        return (_FILTER @ taps.reshape(FILTER_SIDE**2, -1)).reshape(WINDOW, WINDOW, *taps.shape[2:])


def correlate_patches(transformed: Array, cells: Array, addresses: jax.Array) -> jax.Array:
    """Scores transformed filters on the cells at `addresses` [n, 9, 9], to [n, 4, 4, filters]."""
    n, (_, _, channels, filters) = len(addresses), transformed.shape
    half = _transformed_lines(cells, addresses.transpose(2, 1, 0))
    points = interleaved_sum([_WINDOW[:, k, None] * half[k, :, None] for k in range(WINDOW)])
    points = settled(points).reshape(WINDOW, WINDOW, n, channels)
    terms = [points[..., c, None] * transformed[:, :, None, c] for c in range(channels)]
    sums: list[jax.Array] = []
    for first in range(0, channels, _CHANNELS_PER_PASS):
        sums = [settled(interleaved_sum(sums + terms[first : first + _CHANNELS_PER_PASS]))]
    half = _within_lines(_BACK, sums[0]).reshape(WINDOW, PATCH, n, filters)
    # The last step writes each window's scores together, which saves a transposition.
    rows = (half[k].swapaxes(0, 1)[:, None] for k in range(WINDOW))
    return interleaved_sum([_BACK[:, k, None, None] * row for k, row in enumerate(rows)])


def _transformed_lines(cells: Array, addresses: jax.Array) -> jax.Array:
    """Is `_within_lines` with the windows' matrix, on the cells at `addresses` [9, 9, n]."""
    addresses = settled(addresses)
    if cells.shape[1] < _VECTOR:
        return _within_lines(_WINDOW, take(cells, addresses))
    # XLA copies a gathered cell number by number, but reads it as vectors inside a sum.
    taps = (jnp.broadcast_to(addresses[:, None, k], addresses.shape) for k in range(WINDOW))
    terms = [_WINDOW[:, k, None, None] * take(cells, tap) for k, tap in enumerate(taps)]
    return settled(interleaved_sum(terms)).reshape(WINDOW, WINDOW, -1)


def _within_lines(matrix: np.ndarray, squares: jax.Array) -> jax.Array:
    """Applies a matrix [k, 9] to the second axis of [9, 9, ...], and returns [9, k, the rest].

    Each line is read k times while it is in the fastest cache, which a whole square would not fit.
    """
    lines = settled(squares).reshape(WINDOW, WINDOW, -1)
    terms = [matrix[:, k, None] * lines[:, None, k] for k in range(WINDOW)]
    return settled(interleaved_sum(terms))
