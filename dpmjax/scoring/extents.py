"""The boxes of placements, and their refinement."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import numpy as np

from dpmjax._kernels.arrays import Array, namespace
from dpmjax.features.pooled import box_shares
from dpmjax.models.model import BOX_BORDER, Model


class Frames(NamedTuple):
    """What turns the places of a model's filters into boxes.

    Attributes:
        shapes: [views, filters, 2] each filter's rows and columns.
        zooms: [filters, 1] how many of its cells span one of the root's.
        side_shares: [filters, 4] how much each filter's x1, y1, x2 and y2 count in the object's.
        inset: [4] how many of the root's cells the object's sides then move, past its border.
    """

    shapes: Array
    zooms: Array
    side_shares: Array
    inset: Array

    @staticmethod
    def of(model: Model) -> "Frames":
        """Returns the frames of a model of one class."""
        geometries = [model.geometries[number] for number in model.view_components]
        return Frames(
            np.array([each.filter_shapes for each in geometries], np.int32),
            (2 ** geometries[0].filter_depths[:, None]).astype(np.int32),
            geometries[0].side_shares.astype(np.float32),
            geometries[0].border * np.array([1, 1, -1, -1], np.float32),
        )

    def boxes(self, views: Array, places: Array, cell: Array, origin: Array) -> tuple[Array, Array]:
        """Returns x1, y1, x2, y2 in pixels of the objects [n, 4] and their filters [n, filters, 4].

        Args:
            views: [n] the view of each placement.
            places: [n, filters, 2] each filter's top left cell.
            cell: [n, 4] the width and height in pixels of the root's cells, twice over.
            origin: [n, 2] where the root's level starts in the whole level.
        """
        chex.assert_shape(places, (len(views), len(self.zooms), 2))
        xp, first = namespace(self, places), places + origin[:, None] * self.zooms
        ends = first + xp.asarray(self.shapes)[views]
        corners = xp.concat([first[..., ::-1], ends[..., ::-1]], axis=-1).astype(np.float32)
        filters = corners * (cell[:, None] / self.zooms.astype(np.float32))
        return (filters * self.side_shares).sum(axis=1) + self.inset * cell, filters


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


def box_moves(box_filters: Array, feature_map: Array) -> Callable[[Array, Any], Array]:
    """Returns a function that moves boxes [n, 4], in a photo of some shape, to what they are on.

    Each side moves by a filter's response to the box's own window, times the box's size.

    Args:
        box_filters: [4, rows, columns, channels] for x1, y1, x2 and y2.
        feature_map: [height, width, channels].
    """
    xp, (_, rows, columns, _) = namespace(box_filters, feature_map), box_filters.shape
    # Pooling is linear, so the filters can meet the map once, and not each window.
    with jax.default_matmul_precision("highest"):
        taps = xp.tensordot(feature_map, box_filters, (2, 3)).transpose(3, 0, 2, 4, 1)
    taps = taps.reshape(rows * feature_map.shape[0], -1)

    def moved(boxes: Array, shape: Array) -> Array:
        down, across = box_shares(boxes, shape, feature_map.shape, (rows, columns), BOX_BORDER)
        with jax.default_matmul_precision("highest"):
            bands = down.reshape(len(boxes), len(taps)) @ taps
            across = across.reshape(len(boxes), taps.shape[1] // 4, 1)
            moves = (bands.reshape(len(boxes), 4, across.shape[1]) @ across)[..., 0]
        # A box cannot turn inside out.
        return boxes + moves.clip(-0.45, 0.45) * xp.tile(boxes[:, 2:] - boxes[:, :2], 2)

    return moved
