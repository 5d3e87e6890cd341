"""Learns a model's cascade thresholds, its probabilities and its default method from photos."""

import dataclasses

import numpy as np

from dpmjax.detection.detections import Detections
from dpmjax.detection.detector import Detector
from dpmjax.errors import InputError
from dpmjax.evaluation.curves import Curve
from dpmjax.evaluation.report import WHOLE_CURVE_THRESHOLD, detect_in_photos, evaluate, match_in
from dpmjax.io.dataset import Dataset
from dpmjax.learning.codebook import learn_codebook
from dpmjax.learning.logistic import fit_logistic
from dpmjax.learning.star_calibration import learn_star_cascade
from dpmjax.learning.thresholds import stage_thresholds
from dpmjax.models.families import Model
from dpmjax.models.hierarchy import Cascade, Hierarchy
from dpmjax.models.star import Star

TOLERATED_AP_LOSS = 0.01
_FINALS = np.round(np.arange(WHOLE_CURVE_THRESHOLD, 2.01, 0.05), 2).astype(np.float32)
_MIN_DETECTIONS = 50
_PRUNED_SHARE = 0.01
_FASTEST_FIRST = {
    Hierarchy: ("cf-cascade", "cf", "cf-exact"),
    Star: ("cascade-pca", "cascade-bounds"),
}


def calibrate[Family: Model](
    model: Family, data: Dataset, *, label: str | None = None, codewords: int | None = None
) -> Family:
    """Returns a copy of the model that can run its cascades and defaults to a fast method.

    Use photos that the model was not trained on, since those score too high. The cascade needs no
    labels. Probabilities and the default method are learned only if `data` has boxes of the class.

    Args:
        model: The model.
        data: The photos.
        label: The data's name for the class, if it is not the model's.
        codewords: If given, the model gets a codebook of this size, learned from the photos.
    """
    if label is not None:
        data.require(label)
    if codewords is not None:
        model = dataclasses.replace(model, codebook=learn_codebook(data, codewords))
    model = with_cascade(model, data)
    label = label or model.label
    if not data.count(label):
        return model
    return with_fastest_method(with_probabilities(model, data, label)[0], data, label)


def with_probabilities[Family: Model](
    model: Family, data: Dataset, label: str
) -> tuple[Family, Curve]:
    """Fits the logistic curve to an unpruned search. Also returns that search's whole curve."""
    method = "exact" if isinstance(model, Star) else "cf"
    [report] = evaluate(model, data, label=label, method=method).classes
    # In a photo that is not fully labelled, a detection that matches nothing may well be right.
    trust_all = not any(photo.exhaustive for photo in data.photos)
    judged = []
    for photo, found in zip(data.photos, report.detections, strict=True):
        scores, right, _ = match_in(photo, label, found)
        judged.append(np.column_stack([scores, right])[right | photo.exhaustive | trust_all])
    logistic = fit_logistic(*np.concatenate(judged).T)
    return dataclasses.replace(model, logistic=logistic), report.curve


def with_cascade[Family: Model](model: Family, data: Dataset) -> Family:
    """Learns stage thresholds from every detection of an unpruned search, right or wrong."""
    if isinstance(model, Star):
        return dataclasses.replace(model, cascade=learn_star_cascade(model, data, _FINALS))
    detector = Detector(model, method="cf", threshold=-np.inf)
    [found] = detect_in_photos(detector, data)
    if not any(map(len, found)):
        raise InputError(f"{data.name}: its images are too small for the {model.label} model")
    stages = [_stage_thresholds(found, number) for number in range(len(model.components))]
    return dataclasses.replace(model, cascade=Cascade(_FINALS, np.stack(stages, axis=1)))


def with_fastest_method[Family: Model](model: Family, data: Dataset, label: str) -> Family:
    """Defaults to the fastest method that keeps the AP of `exact` at the model's threshold."""

    def ap(method: str) -> float:
        return evaluate(model, data, label=label, method=method, threshold=model.threshold).ap

    # A star's cascade that has nothing to prune with is slower than `exact`.
    if isinstance(model, Star) and not (
        model.cascade and model.cascade.at(model.threshold)[1].scores.min() > -np.inf
    ):
        return dataclasses.replace(model, method="exact")
    enough = ap("exact") - TOLERATED_AP_LOSS
    method = next(
        (method for method in _FASTEST_FIRST[type(model)] if ap(method) >= enough), "exact"
    )
    return dataclasses.replace(model, method=method)


def working_threshold(curve: Curve, *, unseen: bool) -> float:
    """Returns the middle of the thresholds whose F1 is near the best, which is steadier.

    Objects that the model was trained on score too high, so unless the photos are `unseen` it
    returns a point only a third of the way up.
    """
    f1 = 2 * curve.precision * curve.recall / np.maximum(curve.precision + curve.recall, 1e-9)
    good = np.flatnonzero(f1 >= 0.95 * f1.max())
    lowest = [*curve.scores.tolist(), WHOLE_CURVE_THRESHOLD][int(good[-1]) + 1]
    point = lowest + (float(curve.scores[good[0]]) - lowest) / (2 if unseen else 3)
    return round(100 * point) / 100


def _stage_thresholds(found: list[Detections], component: int) -> np.ndarray:
    """Returns, for each final threshold, the partial scores [depth - 1] that nearly all reach."""
    partial = np.concatenate([each.partial_scores[each.components == component] for each in found])
    partial = partial[np.argsort(-partial[:, -1], kind="stable")]
    return stage_thresholds(
        partial[:, -1],
        partial[:, :-1],
        finals=_FINALS,
        least=_MIN_DETECTIONS,
        fewest=_MIN_DETECTIONS,
        share=_PRUNED_SHARE,
    )
