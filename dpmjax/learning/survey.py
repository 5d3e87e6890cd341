"""Looks over the data before training: what cannot be used, and what the rest calls for."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from dpmjax.detection.boxes import area, clip_boxes
from dpmjax.detection.detector import Detector
from dpmjax.errors import InputError
from dpmjax.hosts import on_all_hosts
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.io.labels.assembly import UNREADABLE
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.initialise import MIN_ROOT_SIDE, USUAL_ENLARGEMENT
from dpmjax.learning.recipes import RECIPES
from dpmjax.models.families import Model
from dpmjax.notes import counted, note
from dpmjax.parallel import progress

_OTHER_GB = 2.5
_BOXES_AT_USUAL_C = 2500


class Survey(NamedTuple):
    """The photos that can be used, each with its true shape, and a sentence for each omission."""

    data: Dataset
    notes: list[str]


def survey(data: Dataset, label: str) -> Survey:
    """Leaves out the photos that cannot be read, or whose boxes were not drawn on them."""
    whole, notes = readable(data.with_photos(photo for photo in data.photos if photo.labelled))
    kept: list[Photo] = []
    misfits: list[Photo] = []
    stated = {photo.path for photo in data.photos if photo.shape}
    for photo in whole.photos:
        boxes = photo.boxes(label)[0]
        # Where the labels state the right size, a box far over the border is likely to be meant.
        least = 0.1 if photo.path in stated else 0.5
        outside = area(clip_boxes(boxes, photo.shape or ())) < least * area(boxes)
        (misfits if outside.any() else kept).append(photo)
    template = "# photo[/s] [is/are] left out, since a box is mostly outside [it/them]"
    notes += note(template, (photo.path for photo in misfits))
    usable = data.with_photos(kept)
    if not usable.count(label):
        raise InputError(f"{data.name}: {'. '.join(notes)}")
    if marked := sum(len(photo.boxes(label)[0]) for photo in kept) - usable.count(label):
        notes.append(counted("# box[/es] [is/are] marked difficult, and not learned from", marked))
    return Survey(usable, notes)


def readable(data: Dataset) -> Survey:
    """Decodes every photo, so that a damaged one cannot end the long work that follows."""

    def shape_of(photo: Photo) -> tuple[int, int] | InputError:
        try:
            height, width, _ = photo.read().shape
        except InputError as error:
            return error
        return height, width

    shapes = list(progress(on_all_hosts(shape_of, data.photos), "checking photos", len(data)))
    pairs = zip(data.photos, shapes, strict=True)
    kept = [dataclasses.replace(p, shape=shape) for p, shape in pairs if isinstance(shape, tuple)]
    errors = (each for each in shapes if isinstance(each, InputError))
    return Survey(data.with_photos(kept), [*note(UNREADABLE, errors)])


def searchable(model: Model, data: Dataset) -> Survey:
    """Leaves out the `readable` photos that are too large once the model has enlarged them."""
    detector = Detector(model, method="exact")

    @functools.cache
    def fits(shape: tuple[int, int]) -> bool:
        try:
            detector.pyramid_plans(shape)
        except InputError:
            return False
        return True

    template = (
        "# photo[/s] [is/are] too large to search at the smallest size, and not calibrated on"
    )
    notes = note(template, (photo.path for photo in data.photos if not fits(photo.shape)))
    return Survey(data.with_photos(photo for photo in data.photos if fits(photo.shape)), [*notes])


def completed(config: TrainConfig, boxes: np.ndarray) -> TrainConfig:
    """Chooses the open settings that follow from the number and sizes of the boxes [n, 4]."""
    small = max(float(np.percentile((boxes[:, 2:] - boxes[:, :2]).min(axis=1), 30)), 1)

    def enlargement(depth: int) -> float:
        """Returns what it takes for the smallest root to fit the smaller boxes."""
        geometry = dataclasses.replace(config, depth=depth).geometry((MIN_ROOT_SIDE, 1))
        return geometry.native_height / small

    depth = config.depth or (
        3 if enlargement(3) <= (config.max_enlargement or USUAL_ENLARGEMENT) else 2
    )
    recipe = RECIPES[config.family]
    names = "mirror", "max_root_cells", "mining_steps", "mining_laps", "latent_folds"
    return dataclasses.replace(
        config,
        **{name: getattr(recipe, name) for name in names if getattr(config, name) is None},
        depth=depth,
        max_enlargement=config.max_enlargement
        or float(np.clip(enlargement(depth), USUAL_ENLARGEMENT, 4)),
        # Beyond a few thousand boxes the loss is a mean, so that it never swamps the regulariser.
        c=config.c or recipe.c * min(_BOXES_AT_USUAL_C / len(boxes), 1),
    )


def budgeted(config: TrainConfig, boxes: int, width: int) -> tuple[TrainConfig, int]:
    """Sizes the cache for examples of `width` features. Also returns how many boxes fit in it."""
    # Resuming holds the cache twice for a moment, and the rest of the process needs room too.
    row_bytes = width * np.dtype(np.float16).itemsize
    rows = int((config.memory_gb - _OTHER_GB) * 2**30 / 2) // row_bytes
    positives = min(boxes, rows // 3)
    negatives = config.cache_size or min(
        max(16000, 2 * positives, config.mining_batch or 0), rows - positives
    )
    batch = config.mining_batch or min(
        max(3000, positives // 2), negatives if config.cache_size else negatives // 3
    )
    if positives + negatives > rows or batch > negatives:
        raise InputError(
            f"config.memory_gb = {config.memory_gb:g} holds {rows - positives} negatives of this "
            "model: raise it, or lower config.cache_size and config.mining_batch"
        )
    return dataclasses.replace(config, cache_size=negatives, mining_batch=batch), positives
