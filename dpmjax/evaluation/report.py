"""Runs models over a data set and reports how well they do."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np

from dpmjax._runtime.hosts import require_same
from dpmjax.detection.boxes import area, clip_boxes
from dpmjax.detection.detections import Detections, no_detections
from dpmjax.detection.detector import Detector, Models, classes_of
from dpmjax.detection.files import Journal, detect_in_files
from dpmjax.detection.settings import Options
from dpmjax.errors import InputError
from dpmjax.evaluation.curves import Curve, Matches, match
from dpmjax.io.dataset import Dataset, Photo, class_name
from dpmjax.io.images import read_header
from dpmjax.io.labels.assembly import UNREADABLE
from dpmjax.io.layouts import TESTING_SPLITS, DataLike, as_dataset, with_boxes
from dpmjax.io.provenance import recorded
from dpmjax.models.model import Model
from dpmjax.notes import note

# Training pushes the background under -1, so a little lower has nearly the whole curve.
WHOLE_CURVE_THRESHOLD = -1.3
_FILLED = 0.8  # The share of a photo that its box covers if it is a crop.


@dataclasses.dataclass(frozen=True)
class ClassReport:
    """One class's result.

    Attributes:
        label: The class in the data.
        method: The name of the search that ran.
        threshold: The score where the curve ends.
        curve: Precision, recall and false positives, with AP and miss rates.
        detections: What was found in each photo. One that was left out has none.
        trained_on: How many of the photos the model was trained on.
        features: The name of its features.
    """

    label: str
    method: str
    threshold: float
    curve: Curve
    detections: list[Detections] = dataclasses.field(repr=False)
    trained_on: int = 0
    features: str = "hog"

    @property
    def work(self) -> float:
        """The cells filtered in an average photo."""
        return float(np.mean([found.work for found in self.detections]))


@dataclasses.dataclass(frozen=True)
class Report:
    """The results of one or more models on one data set.

    Attributes:
        classes: Each class's result.
        measured_on: The split and its data set, in words.
        images: How many photos were scored.
        notes: Sentences on what was left out, and on what makes the figures too good.
    """

    classes: tuple[ClassReport, ...]
    measured_on: str
    images: int
    notes: tuple[str, ...] = ()

    @property
    def ap(self) -> float:
        """All-point AP at IoU 0.5, from 0 to 1: the mean over the classes."""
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
                "trained_on": each.trained_on,
                "curve": {name: values.tolist() for name, values in vars(each.curve).items()},
            }
            for each in self.classes
        ]
        about = {"measured_on": self.measured_on, "notes": list(self.notes)}
        return {"ap": self.ap, "images": self.images, **about, "classes": classes}

    def __str__(self) -> str:
        lines = []
        for each in self.classes:
            curve = each.curve
            seen = f" ({each.trained_on} trained the model)" if each.trained_on else ""
            work = f"{'HOG' if each.features == 'hog' else each.features} cells filtered per image"
            lines += [
                f"{each.label}: {self.images} images{seen} of {self.measured_on}, "
                f"method {each.method}, threshold {each.threshold:g}, IoU 0.5",
                f"  AP, all-point (PASCAL VOC 2010)        {curve.ap:.4f}",
                f"  AP, 11-point (PASCAL VOC 2007)         {curve.ap_11_point:.4f}",
                f"  miss rate at 1 FPPI                    {curve.miss_rate(1):.4f}",
                f"  log-average miss rate, 0.01 to 1 FPPI  {curve.log_average_miss_rate:.4f}",
                f"  {work:38} {each.work:,.0f}",
            ]
        if len(self.classes) > 1:
            lines.append(f"mean all-point AP: {self.ap:.4f}")
        return "\n".join(lines)


class Found(NamedTuple):
    """Detections indexed [class][photo], whether each photo was searched, and if not, why."""

    detections: list[list[Detections]]
    searched: list[bool]
    notes: list[str]


def evaluate(
    model: Models, data: DataLike, *, label: str | None = None, **options: Unpack[Options]
) -> Report:
    """Measures AP and miss rate by PASCAL's protocol. It warns of each of the report's notes.

    Args:
        model: One model or several, as for `detect`.
        data: The labelled photos, or a path, of which the split test or else val is taken.
        label: The data's name for the class, if it is not the model's. Of several classes, it
            names the one to score.
        **options: As for `detect`, but the default threshold is low enough for the whole curve.
    """
    detector, labels = detector_and_labels(model, label, options)
    loaded = as_dataset(data, TESTING_SPLITS)
    loaded = loaded if loaded is data else with_boxes(loaded)
    require_some(loaded, labels)
    report = judge(detector, loaded, labels, detect_in_photos(detector, loaded))
    if loaded is not data:  # Nobody else can show what the reader left out.
        report = dataclasses.replace(report, notes=(*loaded.notes, *report.notes))
    for sentence in report.notes:
        warnings.warn(sentence, stacklevel=2)
    return report


def detector_and_labels(
    model: Models, label: str | None, options: Options
) -> tuple[Detector, list[str]]:
    """Returns a detector for the whole curve, and the data's name for each of its classes."""
    models, rivals = classes_of(model), []
    if label is not None and len(models) > 1:
        names = ", ".join(each.label for each in models)
        every, models = models, [e for e in models if class_name(e.label) == class_name(label)]
        rivals = [each for each in every if any(each.label in own.rivals for own in models)]
        if not models:
            raise InputError(f"a label must be one of {names}, or be given for a single model only")
    detector = whole_curve_detector(models + rivals, **options).showing(len(models))
    return detector, [label or each.label for each in models]


def require_some(data: Dataset, labels: Sequence[str]) -> None:
    """Raises an error unless there are boxes of one of some classes."""
    if not any(map(data.count, labels)):
        data.require(labels[0])


def judge(detector: Detector, data: Dataset, labels: Sequence[str], found: Found) -> Report:
    """Scores the detections in the photos that were searched and have labels."""
    require_same("labels", lambda: [labels, *((p.objects, p.crowds) for p in data.photos)])
    rows = [n for n, photo in enumerate(data.photos) if photo.labelled and found.searched[n]]
    scored = data.with_photos(data.photos[row] for row in rows)
    reports, notes = [], [*found.notes]
    unlabelled = (photo.path for photo in data.photos if not photo.labelled)
    notes += note("# photo[/s] without labels [is/are] not scored", unlabelled)
    columns = zip(detector.models, detector.settings, labels, found.detections, strict=True)
    if len(absent := [label for label in labels if not scored.count(label)]) == len(labels):
        raise InputError(f"{data.name}: no box of class {labels[0]!r} is left. {'. '.join(notes)}")
    notes += note("# class[/es] [has/have] no box in these photos, and no AP", absent)
    for model, used, label, detections in columns:
        if label in absent:
            continue
        curve = Curve.of([match_in(data.photos[row], label, detections[row]) for row in rows])
        seen = recorded(scored.photos, model.trained_on)
        search = label, used.method.name, used.threshold
        reports.append(ClassReport(*search, curve, detections, len(seen), model.features.name))
        notes += _flatteries(model, scored, label, seen)
    return Report(tuple(reports), data.title, len(rows), tuple(notes))


def lacks_background(photos: Sequence[Photo], label: str) -> bool:
    """Tells whether every photo is a crop that one box of the class fills."""

    def filled(photo: Photo) -> bool:
        if not len(boxes := np.concatenate([photo.boxes(label)[0], photo.crowd_boxes(label)])):
            return False
        height, width = shape = photo.shape or read_header(photo.path).shape
        return bool(np.max(area(clip_boxes(boxes, shape))) >= _FILLED * height * width)

    return all(map(filled, photos))


def _flatteries(model: Model, scored: Dataset, label: str, seen: list[Photo]) -> list[str]:
    """Says why a model's figures are better than new photos would give."""
    name, tuned = f"the {model.label} model", recorded(scored.photos, model.calibrated_on)
    notes: list[str] = [
        *note(
            f"# of the photos trained {name}, so the figures are too high", (p.path for p in seen)
        ),
        *note(
            f"# of the photos calibrated {name}, so its threshold and probabilities suit them",
            (photo.path for photo in tuned if len(seen) < len(scored)),
        ),
    ]
    if lacks_background(scored.photos, label):
        notes.append(f"every {label} fills its photo, so with no background AP says very little")
    return notes


def match_in(photo: Photo, label: str, found: Detections) -> Matches:
    """Judges the detections of one class in a photo."""
    return match(found.boxes, found.scores, *photo.boxes(label), photo.crowd_boxes(label))


def whole_curve_detector(model: Models, **options: Unpack[Options]) -> Detector:
    """Returns a detector whose default threshold is low enough for the whole curve."""
    if options.get("threshold") is None:
        options["threshold"] = WHOLE_CURVE_THRESHOLD
    return Detector(model, **options)


def detect_in_photos(detector: Detector, data: Dataset, journal: Journal | None = None) -> Found:
    """Runs a detector on a data set. It raises an error only if no photo can be searched."""
    outcomes = list(detect_in_files(detector, data.photos, journal))
    errors = [each.error for each in outcomes if each.error]
    if len(errors) == len(data):
        raise errors[0] if errors else InputError(f"{data.name}: it has no photos")
    nothing = [no_detections()] * len(detector.models)
    columns = zip(*(each.found or nothing for each in outcomes), strict=True)
    searched = [not each.error for each in outcomes]
    return Found(list(map(list, columns)), searched, [*note(UNREADABLE, errors)])
