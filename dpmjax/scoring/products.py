"""Many 6 x 6 filters at 4 x 4 places each, with a seventh of the multiplications.

Correlation is the transpose of multiplying polynomials, and a product of degree 8 is fixed by its
values at 9 points (Toom and Cook; Winograd). So a 9 x 9 window and a filter are each transformed,
multiplied point by point, and transformed back: 81 products a channel instead of 576. Points spread
evenly over the projective line keep the rounding error of a score near 1e-5.

Everything is elementwise float32, which on a CPU is three times faster than one matrix product
over all windows, and which no accelerator runs at a lower precision.
"""

import math
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax.chunks import Array, interleaved_sum, take
from dpmjax.models.star import PART_SIDE
from dpmjax.scoring.maps import PATCH, WINDOW, Kernel

_VECTOR = 16


def _evaluation(terms: int) -> np.ndarray:
    """Returns [9, terms]: the homogeneous monomials of degree terms - 1 at the nine points."""
    angles, powers = np.arange(WINDOW)[:, None] * np.pi / WINDOW, np.arange(terms)
    return np.cos(angles) ** powers[::-1] * np.sin(angles) ** powers


_FILTER = np.kron(*2 * [_evaluation(PART_SIDE)]).astype(np.float32)
_WINDOW = np.linalg.inv(_evaluation(WINDOW)).T.astype(np.float32)
_BACK = _evaluation(PATCH).T.astype(np.float32)


def transform_filters(filters: Array) -> Array:
    """Turns filters [filters, 6, 6, channels] into [81, groups, channels, filters in a group]."""
    count, _, _, channels = filters.shape
    grouped = filters.reshape(-1, math.gcd(count, _VECTOR), PART_SIDE**2, channels)
    taps = grouped.transpose(2, 0, 3, 1)
    with jax.default_matmul_precision("highest"):
        return (_FILTER @ taps.reshape(len(taps), -1)).reshape(-1, *taps.shape[1:])


def product_kernel(cells: Array, transformed: Array) -> Kernel:
    """Returns the kernel that scores transformed filters on cells [m, channels]."""
    channels = transformed.shape[2]

    def kernel(addresses: jax.Array) -> tuple[jax.Array, ...]:
        n = len(addresses)
        windows = take(cells, lax.optimization_barrier(addresses.transpose(1, 2, 0)))
        points = lax.optimization_barrier(_both_ways(_WINDOW, windows)).reshape(-1, 1, n, channels)
        terms = [points[..., c, None] * transformed[:, :, None, c] for c in range(channels)]
        scores = lax.optimization_barrier(_both_ways(_BACK, interleaved_sum(terms)))
        scores = scores.reshape(PATCH, PATCH, transformed.shape[1], n, -1).transpose(3, 0, 1, 2, 4)
        return (scores.reshape(n, PATCH, PATCH, -1),)

    return kernel


def _both_ways(matrix: np.ndarray, squares: jax.Array) -> jax.Array:
    """Applies a matrix [k, 9] down and across an array whose first 81 entries form a square."""
    squares = lax.optimization_barrier(squares).reshape(WINDOW, WINDOW, -1)
    down = reduce(jnp.add, (matrix[:, k, None, None] * squares[k] for k in range(WINDOW)))
    down = lax.optimization_barrier(down)
    return reduce(jnp.add, (matrix[:, k, None] * down[:, None, k] for k in range(WINDOW)))
