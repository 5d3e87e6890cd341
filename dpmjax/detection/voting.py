"""Refines each detection's box with the boxes that it suppressed."""

import numpy as np

from dpmjax.detection.boxes import iou

# Most of the background scores a little under this, and has nothing to say about a box.
_LOWEST_VOTER = -1.3


def lowest_voter(scores: np.ndarray | float, margin: float) -> np.ndarray:
    """Returns the score [...] that a box must beat to vote on a detection of each of `scores`."""
    own = np.asarray(scores)
    lower: np.ndarray = own - margin
    return lower.clip(min=_LOWEST_VOTER).clip(max=own)


def voted_boxes(
    boxes: np.ndarray, scores: np.ndarray, kept: np.ndarray, margin: float
) -> np.ndarray:
    """Replaces each of the `kept` [k] boxes by a mean of those with which its IoU is over 0.5.

    A box's weight falls from 1, at the kept one's score, to 0 at `lowest_voter`. So the result does
    not depend on what scores less than that.

    Args:
        boxes: [n, 4].
        scores: [n].
        kept: [k] indices into both.
        margin: How much less than the kept box a voter may score.
    """
    # Such a box has its centre inside the kept one, so sorting by x leaves few to look at.
    centres = (boxes[:, 0] + boxes[:, 2]) / 2
    order = np.argsort(centres)
    spans = np.searchsorted(centres[order], boxes[kept][:, ::2])
    voted = boxes[kept]
    floors = lowest_voter(scores[kept], margin)
    for box, score, floor, (first, end) in zip(voted, scores[kept], floors, spans, strict=True):
        near = order[first:end]
        near = near[scores[near] > floor]
        # Boxes of one level often overlap by exactly half. Rounding must not decide those.
        near = near[iou(boxes[near], box[None])[:, 0] > 0.50001]
        if score > floor and len(near):
            weights = np.minimum(scores[near], score).astype(float) - floor
            box[:] = weights @ boxes[near] / weights.sum()
    return voted
