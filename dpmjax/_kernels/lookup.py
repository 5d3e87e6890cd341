"""The quantiser, and sums of table entries over windows of codes."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax._kernels.arrays import Array, ceil_div, interleaved_sum, namespace, settled, take, total
from dpmjax._runtime.devices import dense

_LARGEST_SUM = 32_000
_GROUP = 16


class RoundedTable(NamedTuple):
    """Entries [rows, columns, K, filters] as 16-bit multiples of `steps` [filters].

    Lookups wait on the cache, so half the bytes take half the time.
    """

    entries: Array
    steps: Array

    @staticmethod
    def of(entries: Array) -> "RoundedTable":
        """Rounds a table so that no sum over a window overflows."""
        xp = namespace(entries)
        steps = xp.abs(entries).max(axis=2).sum(axis=(0, 1)).clip(min=1e-20) / _LARGEST_SUM
        # With all 256 rows, XLA can tell that a byte is in range, and drops its checks.
        spare = [(0, 0), (0, 0), (0, max(256 - entries.shape[2], 0)), (0, 0)]
        return RoundedTable(xp.pad(xp.round(entries / steps).astype(np.int16), spare), steps)

    @property
    def rounding(self) -> Array:
        """[filters] the most that a sum has moved: a few ten-thousandths."""
        return self.steps * (math.prod(self.entries.shape[:2]) / 2)


def nearest_codewords(codebook: jax.Array, cells: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the index [n] of the codeword nearest each of `cells` [n, channels], and |e|² [n]."""
    words = len(codebook)
    padded = jnp.pad(codebook, [(0, ceil_div(words, _GROUP) * _GROUP - words), (0, 0)], "edge")
    # Lower precision would choose other codewords, and so other bounds, on other devices.
    products = settled(jnp.dot(padded, cells.T, precision=lax.Precision.HIGHEST))
    lengths = settled((jnp.sum(padded**2, axis=1)[:, None] / 2, _energy(cells) / 2))

    # Positive floats sort as their bits do. With the index in a distance's last bits, a minimum
    # finds both at once, which on a CPU is 14 times faster than argmin.
    lowest_bits = (1 << (words - 1).bit_length()) - 1

    def keys(first: int) -> jax.Array:
        group = slice(first, first + _GROUP)
        distances = jnp.abs(lengths[0][group] + lengths[1] - products[group])
        index = jnp.arange(first, first + _GROUP, dtype=jnp.int32)[:, None]
        return distances.view(jnp.int32) & ~lowest_bits | index

    if dense():
        codes = jnp.argmin(lengths[0] - products, axis=0)
    else:
        nearest = settled(reduce(jnp.minimum, map(keys, range(0, words, _GROUP))))
        codes = reduce(jnp.minimum, nearest) & lowest_bits
    codes = settled(jnp.minimum(codes, words - 1))
    errors = _energy(settled(cells - take(codebook, codes)))
    return codes.astype(np.min_scalar_type(words - 1)), errors


def gathered(values: Array, addresses: jax.Array) -> jax.Array:
    """Returns a copy of the values at some addresses."""
    return settled(take(values, addresses))


def lookup_shared(entries: Array, codes: jax.Array) -> jax.Array:
    """Adds `entries` [rows, columns, K, filters] wherever they fit in `codes` [..., h, w]."""
    rows, columns, words, filters = entries.shape
    flat, shifts = entries.reshape(-1, filters), enumerate(_shifts(codes, rows, columns))
    return settled(total(take(flat, at.astype(jnp.int32) + cell * words) for cell, at in shifts))


def lookup_own(entries: Array, codes: jax.Array, addresses: jax.Array) -> jax.Array:
    """Is `correlate_own` with `entries` [filters, rows, columns, K] and the cells' `codes`."""
    _, rows, columns, _ = entries.shape
    side = addresses.shape[-1] - columns + 1
    windows = settled(take(codes, settled(addresses.transpose(0, 2, 3, 1))).astype(jnp.int32))
    starts = np.arange(entries.size, dtype=np.int32).reshape(entries.shape)[..., :1, None, None]
    return settled(interleaved_sum([
        take(entries.reshape(-1), windows[:, y : y + side, x : x + side] + starts[:, y, x])
        for y, x in np.ndindex(rows, columns)
    ]))  # fmt: skip


def correlate_channel(weights: Array, values: jax.Array) -> jax.Array:
    """Correlates `weights` [rows, columns, filters] with one channel [..., h, w]."""
    rows, columns, filters = weights.shape
    terms = zip(_shifts(values, rows, columns), jnp.reshape(weights, (-1, filters)), strict=True)
    return interleaved_sum([shifted[..., None] * weight for shifted, weight in terms])


def _shifts(values: jax.Array, rows: int, columns: int) -> Iterator[jax.Array]:
    """Yields the values under each cell of a filter, for all its places."""
    height, width = values.shape[-2] - rows + 1, values.shape[-1] - columns + 1
    return (values[..., y : y + height, x : x + width] for y, x in np.ndindex(rows, columns))


def _energy(vectors: jax.Array) -> jax.Array:
    squares = vectors * vectors
    return total(squares[:, channel] for channel in range(vectors.shape[1]))
