"""The score and the feature vector of a given placement of all parts, for both families.

A placement is the root's entry in the table of levels, and `places` [filters, 2]: each filter's top
left cell at its own resolution, the root's first.
"""

import chex
import jax
import jax.numpy as jnp

from dpmjax._kernels.arrays import Array
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.model import AnyComponent, AnyGeometry


def placement_score(
    component: AnyComponent,
    pyramid: Pyramid,
    level: Array,
    places: Array,
    *,
    extra_octave: bool = False,
) -> Array:
    """Returns weights · features []. Differentiable in the weights and in the pyramid's cells.

    Args:
        component: The weights, with as many channels as the pyramid.
        pyramid: The features.
        level: [] the root's entry in the table of levels.
        places: [filters, 2] as a search returns them. How far a part may move is not checked.
        extra_octave: That of a star's model, which decides between its two biases.
    """
    chex.assert_equal_shape_suffix([component.filters, pyramid.cells], 1)
    features = placement_features(
        component.geometry, pyramid, level, places, extra_octave=extra_octave
    )
    return jax.tree.reduce(jnp.add, jax.tree.map(lambda w, f: jnp.sum(w * f), component, features))


def placement_features(
    geometry: AnyGeometry,
    pyramid: Pyramid,
    level: Array,
    places: Array,
    *,
    extra_octave: bool = False,
) -> AnyComponent:
    """Returns a placement's features in the shape of the weights: the gradient of its score."""
    chex.assert_shape([level, places], [(), (geometry.filter_count, 2)])
    pyramid, places = jax.tree.map(jnp.asarray, (pyramid, places))
    return geometry.features(pyramid, level, places, extra_octave)
