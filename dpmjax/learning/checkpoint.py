"""What lets a run go on: its state between rounds, and what makes it the same as an earlier one."""

import hashlib
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from dpmjax.errors import InputError
from dpmjax.features.kinds import FEATURES, as_features
from dpmjax.features.networks.network import Network
from dpmjax.io.dataset import Dataset, class_name
from dpmjax.io.files import naming, replacing
from dpmjax.io.model_file import model_digest
from dpmjax.io.provenance import contents, fingerprint
from dpmjax.learning.config import TrainConfig
from dpmjax.models.model import Model, content_of

CHECKPOINT_VERSION = 1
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

State = dict[str, np.ndarray]


def save_checkpoint(state: State, path: Path) -> None:
    """Streams an archive without pickles to disk, since the cache is too large to copy."""
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, version=CHECKPOINT_VERSION, **state)


def load_checkpoint(path: Path) -> State:
    """Reads what `save_checkpoint` wrote. The archive's own checksums catch damage."""
    with naming(path):
        try:
            with np.load(path, allow_pickle=False) as archive:
                if archive["version"] > CHECKPOINT_VERSION:
                    raise InputError("a newer dpmjax wrote this checkpoint: upgrade to resume it")
                return {name: archive[name] for name in archive.files if name != "version"}
        except InputError:
            raise
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            raise InputError("the checkpoint is damaged: delete it to start again") from error


def settings_of(
    data: Dataset,
    label: str | list[str],
    config: TrainConfig,
    validation: Dataset | None,
    init: Model | None = None,
) -> dict[str, Any]:
    """Describes a run. That does not change when the data set is moved."""
    labels = []
    for photo in data.photos:
        with naming(photo.path):
            labels.append(
                (photo.path.name, photo.path.stat().st_size, photo.objects, *photo.crowds)
            )
    return {
        "label": class_name(label) if isinstance(label, str) else label,
        "init": init and model_digest(init),
        "data": _digest(labels),
        "pixels": _digest(map(fingerprint, data.photos)),
        "validation": _digest(contents(validation)) if validation else None,
        **described(config),
    }


def described(config: TrainConfig) -> dict[str, Any]:
    """Returns the settings as plain values, which tell apart the caller's own features too."""
    features = as_features(config.features or "hog")
    if (name := features.name) not in FEATURES and not config.pooled:
        # Their code may have changed under the same name, but not with the same response to noise.
        random = np.random.default_rng(0)
        cells = features.checked_cells(jnp.array(random.uniform(0, 255, (64, 64, 3)), "f4"), 8)
        response = np.vdot(cells, random.random(cells.shape))
        traits = features.reach, features.mirror_order, features.outside
        name += f" {response:.4g} {_digest([*traits, content_of(features.weights)])}"
    if isinstance(features, Network) and features.weights:
        name += f" {features.projection_digest().hex()}"
    return vars(config) | {
        "features": name,
        "inference": config.inference and str(config.inference),
    }


def differences(earlier: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    """Names the settings in which an earlier run differs."""
    for newer, fixed in _ONCE_FIXED.items():
        if newer not in earlier:
            earlier = earlier | {
                n: None for n in fixed if earlier.get(n) == fixed[n] and not settings[n]
            }
    # A release that lacked a setting ran as its default does. The first two change no round.
    free = {name: settings[name] for name in ("memory_gb", "box_regression", "pixels")}
    earlier = (
        vars(TrainConfig() if "map_cells" in earlier else TrainConfig().filled()) | free | earlier
    )
    return [name for name in settings if name != "choices" and earlier.get(name) != settings[name]]


def _digest(items: Iterable[object]) -> str:
    return hashlib.sha256("".join(map(ascii, items)).encode()).hexdigest()
