"""The boxes of a star's placements, and their refinement from where the parts went."""

from collections.abc import Sequence

import chex
import numpy as np

from dpmjax.chunks import Array
from dpmjax.models.star import PART_SIDE, StarGeometry


def star_boxes(
    geometries: Sequence[StarGeometry], components: Array, cell_size: Array, places: Array
) -> Array:
    """Returns x1, y1, x2, y2 [n, 1 + parts, 4] of the root and the parts.

    Args:
        geometries: The structure of each component.
        components: [n] the component of each placement.
        cell_size: [n] the side in pixels of its root's cells.
        places: [n, 1 + parts, 2] each filter's top left cell.
    """
    parts = len(geometries[0].anchors)
    chex.assert_shape(places, (len(components), 1 + parts, 2))
    xp = places.__array_namespace__()
    shapes = xp.asarray([[each.shape, *[(PART_SIDE, PART_SIDE)] * parts] for each in geometries])
    corners = xp.concat([places[..., ::-1], (places + shapes[components])[..., ::-1]], axis=-1)
    shrink = np.float32([1, *[0.5] * parts])[:, None]
    return corners.astype(np.float32) * (shrink * cell_size[:, None, None])


def regress_boxes(weights: Array, boxes: Array, filters: Array) -> Array:
    """Moves each side of a box by a linear function of the filters' centres, as voc-release5 does.

    Args:
        weights: [n, 4, 2 * filters + 1] for x1, y1, x2 and y2.
        boxes: [n, 4] the clipped boxes.
        filters: [n, filters, 4] the unclipped boxes of the root and the parts.
    """
    chex.assert_shape(weights, (len(boxes), 4, 2 * filters.shape[1] + 1))
    xp = boxes.__array_namespace__()
    # The reference measures from the first pixel's centre to the last one's.
    size = xp.maximum(boxes[:, 2:] - boxes[:, :2] - 1, 1)
    centres = (filters[..., :2] + filters[..., 2:] - (boxes[:, :2] + boxes[:, 2:])[:, None]) / 2
    inputs = (centres / size[:, None]).reshape(len(boxes), 1, weights.shape[2] - 1)
    moves = xp.sum(weights[..., :-1] * inputs, axis=-1) + weights[..., -1]
    moved = boxes + moves * xp.tile(size, 2)
    return xp.where((boxes[:, 2:] > boxes[:, :2]).all(axis=1, keepdims=True), moved, boxes)
