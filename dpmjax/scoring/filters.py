"""Correlates filters with windows of a pyramid."""

from functools import reduce

import chex
import jax
import jax.numpy as jnp
from jax import lax

from dpmjax.chunks import Array, take
from dpmjax.features.pyramid import Pyramid


def responses(
    filters: Array, pyramid: Pyramid, level: Array, corners: Array, side: int
) -> jax.Array:
    """Scores each filter at side x side places in each of n windows.

    Args:
        filters: [parts, rows, columns, channels].
        pyramid: The features.
        level: [n] or [parts, n] the level of each window.
        corners: [parts, n, 2] the top left place of each filter in each window.
        side: The number of places each way.

    Returns:
        [parts, side, side, n].
    """
    parts, rows, columns, channels = filters.shape
    chex.assert_shape(corners, (parts, level.shape[-1], 2))
    pyramid = jax.tree.map(jnp.asarray, pyramid)
    window = (side + rows - 1, side + columns - 1)
    addresses = lax.optimization_barrier(pyramid.addresses(level, corners, window))
    # Multiplying as the cells are gathered, with channels as vector lanes, is at least four times
    # faster on a CPU than gathering the windows for a convolution or a matrix product.
    products = (
        take(pyramid.cells, addresses[..., y : y + side, x : x + side])
        * filters[:, None, None, None, y, x]
        for y in range(rows)
        for x in range(columns)
    )
    by_channel = lax.optimization_barrier(reduce(jnp.add, products))
    scores = reduce(jnp.add, (by_channel[..., channel] for channel in range(channels)))
    scores = lax.optimization_barrier(scores)
    return lax.optimization_barrier(scores.transpose(0, 2, 3, 1))
