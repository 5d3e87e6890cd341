"""`train`: from labelled photos to a calibrated detector."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dpmjax._runtime.hosts import require_same
from dpmjax.detection.detections import Detections
from dpmjax.detection.settings import sizes_sought
from dpmjax.errors import InputError
from dpmjax.evaluation.curves import Curve
from dpmjax.features.base import Features
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.io.layouts import TRAINING_SPLITS, DataLike, as_dataset
from dpmjax.io.provenance import contents, record_of
from dpmjax.learning import calibration, holdout
from dpmjax.learning.checkpoint import described
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.ensemble import train_pool
from dpmjax.learning.holdout import Validation
from dpmjax.learning.regression import Rows, fit_regression, regression_rows
from dpmjax.learning.survey import searchable, survey
from dpmjax.learning.task import Task
from dpmjax.learning.trainer import Round, Trainer
from dpmjax.models.model import Model
from dpmjax.notes import counted, say

_VOTING = 0.3
_FOLDS = 5
_USELESS_AP, _POOR_AP = 0.1, 0.3


def train(
    data: DataLike,
    label: str,
    config: TrainConfig | None = None,
    *,
    features: Features | str | None = None,
    on_round: Callable[[Round], None] | None = None,
    quiet: bool = False,
) -> Model:
    """Trains a detector for one class, and calibrates it on photos that it has not learned from.

    Args:
        data: The labelled photos, or a path, of which the training split is taken.
        label: The class, in any letter case. Boxes without a name count as this class.
        config: The settings. By default, the model's shape is chosen from the boxes.
        features: If given, they replace `config.features`.
        on_round: Called after each round, with the model so far.
        quiet: Whether to keep the notes and the summary of each round off standard error.
    """
    if not isinstance(label, str) or not isinstance(config, TrainConfig | None):
        raise InputError("train takes the data, then the name of a class, then a TrainConfig")
    settings = config or TrainConfig()
    if features is not None:
        settings = dataclasses.replace(settings, features=features)
    settings.check()
    photos = as_dataset(data, TRAINING_SPLITS)
    if not quiet:
        say(*photos.notes)
    photos.require(label)
    validation = holdout.validation_for(photos, label)

    def train_one(_: int, own: TrainConfig) -> Model:
        run = Run(photos, label, own, validation, quiet=quiet)
        for result in run.rounds():
            if on_round:
                on_round(result)
        return run.finish().model

    if settings.members > 1:
        return train_pool(photos, settings, train_one)
    return train_one(1, settings)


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


class Run:
    """The steps of `train`, for a caller that saves the state between them."""

    def __init__(
        self,
        data: Dataset,
        label: str,
        config: TrainConfig,
        validation: Validation = Validation(),  # noqa: B008
        *,
        quiet: bool = False,
    ) -> None:
        self._quiet = quiet
        config.check()
        require_same("settings", lambda: (label, described(config)))
        both = filter(None, (data, validation.data))
        require_same("photos or labels", lambda: list(map(contents, both)))
        data.require(label)
        usable, notes = survey(data, label)
        if validation.data:
            self._learning, self._held_out = usable, validation.data
            self._held_out_are, apart = f"of {validation.data.title}", ""
        else:
            self._learning, self._held_out = holdout.set_aside(usable, label, config)
            self._held_out_are = f"set aside from {data.title}"
            apart = f"; {len(self._held_out)} of {len(usable)} photos set aside"
        task = Task.of(self._learning, label, config)
        self.trainer, self._label, self._config = Trainer(task), task.label, task.config
        own = [*notes, *validation.notes, *task.notes]
        self.notes = [*data.notes, *own]
        shapes = ", ".join("{}x{}".format(*each.shape) for each in task.layout.geometries)
        self.say(
            f"{task.label}: {task.boxes} boxes in use from {data.title}"
            f"{apart if self._held_out else ''}; roots of {shapes} cells (rows x columns)",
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
        trainer, config, label, rows = self.trainer, self._config, self._label, None
        if config.box_regression:
            searcher = trainer.task.searcher(trainer.weights)
            rows = regression_rows(searcher, self._learning, config.mirror != "none")
        model = self._completed(trainer.model, rows)
        model = model.replace(trained_on=record_of(self._learning.photos))
        sample = self._held_out or holdout.representative(self._learning, label)
        photos, summary = searchable(model, sample)
        self.notes += summary
        model = calibration.with_cascade(calibration.with_codebook(model, photos), photos)
        if self._held_out:
            model, found = self._validated(model, photos)
            source = self._held_out_are
        else:
            found = self._cross_validated(photos, rows)
            model = self._with_threshold(model, found)
            source = f"of {photos.title}, by cross-validation"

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

    def _completed(self, model: Model, rows: dict[Photo, Rows] | None) -> Model:
        """Adds the method that the config names, and box regression from some photos' rows."""
        model = model.replace(method=self._config.method or model.method)
        if rows is None:
            return model
        regression = fit_regression(list(rows.values()), len(model.views))
        return model.replace(regression=regression, voting=_VOTING)

    def _with_threshold(self, model: Model, found: dict[Photo, Detections]) -> Model:
        label, threshold = self._label, self._config.threshold
        if threshold is None and Dataset(tuple(found)).count(label):
            curve = calibration.curve_of(found.items(), label)
            threshold = calibration.working_threshold(curve) if curve.ap >= _USELESS_AP else None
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

    def _cross_validated(
        self, photos: Dataset, rows: dict[Photo, Rows] | None
    ) -> dict[Photo, Detections]:
        """Searches each photo with weights that were solved for without it."""
        ordered = holdout.by_boxes(self._learning, self._label).photos[::-1]
        count = min(_FOLDS, len(self.trainer.task.positives))
        found: dict[Photo, Detections] = {}
        for fold in (set(ordered[first::count]) for first in range(count)):
            own = photos.with_photos(photo for photo in photos.photos if photo in fold)
            if own and (model := self.trainer.model_without(fold)):
                others = rows and {photo: each for photo, each in rows.items() if photo not in fold}
                found |= calibration.unpruned(self._completed(model, others), own)
        return found


def _verdict(ap: float) -> list[str]:
    check = "see with `dpmjax inspect --draw` that the boxes are on the objects"
    if ap < _USELESS_AP:
        return [f"warning: the model has learned nothing that holds for new photos: {check}"]
    if ap < _POOR_AP:
        return [f"warning: the model has learned little: {check}, and add more of them"]
    return []
