"""Boxes: x1, y1, x2, y2 in pixels, from 0 and half-open."""

from typing import Any

import numpy as np

from dpmjax._kernels.arrays import Array, namespace


def area(boxes: Array) -> Array:
    """Returns the area [...] of boxes [..., 4]."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(first: Array, second: Array) -> Array:
    """Returns the area [...] that boxes [..., 4] share, with broadcasting."""
    xp = namespace(first, second)
    width, height = (
        xp.minimum(first[..., end], second[..., end])
        - xp.maximum(first[..., start], second[..., start])
        for start, end in ((0, 2), (1, 3))
    )
    return xp.maximum(width, 0) * xp.maximum(height, 0)


def iou[Boxes: Array](first: Boxes, second: Boxes) -> Boxes:
    """Returns the intersection over union [n, m] of all pairs of boxes [n, 4] and [m, 4]."""
    shared: Any = intersection(first[:, None], second)
    return shared / (area(first)[:, None] + area(second) - shared).clip(min=1e-9)


def cover(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Returns the largest share [n] of each box [n, 4] that one of `regions` [m, 4] covers."""
    shared = np.asarray(intersection(boxes[:, None], regions)).max(axis=1, initial=0)
    return shared / np.maximum(area(boxes), 1e-9)


def clip_boxes(boxes: Array, image_shape: tuple[int, ...] | Array) -> Array:
    """Clips boxes [..., 4] to an image whose shape starts with its height and width."""
    height, width = image_shape[0], image_shape[1]
    xp = namespace(boxes, image_shape)
    return xp.clip(boxes, 0, xp.array([width, height, width, height], boxes.dtype))
