"""What the two families of models have in common."""

from dpmjax.models.hierarchy import Hierarchy
from dpmjax.models.star import Star

Model = Hierarchy | Star
ALL_METHODS = tuple(dict.fromkeys(Hierarchy.METHODS + Star.METHODS))
MAX_LEVELS_PER_OCTAVE = 32


def smallest_height(model: Model) -> float:
    """Returns the height in pixels of the smallest object that a model seeks by default."""
    return model.min_size or min(model.native_heights)
