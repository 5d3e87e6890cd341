"""PASCAL's matching of detections to objects, and the curves and figures that follow from it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dpmjax.detection.boxes import cover, iou

MIN_OVERLAP = 0.5


class Matches(NamedTuple):
    """One photo's outcome: scores [n], whether each is correct [n], and the objects to find."""

    scores: np.ndarray
    correct: np.ndarray
    objects: int


def match(
    boxes: np.ndarray,
    scores: np.ndarray,
    truth: np.ndarray,
    difficult: np.ndarray,
    crowds: np.ndarray | None = None,
) -> Matches:
    """Judges detections [n, 4] against the objects [m, 4] of one photo.

    Best score first, each detection goes to the object that it overlaps most, if their IoU is at
    least 0.5. It is false if there is none, or if that object is taken. It is left out if that
    object is difficult, or, as in COCO, if it is false but half inside one of `crowds` [k, 4].
    """
    order = np.argsort(-scores, kind="stable")
    correct, counted = np.zeros(len(order), bool), np.ones(len(order), bool)
    if len(truth):
        overlaps = iou(boxes[order].astype(float), truth)
        nearest = overlaps.argmax(axis=1)
        hits = np.flatnonzero(overlaps.max(axis=1) >= MIN_OVERLAP)
        correct[hits[np.unique(nearest[hits], return_index=True)[1]]] = True
        counted[hits] = ~difficult[nearest[hits]]
    if crowds is not None:
        counted &= correct | (cover(boxes[order], crowds) < MIN_OVERLAP)
    return Matches(scores[order][counted], correct[counted], int(np.sum(~difficult)))


@dataclasses.dataclass(frozen=True)
class Curve:
    """What each threshold gives, from the highest down. All arrays are [detections].

    Attributes:
        scores: The lowest score kept.
        recall: The share of objects found.
        precision: The share of detections that are correct.
        fppi: False positives per image.
    """

    scores: np.ndarray
    recall: np.ndarray
    precision: np.ndarray
    fppi: np.ndarray

    @classmethod
    def of(cls, photos: Sequence[Matches]) -> "Curve":
        """Ranks the matches of all photos together."""
        scores = np.concatenate([photo.scores for photo in photos])
        order = np.argsort(-scores, kind="stable")
        found = np.cumsum(np.concatenate([photo.correct for photo in photos])[order])
        ranks = np.arange(1, len(order) + 1)
        objects = sum(photo.objects for photo in photos)
        return cls(scores[order], found / objects, found / ranks, (ranks - found) / len(photos))

    @property
    def ap(self) -> float:
        """All-point average precision, as PASCAL VOC has used since 2010."""
        envelope = np.maximum.accumulate(self.precision[::-1])[::-1]
        return float(np.sum(np.diff(self.recall, prepend=0) * envelope))

    @property
    def ap_11_point(self) -> float:
        """The mean of the best precision from recalls 0, 0.1, ..., 1 on, as in VOC 2007."""
        best = [self.precision[self.recall >= step / 10].max(initial=0) for step in range(11)]
        return float(np.mean(best))

    def miss_rate(self, fppi: float) -> float:
        """The share of objects missed with at most `fppi` false positives per image."""
        return float(1 - self.recall[self.fppi <= fppi].max(initial=0))

    @property
    def log_average_miss_rate(self) -> float:
        """The geometric mean of the miss rate at nine rates from 0.01 to 1 FPPI."""
        return float(np.prod([self.miss_rate(fppi) for fppi in np.logspace(-2, 0, 9)]) ** (1 / 9))
