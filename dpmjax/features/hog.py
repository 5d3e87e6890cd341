"""Histograms of oriented gradients, with the conventions of voc-release5."""

import functools
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels import histograms
from dpmjax._kernels.arrays import Array
from dpmjax._kernels.strips import Ribbon
from dpmjax._runtime.compilation import compiled
from dpmjax.features.base import Features

_GLYPH = 21


@functools.partial(compiled, static_argnames="cell_size")
def hog(image: Array, cell_size: int = 8) -> jax.Array:
    """Computes the HOG features of one image.

    Args:
        image: [height, width, 3] RGB from 0 to 255, of any dtype.
        cell_size: The side of a cell in pixels.

    Returns:
        [rows, columns, 32], where rows = round(height / cell_size) - 2: the outermost cells only
        serve to normalise their neighbours.
    """
    chex.assert_shape(image, (None, None, 3))
    chex.assert_scalar_positive(cell_size)
    return histograms.hog_of_image(jnp.asarray(image, jnp.float32), cell_size)


@functools.cache
def bundled_codebook() -> np.ndarray:
    """Returns the codewords [256, 32] that a HOG model uses unless it has its own. Read-only."""
    codebook = np.load(Path(__file__).parents[1] / "pretrained" / "codebook.npy")
    codebook.setflags(write=False)
    return codebook


class Hog(Features):
    """18 signed orientations, 9 unsigned ones, 4 measures of texture, and one for truncation.

    The last is 0 in the image and 1 outside it.
    """

    name = "hog"
    channels = 32
    reach = 2
    mirror_order = (
        *((9 - signed) % 18 for signed in range(18)),
        *(18 + -unsigned % 9 for unsigned in range(9)),
        *(29, 30, 27, 28, 31),
    )
    halo = histograms.HALO

    def cells(self, image: jax.Array, cell_size: int) -> jax.Array:
        """Is `hog`, in a ring of zeros."""
        return jnp.pad(hog(image, cell_size), [(1, 1), (1, 1), (0, 0)])

    def of_ribbon(self, ribbon: Ribbon) -> jax.Array:
        """See `Features`."""
        return histograms.hog_of_ribbon(ribbon)

    @property
    def outside(self) -> np.ndarray:
        """See `Features`."""
        return np.eye(self.channels, dtype=np.float32)[31]

    @property
    def codebook(self) -> np.ndarray | None:
        """See `Features`."""
        return bundled_codebook()

    def picture(self, weights: np.ndarray) -> np.ndarray:
        """Draws the edges that a filter rewards."""
        y, x = np.mgrid[:_GLYPH, :_GLYPH] - _GLYPH // 2
        angles = np.arange(9)[:, None, None] * np.pi / 9
        # An edge runs across its gradient.
        strokes = np.clip(1.2 - abs(x * np.cos(angles) + y * np.sin(angles)), 0, 1)
        strokes *= np.hypot(y, x) <= _GLYPH // 2
        strength = weights[..., :27].clip(0).reshape(*weights.shape[:2], 3, 9).sum(axis=2)
        cells = (strength[..., None, None] * strokes).max(axis=2)
        return cells.swapaxes(1, 2).reshape(len(weights) * _GLYPH, -1)


HOG = Hog()
