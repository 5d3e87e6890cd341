"""The mixture of stars of Felzenszwalb et al., with the conventions of voc-release5.

Each component is a root filter and some 6 x 6 parts at twice its resolution. A part rests at an
anchor and pays a quadratic cost to move. Pairs of coordinates are (y, x) throughout.
"""

import dataclasses
import math

import jax
import numpy as np

from dpmjax.chunks import Array
from dpmjax.errors import enforce
from dpmjax.features.hog import CHANNELS, mirror_cells
from dpmjax.features.plan import CELL_SIZE

PART_SIDE = 6
MAX_ROOT_SIDE = 36
MAX_PARTS = 16
MAX_COMPONENTS = 32
MAX_REACH = 64
MIN_SPRING = 1e-6
PCA_CHANNELS = 6

_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class StarGeometry:
    """The structure of a component.

    Attributes:
        shape: The rows and columns of cells in the root.
        anchors: Where each part rests, in its own cells, from the root's corner.
    """

    shape: tuple[int, int]
    anchors: tuple[tuple[int, int], ...]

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
        }
        enforce(rules, f"{self} breaks a rule:")

    @property
    def depth(self) -> int:
        """The number of resolutions."""
        return 2

    @property
    def filter_count(self) -> int:
        """The number of filters, the root included."""
        return 1 + len(self.anchors)

    @property
    def native_height(self) -> int:
        """The height in pixels of the smallest object, with no enlargement or extra octave."""
        return CELL_SIZE * self.shape[0]

    def mirrored(self) -> "StarGeometry":
        """Returns the structure flipped left to right. The parts keep their numbers."""
        last = 2 * self.shape[1] - PART_SIDE
        return StarGeometry(self.shape, tuple((y, last - x) for y, x in self.anchors))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StarComponent:
    """One aspect of an object. A placement's score is linear in the five arrays.

    A part that moves by d from its anchor pays the sum over both axes of spring * d² + slope * d.

    Attributes:
        root: [rows, columns, channels]. HOG has 32 channels.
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

    @classmethod
    def zeros(cls, geometry: StarGeometry, channels: int = CHANNELS) -> "StarComponent":
        """Returns a component whose weights are all zero."""
        parts = len(geometry.anchors)
        shapes = (*geometry.shape, channels), (parts, PART_SIDE, PART_SIDE, channels), (parts, 2)
        root, filters, springs, slopes, biases = (
            np.zeros(shape, np.float32) for shape in (*shapes, (parts, 2), (2,))
        )
        return cls(root, filters, springs, slopes, biases, geometry)

    def mirrored(self) -> "StarComponent":
        """Returns the component that scores a mirrored image as this one scores the original."""
        return dataclasses.replace(
            self,
            root=mirror_cells(self.root),
            filters=mirror_cells(self.filters),
            slopes=self.slopes * np.array([1, -1], np.float32),
            geometry=self.geometry.mirrored(),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stages:
    """The thresholds of one pass of the cascade of parts. Leading axes are allowed.

    Attributes:
        scores: [components, 1 + parts] the running score needed after the root and each part.
        moves: [components, parts] what the running score, less the cost of the next part's move,
            must reach for that move to be tried.
    """

    scores: Array
    moves: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StarCascade:
    """What `calibrate` learns for the cascades.

    Attributes:
        finals: [steps] detection thresholds, ascending.
        order: [components, parts] the parts in the order that they are placed.
        axes: [32, 6] five principal axes of HOG cells, and the truncation feature.
        full: The thresholds for full filters, with a leading axis of steps.
        pca: The same for filters projected on `axes`.
    """

    finals: Array
    order: Array
    axes: Array
    full: Stages
    pca: Stages

    def at(self, threshold: float) -> tuple[Stages, Stages]:
        """Returns the full and the PCA thresholds that are safe at a detection threshold."""
        step = np.searchsorted(self.finals, np.float32(threshold), side="right") - 1
        return jax.tree.map(
            lambda steps: steps[step] if step >= 0 else np.full_like(steps[0], -np.inf),
            (self.full, self.pca),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Star:
    """A detector: a mixture of stars, and the defaults for running it.

    Attributes:
        components: The aspects, mirrored ones included. All have the same number of parts.
        cascade: What the cascades need, once calibrated.
        regression: [components, 4, 2 * parts + 3] predicts x1, y1, x2 and y2 from the parts.
        codebook: [K, channels] the codewords of the bounds. None stands for the bundled ones.
        label: The name of the class.
        reach: How many cells a part may move along each axis. None stands for any distance.
        extra_octave: Whether an octave of 2-pixel cells finds objects half the size.
        method: The default search.
        threshold: The default score that a detection must exceed.
        min_size: The default height in pixels of the smallest object sought. None stands for the
            smallest that needs no enlarged image.
        levels_per_octave: The default density of the pyramid.
        logistic: [2] the slope and offset that turn a score into log odds, once calibrated.
        voting: Suppressed boxes that score up to this much less than a detection help to place it.
        covered: A box is suppressed if a better one covers more than this share of it.
        trained_on: Digests of the photos that it learned from, by which `evaluate` knows them.
        calibrated_on: The same for those that gave it its probabilities and defaults.
    """

    components: tuple[StarComponent, ...]
    cascade: StarCascade | None = None
    regression: Array | None = None
    codebook: Array | None = None
    label: str = dataclasses.field(default="object", metadata=_STATIC)
    reach: int | None = dataclasses.field(default=4, metadata=_STATIC)
    extra_octave: bool = dataclasses.field(default=False, metadata=_STATIC)
    method: str = dataclasses.field(default="exact", metadata=_STATIC)
    threshold: float = dataclasses.field(default=-0.5, metadata=_STATIC)
    min_size: float | None = dataclasses.field(default=None, metadata=_STATIC)
    levels_per_octave: int = dataclasses.field(default=10, metadata=_STATIC)
    logistic: Array | None = None
    voting: float = dataclasses.field(default=0.0, metadata=_STATIC)
    covered: float = dataclasses.field(default=0.5, metadata=_STATIC)
    trained_on: str = dataclasses.field(default="", repr=False, metadata=_STATIC)
    calibrated_on: str = dataclasses.field(default="", repr=False, metadata=_STATIC)

    METHODS = ("exact", "dtbb", "dtbb-bounds", "cascade-pca", "cascade-bounds")
    CALIBRATED_METHODS = ("cascade-pca", "cascade-bounds")

    @property
    def geometries(self) -> tuple[StarGeometry, ...]:
        """The structure of each component."""
        return tuple(each.geometry for each in self.components)

    @property
    def views(self) -> tuple[StarComponent, ...]:
        """All that is searched for. A star lists its mirror images among its components."""
        return self.components

    @property
    def view_components(self) -> np.ndarray:
        """[views] the number of the component that each view shows."""
        return np.arange(len(self.components))

    @property
    def channels(self) -> int:
        """The number of features in a cell."""
        return self.components[0].filters.shape[-1]

    @property
    def native_heights(self) -> list[int]:
        """Each component's least height in pixels that needs no enlarged image."""
        return [each.native_height >> self.extra_octave for each in self.geometries]

    def check(self) -> None:
        """Refuses a model that the searches would get wrong."""
        rules = {
            f"1 to {MAX_COMPONENTS} components": 1 <= len(self.components) <= MAX_COMPONENTS,
            "the same number of parts in every component": (
                len({each.filter_count for each in self.geometries}) == 1
            ),
            f"springs of at least {MIN_SPRING:g}": all(
                math.isfinite(least := np.min(each.springs)) and least >= np.float32(MIN_SPRING)
                for each in self.components
            ),
            "a covered share from 0 to 1": 0 <= self.covered <= 1,
            f"a reach of 0 to {MAX_REACH} cells, or None": (
                self.reach is None or self.reach in range(MAX_REACH + 1)
            ),
        }
        enforce(rules, "a star model must have")
