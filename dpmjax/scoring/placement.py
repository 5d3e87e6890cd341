"""The score and the feature vector of a given placement of all parts, for both families.

A placement is the root's entry in the table of levels, and `places` [filters, 2]: each filter's top
left cell at its own resolution, the root's first.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from dpmjax.chunks import Array
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.families import AnyComponent, AnyGeometry
from dpmjax.models.hierarchy import Component, Geometry
from dpmjax.models.star import PART_SIDE, StarComponent, StarGeometry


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
    if isinstance(geometry, StarGeometry):
        return _star_features(geometry, pyramid, level, places, extra_octave)
    return _hierarchy_features(geometry, pyramid, level, places)


def part_levels(pyramid: Pyramid, level: Array, depth: int) -> list[jax.Array]:
    """Returns the level of each depth, given the root's."""
    levels = [jnp.asarray(level)]
    for _ in range(1, depth):
        levels.append(jnp.asarray(pyramid.levels.finer)[levels[-1]])
    return levels


def _hierarchy_features(
    geometry: Geometry, pyramid: Pyramid, level: Array, places: Array
) -> Component:
    levels = jnp.stack(part_levels(pyramid, level, geometry.depth))[geometry.part_depths]
    parents = np.arange(geometry.parts - 1) // 4
    moves = (places[1:] - 2 * places[parents] - geometry.anchors[1:]).astype(jnp.float32)
    relative = moves - jnp.roll(moves.reshape(-1, 4, 2), -1, axis=1).reshape(-1, 2)
    return Component(
        filters=pyramid.cells[pyramid.addresses(levels, places, geometry.shape)],
        springs=-(moves**2),
        laterals=-(relative**2) if geometry.links == "lateral" else jnp.zeros_like(moves),
        bias=jnp.ones((), jnp.float32),
        geometry=geometry,
    )


def _star_features(
    geometry: StarGeometry, pyramid: Pyramid, level: Array, places: Array, extra_octave: bool
) -> StarComponent:
    level, finer = part_levels(pyramid, level, geometry.depth)
    moves = (places[1:] - 2 * places[0] - np.array(geometry.anchors)).astype(jnp.float32)
    # The finest octave of roots is the last whose parts lie under level 0, or their roots do.
    finest = pyramid.levels.number[level if extra_octave else finer] < 0
    return StarComponent(
        root=pyramid.cells[pyramid.addresses(level, places[0], geometry.shape)],
        filters=pyramid.cells[pyramid.addresses(finer, places[1:], (PART_SIDE, PART_SIDE))],
        springs=-(moves**2),
        slopes=-moves,
        biases=jnp.array([finest, ~finest], jnp.float32),
        geometry=geometry,
    )
