"""Placements of either family with their boxes, on the host, before suppression."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from dpmjax._runtime.compilation import compiled
from dpmjax.detection.boxes import Overlap, suppress_sorted

_suppress_sorted = compiled(suppress_sorted, static_argnames="overlap")


@dataclasses.dataclass(frozen=True)
class Hits:
    """Some placements of one model.

    Attributes:
        scores: [n].
        views: [n] which of the model's `views` each is of.
        levels: [n] the root's entry in its piece's table of levels.
        places: [n, filters, 2] each filter's top left cell, the root's first.
        partial_scores: [n, steps] see `Detections`.
        boxes: [n, 4] the objects, neither clipped nor regressed.
        filters: [n, filters, 4] the filters' boxes.
    """

    scores: np.ndarray
    views: np.ndarray
    levels: np.ndarray
    places: np.ndarray
    partial_scores: np.ndarray
    boxes: np.ndarray
    filters: np.ndarray

    @classmethod
    def none(cls, filters: int, steps: int) -> "Hits":
        """Returns no rows."""
        views, levels, places = (np.zeros((0, *s), np.int32) for s in [(), (), (filters, 2)])
        scores, partial, boxes, parts = (
            np.zeros((0, *shape), np.float32) for shape in [(), (steps,), (4,), (filters, 4)]
        )
        return cls(scores, views, levels, places, partial, boxes, parts)

    @classmethod
    def joined(cls, each: Sequence["Hits"]) -> "Hits":
        """Returns the rows of one or more, in order."""
        each = [hits for hits in each if len(hits)] or each[:1]
        columns = zip(*(vars(hits).values() for hits in each), strict=True)
        return each[0] if len(each) == 1 else cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray | slice) -> "Hits":
        return Hits(*(column[rows] for column in vars(self).values()))

    def best_first(self) -> "Hits":
        """Sorts by falling score, and leaves equals in order."""
        return self[np.argsort(-self.scores, kind="stable")]


def survivors(
    boxes: np.ndarray, scores: np.ndarray, overlap: Overlap, covered: float = 0.5
) -> np.ndarray:
    """Returns the indices that suppression keeps, best first."""
    # Ties go by position, so that the result does not depend on how the pyramid was split.
    order = np.lexsort((*boxes.T, -scores))
    if not len(order):
        return order
    slots = 1024
    while slots < len(order):
        slots *= 16
    padded = np.zeros((slots, 4), np.float32)
    padded[: len(order)] = boxes[order]
    kept = _suppress_sorted(padded, len(order), overlap=overlap, covered=covered)
    return order[np.asarray(kept)[: len(order)]]
