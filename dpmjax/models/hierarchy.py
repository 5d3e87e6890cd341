"""The hierarchy of parts of Pedersoli, Vedaldi and Gonzàlez (section 3.3).

A root filter is split into four children at twice the resolution, each of those into four more,
and so on. Every filter has the root's size in cells. Parts are numbered depth by depth, so the
children of part i are 4i + 1 to 4i + 4, clockwise from the top left.
"""

import dataclasses
import functools

import jax
import numpy as np

from dpmjax.chunks import Array
from dpmjax.errors import enforce
from dpmjax.features.hog import CHANNELS, mirror_cells
from dpmjax.features.plan import CELL_SIZE

LINKS = ("lateral", "tree", "rigid")
QUADRANTS = np.array([[0, 0], [0, 1], [1, 1], [1, 0]])
MAX_DEPTH = 4
MAX_FILTER_CELLS = 144
MAX_WINDOW = 9

_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The structure of a component, which compiled programs depend on.

    Attributes:
        shape: The rows and columns of cells in every filter.
        depth: The number of resolutions. Three give 1 + 4 + 16 filters.
        window: The paper's m: a child takes one of m x m places around its anchor.
        root_block: The root's m: `cf` keeps one root in each m x m block.
        links: "lateral" joins each part to its parent and its siblings in a cycle, "tree" to its
            parent alone, and "rigid" moves all the parts of a depth as one.
        overhang: By how many rows and columns of cells a root may cross the image's border.
    """

    shape: tuple[int, int]
    depth: int = 3
    window: int = 3
    root_block: int = 3
    links: str = "lateral"
    overhang: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        rows, columns = self.shape
        rules = {
            f"a filter has 1 to {MAX_FILTER_CELLS} cells": min(rows, columns) >= 1
            and rows * columns <= MAX_FILTER_CELLS,
            f"depth is 1 to {MAX_DEPTH}": 1 <= self.depth <= MAX_DEPTH,
            f"window is odd, 1 to {MAX_WINDOW}": self.window in range(1, MAX_WINDOW + 1, 2),
            f"root_block is 1 to {MAX_WINDOW}": 1 <= self.root_block <= MAX_WINDOW,
            f"links is one of {', '.join(LINKS)}": self.links in LINKS,
            "overhang is at most half the root": all(
                0 <= 2 * cells <= side
                for cells, side in zip(self.overhang, self.shape, strict=True)
            ),
        }
        enforce(rules, f"{self} breaks a rule:")

    @property
    def parts(self) -> int:
        """The number of filters, the root included."""
        return parts_at(self.depth - 1).stop

    @property
    def filter_count(self) -> int:
        """The same, under the name that both families have."""
        return self.parts

    @property
    def reach(self) -> int:
        """How many cells a child may move from its anchor."""
        return self.window // 2

    @property
    def native_height(self) -> int:
        """The height in pixels of the smallest object that needs no enlarged image."""
        return self.shape[0] * CELL_SIZE * 2**self.depth // 4

    @functools.cached_property
    def part_depths(self) -> np.ndarray:
        """[parts] each part's depth, from 0 for the root."""
        return np.repeat(np.arange(self.depth), 4 ** np.arange(self.depth))

    @functools.cached_property
    def anchors(self) -> np.ndarray:
        """[parts, 2] where each part rests, in its own cells, from its parent's corner."""
        return np.concatenate([[[0, 0]], np.tile(QUADRANTS * self.shape, (self.parts // 4, 1))])

    @functools.cached_property
    def rest_places(self) -> np.ndarray:
        """[parts, 2] where each part rests, in its own cells, from the root's corner."""
        places = self.anchors.copy()
        for part in range(1, self.parts):
            places[part] += 2 * places[(part - 1) // 4]
        return places


def parts_at(depth: int) -> slice:
    """Returns the numbers of the parts at one depth."""
    return slice((4**depth - 1) // 3, (4 ** (depth + 1) - 1) // 3)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Component:
    """One aspect of an object. A placement's score is linear in the four arrays.

    Attributes:
        filters: [parts, rows, columns, channels]. HOG has 32 channels.
        springs: [parts - 1, 2] the cost of (dy², dx²) from each child's anchor.
        laterals: [parts - 1, 2] the cost of (dy², dx²) relative to the next sibling clockwise.
        bias: [] added to every score.
        geometry: The static structure.
    """

    filters: Array
    springs: Array
    laterals: Array
    bias: Array
    geometry: Geometry = dataclasses.field(metadata=_STATIC)

    @classmethod
    def zeros(cls, geometry: Geometry, channels: int = CHANNELS) -> "Component":
        """Returns a component whose weights are all zero."""
        shape = (geometry.parts, *geometry.shape, channels)
        links = (geometry.parts - 1, 2)
        filters, springs, laterals, bias = (
            np.zeros(s, np.float32) for s in (shape, links, links, ())
        )
        return cls(filters, springs, laterals, bias, geometry)

    def mirrored(self) -> "Component":
        """Returns the component that scores a mirrored image as this one scores the original."""
        twins = np.zeros(self.geometry.parts, int)
        twin_links = twins.copy()
        for part in range(1, len(twins)):
            parent, quadrant = divmod(part - 1, 4)
            twins[part] = 4 * twins[parent] + 1 + (quadrant ^ 1)
            twin_links[part] = 4 * twins[parent] + 1 + -quadrant % 4
        return dataclasses.replace(
            self,
            filters=mirror_cells(self.filters[twins]),
            springs=self.springs[twins[1:] - 1],
            laterals=self.laterals[twin_links[1:] - 1],
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cascade:
    """Thresholds that prune a hypothesis after each depth but the last.

    Attributes:
        finals: [steps] detection thresholds, ascending.
        stages: [steps, components, depth - 1] the partial scores needed to reach each of them.
    """

    finals: Array
    stages: Array

    def at(self, threshold: float) -> np.ndarray:
        """Returns the stage thresholds [components, depth - 1] that are safe at `threshold`."""
        step = np.searchsorted(self.finals, np.float32(threshold), side="right") - 1
        stages = np.asarray(self.stages)
        return stages[step] if step >= 0 else np.full_like(stages[0], -np.inf)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Hierarchy:
    """A detector: a mixture of components, and the defaults for running it.

    Attributes:
        components: One for each aspect ratio. All have the same depth.
        cascade: The thresholds of `cf-cascade`, once calibrated.
        label: The name of the class.
        mirror: Whether each component is also tried mirrored.
        method: The default search.
        threshold: The default score that a detection must exceed.
        min_size: The default height in pixels of the smallest object sought. None stands for the
            smallest that needs no enlarged image.
        levels_per_octave: The default density of the pyramid.
        regression: [views, 4, 2 * parts + 1] predicts x1, y1, x2 and y2 from the filters' places.
        codebook: [K, channels] the codewords of the bounds. None stands for the bundled ones.
        logistic: [2] the slope and offset that turn a score into log odds, once calibrated.
        voting: Suppressed boxes that score up to this much less than a detection help to place it.
        trained_on: Digests of the photos that it learned from, by which `evaluate` knows them.
        calibrated_on: The same for those that gave it its probabilities and defaults.
    """

    components: tuple[Component, ...]
    cascade: Cascade | None = None
    label: str = dataclasses.field(default="object", metadata=_STATIC)
    mirror: bool = dataclasses.field(default=False, metadata=_STATIC)
    method: str = dataclasses.field(default="cf", metadata=_STATIC)
    threshold: float = dataclasses.field(default=-0.5, metadata=_STATIC)
    min_size: float | None = dataclasses.field(default=None, metadata=_STATIC)
    levels_per_octave: int = dataclasses.field(default=10, metadata=_STATIC)
    regression: Array | None = None
    codebook: Array | None = None
    logistic: Array | None = None
    voting: float = dataclasses.field(default=0.0, metadata=_STATIC)
    trained_on: str = dataclasses.field(default="", repr=False, metadata=_STATIC)
    calibrated_on: str = dataclasses.field(default="", repr=False, metadata=_STATIC)

    METHODS = ("exact", "cf", "cf-cascade", "cf-exact", "cf-bounds")
    CALIBRATED_METHODS = ("cf-cascade",)

    @property
    def geometries(self) -> tuple[Geometry, ...]:
        """The structure of each component."""
        return tuple(each.geometry for each in self.components)

    @property
    def views(self) -> tuple[Component, ...]:
        """All that is searched for: each component, and after it any mirror image of it."""
        if not self.mirror:
            return self.components
        return tuple(view for each in self.components for view in (each, each.mirrored()))

    @property
    def view_components(self) -> np.ndarray:
        """[views] the number of the component that each view shows."""
        return np.arange(len(self.components)).repeat(1 + self.mirror)

    @property
    def channels(self) -> int:
        """The number of features in a cell."""
        return self.components[0].filters.shape[-1]

    @property
    def native_heights(self) -> list[int]:
        """Each component's least height in pixels that needs no enlarged image."""
        return [each.native_height for each in self.geometries]
