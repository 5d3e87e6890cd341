"""The responses of filters to cells (Kokkinos, Eq. 1 and 2), and cheaper ones in a subspace."""

import chex
import jax
import jax.numpy as jnp

from dpmjax._kernels.arrays import FILTER_PRECISION, Array
from dpmjax._kernels.correlate import FilterSet, correlate_own, correlate_shared
from dpmjax._kernels.maps import Kernel
from dpmjax.features.pyramid import Pyramid


def responses(
    filters: Array, pyramid: Pyramid, level: Array, corners: Array, side: int
) -> jax.Array:
    """Returns s[x] = Σ_y ⟨w[y], h[x + y]⟩ (Eq. 1 and 2) at side x side places in n windows.

    Args:
        filters: [parts, rows, columns, channels].
        pyramid: The features.
        level: [n] or [parts, n] the level of each window.
        corners: [parts, n, 2] the top left place of each filter in each window.
        side: The number of places each way.

    Returns:
        [parts, side, side, n].
    """
    parts, rows, columns, _ = filters.shape
    chex.assert_shape(corners, (parts, level.shape[-1], 2))
    addresses = pyramid.storage.addresses(level, corners, (side + rows - 1, side + columns - 1))
    return correlate_own(filters, pyramid.cells, jnp.asarray(addresses))


def response_kernel(filters: FilterSet, cells: Array) -> Kernel:
    """Is `responses` for whole maps, of filters that all meet the same cells [m, channels]."""
    return lambda addresses: (correlate_shared(filters, cells, addresses),)


def project_pyramid(axes: Array, pyramid: Pyramid) -> jax.Array:
    """Returns the pyramid's cells [capacity, k] in the coordinates of `axes` [channels, k]."""
    return jnp.dot(pyramid.cells, axes, precision=FILTER_PRECISION)
