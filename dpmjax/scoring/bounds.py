"""Filter scores by lookup, and bounds on their error (Kokkinos, section 3).

Each HOG cell h is replaced by its nearest codeword C. A filter's score is then about a sum of
table entries, and the lengths of the errors e = h - C say how wrong that sum can be.
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax.chunks import Array, ceil_div, for_each_chunk, interleaved_sum, take
from dpmjax.features.pyramid import Pyramid

MAX_CODEWORDS = 4096
_LARGEST_SUM = 32_000
_GROUP = 16
_CELLS_PER_CHUNK = 240


class Quantised(NamedTuple):
    """Cells as codewords: the nearest one's index I [...], and the squared error |e|² [...]."""

    codes: jax.Array
    errors: jax.Array


class LookupTable(NamedTuple):
    """What the bounds need of some filters, with the filters as the last axis.

    Attributes:
        scores: [rows, columns, K, filters] each filter cell's product with each codeword (Eq. 3).
        energies: [rows, columns, filters] each filter cell's squared length.
        channels: [] the length F of a cell.
    """

    scores: jax.Array
    energies: jax.Array
    channels: jax.Array

    def rounded(self) -> "RoundedTable":
        """Returns the table that the searches use."""
        largest = jnp.sum(jnp.max(jnp.abs(self.scores), axis=2), axis=(0, 1))
        steps = jnp.maximum(largest, 1e-20) / _LARGEST_SUM
        # With all 256 rows, XLA can tell that a byte is in range, and drops its checks.
        spare = [(0, 0), (0, 0), (0, max(256 - self.scores.shape[2], 0)), (0, 0)]
        whole = jnp.pad(jnp.round(self.scores / steps).astype(jnp.int16), spare)
        return RoundedTable(whole, self.energies, self.channels, steps)


class RoundedTable(NamedTuple):
    """A `LookupTable` whose scores are 16-bit multiples of `steps` [filters].

    Lookups wait on the cache, so half the bytes take half the time. An estimate moves by at most
    18 steps, a few ten-thousandths, and the searches widen their bounds by that.
    """

    scores: jax.Array
    energies: jax.Array
    channels: jax.Array
    steps: jax.Array


class Bounds(NamedTuple):
    """An interval around the estimate of each filter's score at each place."""

    lower: jax.Array
    estimate: jax.Array
    upper: jax.Array


def quantise(codebook: Array, cells: Array) -> Quantised:
    """Finds the nearest of the codewords [K, channels] to each of `cells` [..., channels]."""
    chex.assert_shape(codebook, (None, cells.shape[-1]))
    codebook, flat = jnp.asarray(codebook), jnp.reshape(cells, (-1, cells.shape[-1]))
    words, lowest_bits = len(codebook), (1 << (len(codebook) - 1).bit_length()) - 1
    padded = jnp.pad(codebook, [(0, ceil_div(words, _GROUP) * _GROUP - words), (0, 0)], "edge")
    products = lax.optimization_barrier(jnp.dot(padded, flat.T, precision=lax.Precision.HIGH))
    lengths = lax.optimization_barrier((jnp.sum(padded**2, axis=1)[:, None] / 2, _energy(flat) / 2))

    # Positive floats sort as their bits do. With the index in a distance's last bits, a minimum
    # finds both at once, which on a CPU is 14 times faster than argmin.
    def keys(first: int) -> jax.Array:
        group = slice(first, first + _GROUP)
        distances = jnp.abs(lengths[0][group] + lengths[1] - products[group])
        index = jnp.arange(first, first + _GROUP, dtype=jnp.int32)[:, None]
        return distances.view(jnp.int32) & ~lowest_bits | index

    nearest = lax.optimization_barrier(reduce(jnp.minimum, map(keys, range(0, words, _GROUP))))
    codes = lax.optimization_barrier(
        jnp.minimum(reduce(jnp.minimum, nearest) & lowest_bits, words - 1)
    )
    errors = _energy(lax.optimization_barrier(flat - take(codebook, codes)))
    codes = codes.astype(np.min_scalar_type(words - 1))
    return Quantised(codes.reshape(cells.shape[:-1]), errors.reshape(cells.shape[:-1]))


def quantise_pyramid(codebook: Array, pyramid: Pyramid) -> Quantised:
    """Quantises the cells that a pyramid uses. The results are indexed as `pyramid.cells`."""
    cells = jnp.asarray(pyramid.cells)
    chunk = min(_CELLS_PER_CHUNK * pyramid.lanes, len(cells))

    def step(first: jax.Array, done: Quantised) -> Quantised:
        new = quantise(codebook, lax.dynamic_slice_in_dim(cells, first, chunk))
        return jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, first, 0), done, new)

    # Starting from the last cell's code covers that cell, which stands for all padding.
    outside = jax.tree.map(lambda a: jnp.full(len(cells), a[0]), quantise(codebook, cells[-1:]))
    return for_each_chunk(0, pyramid.used_cells, chunk, step, outside)


def lookup_table(codebook: Array, filters: Array) -> LookupTable:
    """Tabulates filters [filters, rows, columns, channels] for a codebook [K, channels]."""
    chex.assert_shape(filters, (None, None, None, codebook.shape[1]))
    scores = jnp.einsum("kc,fyxc->yxkf", codebook, filters, precision=lax.Precision.HIGHEST)
    energies = jnp.sum(jnp.square(filters), axis=-1).transpose(1, 2, 0)
    return LookupTable(scores, energies, jnp.float32(codebook.shape[1]))


def lookup_scores(table: LookupTable | RoundedTable, codes: jax.Array) -> jax.Array:
    """Estimates the scores (Eq. 5) wherever the filters fit in `codes` [..., height, width].

    Returns:
        [..., height - rows + 1, width - columns + 1, filters].
    """
    rows, columns, words, filters = table.scores.shape
    entries = table.scores.reshape(-1, filters)
    shifts = enumerate(_shifts(codes, rows, columns))
    return reduce(
        jnp.add,
        (take(entries, shifted.astype(jnp.int32) + cell * words) for cell, shifted in shifts),
    )


def error_variance(table: LookupTable | RoundedTable, errors: jax.Array) -> jax.Array:
    """Returns m (Eq. 13 and 14) for squared errors [..., height, width], shaped as the scores."""
    return _correlate(table.energies / table.channels, errors)


def holder_bounds(table: LookupTable, cells: Quantised) -> Bounds:
    """Bounds the scores by Hölder's inequality (Eq. 9). They always hold, and are very loose."""
    chex.assert_equal_shape(cells)
    radius = _correlate(jnp.sqrt(table.energies), jnp.sqrt(cells.errors))
    return _around(lookup_scores(table, cells.codes), radius)


def chebyshev_bounds(
    table: LookupTable, cells: Quantised, error_probability: Array | float
) -> Bounds:
    """Bounds the scores by Chebyshev's inequality (Eq. 12). Each fails with at most that chance."""
    chex.assert_equal_shape(cells)
    radius = jnp.sqrt(error_variance(table, cells.errors) * (1 / error_probability))
    return _around(lookup_scores(table, cells.codes), radius)


def patch_lookups(
    table: RoundedTable, cells: Quantised, addresses: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Looks up windows [n, height, width] of a quantised pyramid.

    Returns:
        The estimates and their m, shaped as by `lookup_scores`; and the most [filters] that the
        table's rounding can have moved an estimate.
    """
    codes, errors = lax.optimization_barrier([take(each, addresses) for each in cells])
    sums = lax.optimization_barrier(lookup_scores(table, codes))
    rounding = table.steps * (math.prod(table.energies.shape[:2]) / 2)
    return sums * table.steps, error_variance(table, errors), rounding


def _around(estimate: jax.Array, radius: jax.Array) -> Bounds:
    estimate, radius = lax.optimization_barrier((estimate, radius))
    return Bounds(estimate - radius, estimate, estimate + radius)


def _correlate(weights: jax.Array, values: jax.Array) -> jax.Array:
    rows, columns, filters = weights.shape
    terms = zip(_shifts(values, rows, columns), weights.reshape(-1, filters), strict=True)
    return interleaved_sum([shifted[..., None] * weight for shifted, weight in terms])


def _shifts(values: jax.Array, rows: int, columns: int) -> Iterator[jax.Array]:
    """Yields the values under each cell of a filter, for all its places."""
    height, width = values.shape[-2] - rows + 1, values.shape[-1] - columns + 1
    return (values[..., y : y + height, x : x + width] for y in range(rows) for x in range(columns))


def _energy(vectors: jax.Array) -> jax.Array:
    squares = vectors * vectors
    return reduce(jnp.add, (squares[:, channel] for channel in range(vectors.shape[1])))
