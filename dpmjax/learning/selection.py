"""Chooses the boxes that a model can learn from, and says why others are left out."""

from typing import NamedTuple

import numpy as np

from dpmjax.errors import InputError
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.learning.choices import budgeted
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.initialise import Design
from dpmjax.learning.positives import within_reach


class Positive(NamedTuple):
    """A box [4], with its slot in the cache and its first component."""

    slot: int
    component: int
    box: np.ndarray


class Selection(NamedTuple):
    """The positives by photo, the config with the cache's size, and notes on the other boxes."""

    positives: dict[Photo, list[Positive]]
    config: TrainConfig
    notes: list[str]


def select(data: Dataset, label: str, design: Design, config: TrainConfig, width: int) -> Selection:
    """Takes the boxes that are large enough, and as many as fit at `width` features each."""
    labelled = [(photo, box) for photo in data.photos for box in photo.clear_boxes(label)]
    reached = [
        (photo, box, group)
        for (photo, box), group in zip(labelled, design.groups.tolist(), strict=True)
        if within_reach(design.geometries[group], box, design.min_size)
    ]
    lever, notes = "config.min_size" if config.min_size else "config.max_enlargement", []
    if not reached:
        raise InputError(
            f"{data.name}: every box is too small for the model: {lever} lowers its smallest size"
        )
    if len(reached) < len(labelled):
        notes.append(
            f"{len(labelled) - len(reached)} boxes are too small for a model that starts at "
            f"{design.min_size or design.native_height:g} pixels high: {lever} lowers that"
        )
    config, count = budgeted(config, len(reached), width)
    if count < len(reached):
        notes.append(f"{len(reached) - count} boxes do not fit in config.memory_gb")
    positives: dict[Photo, list[Positive]] = {}
    for slot in range(count):
        photo, box, group = reached[slot * len(reached) // count]
        positives.setdefault(photo, []).append(Positive(slot, group, box))
    return Selection(positives, config, notes)
