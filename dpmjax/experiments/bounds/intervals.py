"""A star's part scores in one level of a photo, beside their estimates and bounds."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from dpmjax._kernels.arrays import Array
from dpmjax._kernels.correlate import convolve
from dpmjax._runtime.compilation import compiled
from dpmjax.features.base import Features
from dpmjax.features.pyramid import stored_cells
from dpmjax.models.model import Model
from dpmjax.scoring import bounds


class Intervals(NamedTuple):
    """[rows, columns, filters] each: s, its estimate, m (Eq. 13), and Hölder's radius (Eq. 9)."""

    scores: np.ndarray
    estimates: np.ndarray
    variances: np.ndarray
    holder: np.ndarray

    def radius(self, error_probability: float) -> np.ndarray:
        """Returns Chebyshev's radius at each place."""
        return np.asarray(bounds.chebyshev_radius(self.variances, error_probability))


def part_intervals(model: Model, image: np.ndarray, cell_size: int) -> Intervals:
    """Scores all the parts of a model wherever they fit in an image."""
    filters = np.concatenate([each.filters for each in model.components])
    measured = _measure(model.features, model.codewords, filters, image, cell_size=cell_size)
    return Intervals(*map(np.asarray, measured))


@functools.partial(compiled, static_argnames="cell_size")
def _measure(
    features: Features, codebook: Array, filters: Array, image: Array, cell_size: int
) -> tuple[jax.Array, ...]:
    cells = stored_cells(features, image, cell_size)
    table, (codes, errors) = (
        bounds.lookup_table(codebook, filters),
        bounds.quantise(codebook, cells),
    )
    scores, estimates = convolve(filters, cells[None])[0], bounds.lookup_scores(table, codes)
    radii = bounds.error_variance(table, errors), bounds.holder_radius(table, errors)
    return scores, estimates, *radii
