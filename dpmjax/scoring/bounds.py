"""Filter scores by lookup, and bounds on their error (Kokkinos, section 3).

Each cell h is replaced by its nearest codeword C. A filter's score is then about a sum of table
entries, and the lengths of the errors e = h - C say how wrong that sum can be.
"""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from dpmjax._kernels.arrays import Array, namespace
from dpmjax._kernels.lookup import (
    RoundedTable,
    correlate_channel,
    gathered,
    lookup_shared,
    nearest_codewords,
)
from dpmjax._kernels.loops import map_rows
from dpmjax.features.pyramid import Pyramid

MAX_CODEWORDS = 4096
_CELLS_PER_CHUNK = 240


class Quantised(NamedTuple):
    """Cells as codewords: the nearest one's index I [...], and the squared error |e|² [...]."""

    codes: jax.Array
    errors: jax.Array


class LookupTable(NamedTuple):
    """What the bounds need of some filters, with the filters as the last axis.

    Attributes:
        scores: [rows, columns, K, filters] each filter cell's product with each codeword, as an
            array or a `RoundedTable`.
        energies: [rows, columns, filters] each filter cell's squared length.
        channels: [] the length F of a cell.
    """

    scores: Any
    energies: Array
    channels: Array

    def rounded(self) -> "LookupTable":
        """Returns the table that a star's searches use, which widen their bounds by as much."""
        return LookupTable(RoundedTable.of(self.scores), self.energies, self.channels)


class Bounds(NamedTuple):
    """An interval around the estimate of each filter's score at each place."""

    lower: jax.Array
    estimate: jax.Array
    upper: jax.Array

    @staticmethod
    def around(estimate: jax.Array, radius: jax.Array) -> "Bounds":
        """Returns the estimate, less and plus a radius."""
        return Bounds(estimate - radius, estimate, estimate + radius)


def quantise(codebook: Array, cells: Array) -> Quantised:
    """Finds the nearest of the codewords [K, channels] to each of `cells` [..., channels]."""
    chex.assert_shape(codebook, (None, cells.shape[-1]))
    found = nearest_codewords(jnp.asarray(codebook), jnp.reshape(cells, (-1, cells.shape[-1])))
    return Quantised(*(each.reshape(cells.shape[:-1]) for each in found))


def quantise_pyramid(codebook: Array, pyramid: Pyramid) -> Quantised:
    """Quantises the cells that a pyramid uses. The results are indexed as `pyramid.cells`."""
    cells, used = jnp.asarray(pyramid.cells), pyramid.used_cells
    return map_rows(lambda rows: quantise(codebook, rows), cells, used, _CELLS_PER_CHUNK)


def lookup_table(codebook: Array, filters: Array) -> LookupTable:
    """Tabulates Π[k, y] = ⟨C_k, w[y]⟩ (Eq. 3) for filters [filters, rows, columns, channels]."""
    chex.assert_shape(filters, (None, None, None, codebook.shape[1]))
    xp = namespace(codebook, filters)
    with jax.default_matmul_precision("highest"):
        scores = codebook @ filters.transpose(1, 2, 3, 0)
    energies = (filters**2).sum(axis=-1).transpose(1, 2, 0)
    return LookupTable(scores, energies, xp.asarray(codebook.shape[1], "float32"))


def lookup_scores(table: LookupTable, codes: jax.Array) -> jax.Array:
    """Returns ŝ[x] = Σ_y Π[I[x + y], y] (Eq. 4 and 5) wherever filters fit in `codes` [..., h, w].

    Returns:
        [..., h - rows + 1, w - columns + 1, filters].
    """
    if isinstance(table.scores, RoundedTable):
        return lookup_shared(table.scores.entries, codes) * table.scores.steps
    return lookup_shared(table.scores, codes)


def holder_radius(table: LookupTable, errors: jax.Array) -> jax.Array:
    """Returns Σ_y |w[y]| |e[x + y]| (Eq. 6 to 9) for squared errors [..., h, w]."""
    return correlate_channel(jnp.sqrt(table.energies), jnp.sqrt(errors))


def error_variance(table: LookupTable, errors: jax.Array) -> jax.Array:
    """Returns m[x] = Σ_y |w[y]|² |e[x + y]|² / F (Eq. 13 and 14), shaped as the scores."""
    return correlate_channel(table.energies / table.channels, errors)


def chebyshev_radius(variance: Array, error_probability: Array | float) -> jax.Array:
    """Returns √(m / p_e) (Eq. 10 to 12). An error is larger with a chance of at most p_e."""
    return jnp.sqrt(variance) * (1 / jnp.sqrt(error_probability))


def holder_bounds(table: LookupTable, cells: Quantised) -> Bounds:
    """Bounds the scores by Hölder's inequality. They always hold, and are very loose."""
    chex.assert_equal_shape(cells)
    return Bounds.around(lookup_scores(table, cells.codes), holder_radius(table, cells.errors))


def chebyshev_bounds(
    table: LookupTable, cells: Quantised, error_probability: Array | float
) -> Bounds:
    """Bounds the scores by Chebyshev's inequality. Each fails with at most that chance."""
    chex.assert_equal_shape(cells)
    radius = chebyshev_radius(error_variance(table, cells.errors), error_probability)
    return Bounds.around(lookup_scores(table, cells.codes), radius)


def moments(
    table: LookupTable, cells: Quantised, addresses: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns ŝ and m in the windows at `addresses` [n, h, w] of a quantised pyramid."""
    codes, errors = (gathered(each, addresses) for each in cells)
    return lookup_scores(table, codes), error_variance(table, errors)
