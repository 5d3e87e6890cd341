"""`train`: from labelled photos to a calibrated detector."""

import dataclasses
import sys
from collections.abc import Callable

import numpy as np

from dpmjax.evaluation.report import evaluate
from dpmjax.io.dataset import Dataset
from dpmjax.learning import calibration
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.trainer import Round, Trainer
from dpmjax.models.hierarchy import Hierarchy

_MIN_HELD_OUT_BOXES = 12
_MAX_HELD_OUT_PHOTOS = 300


def train(
    data: Dataset,
    label: str,
    config: TrainConfig | None = None,
    *,
    on_round: Callable[[Round], None] | None = None,
    quiet: bool = False,
) -> Hierarchy:
    """Trains a detector for one class.

    Args:
        data: The labelled photos. Some are set aside for calibration, if there are enough.
        label: The class, in any letter case. Boxes without a name count as this class.
        config: The settings. By default, the model's shape is chosen from the boxes.
        on_round: Called after each round, with the model so far.
        quiet: Whether to keep the summary of each round off standard error.
    """

    def say(message: str) -> None:
        if not quiet:
            print(message, file=sys.stderr, flush=True)

    config = config or TrainConfig()
    config.check()
    data.require(label)
    learning, held_out = set_aside(data, label, config)
    trainer = Trainer(learning, label, config)
    shapes = ", ".join("{}x{}".format(*each.shape) for each in trainer.layout.geometries)
    say(
        f"{trainer.label}: {trainer.usable} boxes in use, {trainer.too_small} too small; "
        f"{len(held_out)} of {len(data)} photos set aside; roots of {shapes} cells (rows x columns)"
    )
    for result in trainer.rounds():
        say(
            f"round {result.number}/{config.rounds}: objective {result.objective:.4f}, "
            f"{result.positives} positives ({result.moved} moved), {result.negatives} negatives, "
            f"{result.seconds:.0f} s"
        )
        if on_round:
            on_round(result)

    model = calibration.with_cascade(result.model, held_out or data.spread(_MAX_HELD_OUT_PHOTOS))
    threshold = config.threshold
    if held_out:
        curve = evaluate(model, held_out).classes[0].curve
        say(f"AP {curve.ap:.3f} on the photos set aside")
        if threshold is None and curve.ap > 0:
            threshold = calibration.working_threshold(curve)
    if threshold is not None:
        model = dataclasses.replace(model, threshold=threshold)
    if config.method:
        model = dataclasses.replace(model, method=config.method)
    elif held_out:
        model = calibration.with_fastest_method(model, held_out, label)
    say(f"default method {model.method}, threshold {model.threshold:g}")
    return model


def set_aside(data: Dataset, label: str, config: TrainConfig) -> tuple[Dataset, Dataset]:
    """Splits off the photos for calibration: none, if they would hold too few boxes or most."""
    count = min(round(config.holdout * len(data)), _MAX_HELD_OUT_PHOTOS)
    # Taking evenly from a list sorted by the number of boxes keeps the share of each kind.
    shuffled = [data.photos[i] for i in np.random.default_rng(config.seed).permutation(len(data))]
    shuffled.sort(key=lambda photo: np.sum(~photo.boxes(label)[1]))
    held_out = Dataset(tuple(shuffled), data.name).spread(count)
    if not _MIN_HELD_OUT_BOXES <= held_out.count(label) <= data.count(label) / 2:
        held_out = Dataset((), data.name)
    taken = set(held_out.photos)
    return Dataset(tuple(p for p in data.photos if p not in taken), data.name), held_out
