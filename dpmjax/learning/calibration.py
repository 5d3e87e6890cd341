"""Learns a model's cascade thresholds, its probabilities and its default method from photos."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from dpmjax._runtime import memo
from dpmjax._runtime.hosts import require_same
from dpmjax.detection.detections import Detections
from dpmjax.detection.detector import Detector
from dpmjax.errors import InputError
from dpmjax.evaluation.curves import Curve
from dpmjax.evaluation.report import (
    WHOLE_CURVE_THRESHOLD,
    detect_in_photos,
    match_in,
    whole_curve_detector,
)
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.io.layouts import CALIBRATION_SPLITS, DataLike, as_dataset
from dpmjax.io.model_file import ModelLike, as_model, model_digest
from dpmjax.io.provenance import contents, record_of
from dpmjax.learning.codebook import learn_codebook
from dpmjax.learning.holdout import calibration_split, unseen_by
from dpmjax.learning.logistic import fit_logistic
from dpmjax.learning.star_calibration import learn_star_cascade
from dpmjax.learning.survey import readable, searchable
from dpmjax.learning.thresholds import stage_thresholds
from dpmjax.models.cascades import Cascade
from dpmjax.models.model import Model, content_of
from dpmjax.notes import counted, say

TOLERATED_AP_LOSS = 0.01
_FINALS = np.round(np.arange(WHOLE_CURVE_THRESHOLD, 2.01, 0.05), 2).astype(np.float32)
_KEPT_BYTES = 2**30
_MIN_DETECTIONS = 50
_PRUNED_SHARE = 0.01
_FASTEST_FIRST = {
    "hierarchy": ("cf-cascade", "cf", "cf-exact"),
    "star": ("cascade-pca", "cascade-bounds"),
}


def calibrate(
    model: ModelLike,
    data: DataLike,
    *,
    label: str | None = None,
    codewords: int | None = None,
    quiet: bool = False,
) -> Model:
    """Returns a copy of the model in which each class has cascades and a fast default method.

    The cascade needs no labels. Probabilities and the default method are learned only from photos
    that have labels and did not train the model, since those score too high.

    Args:
        model: The model, its name or its path.
        data: The photos, or a path, whose split is chosen as the command does.
        label: The data's name for the class, if the model has one and calls it otherwise.
        codewords: If given, the model gets a codebook of this size, learned from the photos.
        quiet: Whether to keep what was done and left out off standard error.
    """
    model, given = as_model(model), as_dataset(data, CALIBRATION_SPLITS)
    if label is not None and len(model.classes) > 1:
        raise InputError(f"label takes a model of one class, not of {', '.join(model.labels)}")
    if given is not data:
        given = calibration_split(model, given, label)
    tell = (lambda *_: None) if quiet else say
    tell(*given.notes)
    require_same("models", partial(model_digest, model))
    require_same("options", lambda: (label, codewords))
    require_same("photos or labels", lambda: contents(given))
    if label is not None:
        given.require(label)
    photos, unreadable = readable(given)
    if not photos:
        raise InputError(f"{given.name}: no photo is left. {'. '.join(unreadable)}")
    tell(*unreadable)
    with memo.keeping(_KEPT_BYTES):
        classes = with_codebook(model, photos, codewords).split()
        return Model.joined([_calibrated(one, photos, label or one.label, tell) for one in classes])


def _calibrated(model: Model, photos: Dataset, label: str, tell: Callable[..., None]) -> Model:
    photos, too_large = searchable(model, photos)
    tell(*too_large)
    model, new = with_cascade(model, photos), unseen_by(model, photos)
    source = f"{counted('# photo[/s]', len(photos))} of {photos.title}"
    tell(f"{label}: learned the cascade from {source}")
    unseen = new.with_photos(photo for photo in new.photos if photo.labelled)
    if seen := len(photos) - len(new):
        tell(counted("# of them trained the model, and serve[s/] for nothing else", seen))
    if not unseen.count(label):
        tell(f"no new photo has a box of class {label!r}: the probabilities and the method stay")
        return model
    model = with_fastest_method(model, unseen, label)
    model, curve = with_probabilities(model, unpruned(model, unseen), label)
    tell(f"learned the probabilities and the method from {len(unseen)}, with AP {curve.ap:.3f}")
    return model.replace(calibrated_on=record_of(unseen.photos))


def with_codebook(model: Model, data: Dataset, size: int | None = None) -> Model:
    """Learns one codebook for all classes if a `size` is given, or if any has none at all."""
    lacking = model.features.codebook is None and any(c.codebook is None for c in model.classes)
    if size is None and not lacking:
        return model
    learn = partial(learn_codebook, data, 256 if size is None else size, features=model.features)
    # The classes of one training then share it, and with it their encoding of each photo.
    codebook = memo.kept(lambda: ("codebook", size, data.photos, content_of(model.features)), learn)
    return model.replace(codebook=codebook)


def unpruned_method(model: Model) -> str:
    """Returns the search that gives the scores of the model's default method, and drops none."""
    usual = model.geometries[0].USUAL_METHOD
    return model.method if model.method in ("exact", "cf-exact") else usual


def unpruned(model: Model, data: Dataset) -> dict[Photo, Detections]:
    """Returns what the `unpruned_method` finds in each photo, for the whole curve."""
    detector = whole_curve_detector(model, method=unpruned_method(model))
    [found], searched, notes = detect_in_photos(detector, data)
    say(*notes)
    return dict(itertools.compress(zip(data.photos, found, strict=True), searched))


def with_probabilities(
    model: Model, found: dict[Photo, Detections], label: str
) -> tuple[Model, Curve]:
    """Fits the logistic curve to what was `found`. Also returns the curve of precision."""
    matches = [match_in(photo, label, each) for photo, each in found.items()]
    # In a photo that is not fully labelled, a detection that matches nothing may well be right.
    trust_all = not any(photo.exhaustive for photo in found)
    judged = [
        np.column_stack([scores, right])[right | photo.exhaustive | trust_all]
        for photo, (scores, right, _) in zip(found, matches, strict=True)
    ]
    logistic = fit_logistic(*np.concatenate(judged).T)
    return model.replace(logistic=logistic), Curve.of(matches)


def with_cascade(model: Model, data: Dataset) -> Model:
    """Learns stage thresholds from every detection of an unpruned search, right or wrong."""
    if model.family == "star":
        return model.replace(cascade=learn_star_cascade(model, data, _FINALS))
    # Box filters would take longer than the search, and change no score.
    detector = Detector(model.replace(box_filters=None), method="cf", threshold=-np.inf)
    [found] = detect_in_photos(detector, data).detections
    if not any(map(len, found)):
        raise InputError(f"{data.name}: its images are too small for the {model.label} model")
    stages = [_stage_thresholds(found, number) for number in range(len(model.components))]
    return model.replace(cascade=Cascade(_FINALS, np.stack(stages, axis=1)))


def with_fastest_method(model: Model, data: Dataset, label: str) -> Model:
    """Defaults to the fastest method that keeps the AP of `exact` at the model's threshold."""
    ap = partial(_average_precision, model, data, label)
    # A star's cascade that has nothing to prune with is slower than `exact`.
    if model.family == "star" and not (
        model.cascade and model.cascade.at(model.threshold)[1].scores.min() > -np.inf
    ):
        return model.replace(method="exact")
    enough = ap("exact") - TOLERATED_AP_LOSS
    method = next(
        (method for method in _FASTEST_FIRST[model.family] if ap(method) >= enough), "exact"
    )
    return model.replace(method=method)


def curve_of(found: Iterable[tuple[Photo, Detections]], label: str) -> Curve:
    """Judges the detections in some photos together."""
    return Curve.of([match_in(photo, label, each) for photo, each in found])


def working_threshold(curve: Curve) -> float:
    """Returns the middle of the thresholds whose F1 is near the best, which is steadier."""
    f1 = 2 * curve.precision * curve.recall / np.maximum(curve.precision + curve.recall, 1e-9)
    good = np.flatnonzero(f1 >= 0.95 * f1.max())
    lowest = [*curve.scores.tolist(), WHOLE_CURVE_THRESHOLD][int(good[-1]) + 1]
    return round(50 * (lowest + float(curve.scores[good[0]]))) / 100


def _average_precision(model: Model, data: Dataset, label: str, method: str) -> float:
    [found] = detect_in_photos(Detector(model, method=method), data).detections
    return curve_of(zip(data.photos, found, strict=True), label).ap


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
