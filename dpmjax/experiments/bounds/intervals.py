"""A star's part scores in one level of a photo, beside their estimates and bounds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax._runtime.compilation import compiled
from dpmjax.chunks import Array
from dpmjax.features.hog import hog
from dpmjax.io.model_file import codebook_of
from dpmjax.models.star import Star
from dpmjax.scoring import bounds


class Intervals(NamedTuple):
    """[rows, columns, filters] each: s, its estimate, m (Eq. 13), and Hölder's radius (Eq. 9)."""

    scores: np.ndarray
    estimates: np.ndarray
    variances: np.ndarray
    holder: np.ndarray


def part_intervals(model: Star, image: np.ndarray, cell_size: int) -> Intervals:
    """Scores all the parts of a model wherever they fit in an image."""
    filters = np.concatenate([each.filters for each in model.components])
    return Intervals(*map(np.asarray, _measure(codebook_of(model), filters, hog(image, cell_size))))


@compiled
def _measure(codebook: Array, filters: Array, cells: jax.Array) -> tuple[jax.Array, ...]:
    table, quantised = bounds.lookup_table(codebook, filters), bounds.quantise(codebook, cells)
    [scores] = lax.conv_general_dilated(
        cells[None],
        jnp.asarray(filters),
        (1, 1),
        "VALID",
        dimension_numbers=("NHWC", "OHWI", "NHWC"),
        precision=lax.Precision.HIGHEST,
    )
    _, estimates, upper = bounds.holder_bounds(table, quantised)
    return scores, estimates, bounds.error_variance(table, quantised.errors), upper - estimates
