"""The hierarchy of parts of Pedersoli, Vedaldi and Gonzàlez (section 3.3).

A root filter is split into four children at twice the resolution, each of those into four more,
and so on. Every filter has the root's size in cells. Parts are numbered depth by depth, so the
children of part i are 4i + 1 to 4i + 4, clockwise from the top left.
"""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.arrays import Array
from dpmjax.errors import enforce
from dpmjax.features.base import Features
from dpmjax.features.hog import HOG
from dpmjax.features.plan import CELL_SIZE, Scales
from dpmjax.features.pyramid import Pyramid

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
        border: How many of the root's cells lie outside the object's box on each side.
    """

    shape: tuple[int, int]
    depth: int = 3
    window: int = 3
    root_block: int = 3
    links: str = "lateral"
    overhang: tuple[int, int] = (0, 0)
    border: int = 0

    FAMILY: ClassVar = "hierarchy"
    USUAL_METHOD: ClassVar = "cf"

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
        return parts_at(self.depth - 1).stop

    @property
    def reach(self) -> int:
        """How many cells a child may move from its anchor."""
        return self.window // 2

    @property
    def native_height(self) -> int:
        """The height in pixels of the smallest object that needs no enlarged image."""
        return self.shape[0] * CELL_SIZE * 2**self.depth // 4

    @functools.cached_property
    def filter_depths(self) -> np.ndarray:
        """[parts] each part's depth, from 0 for the root."""
        return np.repeat(np.arange(self.depth), 4 ** np.arange(self.depth))

    @functools.cached_property
    def anchors(self) -> np.ndarray:
        """[parts, 2] where each part rests, in its own cells, from its parent's corner."""
        return np.concatenate(
            [[[0, 0]], np.tile(QUADRANTS * self.shape, (self.filter_count // 4, 1))]
        )

    @functools.cached_property
    def rest_places(self) -> np.ndarray:
        """[parts, 2] where each part rests, in its own cells, from the root's corner."""
        places = self.anchors.copy()
        for part in range(1, self.filter_count):
            places[part] += 2 * places[(part - 1) // 4]
        return places

    @property
    def filter_shapes(self) -> np.ndarray:
        """[filters, 2] each filter's rows and columns."""
        return np.tile(self.shape, (self.filter_count, 1))

    @property
    def side_shares(self) -> np.ndarray:
        """[filters, 4] how much each filter's x1, y1, x2 and y2 count in the object's.

        Each side is the mean of the finest parts along it. Their hull would grow with every
        outward move of a single part.
        """
        finest, (y, x) = self.filter_depths == self.depth - 1, self.rest_places.T
        along = np.stack([x == 0, y == 0, x == x.max(), y == y.max()], axis=1) & finest[:, None]
        return along / along.sum(axis=0)

    def context(self, reach: int | None) -> float:
        """Returns how many of its cells beyond a root can change what is found there."""
        return self.reach + self.root_block

    def last_level(self, photo_shape: tuple[int, int], scales: Scales) -> int:
        """Returns the last level at which the root fits a photo."""
        sides = zip(photo_shape, self.shape, self.overhang, strict=True)
        cell = min(pixels / (max(cells - 2 * over, 3) - 0.5) for pixels, cells, over in sides)
        return math.floor(round(scales.per_octave * math.log2(cell / CELL_SIZE), 6))

    def zeros(self, channels: int) -> "Component":
        """Returns a component whose weights are all zero."""
        links = (self.filter_count - 1, 2)
        shapes = (self.filter_count, *self.shape, channels), links, links, ()
        filters, springs, laterals, bias = (np.zeros(shape, np.float32) for shape in shapes)
        return Component(filters, springs, laterals, bias, self)

    def features(self, pyramid: Pyramid, level: Array, places: Array, _: bool) -> "Component":
        """Is `placement_features`."""
        levels = jnp.stack(pyramid.depth_levels(level, self.depth))[self.filter_depths]
        parents = np.arange(self.filter_count - 1) // 4
        moves = jnp.asarray(places[1:] - 2 * places[parents] - self.anchors[1:], jnp.float32)
        relative = moves - jnp.roll(moves.reshape(-1, 4, 2), -1, axis=1).reshape(-1, 2)
        return Component(
            filters=pyramid.windows(levels, places, self.shape),
            springs=-(moves**2),
            laterals=-(relative**2) if self.links == "lateral" else jnp.zeros_like(moves),
            bias=jnp.ones((), jnp.float32),
            geometry=self,
        )


def parts_at(depth: int) -> slice:
    """Returns the numbers of the parts at one depth."""
    return slice((4**depth - 1) // 3, (4 ** (depth + 1) - 1) // 3)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Component:
    """One aspect of an object. A placement's score is linear in the four arrays.

    Attributes:
        filters: [parts, rows, columns, channels].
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

    @staticmethod
    def zeros(geometry: Geometry, channels: int = HOG.channels) -> "Component":
        """Returns a component whose weights are all zero."""
        return geometry.zeros(channels)

    @staticmethod
    def rules(model: Any) -> dict[str, bool]:
        """Returns what a model of this family must have, and whether it has."""
        return {"no extra octave": not model.extra_octave}

    def mirrored(self, features: Features = HOG) -> "Component":
        """Returns the component that scores a mirrored image as this one scores the original."""
        twins = np.zeros(self.geometry.filter_count, int)
        twin_links = twins.copy()
        for part in range(1, len(twins)):
            parent, quadrant = divmod(part - 1, 4)
            twins[part] = 4 * twins[parent] + 1 + (quadrant ^ 1)
            twin_links[part] = 4 * twins[parent] + 1 + -quadrant % 4
        return dataclasses.replace(
            self,
            filters=features.mirrored(self.filters[twins]),
            springs=self.springs[twins[1:] - 1],
            laterals=self.laterals[twin_links[1:] - 1],
        )
