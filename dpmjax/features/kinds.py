"""The features that come with the library, by name."""

from collections.abc import Hashable

from dpmjax.errors import InputError, enforce
from dpmjax.features.base import MAX_REACH, Features, Given
from dpmjax.features.colour import HogColour
from dpmjax.features.hog import HOG
from dpmjax.features.networks.dinov2 import Dinov2
from dpmjax.features.networks.resnet import Resnet18

FEATURES: dict[str, Features] = {
    each.name: each for each in (HOG, HogColour(), Resnet18(), Dinov2())
}


def as_features(features: Features | str) -> Features:
    """Returns features as they are, once checked, or finds them by name."""
    if not isinstance(features, Features):
        if not isinstance(features, str) or features not in FEATURES:
            raise InputError(
                f"features must be one of {', '.join(FEATURES)} or a `Features`, not {features!r}"
            )
        return FEATURES[features]
    name, channels = getattr(features, "name", ""), getattr(features, "channels", 0)
    order = features.mirror_order
    rules = {
        "a name of their own": name and type(FEATURES.get(name, features)) is type(features),
        "one or more channels": channels >= 1,
        f"a reach of 0 to {MAX_REACH} cells, or None": features.reach
        in (None, *range(MAX_REACH + 1)),
        "a mirror_order that lists each channel once, or None": order is None
        or sorted(order) == list(range(channels)),
        "only hashable attributes, such as tuples, beside their weights": all(
            isinstance(value, Hashable) or key == "weights" for key, value in vars(features).items()
        ),
    }
    enforce(rules, f"{type(features).__name__} features must have")
    return features


def assumed_features(channels: int) -> Features:
    """Returns the features of a model or a pyramid that names none."""
    return HOG if channels == HOG.channels else Given(channels)
