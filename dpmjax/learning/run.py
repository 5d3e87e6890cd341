"""The training of one class, from its labelled photos to a calibrated model."""

import warnings
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from dpmjax._runtime.hosts import require_same
from dpmjax.detection.detections import Detections
from dpmjax.detection.rivals import BACKGROUND
from dpmjax.detection.settings import sizes_sought
from dpmjax.evaluation.curves import Curve
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.io.model_file import model_digest
from dpmjax.io.provenance import contents, joined, record_of
from dpmjax.learning import calibration, holdout
from dpmjax.learning.box_filters import BoxFilters
from dpmjax.learning.checkpoint import described
from dpmjax.learning.classes import Trained
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.holdout import Validation
from dpmjax.learning.regression import fit_regression, regression_rows
from dpmjax.learning.survey import searchable, survey
from dpmjax.learning.task import Task
from dpmjax.learning.trainer import Round, Trainer
from dpmjax.models.model import Model
from dpmjax.notes import counted, say

_VOTING = 0.3
_FOLDS = 5
_USELESS_AP, _POOR_AP = 0.1, 0.3

# From photos to leave out, to the fields of a model that refine its boxes.
Regression = Callable[[Container[Photo]], dict[str, Any]]


class Outcome(NamedTuple):
    """A calibrated model, and how good it is.

    Attributes:
        model: The model.
        curve: On photos that it has not learned from, if there are any.
        measured_on: Those photos, in words.
        summary: The last lines for the user.
        found: The detections behind the curve.
    """

    model: Model
    curve: Curve | None
    measured_on: str
    summary: list[str]
    found: dict[Photo, Detections]

    @property
    def trained(self) -> Trained:
        """The model and its AP."""
        return Trained(self.model, self.curve.ap if self.curve else None)


class Run:
    """The steps of `train`, for a caller that saves the state between them."""

    def __init__(
        self,
        data: Dataset,
        label: str,
        config: TrainConfig,
        validation: Validation = Validation(),  # noqa: B008
        init: Model | None = None,
        *,
        quiet: bool = False,
    ) -> None:
        self._quiet = quiet
        config.check()
        require_same("settings", lambda: (label, described(config), init and model_digest(init)))
        both = filter(None, (data, validation.data))
        require_same("photos or labels", lambda: list(map(contents, both)))
        data.require(label)
        usable, notes = survey(data, label)
        self._usable = usable
        if validation.data:
            self._learning, self._held_out = usable, validation.data
            self._held_out_are, apart = f"of {validation.data.title}", ""
        else:
            self._learning, self._held_out = holdout.set_aside(usable, label, config, init)
            self._held_out_are = f"set aside from {data.title}"
            apart = f"; {len(self._held_out)} of {len(usable)} photos set aside"
        task = Task.of(self._learning, label, config, init)
        self.trainer, self._label, self._config = Trainer(task), task.label, task.config
        own = [*notes, *validation.notes, *task.notes]
        self.notes = [*data.notes, *own]
        shapes = ", ".join("{}x{}".format(*each.shape) for each in task.layout.geometries)
        self.say(
            f"{task.label}: {task.boxes} boxes in use from {data.title}"
            f"{apart if self._held_out else ''}; a {task.config.family} on "
            f"{task.layout.features.name}, mirror {task.config.mirror}, "
            f"roots of {shapes} cells (rows x columns)",
            *(f"  {each}" for each in own),
        )

    def say(self, *messages: str) -> None:
        """Prints lines on standard error, unless the run is quiet."""
        if not self._quiet:
            say(*messages)

    def rounds(self) -> Iterator[Round]:
        """Runs the remaining rounds. Each is summed up once the caller has saved it."""
        for result in self.trainer.rounds():
            yield result
            self.say(
                f"round {result.number}/{self.trainer.last_round}: objective "
                f"{result.objective:.4f}, {result.positives} positives ({result.moved} moved), "
                f"{result.negatives} negatives, {result.seconds:.0f} s"
            )

    def finish(self) -> Outcome:
        """Gives the model of the last round its box regression, and calibrates it."""
        trainer, label, start = self.trainer, self._label, self.trainer.task.start
        regression = self._regression()
        model = self._completed(trainer.model, regression(()))
        records = record_of(self._learning.photos), start.model.trained_on if start else ""
        model = model.replace(trained_on=joined(records))
        sample = self._held_out or holdout.representative(self._learning, label)
        photos, summary = searchable(model, sample)
        self.notes += summary
        model = calibration.with_codebook(model, self._usable)
        model = calibration.with_cascade(model, photos.spread(holdout.AMPLE_PHOTOS))
        if self._held_out:
            model, found = self._validated(model, photos)
            source = self._held_out_are
        else:
            found = self._cross_validated(photos, regression)
            model = self._with_threshold(model, found)
            source = f"of {photos.title}, by cross-validation"
            if start and (seen := len(photos) - len(holdout.unseen_by(start.model, photos))):
                summary += [
                    f"{seen} of the photos trained the earlier model, so the AP is too high"
                ]

        measured, curve = photos.with_photos(found), None
        measured_on = f"{counted('# photo[/s]', len(measured))} {source}"
        if boxes := measured.count(label):
            model, curve = calibration.with_probabilities(model, found, label)
            summary += [f"AP {curve.ap:.3f} on {measured_on} ({counted('# box[/es]', boxes)})"]
            summary += _verdict(curve.ap)
            if self._quiet and curve.ap < _USELESS_AP:
                warnings.warn(summary[-1].removeprefix("warning: "), stacklevel=2)
        else:
            summary += [
                "AP was not measured, and the model has no probabilities: that takes boxes in "
                "at least two photos"
            ]
        summary += [f"default method {model.method}, threshold {model.threshold:g}"]
        summary += [sizes_sought(model)]
        self.say(*summary)
        return Outcome(model, curve, measured_on, summary, found)

    def _regression(self) -> Regression:
        """Gathers what box regression learns from."""
        task, config, views = self.trainer.task, self._config, len(self.trainer.model.views)
        mirror, earlier = config.mirror != "none", task.start.model if task.start else None
        if not config.box_regression:
            return lambda _: {}
        if earlier and task.start and task.start.absent > 0.5 and earlier.voting:
            # It learned from photos that are mostly not here.
            return lambda _: {
                n: getattr(earlier, n) for n in ("regression", "box_filters", "voting")
            }
        if config.pooled:
            filters = BoxFilters(self._learning, self._label, task.layout.features, mirror)
            return lambda without: {"box_filters": filters.fitted(without), "voting": _VOTING}
        rows = regression_rows(
            task.searcher(self.trainer.weights), self._learning, mirror, config.most_boxes
        )

        def from_parts(without: Container[Photo]) -> dict[str, Any]:
            others = [each for photo, each in rows.items() if photo not in without]
            return {"regression": fit_regression(others, views), "voting": _VOTING}

        return from_parts

    def _completed(self, model: Model, regression: dict[str, Any]) -> Model:
        """Adds the method that the config names, and box regression."""
        return model.replace(method=self._config.method or model.method, **regression)

    def _with_threshold(self, model: Model, found: dict[Photo, Detections]) -> Model:
        label, threshold = self._label, self._config.threshold
        if threshold is None and Dataset(tuple(found)).count(label):
            curve = calibration.curve_of(found.items(), label)
            threshold = calibration.working_threshold(curve) if curve.ap >= _USELESS_AP else None
            if threshold is not None and model.pooled:
                # A few photos have few false detections, even where new ones would have hundreds.
                threshold = max(threshold, BACKGROUND)
        return model if threshold is None else model.replace(threshold=threshold)

    def _validated(self, model: Model, photos: Dataset) -> tuple[Model, dict[Photo, Detections]]:
        """Chooses the threshold and the method on unseen photos. Also returns what it finds."""
        label, first = self._label, calibration.unpruned_method(model)
        found = calibration.unpruned(model, photos)
        model = self._with_threshold(model, found)
        if not self._config.method and photos.count(label) >= holdout.ENOUGH_BOXES:
            model = calibration.with_fastest_method(model, photos, label)
        # Methods that place the parts better give higher scores, to false detections too.
        if calibration.unpruned_method(model) != first:
            found = calibration.unpruned(model, photos)
            model = self._with_threshold(model, found)
        return model.replace(calibrated_on=record_of(photos.photos)), found

    def _cross_validated(self, photos: Dataset, regression: Regression) -> dict[Photo, Detections]:
        """Searches each photo with weights that were solved for without it."""
        ordered = holdout.by_boxes(self._learning, self._label).photos[::-1]
        count = min(_FOLDS, len(self.trainer.task.positives))
        found: dict[Photo, Detections] = {}
        for fold in (set(ordered[first::count]) for first in range(count)):
            own = photos.with_photos(photo for photo in photos.photos if photo in fold)
            if own and (model := self.trainer.model_without(fold)):
                found |= calibration.unpruned(self._completed(model, regression(fold)), own)
        return found


def _verdict(ap: float) -> list[str]:
    check = "see with `dpmjax inspect --draw` that the boxes are on the objects"
    if ap < _USELESS_AP:
        return [f"warning: the model has learned nothing that holds for new photos: {check}"]
    if ap < _POOR_AP:
        return [f"warning: the model has learned little: {check}, and add more of them"]
    return []
