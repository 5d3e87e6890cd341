"""Correlates filters with windows of cells [capacity, channels], given by their addresses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax._kernels.arrays import FILTER_PRECISION, Array, settled, take, total
from dpmjax._kernels.toom_cook import correlate_patches, transform_filters
from dpmjax._runtime.devices import dense


class FilterSet(NamedTuple):
    """Filters [filters, 6, 6, channels] that all meet the same cells, also in the CPU's form."""

    weights: Array
    transformed: Array

    @staticmethod
    def of(weights: Array) -> "FilterSet":
        """Prepares filters, on the host or in a program."""
        return FilterSet(weights, transform_filters(weights))


def correlate_shared(filters: FilterSet, cells: Array, addresses: jax.Array) -> jax.Array:
    """Applies all filters to the windows [n, height, width] of `fill_maps`: [n, y, x, filters]."""
    if dense():
        return convolve(filters.weights, take(cells, addresses))
    return correlate_patches(filters.transformed, cells, addresses)


def convolve(filters: Array, windows: jax.Array) -> jax.Array:
    """Applies filters [filters, rows, columns, channels] to `windows` [n, h, w, channels]."""
    return lax.conv_general_dilated(
        windows,
        jnp.asarray(filters),
        (1, 1),
        "VALID",
        dimension_numbers=("NHWC", "OHWI", "NHWC"),
        precision=FILTER_PRECISION,
    )


def correlate_own(filters: Array, cells: Array, addresses: jax.Array) -> jax.Array:
    """Applies each filter to windows of its own.

    Args:
        filters: [filters, rows, columns, channels].
        cells: [capacity, channels].
        addresses: [filters, n, rows + side - 1, columns + side - 1].

    Returns:
        [filters, side, side, n].
    """
    _, rows, columns, channels = filters.shape
    side, shifts = addresses.shape[-1] - columns + 1, list(np.ndindex(rows, columns))
    if dense():
        windows = take(cells, addresses)
        products = jnp.einsum("fnhwc,fyxc->fyxnhw", windows, filters, precision=FILTER_PRECISION)
        scores = total(products[:, y, x, :, y : y + side, x : x + side] for y, x in shifts)
        return scores.transpose(0, 2, 3, 1)
    # Multiplying as the cells are gathered, with channels as vector lanes, is at least four times
    # faster on a CPU than gathering the windows for a convolution or a matrix product.
    addresses, filters = settled((addresses, filters))
    by_channel = settled(total(
        take(cells, addresses[..., y : y + side, x : x + side]) * filters[:, None, None, None, y, x]
        for y, x in shifts
    ))  # fmt: skip
    scores = settled(total(by_channel[..., channel] for channel in range(channels)))
    return settled(scores.transpose(0, 2, 3, 1))
