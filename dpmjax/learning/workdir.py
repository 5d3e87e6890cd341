"""A training run's folder: its settings, its progress and its model."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from dpmjax.errors import InputError
from dpmjax.io.dataset import Dataset, class_name
from dpmjax.io.files import naming, write_file
from dpmjax.io.model_file import load_model, save_model
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.pipeline import train
from dpmjax.learning.trainer import Round
from dpmjax.models.families import Model

MODEL_FILE = "model.safetensors"
_SETTINGS_FILE = "settings.json"
_ROUNDS_FILE = "rounds.json"
_LAST_ROUND_FILE = "last-round.safetensors"


def train_in(folder: Path, data: Dataset, label: str, config: TrainConfig) -> Model:
    """Trains in a folder, or returns the model that the same settings already made there.

    A folder that holds the work of other settings or data is refused.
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

    rounds = []

    def record(result: Round) -> None:
        rounds.append({name: value for name, value in result._asdict().items() if name != "model"})
        write_file(folder / _SETTINGS_FILE, json.dumps(settings, indent=1).encode())
        write_file(folder / _ROUNDS_FILE, json.dumps(rounds, indent=1).encode())
        save_model(result.model, folder / _LAST_ROUND_FILE)

    model = train(data, label, config, on_round=record)
    save_model(model, folder / MODEL_FILE)
    (folder / _LAST_ROUND_FILE).unlink(missing_ok=True)
    return model


def training_seconds(folder: Path) -> float:
    """Returns how long the rounds of a run took."""
    with naming(folder / _ROUNDS_FILE):
        return float(json.loads((folder / _ROUNDS_FILE).read_bytes())[-1]["seconds"])


def _check_same_run(folder: Path, settings: dict[str, Any]) -> None:
    path = folder / _SETTINGS_FILE
    if not path.exists():
        for name in (MODEL_FILE, _ROUNDS_FILE, _LAST_ROUND_FILE, "model.png"):
            if (folder / name).exists():
                raise InputError(f"{folder}: it already holds {name}; choose another work folder")
        return
    with naming(path):
        earlier = json.loads(path.read_bytes())
    if changed := [
        n for n in settings if not isinstance(earlier, dict) or earlier.get(n) != settings[n]
    ]:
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
                ascii((photo.path.name, photo.path.stat().st_size, photo.objects)).encode()
            )
    return digest.hexdigest()
