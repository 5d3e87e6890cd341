"""Thresholds for the stages of a cascade, from the detections of an unpruned search."""

from statistics import NormalDist

import numpy as np


def stage_thresholds(
    scores: np.ndarray,
    partial: np.ndarray,
    slopes: np.ndarray | float = 0.0,
    *,
    finals: np.ndarray,
    least: int,
    fewest: int,
    share: float,
) -> np.ndarray:
    """Returns, for each final threshold, the partial scores [steps, stages] that nearly all reach.

    Args:
        scores: [n] the detections' final scores, best first.
        partial: [n, stages] their partial scores.
        slopes: [stages] a detection that falls short of a threshold stands in for one that reaches
            it, with each partial score raised by this share of the shortfall.
        finals: [steps] detection thresholds, ascending.
        least: Where fewer detections beat a threshold, this many of the best stand in for them,
            since the least of n partial scores prunes about 1 / (n + 1) of unseen detections. With
            fewer in all, thresholds go as much lower as that many normal samples would have.
        fewest: With fewer detections than this, nothing is pruned.
        share: The share of detections that a stage may prune. With none, one outlier would set the
            threshold, and more photos would only make the cascade slower.
    """
    if len(scores) < fewest:
        return np.full((len(finals), partial.shape[1]), -np.inf, np.float32)
    counts = np.maximum(np.searchsorted(-scores, -finals), min(least, len(scores)))
    raised = (
        partial[:n] + np.maximum(final - scores[:n, None], 0) * slopes
        for final, n in zip(finals, counts, strict=True)
    )
    stages = np.stack([np.quantile(each, share, axis=0, method="lower") for each in raised])
    lowest = NormalDist().inv_cdf
    stages -= partial.std(axis=0) * max(lowest(1 / (len(scores) + 1)) - lowest(1 / (least + 1)), 0)
    # A lower final threshold must never prune more than a higher one.
    return np.minimum.accumulate(stages[::-1])[::-1].astype(np.float32)
