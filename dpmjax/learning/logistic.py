"""Turns scores into probabilities, by Platt's method with a prior."""

__lazy_modules__ = ["scipy"]

import numpy as np
from scipy import optimize, special

# The margins at -1 and 1 put the scores of all SVMs on about one scale. So a usual slope and offset
# can stand in where there are few detections, or where the right ones all outscore the wrong ones.
_USUAL = np.array([5.0, 2.0])
_SPREAD = np.array([2.0, 2.0])
_LEAST_SLOPE = 0.5
_HOPELESS = 0.05


def fit_logistic(scores: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns the slope and offset [2] that take `scores` [n] to the log odds of `right` [n]."""
    slope, offset = _fitted(scores, right)
    # Thousands of hopeless detections would set the slope for the few that anybody looks at.
    hopeful = special.expit(slope * scores + offset) >= _HOPELESS
    return _fitted(scores[hopeful], right[hopeful]) if hopeful.any() else np.array([slope, offset])


def _fitted(scores: np.ndarray, right: np.ndarray) -> np.ndarray:
    inputs = np.column_stack([scores, np.ones(len(right))])

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds, unusual = inputs @ weights, (weights - _USUAL) / _SPREAD
        value = np.sum(np.logaddexp(0, odds) - right * odds) + unusual @ unusual / 2
        return value, (special.expit(odds) - right) @ inputs + unusual / _SPREAD

    bounds = [(_LEAST_SLOPE, None), (None, None)]
    return optimize.minimize(loss, _USUAL, jac=True, bounds=bounds).x.astype(np.float32)
