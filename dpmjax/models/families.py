"""What the two families of models have in common."""

from dpmjax.models.hierarchy import Component, Geometry, Hierarchy
from dpmjax.models.star import Star, StarComponent, StarGeometry

Model = Hierarchy | Star
AnyComponent = Component | StarComponent
AnyGeometry = Geometry | StarGeometry

ALL_METHODS = tuple(dict.fromkeys(Hierarchy.METHODS + Star.METHODS))
MAX_LEVELS_PER_OCTAVE = 32


def smallest_height(model: Model) -> float:
    """Returns the height in pixels of the smallest object that a model seeks by default."""
    return model.min_size or min(model.native_heights)
