"""The boxes of placements, and their refinement from where the parts went."""

from collections.abc import Sequence

import chex
import numpy as np

from dpmjax.chunks import Array
from dpmjax.models.hierarchy import Geometry, parts_at
from dpmjax.models.star import PART_SIDE, StarGeometry


def part_boxes(geometry: Geometry, cell_size: Array, places: Array) -> Array:
    """Returns x1, y1, x2, y2 [..., parts, 4], given the root's cell size [...] in pixels."""
    xp = places.__array_namespace__()
    corners = xp.concat(
        [places[..., ::-1], (places + np.array(geometry.shape))[..., ::-1]], axis=-1
    )
    shrink = (0.5**geometry.part_depths).astype(np.float32)[:, None]
    return corners.astype(np.float32) * shrink * cell_size[..., None, None]


def object_boxes(geometry: Geometry, parts: Array) -> Array:
    """Returns the object's box [..., 4] from its parts' [..., parts, 4].

    Each side is the mean of that side of the finest parts along it. Their hull would grow with
    every outward move of a single part.
    """
    xp = parts.__array_namespace__()
    finest = parts_at(geometry.depth - 1)
    y, x = geometry.rest_places[finest].T
    along = np.stack([x == 0, y == 0, x == x.max(), y == y.max()], axis=1).astype(np.float32)
    return xp.sum(parts[..., finest, :] * (along / along.sum(axis=0)), axis=-2)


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
    inputs, units = regression_terms(boxes, filters)
    moved = boxes + xp.sum(weights * inputs[:, None], axis=-1) * units
    return xp.where((boxes[:, 2:] > boxes[:, :2]).all(axis=1, keepdims=True), moved, boxes)


def regression_terms(boxes: Array, filters: Array) -> tuple[Array, Array]:
    """Returns what `regress_boxes` weighs [n, 2 * filters + 1], and its moves' units [n, 4]."""
    xp = boxes.__array_namespace__()
    # The reference measures from the first pixel's centre to the last one's.
    size = xp.maximum(boxes[:, 2:] - boxes[:, :2] - 1, 1)
    centres = (filters[..., :2] + filters[..., 2:] - (boxes[:, :2] + boxes[:, 2:])[:, None]) / 2
    inputs = (centres / size[:, None]).reshape(len(boxes), 2 * filters.shape[1])
    return xp.concat([inputs, xp.ones_like(size[:, :1])], axis=1), xp.tile(size, 2)
