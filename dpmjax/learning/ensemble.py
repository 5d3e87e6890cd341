"""Pools the components of several stars into one model.

From a few hundred boxes, each run misses other objects. A mixture's score is the best of its
components', so pooling them finds what any of the runs finds.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dpmjax.errors import InputError
from dpmjax.io.dataset import Dataset
from dpmjax.io.provenance import joined
from dpmjax.learning.calibration import with_cascade
from dpmjax.learning.config import MAX_ASPECTS, TrainConfig
from dpmjax.learning.survey import readable, searchable
from dpmjax.models.model import Model
from dpmjax.models.star import MAX_COMPONENTS

_CALIBRATION_PHOTOS = 100


class _Variant(NamedTuple):
    """How a member departs from the config. The less alike the members, the more a pool gains."""

    more_components: int
    root_scale: float
    symmetric: bool = False


_VARIANTS = _Variant(0, 1), _Variant(1, 1.25, symmetric=True), _Variant(1, 0.67), _Variant(0, 1.45)


def train_pool(
    data: Dataset, config: TrainConfig, train: Callable[[int, TrainConfig], Model]
) -> Model:
    """Joins the stars that `train(number from 1, settings)` makes, and learns their cascade.

    A photo that one member set aside has taught another. So the working point and the
    probabilities are the means of those that each found on its own unseen photos.
    """
    stars = [train(n, each) for n, each in enumerate(member_configs(config), 1)]
    regressions = [each.regression for each in stars if each.regression is not None]
    logistics = [np.asarray(each.logistic) for each in stars if each.logistic is not None]
    model = stars[0].replace(
        components=tuple(component for each in stars for component in each.components),
        regression=np.concatenate(regressions) if len(regressions) == len(stars) else None,
        logistic=np.mean(logistics, axis=0) if logistics else None,
        threshold=round(float(np.mean([each.threshold for each in stars])), 2),
        trained_on=joined(each.trained_on for each in stars),
        calibrated_on=joined(each.calibrated_on for each in stars),
        cascade=None,
    )
    photos = readable(data.spread(_CALIBRATION_PHOTOS)).data
    return with_cascade(model, searchable(model, photos).data) if photos else model


def member_configs(config: TrainConfig) -> list[TrainConfig]:
    """Returns each run's settings. They differ in their roots, and in the photos set aside."""
    mirror = config.recipe.mirror
    may_be_symmetric = mirror != "none" and config.recipe.parts % 2 == 0
    members = [
        dataclasses.replace(
            config,
            members=1,
            seed=config.seed + number,
            components=config.components and config.components + variant.more_components,
            root_scale=float(np.clip(config.root_scale * variant.root_scale, 0.25, 4)),
            mirror="symmetric" if variant.symmetric and may_be_symmetric else mirror,
            method=config.method or "exact",
        )
        for number, variant in enumerate(_VARIANTS[: config.recipe.members])
    ]
    counts = [each.components or config.recipe.most_components for each in members]
    views = sum(n * (1 + (e.mirror == "latent")) for n, e in zip(counts, members, strict=True))
    if views > MAX_COMPONENTS or max(counts) > MAX_ASPECTS:
        raise InputError("config.members and config.components make too large a model")
    return members
