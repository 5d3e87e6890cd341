"""Rebuilds the bundled models, and prints the tables of their accuracy and probabilities.

Usage: python benchmarks/bundled.py --data=DATA --workdir=runs/bundled [--model=face] [--noretrain]

DATA holds INRIAPerson, VOC2007 and faces. The files in dpmjax/pretrained are replaced.
"""

import dataclasses
import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import app, flags, logging

import dpmjax
from dpmjax.cli.cache import compilation_cache
from dpmjax.cli.config_flag import load_config
from dpmjax.detection.finder import probabilities
from dpmjax.evaluation.report import match_in
from dpmjax.io.provenance import record_of
from dpmjax.learning.calibration import unpruned, with_probabilities
from dpmjax.learning.ensemble import member_configs
from dpmjax.learning.holdout import set_aside
from dpmjax.learning.run import Run
from dpmjax.learning.survey import survey
from dpmjax.learning.workdir import train_in
from dpmjax.models.model import Model

ROOT = Path(__file__).parents[1]
BANDS = (0.2, 0.5, 0.8, math.inf)


class Recipe(NamedTuple):
    """A model's data set, its config file, and changes to that config."""

    data: str
    config: str
    changes: dict[str, Any] = {}  # noqa: RUF012


RECIPES = {
    "person": Recipe("INRIAPerson", "inria_star"),
    "car": Recipe("VOC2007", "voc_star", {"members": 1, "max_enlargement": 2.0}),
    "bicycle": Recipe("VOC2007", "voc_star"),
    "horse": Recipe("VOC2007", "voc_star", {"members": 2}),
    "person-cf": Recipe("INRIAPerson", "inria"),
    "car-cf": Recipe("VOC2007", "voc2007"),
    "bicycle-cf": Recipe("VOC2007", "voc2007"),
    "horse-cf": Recipe("VOC2007", "voc2007"),
    "face": Recipe("faces", "faces"),
    "voc": Recipe("VOC2007", "voc_dinov2"),
}

_DATA = flags.DEFINE_string("data", None, "The folder of data sets.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "Keeps the training runs.", required=True)
_MODELS = flags.DEFINE_multi_enum("model", list(RECIPES), list(RECIPES), "May be repeated.")
_RETRAIN = flags.DEFINE_bool("retrain", True, "With --noretrain, the bundled weights are kept.")


def load(name: str, *splits: str) -> dpmjax.Dataset:
    """Loads the first of some splits that a data set has."""
    return dpmjax.load_dataset(Path(_DATA.value) / name, prefer=splits)


def everyday_photos() -> dpmjax.Dataset:
    """Returns VOC's training photos. INRIA's were chosen for their clear, upright people.

    People in streets are the easiest, and our copy has every photo of a car but a ninth of most
    others. So the photos that are in it only for their cars are thinned to match.
    """
    data = load("VOC2007", "train")
    labels = {photo: {each.label for each in photo.objects} for photo in data.photos}
    streets = [p for p, own in labels.items() if own & {"car", "bicycle", "horse"} == {"car"}]
    dropped = set(streets) - set(streets[::9])
    return data.with_photos(photo for photo in data.photos if photo not in dropped)


def calibrated(model: Model, data: dpmjax.Dataset) -> Model:
    """Fits the probabilities to some photos, and changes nothing else."""
    model, _ = with_probabilities(model, unpruned(model, data), model.label)
    return dataclasses.replace(model, calibrated_on=record_of(data.photos))


def face_model(data: dpmjax.Dataset, config: dpmjax.TrainConfig) -> Model:
    """Trains on four group photos. Most photos show no face, so some such join the calibration."""
    run = Run(data, "face", config)
    list(run.rounds())
    outcome, everyday = run.finish(), load("VOC2007", "train")
    faceless = (p for p in everyday.photos if not len(p.boxes("person")[0]))
    others = unpruned(outcome.model, everyday.with_photos(faceless).spread(100))
    return with_probabilities(outcome.model, outcome.found | others, "face")[0]


def rebuilt(name: str) -> Model:
    """Returns a model with true probabilities, whose default threshold is at a half."""
    recipe, label = RECIPES[name], name.removesuffix("-cf")
    config = load_config(ROOT / "configs" / f"{recipe.config}.py")
    config, data = dataclasses.replace(config, **recipe.changes), load(recipe.data, "train")
    if name == "voc":
        folder = Path(_WORKDIR.value) / name
        model = train_in(folder, data, None, config) if _RETRAIN.value else dpmjax.load_model(name)
        return Model.joined(list(map(at_even_odds, model.split())))
    if _RETRAIN.value and name == "face":
        model = face_model(data, config)
    elif _RETRAIN.value:
        model = train_in(Path(_WORKDIR.value) / name, data, label, config)
    else:
        model, usable = dpmjax.load_model(name), survey(data, label).data
        runs = member_configs(config) if config.recipe.members > 1 else [config]
        taught, unseen = zip(*(set_aside(usable, label, run) for run in runs), strict=True)
        taught_by_any = {photo for each in taught for photo in each.photos}
        model = dataclasses.replace(model, trained_on=record_of(taught_by_any))
        if (
            len(runs) == 1 and unseen[0]
        ):  # A pool, or a model that cross-validated, keeps its curve.
            model = calibrated(model, unseen[0])
    if label == "person":
        model = calibrated(model, everyday_photos())
    return at_even_odds(model)


def at_even_odds(model: Model) -> Model:
    """Puts a class's default threshold where its probability is a half."""
    slope, offset = np.asarray(model.logistic).tolist()
    return dataclasses.replace(model, threshold=round(-offset / slope, 2))


def measured(name: str, model: Model) -> list[str]:
    """Returns the cells of a model's row: AP, the working point, and each band of probability."""
    own = load(RECIPES[name].data, "test", "val")
    data = load("VOC2007", "val") if model.label == "person" else own
    method = "cf" if model.family == "hierarchy" else "exact"
    [report] = dpmjax.evaluate(model, own, method=method).classes
    ap = report.curve.ap
    if (method, own) != (model.method, data):
        # The default method, down to where the lowest band starts.
        slope, offset = np.asarray(model.logistic).tolist()
        lowest = (math.log(BANDS[0] / (1 - BANDS[0])) - offset) / slope
        [report] = dpmjax.evaluate(model, data, threshold=lowest).classes
    pairs = zip(data.photos, report.detections, strict=True)
    matches = [match_in(photo, model.label, found)[:2] for photo, found in pairs]
    scores, right = map(np.concatenate, zip(*matches, strict=True))
    said, kept = probabilities(model.logistic, scores), right[scores > model.threshold]
    cells = [f"`{name}`", f"{ap:.3f}", f"{model.threshold:g}"]
    cells += [
        f"{kept.sum() / max(len(kept), 1):.2f}",
        f"{kept.sum() / data.count(model.label):.2f}",
    ]
    for low, high in itertools.pairwise(BANDS):
        band = (low <= said) & (said < high)
        if not (count := int(band.sum())):
            cells.append("")
            continue
        claimed, true = said[band].mean(), right[band].mean()
        allowed = max(0.1, 2 * math.sqrt(claimed * (1 - claimed) / count))
        mark = "**" * bool(abs(claimed - true) > allowed)
        cells.append(f"{mark}{claimed:.2f}, {true:.2f}{mark} ({count})")
    return cells


def main(_: list[str]) -> None:
    """Prints a row for each model. A band is bold if it is off by 0.1 and two standard errors."""
    logging.set_verbosity(logging.WARNING)
    header = ["Model", "AP", "Threshold", "Precision", "Recall"]
    header += [f"From {low}: said, right (count)" for low in BANDS[:-1]]
    print(f"| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    with compilation_cache():
        for name in _MODELS.value:
            model = rebuilt(name)
            dpmjax.save_model(model, ROOT / "dpmjax" / "pretrained" / f"{name}.safetensors")
            if name == "voc":
                print(dpmjax.evaluate(model, load("VOC2007", "val")))
            else:
                print(f"| {' | '.join(measured(name, model))} |", flush=True)


if __name__ == "__main__":
    app.run(main)
