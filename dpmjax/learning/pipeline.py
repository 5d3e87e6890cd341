"""`train`: from labelled photos to a calibrated detector."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence

from dpmjax._runtime import memo
from dpmjax.errors import InputError
from dpmjax.features.base import Features
from dpmjax.io.layouts import TRAINING_SPLITS, DataLike, as_dataset
from dpmjax.io.model_file import ModelLike, as_model
from dpmjax.learning.choices import chosen, with_features
from dpmjax.learning.classes import (
    Labels,
    Trained,
    advice,
    classes_in,
    earlier_class,
    train_classes,
)
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.earlier import features_of
from dpmjax.learning.ensemble import train_pool
from dpmjax.learning.holdout import validation_for
from dpmjax.learning.run import Run
from dpmjax.learning.task import half_of_memory
from dpmjax.learning.trainer import Round
from dpmjax.models.model import Model
from dpmjax.notes import say


def train(
    data: DataLike,
    label: Labels = None,
    config: TrainConfig | None = None,
    *,
    features: Features | str | None = None,
    init: ModelLike | None = None,
    on_round: Callable[[Round], None] | None = None,
    quiet: bool = False,
) -> Model:
    """Trains a detector, and calibrates it on photos that it has not learned from.

    Args:
        data: The labelled photos, or a path, of which the training split is taken.
        label: The class, in any letter case, or a list of classes. By default, all. Boxes without a
            name count as the class, if one is named.
        config: The settings. By default they are chosen from the data.
        features: If given, they replace `config.features`.
        init: An earlier model. Its classes go on from their weights, or else are kept as they are.
        on_round: Called after each round of each class, with that class's model so far.
        quiet: Whether to keep the notes and the summary of each round off standard error.
    """
    named = isinstance(label, Sequence) and all(isinstance(each, str) for each in label)
    if not (named or label is None) or not isinstance(config, TrainConfig | None):
        raise InputError(
            "train takes the data, then the name of a class or a list of them, then a TrainConfig"
        )
    given = config or TrainConfig()
    if features is not None:
        given = dataclasses.replace(given, features=features)
    earlier = None if init is None else as_model(init)
    given = features_of(earlier, given) if earlier else given
    given.check()
    photos, labels = classes_in(as_dataset(data, TRAINING_SPLITS), label)
    if not quiet:
        say(*photos.notes)

    def train_class(label: str) -> Trained:
        start, validation = earlier_class(earlier, label), validation_for(photos, label)

        def train_one(own: TrainConfig) -> Trained:
            run = Run(photos, label, own, validation, start, quiet=quiet)
            for result in run.rounds():
                if on_round:
                    on_round(result)
            return run.finish().trained

        if (own := chosen(photos, label, shared, start)).recipe.members == 1:
            return train_one(own)
        return Trained(train_pool(photos, own, lambda _, member: train_one(member).model))

    with memo.keeping(half_of_memory(given)):
        shared = given if earlier else with_features(photos, labels, given)
        trained = train_classes(photos, labels, train_class, earlier)
    if not quiet:
        say(*trained.left_out, *trained.summary, *advice(trained, photos, label))
    elif trained.left_out:
        warnings.warn(". ".join(trained.left_out), stacklevel=2)
    return trained.model
