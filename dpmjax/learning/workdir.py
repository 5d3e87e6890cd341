"""A training run's folder: its settings, its progress and its model."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from dpmjax.errors import InputError
from dpmjax.io.dataset import Dataset, class_name
from dpmjax.io.files import DRAFT_PREFIX, naming, write_file
from dpmjax.io.model_file import load_model, save_model
from dpmjax.learning.checkpoint import load_checkpoint, save_checkpoint
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.ensemble import train_pool
from dpmjax.learning.pipeline import Outcome, Run
from dpmjax.models.families import Model
from dpmjax.plots.model import draw_model
from dpmjax.plots.saving import save_figure
from dpmjax.plots.training import draw_curves

MODEL_FILE = "model.safetensors"
_SETTINGS_FILE = "settings.json"
_ROUNDS_FILE = "rounds.json"
_LAST_ROUND_FILE = "last-round.safetensors"
_CHECKPOINT_FILE = "checkpoint.npz"
_METRICS_FILE = "metrics.json"
_CURVES_FILE = "curves.png"
_PICTURE_FILE = "model.png"
# Defaults that were written out and are now left open, under a setting that came in that release.
_ONCE_FIXED: dict[str, dict[str, Any]] = {
    "memory_gb": {
        "depth": 3,
        "max_enlargement": 2,
        "c": 0.002,
        "mining_batch": 3000,
        "cache_size": 16000,
    },
    "family": {"mirror": "symmetric", "max_root_cells": 30, "mining_steps": 3},
}


def train_in(folder: Path, data: Dataset, label: str, config: TrainConfig) -> Model:
    """Trains in a folder, or returns the model that the same settings already made there.

    An interrupted run goes on after its last finished round. A folder that holds the work of other
    settings or data is refused.
    """
    config.check()
    data.require(label)
    settings = {
        "label": class_name(label),
        "data": _fingerprint(data),
        **dataclasses.asdict(config),
    }
    _check_same_run(folder, settings)
    if (folder / MODEL_FILE).exists():
        return load_model(folder / MODEL_FILE)

    if config.members > 1:

        def train_member(number: int, own: TrainConfig) -> Model:
            _write_json(folder / _SETTINGS_FILE, settings)
            return train_in(folder / f"member-{number}", data, label, own)

        model = train_pool(data, label, config, train_member)
        save_figure(draw_model(model), folder / _PICTURE_FILE)
        save_model(model, folder / MODEL_FILE)
        return model

    run, checkpoint = Run(data, label, config), folder / _CHECKPOINT_FILE
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):  # What a killed run was writing.
        draft.unlink(missing_ok=True)
    if checkpoint.exists():
        run.trainer.restore(load_checkpoint(checkpoint))
        run.say(f"resuming after round {len(run.trainer.history) - 1}")
    for result in run.rounds():
        _write_json(folder / _SETTINGS_FILE, settings)
        save_checkpoint(run.trainer.state(), checkpoint)
        _write_json(folder / _ROUNDS_FILE, run.trainer.history)
        save_model(result.model, folder / _LAST_ROUND_FILE)

    outcome = run.finish()
    _write_records(folder, run, outcome)
    # The model comes last, since it marks the run as finished.
    save_model(outcome.model, folder / MODEL_FILE)
    for name in (_CHECKPOINT_FILE, _LAST_ROUND_FILE):
        (folder / name).unlink(missing_ok=True)
    return outcome.model


def training_seconds(folder: Path) -> float:
    """Returns how long the rounds of a run took."""
    with naming(folder / _ROUNDS_FILE):
        return float(json.loads((folder / _ROUNDS_FILE).read_bytes())[-1]["seconds"])


def _write_records(folder: Path, run: Run, outcome: Outcome) -> None:
    model, curve, measured_on = outcome
    history = run.trainer.history
    metrics = {
        "ap": curve.ap,
        "measured_on": measured_on,
        "threshold": model.threshold,
        "method": model.method,
        "boxes": run.trainer.usable,
        "notes": run.notes,
        "chosen": dataclasses.asdict(run.trainer.config),
        "curve": {name: values.tolist() for name, values in vars(curve).items()},
    }
    _write_json(folder / _ROUNDS_FILE, history)
    _write_json(folder / _METRICS_FILE, metrics)
    objectives = [each["objective"] for each in history]
    save_figure(draw_curves(objectives, curve, measured_on), folder / _CURVES_FILE)
    save_figure(draw_model(model), folder / _PICTURE_FILE)


def _write_json(path: Path, content: Any) -> None:
    write_file(path, json.dumps(content, indent=1).encode())


def _check_same_run(folder: Path, settings: dict[str, Any]) -> None:
    path = folder / _SETTINGS_FILE
    if not path.exists():
        for name in (
            MODEL_FILE,
            _ROUNDS_FILE,
            _LAST_ROUND_FILE,
            _CHECKPOINT_FILE,
            _METRICS_FILE,
            _CURVES_FILE,
            _PICTURE_FILE,
        ):
            if (folder / name).exists():
                raise InputError(f"{folder}: it already holds {name}; choose another work folder")
        return
    with naming(path):
        earlier = json.loads(path.read_bytes())
    earlier = earlier if isinstance(earlier, dict) else {}
    for newer, fixed in _ONCE_FIXED.items():
        if newer not in earlier:
            earlier |= {n: None for n in fixed if earlier.get(n) == fixed[n] and not settings[n]}
    # A release that lacked a setting ran as its default does. These two change no round.
    free = {name: settings[name] for name in ("memory_gb", "box_regression")}
    earlier = dataclasses.asdict(TrainConfig()) | free | earlier
    if changed := [name for name in settings if earlier.get(name) != settings[name]]:
        raise InputError(
            f"{folder}: it holds a run with a different {', '.join(changed[:4])}; "
            "choose another work folder, or delete this one"
        )


def _fingerprint(data: Dataset) -> str:
    """Changes with the photos' names, sizes and labels, but not when the data set is moved."""
    digest = hashlib.sha256()
    for photo in data.photos:
        with naming(photo.path):
            digest.update(
                ascii(
                    (photo.path.name, photo.path.stat().st_size, photo.objects, *photo.crowds)
                ).encode()
            )
    return digest.hexdigest()
