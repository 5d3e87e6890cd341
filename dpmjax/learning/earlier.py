"""Goes on from an earlier model: its structure stays, and its weights are the start."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from dpmjax.errors import InputError
from dpmjax.features.kinds import as_features
from dpmjax.io.dataset import Dataset
from dpmjax.io.provenance import DIGITS, recorded
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.initialise import Design
from dpmjax.learning.vectors import Layout
from dpmjax.models.model import Model

_ROUNDS = 2


class Start(NamedTuple):
    """An earlier model of one class, its weights [components, width], and what it alone knows.

    Attributes:
        model: The model.
        weights: As the solver sees them.
        absent: The share of its photos that are not among the new ones.
    """

    model: Model
    weights: np.ndarray
    absent: float

    @staticmethod
    def of(model: Model, layout: Layout, data: Dataset) -> "Start":
        """Prepares a model for training on some photos."""
        known = len(model.trained_on) // DIGITS
        present = len(recorded(data.photos, model.trained_on)) / known if known else 0
        return Start(model, layout.weights(_learned(model, layout.mirror)), max(1 - present, 0))


def features_of(init: Model, config: TrainConfig) -> TrainConfig:
    """Gives a config the features of an earlier model, unless it asks for others."""
    asked = config.features and as_features(config.features).name
    wanted = {"features": asked, "map_cells": config.map_cells, "channels": config.channels}
    own = {"features": init.features.name} | {
        n: getattr(init.features, n, None) for n in [*wanted][1:]
    }
    for name, value in wanted.items():
        if value not in (None, own[name]):
            raise InputError(
                f"the earlier model has {name} {own[name]}, which cannot become {value}"
            )
    return dataclasses.replace(config, features=init.features)


def continued(init: Model, config: TrainConfig) -> TrainConfig:
    """Gives a config the structure of an earlier model of one class."""
    geometry = init.geometries[0]
    own: dict[str, Any] = {"family": init.family, "mirror": _mirror(init), "members": 1}
    if init.family == "star":
        own["parts"] = len(geometry.anchors)
    else:
        own |= {
            name: getattr(geometry, name) for name in ("depth", "window", "root_block", "links")
        }
    if config.implied_family() not in (None, init.family):
        raise InputError(f"the earlier {init.label} model is a {init.family}, and stays one")
    return dataclasses.replace(
        features_of(init, config),
        **own,
        levels_per_octave=config.levels_per_octave or init.levels_per_octave,
        rounds=config.rounds or _ROUNDS,
    )


def design_of(init: Model, config: TrainConfig, fresh: Design) -> Design:
    """Returns the design of an earlier model. The boxes are not grouped, since none is warped."""
    geometries = tuple(each.geometry for each in _learned(init, config.recipe.mirror))
    smallest = int(np.argmin([np.prod(each.shape) for each in geometries]))
    min_size = None if init.pooled else config.min_size or init.min_size
    return Design(geometries, np.full_like(fresh.groups, smallest), min_size)


def _learned(model: Model, mirror: str) -> list[Any]:
    """Returns the components that are not just the mirror image of the one before."""
    return list(model.components[:: 1 + (model.family == "star" and mirror == "latent")])


def _mirror(model: Model) -> str:
    """Returns the `mirror` that a model of one class was trained with, or else "none"."""

    def twins(left: Any, right: Any) -> bool:
        mirrored = left.mirrored(model.features)
        if mirrored.geometry.shape != right.geometry.shape:
            return False
        if left is right and model.family == "star":  # Its parts trade places.
            anchors = sorted(mirrored.geometry.anchors) == sorted(right.geometry.anchors)
            return anchors and np.allclose(mirrored.root, right.root, atol=1e-4)
        pairs = zip(jax.tree.leaves(mirrored), jax.tree.leaves(right), strict=True)
        return all(np.allclose(*pair, atol=1e-4) for pair in pairs)

    components = model.components
    if model.mirror or model.features.mirror_order is None:
        return "latent" if model.mirror else "none"
    if all(map(twins, components, components)):
        return "symmetric"
    paired = model.family == "star" and len(components) % 2 == 0
    return "latent" if paired and all(map(twins, components[::2], components[1::2])) else "none"
