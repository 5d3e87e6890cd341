"""A training run's folder: its settings, its progress and its model."""

import contextlib
import json
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from dpmjax._runtime.hosts import gathered, require_same
from dpmjax.errors import InputError
from dpmjax.features.kinds import as_features
from dpmjax.io.dataset import Dataset
from dpmjax.io.files import DRAFT_PREFIX, naming, write_file
from dpmjax.io.model_file import load_model, model_digest, save_model
from dpmjax.learning import checkpoint
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.ensemble import member_configs, train_pool
from dpmjax.learning.holdout import Validation, validation_for
from dpmjax.learning.pipeline import Outcome, Run
from dpmjax.models.model import Model
from dpmjax.notes import say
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
_LOCK_FILE = ".lock"
_RECORDS = _SETTINGS_FILE, _ROUNDS_FILE, _METRICS_FILE, _CURVES_FILE, _PICTURE_FILE
_UNTIL_THE_END = _CHECKPOINT_FILE, _LAST_ROUND_FILE


def train_in(
    folder: Path,
    data: Dataset,
    label: str,
    config: TrainConfig,
    validation: Validation | None = None,
) -> Model:
    """Trains in a folder, or returns the model that the same settings already made there.

    An interrupted run goes on after its last finished round. A folder that holds the work of other
    settings or data is refused, and so is one in which another run is at work.
    """
    config.check()
    data.require(label)
    if config.members > 1:
        member_configs(config)  # Too large a pool is refused before the folder is made.
    with _locked(folder) as writes:
        earlier = _earlier_settings(folder)
        # A run that began with photos set aside has its positives numbered without them.
        if earlier is not None and not earlier.get("validation"):
            validation = Validation()
        validation = validation or validation_for(data, label)
        settings = checkpoint.settings_of(data, label, config, validation.data)
        require_same("settings, photos or labels", lambda: settings)
        changed = [] if earlier is None else checkpoint.differences(earlier, settings)
        path = folder / MODEL_FILE
        # Before pixels were recorded, readers mended no labels. The data may well be the same.
        mended = changed == ["data"] and "pixels" not in (earlier or {}) and bool(data.notes)
        if changed and (path.exists() or not mended):
            raise InputError(
                f"{folder}: it holds a run with different {', '.join(changed[:4])}; "
                "choose another work folder, or delete this one"
            )
        finished = load_model(path, as_features(config.features)) if path.exists() else None
        require_same("work folders", lambda: finished and model_digest(finished))
        if finished:
            say(f"{folder} already holds the model for these settings", *_summary(folder))
            return finished
        if config.members == 1:
            run = Run(data, label, config, validation)
            return _train_one(folder, run, settings, writes=writes, same_boxes=not mended)

        def train_member(number: int, own: TrainConfig) -> Model:
            if writes:
                _write_json(folder / _SETTINGS_FILE, settings)
            return train_in(folder / f"member-{number}", data, label, own, validation)

        model = train_pool(data, config, train_member)
        if writes:
            save_figure(draw_model(model), folder / _PICTURE_FILE)
            save_model(model, path)
        return model


def _train_one(
    folder: Path, run: Run, settings: dict[str, Any], *, writes: bool, same_boxes: bool
) -> Model:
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
        # The model comes last, since it marks the run as finished.
        save_model(outcome.model, folder / MODEL_FILE)
        for name in _UNTIL_THE_END:
            (folder / name).unlink(missing_ok=True)
    return outcome.model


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


def _summary(folder: Path) -> list[str]:
    """Returns the last lines of a finished run, if they were kept."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return list(json.loads((folder / _METRICS_FILE).read_bytes())["summary"])
    return []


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
    save_figure(draw_model(model), folder / _PICTURE_FILE)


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
