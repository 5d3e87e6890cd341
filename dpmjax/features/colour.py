"""HOG with the colour of each cell."""

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.pooling import cell_means
from dpmjax._kernels.strips import Ribbon
from dpmjax.features.hog import HOG, Hog

# Red, yellow, green, cyan, blue, magenta, white and black.
_COLOURS = np.float32(
    [[1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 1, 1], [0, 0, 1], [1, 0, 1], [1, 1, 1], [0, 0, 0]]
)
_HUES = _COLOURS[:6] - _COLOURS[:6].mean(axis=1, keepdims=True)
# Most things are pale, so hues saturate early. Grey's own axis needs no such gain.
_AXES = np.concatenate([8 * _HUES, _COLOURS[6:] - 0.5]).T
_LARGEST = 0.4  # As HOG's channels, so that the regulariser treats both alike.


class HogColour(Hog):
    """HOG's 32 channels, then how far a cell's mean leans to each of six hues, white and black."""

    name = "hog-colour"
    channels = HOG.channels + len(_COLOURS)
    mirror_order = (*(HOG.mirror_order or ()), *range(HOG.channels, channels))
    codebook = None

    def cells(self, image: jax.Array, cell_size: int) -> jax.Array:
        """See `Features`."""
        return jnp.concatenate([HOG.cells(image, cell_size), _leanings(image, cell_size)], axis=-1)

    def of_ribbon(self, ribbon: Ribbon) -> jax.Array:
        """See `Features`."""
        colours = _leanings(ribbon.image(0), ribbon.cell_size)[: -self.halo]
        return jnp.concatenate([HOG.of_ribbon(ribbon), colours], axis=-1)

    def picture(self, weights: np.ndarray) -> np.ndarray:
        """Draws the edges that a filter rewards, over the colours."""
        edges = HOG.picture(weights)
        zoom = len(edges) // len(weights)
        colours = weights[..., HOG.channels :].clip(0) @ _COLOURS
        return edges[..., None] + colours.repeat(zoom, axis=0).repeat(zoom, axis=1)


def _leanings(image: jax.Array, cell_size: int) -> jax.Array:
    red, green, blue = cell_means(image, cell_size)[..., None] / 255 - 0.5
    return _LARGEST * jnp.tanh(jax.nn.relu(red * _AXES[0] + green * _AXES[1] + blue * _AXES[2]))
