"""A training run's folder: its settings, its progress and its model."""

import contextlib
import dataclasses
import json
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from dpmjax._runtime import memo
from dpmjax._runtime.hosts import gathered, require_same
from dpmjax.errors import InputError
from dpmjax.features.kinds import as_features
from dpmjax.features.networks.network import Network
from dpmjax.io.dataset import Dataset
from dpmjax.io.files import DRAFT_PREFIX, naming, write_file
from dpmjax.io.model_file import MODEL_FILE, load_model, model_digest, save_model
from dpmjax.learning import checkpoint
from dpmjax.learning.choices import with_family, with_features
from dpmjax.learning.classes import (
    Labels,
    Trained,
    advice,
    classes_in,
    earlier_class,
    train_classes,
)
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.earlier import continued, features_of
from dpmjax.learning.ensemble import member_configs, train_pool
from dpmjax.learning.holdout import Validation, validation_for
from dpmjax.learning.projection import fitted_network
from dpmjax.learning.run import Outcome, Run
from dpmjax.learning.task import half_of_memory
from dpmjax.models.model import Model
from dpmjax.notes import say
from dpmjax.plots.model import draw_model
from dpmjax.plots.saving import save_figure
from dpmjax.plots.training import draw_curves

_SETTINGS_FILE = "settings.json"
_ROUNDS_FILE = "rounds.json"
_LAST_ROUND_FILE = "last-round.safetensors"
_CHECKPOINT_FILE = "checkpoint.npz"
_METRICS_FILE = "metrics.json"
_CURVES_FILE = "curves.png"
_PICTURE_FILE = "model.png"
_PROJECTION_FILE = "projection.npz"
_CLASSES_FOLDER = "classes"
_LOCK_FILE = ".lock"
_RECORDS = _SETTINGS_FILE, _ROUNDS_FILE, _METRICS_FILE, _CURVES_FILE, _PICTURE_FILE
_UNTIL_THE_END = _CHECKPOINT_FILE, _LAST_ROUND_FILE, _PROJECTION_FILE


def train_in(
    folder: Path, data: Dataset, label: Labels, config: TrainConfig, init: Model | None = None
) -> Model:
    """Trains in a folder, or returns the model that the same settings already made there.

    An interrupted run goes on after its last finished round. A folder that holds the work of other
    settings or data is refused, and so is one in which another run is at work. Of several classes,
    each has a folder of its own inside it.
    """
    config = features_of(init, config) if init else config
    config.check()
    loaded, (data, labels) = data, classes_in(data, label)
    say(*data.notes[len(loaded.notes) :])
    if config.recipe.members > 1:
        member_configs(config)  # Too large a pool is refused before the folder is made.
    with memo.keeping(half_of_memory(config)):
        if len(labels) == 1 and not init:
            trained = _train_class(folder, data, labels[0], config)
        else:
            trained = _train_classes(folder, data, labels, config, init)
    say(*trained.left_out, *trained.summary, *advice(trained, data, label, folder))
    return trained.model


def _train_classes(
    folder: Path, data: Dataset, labels: list[str], config: TrainConfig, init: Model | None
) -> Trained:
    with _locked(folder) as writes:
        earlier = _earlier_settings(folder)
        given, config = config, _resumed(config, earlier)
        config = config if config.features else with_features(data, labels, config)
        settings = checkpoint.settings_of(data, labels, config, None, init)
        settings |= _choices(given, config)
        if finished := _finished(folder, config, _changes(earlier, settings)):
            return finished
        shared = (
            config if init else _with_projection(folder, data, labels, config, settings, writes)
        )

        def train_class(label: str) -> Trained:
            if writes:
                _write_json(folder / _SETTINGS_FILE, settings)
            # The number keeps apart names that differ only in what a path cannot hold.
            name = f"{labels.index(label) + 1}-{re.sub(r'[^\w-]', '_', label)[:40]}"
            own = folder / _CLASSES_FOLDER / name
            return _train_class(own, data, label, shared, earlier_class(init, label))

        trained = train_classes(data, labels, train_class, init)
        if writes:
            metrics = {name: value for name, value in trained._asdict().items() if name != "model"}
            _write_json(folder / _METRICS_FILE, metrics)
            _write_model(folder, trained.model)
        return trained


def _train_class(
    folder: Path,
    data: Dataset,
    label: str,
    config: TrainConfig,
    init: Model | None = None,
    validation: Validation | None = None,
) -> Trained:
    with _locked(folder) as writes:
        earlier = _earlier_settings(folder)
        # A run that began with photos set aside has its positives numbered without them.
        if earlier is not None and not earlier.get("validation"):
            validation = Validation()
        validation = validation or validation_for(data, label)
        made = continued(init, config) if init else _resumed(config, earlier)
        made = with_family(
            data, label, made if made.features else with_features(data, [label], made)
        )
        choices, config = _choices(config, made), made.filled()
        settings = checkpoint.settings_of(data, label, config, validation.data, init) | choices
        changed = _changes(earlier, settings)
        # Before pixels were recorded, readers mended no labels. The data may well be the same.
        mended = changed == ["data"] and "pixels" not in (earlier or {}) and bool(data.notes)
        mended = mended and not (folder / MODEL_FILE).exists()
        if finished := _finished(folder, config, [] if mended else changed):
            say(*finished.summary)
            return finished._replace(summary=())
        config = (
            config if init else _with_projection(folder, data, [label], config, settings, writes)
        )
        if config.recipe.members == 1:
            run = Run(data, label, config, validation, init)
            return _train_one(folder, run, settings, writes=writes, same_boxes=not mended)

        def train_member(number: int, own: TrainConfig) -> Model:
            if writes:
                _write_json(folder / _SETTINGS_FILE, settings)
            return _train_class(
                folder / f"member-{number}", data, label, own, None, validation
            ).model

        model = train_pool(data, config, train_member)
        if writes:
            _write_model(folder, model)
        return Trained(model)


def _resumed(config: TrainConfig, earlier: dict[str, Any] | None) -> TrainConfig:
    """Gives a config the choices that the run which it resumes made from the data."""
    if earlier is None:
        return config
    if (choices := earlier.get("choices")) is None:  # A release that made none.
        family = config.implied_family() or earlier.get("family", "hierarchy")
        choices = {"features": "hog", "family": family}
    return config.where_open(choices)


def _choices(given: TrainConfig, made: TrainConfig) -> dict[str, Any]:
    """Returns the entry of a run's settings from which `_resumed` reads."""
    own = {name: v for name, v in vars(made).items() if vars(given)[name] is None and v is not None}
    return {"choices": own}


def _changes(earlier: dict[str, Any] | None, settings: dict[str, Any]) -> list[str]:
    require_same("settings, photos or labels", lambda: settings)
    return [] if earlier is None else checkpoint.differences(earlier, settings)


def _finished(folder: Path, config: TrainConfig, changed: list[str]) -> Trained | None:
    """Refuses a folder whose settings have `changed`, and else returns any model that it holds."""
    if changed:
        raise InputError(
            f"{folder}: it holds a run with different {', '.join(changed[:4])}; "
            "choose another work folder, or delete this one"
        )
    path, features = folder / MODEL_FILE, as_features(config.features or "hog")
    model = load_model(path, features) if path.exists() else None
    require_same("work folders", lambda: model and model_digest(model))
    if not model:
        return None
    say(f"{folder} already holds the model for these settings")
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        kept = json.loads((folder / _METRICS_FILE).read_bytes())
        return Trained(model, kept["ap"], list(kept["summary"]), list(kept.get("left_out", ())))
    return Trained(model)


def _with_projection(
    folder: Path,
    data: Dataset,
    labels: list[str],
    config: TrainConfig,
    settings: dict[str, Any],
    writes: bool,
) -> TrainConfig:
    """Fits a network once. Another machine might fit one that the saved weights do not suit."""
    network, path = as_features(config.features or "hog"), folder / _PROJECTION_FILE
    if not isinstance(network, Network) or network.weights:
        return config
    require_same("work folders", path.exists)
    if path.exists():
        arrays: dict[str, Any] = checkpoint.load_checkpoint(path)
        return dataclasses.replace(
            config, features=network.fitted(int(arrays.pop("map_cells")), arrays)
        )
    fitted = fitted_network(network, data, labels, config)
    if writes:
        _write_json(folder / _SETTINGS_FILE, settings)
        state: dict[str, Any] = {"map_cells": fitted.map_cells, **(fitted.weights or {})}
        checkpoint.save_checkpoint(state, path)
    return dataclasses.replace(config, features=fitted)


def _write_model(folder: Path, model: Model) -> None:
    """Ends a run. The model comes after all records, since it marks the run as finished."""
    save_figure(draw_model(model), folder / _PICTURE_FILE)
    save_model(model, folder / MODEL_FILE)
    for name in _UNTIL_THE_END:
        (folder / name).unlink(missing_ok=True)


def _train_one(
    folder: Path, run: Run, settings: dict[str, Any], *, writes: bool, same_boxes: bool
) -> Trained:
    trainer, path = run.trainer, folder / _CHECKPOINT_FILE
    if path.exists():
        with naming(path):
            trainer.restore(checkpoint.load_checkpoint(path), examples=same_boxes)
        afresh = "; the labels are now read otherwise, so only weights are kept"
        run.say(f"resuming after round {len(trainer.history) - 1}{'' if same_boxes else afresh}")
    require_same("checkpoints", lambda: trainer.weights.tobytes())
    for result in run.rounds():
        if writes:
            if same_boxes:
                _write_json(folder / _SETTINGS_FILE, settings)
            checkpoint.save_checkpoint(trainer.state(), path)
            if not same_boxes:  # Only now does the checkpoint go with these settings.
                _write_json(folder / _SETTINGS_FILE, settings)
            _write_json(folder / _ROUNDS_FILE, trainer.history)
            save_model(result.model, folder / _LAST_ROUND_FILE)

    outcome = run.finish()
    if writes:
        _write_records(folder, run, outcome)
        _write_model(folder, outcome.model)
    return outcome.trained


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Keeps other runs out. Of the hosts of one job that share a folder, one gets to write."""
    lock, token = filelock.FileLock(folder / _LOCK_FILE, blocking=False), None
    with contextlib.ExitStack() as stack:
        with naming(folder), contextlib.suppress(filelock.Timeout):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock)
            token = f"{DRAFT_PREFIX}{secrets.token_hex(8)}"
            (folder / token).touch()
        ours = any((folder / each).exists() for each in filter(None, gathered("lock", token)))
        allowed = all(gathered("lock", ours))
        # This also clears what a killed run was writing.
        for draft in folder.glob(f"{DRAFT_PREFIX}*") if token else ():
            draft.unlink(missing_ok=True)
        if not allowed:
            raise InputError(f"{folder}: another run is training in it; wait, or choose another")
        yield bool(token)
        gathered("finished", None)  # Nobody names the model's file before it is there.


def training_seconds(folder: Path) -> float:
    """Returns how long the rounds of a run took."""
    with naming(folder / _ROUNDS_FILE):
        return float(json.loads((folder / _ROUNDS_FILE).read_bytes())[-1]["seconds"])


def _write_records(folder: Path, run: Run, outcome: Outcome) -> None:
    model, curve, measured_on, summary, _ = outcome
    history = run.trainer.history
    metrics = {
        "ap": curve and curve.ap,
        "measured_on": measured_on,
        "threshold": model.threshold,
        "method": model.method,
        "boxes": run.trainer.task.boxes,
        "notes": run.notes,
        "summary": summary,
        "chosen": checkpoint.described(run.trainer.task.config),
        "curve": curve and {name: values.tolist() for name, values in vars(curve).items()},
    }
    _write_json(folder / _ROUNDS_FILE, history)
    _write_json(folder / _METRICS_FILE, metrics)
    objectives = [each["objective"] for each in history]
    save_figure(draw_curves(objectives, curve, measured_on), folder / _CURVES_FILE)


def _write_json(path: Path, content: Any) -> None:
    write_file(path, json.dumps(content, indent=1, default=lambda number: number.item()).encode())


def _earlier_settings(folder: Path) -> dict[str, Any] | None:
    """Returns those of the run in a folder. Without one, no file there may be in the way."""
    path = folder / _SETTINGS_FILE
    if path.exists():
        with naming(path):
            earlier = json.loads(path.read_bytes())
        if isinstance(earlier, dict) and {"label", "data"} <= earlier.keys():
            return earlier
    for name in (*_RECORDS, MODEL_FILE, *_UNTIL_THE_END):
        if (folder / name).exists():
            raise InputError(f"{folder}: it already holds {name}; choose another work folder")
    return None
