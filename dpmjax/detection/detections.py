"""The result of detection."""

import dataclasses
from typing import Any

import numpy as np

from dpmjax._runtime.packing import packable

_COUNTS = ("work", "lookups", "pca_products")


@packable
@dataclasses.dataclass(frozen=True)
class Detections:
    """The objects found in one image, best first.

    Attributes:
        boxes: [n, 4] x1, y1, x2, y2 in pixels, half-open, clipped to the image.
        scores: [n] raw, as the filters and springs give them.
        probabilities: [n] the chance that each is right. NaN where its model is not calibrated.
        labels: [n] the class of each.
        parts: [n, parts, 4] the unclipped boxes of the parts below the root, coarse to fine.
            Where models with different numbers of parts ran together, the rest is NaN.
        components: [n] the component that found each.
        partial_scores: [n, steps] the score after each depth of a coarse-to-fine search, or after
            a star's root and each of its parts.
        work: The HOG cells that entered a product with a full filter, padding included.
        lookups: The cells whose product with a filter was looked up instead.
        pca_products: The cells that entered a product with a filter in the PCA's subspace.
    """

    boxes: np.ndarray
    scores: np.ndarray
    probabilities: np.ndarray
    labels: np.ndarray
    parts: np.ndarray
    components: np.ndarray
    partial_scores: np.ndarray
    work: int
    lookups: int = 0
    pca_products: int = 0

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray | slice) -> "Detections":
        """Selects detections by a slice, a mask or an array of indices."""
        columns = {name: value[rows] for name, value in vars(self).items() if name not in _COUNTS}
        return dataclasses.replace(self, **columns)


def no_detections() -> Detections:
    """Returns the result for a photo that was not searched."""
    shapes = (0, 4), 0, 0, (0, 0, 4), (0, 0)
    boxes, scores, chances, parts, partial = (np.zeros(shape, np.float32) for shape in shapes)
    return Detections(boxes, scores, chances, np.zeros(0, str), parts, np.zeros(0, int), partial, 0)


def merge(each: list[Detections]) -> Detections:
    """Joins several results, best first, and adds up their work."""

    def joined(name: str) -> Any:
        arrays = [getattr(found, name) for found in each]
        if name in _COUNTS:
            return sum(arrays)
        if arrays[0].ndim == 1:
            return np.concatenate(arrays)
        width = max(array.shape[1] for array in arrays)
        pads = [[(0, 0), (0, width - a.shape[1])] + [(0, 0)] * (a.ndim - 2) for a in arrays]
        return np.concatenate([
            np.pad(array, pad, constant_values=np.nan) if pad[1][1] else array
            for array, pad in zip(arrays, pads, strict=True)
        ])  # fmt: skip

    if len(each) == 1:
        return each[0]
    merged = Detections(**{name: joined(name) for name in vars(each[0])})
    return merged[np.argsort(-merged.scores, kind="stable")]
