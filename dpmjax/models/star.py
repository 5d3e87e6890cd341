"""The mixture of stars of Felzenszwalb et al., with the conventions of voc-release5.

Each component is a root filter and some 6 x 6 parts at twice its resolution. A part rests at an
anchor and pays a quadratic cost to move. Pairs of coordinates are (y, x) throughout.
"""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.arrays import Array
from dpmjax._kernels.toom_cook import FILTER_SIDE
from dpmjax.errors import enforce
from dpmjax.features.base import Features
from dpmjax.features.hog import HOG
from dpmjax.features.plan import CELL_SIZE, Scales
from dpmjax.features.pyramid import Pyramid

PART_SIDE = FILTER_SIDE
MAX_ROOT_SIDE = 36
MAX_PARTS = 16
MAX_COMPONENTS = 32
MAX_REACH = 64
MIN_SPRING = 1e-6

_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class StarGeometry:
    """The structure of a component.

    Attributes:
        shape: The rows and columns of cells in the root.
        anchors: Where each part rests, in its own cells, from the root's corner.
        border: How many of the root's cells lie outside the object's box on each side.
    """

    shape: tuple[int, int]
    anchors: tuple[tuple[int, int], ...]
    border: int = 0

    FAMILY: ClassVar = "star"
    USUAL_METHOD: ClassVar = "exact"
    depth: ClassVar = 2

    def __post_init__(self) -> None:
        rules = {
            f"a root has 1 to {MAX_ROOT_SIDE} cells a side": all(
                1 <= side <= MAX_ROOT_SIDE for side in self.shape
            ),
            f"there are 1 to {MAX_PARTS} parts": 1 <= len(self.anchors) <= MAX_PARTS,
            "each part rests on the root": all(
                -PART_SIDE < cells < 2 * side
                for anchor in self.anchors
                for cells, side in zip(anchor, self.shape, strict=True)
            ),
            "the border leaves some of the root": 0 <= 2 * self.border < min(self.shape),
        }
        enforce(rules, f"{self} breaks a rule:")

    @property
    def box_shape(self) -> tuple[int, int]:
        """The rows and columns of the root's cells that lie on the object's box."""
        return self.shape[0] - 2 * self.border, self.shape[1] - 2 * self.border

    @property
    def filter_count(self) -> int:
        """The number of filters, the root included."""
        return 1 + len(self.anchors)

    @property
    def native_height(self) -> int:
        """The height in pixels of the smallest object, with no enlargement or extra octave."""
        return CELL_SIZE * self.shape[0]

    @property
    def filter_depths(self) -> np.ndarray:
        """[filters] 0 for the root, and 1 for each part."""
        return np.arange(self.filter_count).clip(max=1)

    @property
    def filter_shapes(self) -> np.ndarray:
        """[filters, 2] each filter's rows and columns."""
        return np.array([self.shape, *[(PART_SIDE, PART_SIDE)] * len(self.anchors)])

    @property
    def side_shares(self) -> np.ndarray:
        """[filters, 4] how much each filter's sides count in the object's, which is the root."""
        return np.eye(self.filter_count, 1).repeat(4, axis=1)

    def context(self, reach: int | None) -> float:
        """Returns how many of its cells beyond a root can change what is found there."""
        anchors = np.array(self.anchors)
        over = max(0, -anchors.min(), np.max(anchors + PART_SIDE - 2 * np.array(self.shape)))
        return math.inf if reach is None else (over + reach) / 2

    def last_level(self, photo_shape: tuple[int, int], scales: Scales) -> int:
        """Returns the last level of voc-release5's pyramid."""
        return scales.reference_levels(photo_shape).stop - 1

    def zeros(self, channels: int) -> "StarComponent":
        """Returns a component whose weights are all zero."""
        parts = len(self.anchors)
        shapes = (*self.shape, channels), (parts, PART_SIDE, PART_SIDE, channels), (parts, 2)
        root, filters, springs, slopes, biases = (
            np.zeros(shape, np.float32) for shape in (*shapes, (parts, 2), (2,))
        )
        return StarComponent(root, filters, springs, slopes, biases, self)

    def features(
        self, pyramid: Pyramid, level: Array, places: Array, extra_octave: bool
    ) -> "StarComponent":
        """Is `placement_features`."""
        level, finer = pyramid.depth_levels(level, self.depth)
        moves = jnp.asarray(places[1:] - 2 * places[0] - np.array(self.anchors), jnp.float32)
        # The finest octave of roots is the last whose parts lie under level 0, or their roots do.
        finest = pyramid.levels.number[level if extra_octave else finer] < 0
        return StarComponent(
            root=pyramid.windows(level, places[0], self.shape),
            filters=pyramid.windows(finer, places[1:], (PART_SIDE, PART_SIDE)),
            springs=-(moves**2),
            slopes=-moves,
            biases=jnp.array([finest, ~finest], jnp.float32),
            geometry=self,
        )

    def mirrored(self) -> "StarGeometry":
        """Returns the structure flipped left to right. The parts keep their numbers."""
        last = 2 * self.shape[1] - PART_SIDE
        return dataclasses.replace(self, anchors=tuple((y, last - x) for y, x in self.anchors))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StarComponent:
    """One aspect of an object. A placement's score is linear in the five arrays.

    A part that moves by d from its anchor pays the sum over both axes of spring * d² + slope * d.

    Attributes:
        root: [rows, columns, channels].
        filters: [parts, 6, 6, channels].
        springs: [parts, 2], positive.
        slopes: [parts, 2].
        biases: [2] added to the score: the first in the model's finest octave of roots and below
            it, the second in all coarser ones.
        geometry: The static structure.
    """

    root: Array
    filters: Array
    springs: Array
    slopes: Array
    biases: Array
    geometry: StarGeometry = dataclasses.field(metadata=_STATIC)

    @staticmethod
    def rules(model: Any) -> dict[str, bool]:
        """Returns what a model of this family must have, and whether it has."""
        springs = [each.springs for each in model.components]
        return {
            f"1 to {MAX_COMPONENTS} components": len(springs) <= MAX_COMPONENTS,
            f"springs of at least {MIN_SPRING:g}": all(
                isinstance(each, jax.core.Tracer)
                or np.float32(MIN_SPRING) <= np.asarray(each).min() < math.inf
                for each in springs
            ),
            "its mirror images among its components": not model.mirror,
            "a covered share from 0 to 1": 0 <= model.covered <= 1,
            f"a reach of 0 to {MAX_REACH} cells, or None": model.reach
            in (None, *range(MAX_REACH + 1)),
        }

    def mirrored(self, features: Features = HOG) -> "StarComponent":
        """Returns the component that scores a mirrored image as this one scores the original."""
        return dataclasses.replace(
            self,
            root=features.mirrored(self.root),
            filters=features.mirrored(self.filters),
            slopes=self.slopes * np.array([1, -1], np.float32),
            geometry=self.geometry.mirrored(),
        )
