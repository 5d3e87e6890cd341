"""Finds photos that a model does not learn from, for its AP, threshold and probabilities."""

import math
from typing import NamedTuple

import numpy as np

from dpmjax.errors import InputError
from dpmjax.io.dataset import Dataset
from dpmjax.io.labels.names import named_split
from dpmjax.io.layouts import other_split, split_like
from dpmjax.io.provenance import record_of, recorded
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.survey import survey
from dpmjax.models.model import Model
from dpmjax.notes import note

ENOUGH_BOXES = 12
AMPLE_PHOTOS = 300
_AMPLE_BOXES = 50


class Validation(NamedTuple):
    """The usable photos of a validation split, if there are any, and notes on the others."""

    data: Dataset | None = None
    notes: tuple[str, ...] = ()


def validation_for(data: Dataset, label: str) -> Validation:
    """Loads the validation split that goes with `data`, if a test split is left for reporting."""
    if (
        not data.origin
        or named_split(data.split) != "train"
        or not (split := split_like(data, "val"))
    ):
        return Validation()
    if not split_like(data, "test"):
        return Validation(None, (f"with no test split, {split} is kept for `dpmjax evaluate`",))
    try:
        whole = other_split(data.origin, split)
        # Exports often list some photos, or all, in both.
        shared = recorded(whole.photos, record_of(data.photos))
        notes = note("# photo[/s] [is/are] in the training split too", (p.path for p in shared))
        taken = set(shared)
        unseen = whole.with_photos((photo for photo in whole.photos if photo not in taken), notes)
        if shared and not unseen.count(label):
            raise InputError(notes[0])
        unseen.require(label)
        usable, left_out = survey(representative(unseen, label), label)
    except InputError as error:
        return Validation(None, (f"the split {split} cannot serve for validation: {error}",))
    return Validation(usable, tuple(f"{split}: {each}" for each in (*unseen.notes, *left_out)))


def calibration_split(model: Model, default: Dataset, label: str | None = None) -> Dataset:
    """Keeps a validation split for reporting if there is no test split, and training can spare any.

    A model that has no record of its photos may have learned from every one of the training split.
    """
    origin, train = default.origin, split_like(default, "train")
    records = [each.trained_on for each in model.classes]
    if not origin or not train or not all(records) or split_like(default, "test"):
        return default
    data = other_split(origin, train)
    spare = (unseen_by(each, data).count(label or each.label) for each in model.split())
    return data if min(spare) >= ENOUGH_BOXES else default


def unseen_by(model: Model, data: Dataset) -> Dataset:
    """Returns the photos that did not train a model of one class."""
    seen = set(recorded(data.photos, model.trained_on))
    return data.with_photos(photo for photo in data.photos if photo not in seen)


def set_aside(
    data: Dataset, label: str, config: TrainConfig, init: Model | None = None
) -> tuple[Dataset, Dataset]:
    """Splits off the photos for calibration: none, if they would hold too few boxes or most.

    None of them has trained the earlier model `init`.
    """
    count = min(round(config.holdout * len(data)), AMPLE_PHOTOS)
    held_out = by_boxes(unseen_by(init, data) if init else data, label, config.seed).spread(count)
    if not ENOUGH_BOXES <= held_out.count(label) <= data.count(label) / 2:
        held_out = data.with_photos(())
    taken = set(held_out.photos)
    return data.with_photos(photo for photo in data.photos if photo not in taken), held_out


def representative(data: Dataset, label: str) -> Dataset:
    """Returns enough photos to measure on. The class is as common in them as in the whole."""
    with_boxes = sum(bool(len(photo.clear_boxes(label))) for photo in data.photos)
    count = max(AMPLE_PHOTOS, math.ceil(len(data) * _AMPLE_BOXES / max(with_boxes, 1)))
    return by_boxes(data, label).spread(count)


def by_boxes(data: Dataset, label: str, seed: int = 0) -> Dataset:
    """Sorts by the number of boxes, so that photos taken evenly keep the share of each kind."""
    shuffled = [data.photos[i] for i in np.random.default_rng(seed).permutation(len(data))]
    return data.with_photos(sorted(shuffled, key=lambda photo: len(photo.clear_boxes(label))))
