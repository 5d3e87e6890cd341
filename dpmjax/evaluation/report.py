"""Runs models over a data set and reports how well they do."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from dpmjax.detection.detections import Detections
from dpmjax.detection.detector import Detector, in_batches
from dpmjax.detection.settings import Options
from dpmjax.errors import InputError
from dpmjax.evaluation.curves import Curve, Matches, match
from dpmjax.hosts import on_all_hosts
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.io.files import naming
from dpmjax.models.families import Model
from dpmjax.parallel import progress

# Training pushes the background under -1, so a little lower has nearly the whole curve.
WHOLE_CURVE_THRESHOLD = -1.3


@dataclasses.dataclass(frozen=True)
class ClassReport:
    """One model's result.

    Attributes:
        label: The class in the data.
        method: The search that ran.
        threshold: The score where the curve ends.
        curve: Precision, recall and false positives, with AP and miss rates.
        detections: What was found in each photo.
    """

    label: str
    method: str
    threshold: float
    curve: Curve
    detections: list[Detections] = dataclasses.field(repr=False)

    @property
    def work(self) -> float:
        """The HOG cells filtered in an average photo."""
        return float(np.mean([found.work for found in self.detections]))


@dataclasses.dataclass(frozen=True)
class Report:
    """The results of one or more models on one data set."""

    classes: tuple[ClassReport, ...]

    @property
    def ap(self) -> float:
        """All-point AP at IoU 0.5, from 0 to 1: the mean over the models."""
        return float(np.mean([each.curve.ap for each in self.classes]))

    def as_json(self) -> dict[str, Any]:
        """Returns the figures and curves as plain lists and numbers."""
        classes = [
            {
                "label": each.label,
                "method": each.method,
                "threshold": each.threshold if np.isfinite(each.threshold) else None,
                "ap": each.curve.ap,
                "ap_11_point": each.curve.ap_11_point,
                "miss_rate_at_1_fppi": each.curve.miss_rate(1),
                "log_average_miss_rate": each.curve.log_average_miss_rate,
                "work": each.work,
                "curve": {name: values.tolist() for name, values in vars(each.curve).items()},
            }
            for each in self.classes
        ]
        return {"ap": self.ap, "images": len(self.classes[0].detections), "classes": classes}

    def __str__(self) -> str:
        lines = []
        for each in self.classes:
            curve = each.curve
            lines += [
                f"{each.label}: {len(each.detections)} images, method {each.method}, "
                f"threshold {each.threshold:g}, IoU 0.5",
                f"  AP, all-point (PASCAL VOC 2010)        {curve.ap:.4f}",
                f"  AP, 11-point (PASCAL VOC 2007)         {curve.ap_11_point:.4f}",
                f"  miss rate at 1 FPPI                    {curve.miss_rate(1):.4f}",
                f"  log-average miss rate, 0.01 to 1 FPPI  {curve.log_average_miss_rate:.4f}",
                f"  HOG cells filtered per image           {each.work:,.0f}",
            ]
        if len(self.classes) > 1:
            lines.append(f"mean all-point AP: {self.ap:.4f}")
        return "\n".join(lines)


def evaluate(
    model: Model | Sequence[Model],
    data: Dataset,
    *,
    label: str | None = None,
    **options: Unpack[Options],
) -> Report:
    """Measures AP and miss rate by PASCAL's protocol.

    Args:
        model: One model or several.
        data: The labelled photos.
        label: The data's name for the class, if it is not the model's. For a single model.
        **options: As for `detect`, but the default threshold is low enough for the whole curve.
    """
    detector = whole_curve_detector(model, **options)
    if label is not None and len(detector.models) > 1:
        raise InputError("a label can be given for a single model only")
    labels = [label or each.label for each in detector.models]
    for name in labels:
        data.require(name)

    reports = []
    by_model = detect_in_photos(detector, data)
    for used, name, detections in zip(detector.settings, labels, by_model, strict=True):
        matches = [
            match_in(photo, name, found)
            for found, photo in zip(detections, data.photos, strict=True)
        ]
        reports.append(
            ClassReport(name, used.method, used.threshold, Curve.of(matches), detections)
        )
    return Report(tuple(reports))


def match_in(photo: Photo, label: str, found: Detections) -> Matches:
    """Judges the detections of one class in a photo."""
    return match(found.boxes, found.scores, *photo.boxes(label), photo.crowd_boxes(label))


def whole_curve_detector(model: Model | Sequence[Model], **options: Unpack[Options]) -> Detector:
    """Returns a detector whose default threshold is low enough for the whole curve."""
    if options.get("threshold") is None:
        options["threshold"] = WHOLE_CURVE_THRESHOLD
    return Detector(model, **options)


def detect_in_photos(detector: Detector, data: Dataset) -> list[list[Detections]]:
    """Returns the detections of each model in each photo, indexed [model][photo]."""

    def read(photo: Photo) -> np.ndarray:
        with naming(photo.path):
            return detector.check_size(photo.read())

    batches = on_all_hosts(lambda b: detector.many(list(map(read, b))), in_batches(data.photos))
    found = progress(itertools.chain.from_iterable(batches), "detecting", len(data))
    return [list(column) for column in zip(*found, strict=True)]
