"""Look-alike classes compete, so that one object gets one label."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import numpy as np

from dpmjax._kernels.arrays import namespace
from dpmjax.detection.boxes import iou
from dpmjax.detection.detections import Detections
from dpmjax.detection.finder import probabilities
from dpmjax.detection.searcher import Searcher

SAME_OBJECT = 0.5  # Boxes with a larger IoU are on one object.
BACKGROUND = -1.0  # The SVM's margin.


def contested(found: Sequence[Detections], searchers: Sequence[Searcher]) -> list[Detections]:
    """Puts into the background each class's detections that a rival's better one is on.

    The likelier one is the better, since each class's scores have an offset of their own. A loser
    scores as far under the margin as it fell short. So no working threshold keeps it, and a whole
    curve still has the second guesses. A winner's score does not change.
    """
    classes = [each.model.only_class for each in searchers]

    def after(number: int) -> Detections:
        own, searcher = found[number], searchers[number]
        # Both must say so, since another model may have a class of the same name.
        name, names = classes[number].label, classes[number].rivals
        rivals = [
            n for n, each in enumerate(classes) if each.label in names and name in each.rivals
        ]
        if not len(own) or not (rivals := [n for n in rivals if len(found[n])]):
            return own
        xp, curves = namespace(own.scores), [classes[n].logistic for n in (number, *rivals)]
        if any(each is None for each in curves):
            curves = [np.float32([1, 0])] * len(curves)
        (slope, offset), *theirs = cast(list[np.ndarray], curves)
        # The score that this class would need to be as likely. The background beats nobody.
        needed = [
            xp.where(scores > BACKGROUND, (curve[0] * scores + curve[1] - offset) / slope, -np.inf)
            for scores, curve in zip((found[n].scores for n in rivals), theirs, strict=True)
        ]
        overlaps = iou(own.boxes, xp.concat([found[n].boxes for n in rivals]))
        best = xp.where(overlaps > SAME_OBJECT, xp.concat(needed), -np.inf).max(axis=1)
        scores = xp.where(best > own.scores, own.scores - (best - BACKGROUND).clip(0), own.scores)
        stays = scores > searcher.finder.threshold
        chances = probabilities(searcher.finder.logistic, scores)
        return _without(dataclasses.replace(own, scores=scores, probabilities=chances), ~stays)

    return list(map(after, range(len(found))))


def _without(found: Detections, dropped: np.ndarray) -> Detections:
    """Sorts the rows again, and drops some [n]: NumPy's go, and JAX's become unused."""
    xp = namespace(found.scores)
    if xp is np:
        kept = found[~dropped]
        return kept[np.argsort(-kept.scores, kind="stable")].trimmed()
    # Rows that did not fit still count.
    count = found.count - xp.sum(dropped & (found.scores > -np.inf))
    blanked = dataclasses.replace(
        found,
        scores=xp.where(dropped, -np.inf, found.scores),
        probabilities=xp.where(dropped, 0, found.probabilities),
        boxes=found.boxes * ~dropped[:, None],
        parts=found.parts * ~dropped[:, None, None],
    )
    return dataclasses.replace(blanked[xp.argsort(-blanked.scores, stable=True)], count=count)
