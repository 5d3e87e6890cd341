"""Pools the components of several stars into one model.

From a few hundred boxes, each run misses other objects. A mixture's score is the best of its
components', so pooling them finds what any of the runs finds.
"""

import dataclasses
from collections.abc import Sequence
from typing import cast

import numpy as np

from dpmjax.io.dataset import Dataset
from dpmjax.learning.calibration import with_cascade
from dpmjax.learning.config import TrainConfig
from dpmjax.models.families import Model
from dpmjax.models.star import Star

# For each member: the change in the number of components, and the factor on the roots' area.
_VARIANTS = ((0, 1.0), (-1, 1.45), (0, 2.0))
_CALIBRATION_PHOTOS = 100


def member_configs(config: TrainConfig) -> list[TrainConfig]:
    """Returns each run's settings. They differ in their roots, and in the photos set aside."""
    return [
        dataclasses.replace(
            config,
            members=1,
            seed=config.seed + number,
            components=config.components and max(config.components + more, 1),
            root_scale=min(config.root_scale * scale, 4),
            method=config.method or "exact",
        )
        for number, (more, scale) in enumerate(_VARIANTS[: config.members])
    ]


def pooled(members: Sequence[Model], data: Dataset) -> Star:
    """Joins trained stars, and learns the cascade of the whole.

    Every photo has taught some member, so the working point and the probabilities are the means
    of those that each found on its own unseen photos.
    """
    stars = cast(Sequence[Star], members)
    regressions = [each.regression for each in stars if each.regression is not None]
    model = dataclasses.replace(
        stars[0],
        components=tuple(component for each in stars for component in each.components),
        regression=np.concatenate(regressions) if len(regressions) == len(stars) else None,
        logistic=np.mean([np.asarray(each.logistic) for each in stars], axis=0),
        threshold=round(float(np.mean([each.threshold for each in stars])), 2),
    )
    return with_cascade(model, data.spread(_CALIBRATION_PHOTOS))
