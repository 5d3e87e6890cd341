"""What makes a training run the same as an earlier one, which an older release may have begun."""

import dataclasses
import hashlib
from collections.abc import Iterable
from typing import Any

from dpmjax.io.dataset import Dataset, class_name
from dpmjax.io.files import naming
from dpmjax.io.provenance import contents, fingerprint
from dpmjax.learning.config import TrainConfig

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


def settings_of(
    data: Dataset, label: str, config: TrainConfig, validation: Dataset | None
) -> dict[str, Any]:
    """Describes a run. That does not change when the data set is moved."""
    labels = []
    for photo in data.photos:
        with naming(photo.path):
            labels.append(
                (photo.path.name, photo.path.stat().st_size, photo.objects, *photo.crowds)
            )
    return {
        "label": class_name(label),
        "data": _digest(labels),
        "pixels": _digest(map(fingerprint, data.photos)),
        "validation": _digest(contents(validation)) if validation else None,
        **dataclasses.asdict(config),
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
    earlier = dataclasses.asdict(TrainConfig()) | free | earlier
    return [name for name in settings if earlier.get(name) != settings[name]]


def _digest(items: Iterable[object]) -> str:
    return hashlib.sha256("".join(map(ascii, items)).encode()).hexdigest()
