"""`train`: from labelled photos to a calibrated detector."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dpmjax.evaluation.curves import Curve
from dpmjax.io.dataset import Dataset
from dpmjax.learning import calibration
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.ensemble import train_pool
from dpmjax.learning.regression import learn_regression
from dpmjax.learning.survey import survey
from dpmjax.learning.trainer import Round, Trainer
from dpmjax.models.families import Model

_VOTING = 0.3
_MIN_HELD_OUT_BOXES = 12
_MAX_HELD_OUT_PHOTOS = 300


def train(
    data: Dataset,
    label: str,
    config: TrainConfig | None = None,
    *,
    on_round: Callable[[Round], None] | None = None,
    quiet: bool = False,
) -> Model:
    """Trains a detector for one class.

    Args:
        data: The labelled photos. Some are set aside for calibration, if there are enough.
        label: The class, in any letter case. Boxes without a name count as this class.
        config: The settings. By default, the model's shape is chosen from the boxes.
        on_round: Called after each round, with the model so far.
        quiet: Whether to keep the summary of each round off standard error.
    """
    config = config or TrainConfig()
    config.check()
    if config.members > 1:
        return train_pool(
            data,
            label,
            config,
            lambda _, each: train(data, label, each, on_round=on_round, quiet=quiet),
        )
    run = Run(data, label, config, quiet=quiet)
    for result in run.rounds():
        if on_round:
            on_round(result)
    return run.finish().model


class Outcome(NamedTuple):
    """A calibrated model, its curve, and the photos that the curve was measured on, in words."""

    model: Model
    curve: Curve
    measured_on: str


class Run:
    """The steps of `train`, for a caller that saves the state between them."""

    def __init__(
        self, data: Dataset, label: str, config: TrainConfig, *, quiet: bool = False
    ) -> None:
        self._quiet = quiet
        config.check()
        data.require(label)
        data, notes = survey(data, label)
        self._learning, self._held_out = set_aside(data, label, config)
        self.trainer = trainer = Trainer(self._learning, label, config)
        self.notes = [*notes, *trainer.notes]
        shapes = ", ".join("{}x{}".format(*each.shape) for each in trainer.layout.geometries)
        self.say(
            f"{trainer.label}: {trainer.usable} boxes in use; {len(self._held_out)} of "
            f"{len(data)} photos set aside; roots of {shapes} cells (rows x columns)"
        )
        for note in self.notes:
            self.say(f"  {note}")

    def say(self, message: str) -> None:
        """Prints a message on standard error, unless the run is quiet."""
        if not self._quiet:
            print(message, file=sys.stderr, flush=True)

    def rounds(self) -> Iterator[Round]:
        """Runs the remaining rounds, and sums each up."""
        for result in self.trainer.rounds():
            self.say(
                f"round {result.number}/{self.trainer.last_round}: objective "
                f"{result.objective:.4f}, {result.positives} positives ({result.moved} moved), "
                f"{result.negatives} negatives, {result.seconds:.0f} s"
            )
            yield result

    def finish(self) -> Outcome:
        """Gives the model of the last round its box regression, and calibrates it."""
        trainer, held_out = self.trainer, self._held_out
        config, label, model = trainer.config, trainer.label, trainer.model
        if config.box_regression:
            regression = learn_regression(trainer.search(), self._learning, config.mirror != "none")
            model = dataclasses.replace(model, regression=regression, voting=_VOTING)
        photos = held_out or _sample(self._learning, label)
        model = calibration.with_cascade(model, photos)
        model, curve = calibration.with_probabilities(model, photos, label)
        measured_on = f"{len(photos)} {'photos set aside' if held_out else 'training photos'}"
        self.say(f"AP {curve.ap:.3f} on {measured_on}")
        threshold = config.threshold
        if threshold is None and curve.ap > 0:
            threshold = calibration.working_threshold(curve, unseen=bool(held_out))
        if threshold is not None:
            model = dataclasses.replace(model, threshold=threshold)
        if config.method:
            model = dataclasses.replace(model, method=config.method)
        elif held_out:
            model = calibration.with_fastest_method(model, held_out, label)
        self.say(f"default method {model.method}, threshold {model.threshold:g}")
        return Outcome(model, curve, measured_on)


def set_aside(data: Dataset, label: str, config: TrainConfig) -> tuple[Dataset, Dataset]:
    """Splits off the photos for calibration: none, if they would hold too few boxes or most."""
    count = min(round(config.holdout * len(data)), _MAX_HELD_OUT_PHOTOS)
    # Taking evenly from a list sorted by the number of boxes keeps the share of each kind.
    shuffled = [data.photos[i] for i in np.random.default_rng(config.seed).permutation(len(data))]
    shuffled.sort(key=lambda photo: len(photo.clear_boxes(label)))
    held_out = Dataset(tuple(shuffled), data.name).spread(count)
    if not _MIN_HELD_OUT_BOXES <= held_out.count(label) <= data.count(label) / 2:
        held_out = Dataset((), data.name)
    taken = set(held_out.photos)
    return Dataset(tuple(p for p in data.photos if p not in taken), data.name), held_out


def _sample(data: Dataset, label: str) -> Dataset:
    """Returns some training photos. An even sample alone might miss the few that have boxes."""
    with_boxes = Dataset(tuple(photo for photo in data.photos if len(photo.clear_boxes(label))))
    samples = (each.spread(_MAX_HELD_OUT_PHOTOS // 2).photos for each in (with_boxes, data))
    return Dataset(tuple(dict.fromkeys(photo for each in samples for photo in each)), data.name)
