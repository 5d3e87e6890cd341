"""Chooses the settings that a config leaves open from the boxes."""

import dataclasses

import numpy as np

from dpmjax.errors import InputError
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.initialise import MIN_ROOT_SIDE, USUAL_ENLARGEMENT
from dpmjax.learning.recipes import RECIPES

_OTHER_GB = 2.5
_BOXES_AT_USUAL_C = 2500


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
