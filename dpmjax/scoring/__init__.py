"""Filter responses, bounds, deformations, and the score and boxes of a placement. Pure JAX."""

from dpmjax.scoring.bounds import (
    chebyshev_bounds,
    holder_bounds,
    lookup_table,
    quantise,
    quantise_pyramid,
)
from dpmjax.scoring.extents import Frames, regress_boxes
from dpmjax.scoring.placement import placement_features

__all__ = [
    "Frames",
    "chebyshev_bounds",
    "holder_bounds",
    "lookup_table",
    "placement_features",
    "quantise",
    "quantise_pyramid",
    "regress_boxes",
]
