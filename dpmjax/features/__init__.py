"""From pixels to a pyramid of cells."""

from dpmjax.features.base import Features
from dpmjax.features.colour import HogColour
from dpmjax.features.hog import Hog
from dpmjax.features.kinds import FEATURES
from dpmjax.features.networks.network import Network

__all__ = ["FEATURES", "Features", "Hog", "HogColour", "Network"]
