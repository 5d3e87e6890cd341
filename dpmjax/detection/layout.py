"""Chooses the levels that some classes need in a photo, and plans their roots in them."""

import dataclasses
import math
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dpmjax.errors import InputError
from dpmjax.features.base import Features
from dpmjax.features.networks.network import MOST_MAP_CELLS, Network, map_grid
from dpmjax.features.plan import (
    CELL_SIZE,
    Crop,
    Levels,
    Plan,
    Scales,
    Shape,
    check_size,
    plan_pyramid,
)
from dpmjax.features.pooled import FINEST_ROOT_CELL, ROW, PooledPlan, divisions, plan_pooled
from dpmjax.models.model import AnyGeometry
from dpmjax.search.methods import Method
from dpmjax.search.roots import Region


@dataclasses.dataclass(frozen=True)
class Target:
    """What a class searches, without its weights. Equal targets share their plans.

    Attributes:
        method: The way to search.
        geometries: The structure of each view.
        per_octave: The levels in an octave.
        min_sizes: For each view, the height in pixels of the smallest object sought.
        max_size: The height of the largest.
        context: How many of its cells beyond a root can change what is found there.
        steps: If given, only levels whose number modulo `per_octave` is one of these are searched.
    """

    method: Method
    geometries: tuple[AnyGeometry, ...]
    per_octave: int
    min_sizes: tuple[float, ...]
    max_size: float | None
    context: float
    steps: frozenset[int] | None = None

    def root_levels(self, photo_shape: Shape) -> list[list[int]]:
        """Returns the level numbers of each view's root."""

        def of_view(geometry: AnyGeometry, least: float) -> list[int]:
            last = geometry.last_level(photo_shape, Scales(self.per_octave))
            numbers = levels_between(geometry.shape[0], self.per_octave, least, self.max_size, last)
            return [k for k in numbers if self.steps is None or k % self.per_octave in self.steps]

        return list(map(of_view, self.geometries, self.min_sizes))

    def with_part_levels(self, numbers: Iterable[Iterable[int]]) -> set[int]:
        """Returns the numbers of all levels that the filters need, given those of each root."""
        roots = (number for each in numbers for number in each)
        return with_finer_levels(roots, self.geometries[0].depth, self.per_octave)

    def roots(
        self,
        levels: Levels,
        numbers: Sequence[Container[int]],
        pixels: int = 0,
        within: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> list[Any]:
        """Plans the roots of each call of the search.

        Args:
            levels: The table of levels.
            numbers: Those of each view's root.
            pixels: Leaves room for a photo of this size, so that few array shapes occur.
            within: If given, the first place [2] in the whole level, and the one past the last.
        """
        regions = [Region.of(levels, own) for own in numbers]
        if within:
            regions = [each.within(*(end - levels.origin for end in within)) for each in regions]
        return self.method.plan(self.geometries, levels, regions, pixels)


@dataclasses.dataclass(frozen=True)
class PooledTarget(Target):
    """The same for pooled levels. Its `min_sizes` are 0 unless a size was asked for.

    Attributes:
        aspects: The least and the most width over height of the objects sought.
        map_cells: The usual size of the feature map.
    """

    aspects: tuple[float, float] = (1, 1)
    map_cells: int = 0

    def grid(self, photo_shape: Shape) -> Shape:
        """Returns that of the feature map, which doubles until it shows the smallest object."""
        cells, inner = self.map_cells, min(each.box_shape[0] for each in self.geometries)
        while least := min(self.min_sizes):
            if inner * FINEST_ROOT_CELL * photo_shape[0] / map_grid(photo_shape, cells)[0] <= least:
                break
            if (cells := 2 * cells) > MOST_MAP_CELLS:
                raise InputError(
                    f"objects of {least:g} pixels are too small a share of {photo_shape[1]}x"
                    f"{photo_shape[0]} for a network: give a larger min_size, or cut the photo up"
                )
        return map_grid(photo_shape, cells)

    def root_levels(self, photo_shape: Shape) -> list[list[int]]:
        """See `Target`."""
        grid, step = self.grid(photo_shape), 2 ** (1 / self.per_octave)

        def of_view(geometry: AnyGeometry, least: float) -> list[int]:
            inner = geometry.box_shape
            rows, columns = (
                np.array(divisions(self.per_octave, cells, side / FINEST_ROOT_CELL), int)
                for cells, side in zip(inner, grid, strict=True)
            )
            heights = (photo_shape[0] * inner[0] / rows)[:, None]
            aspects = photo_shape[1] * inner[1] / columns / heights
            wanted = (least < heights * step) & (heights < (self.max_size or math.inf) * step)
            wanted = wanted & (self.aspects[0] <= aspects) & (aspects <= self.aspects[1])
            return list((ROW * rows[:, None] + columns)[wanted].tolist())

        return list(map(of_view, self.geometries, self.min_sizes))

    def with_part_levels(self, numbers: Iterable[Iterable[int]]) -> set[int]:
        """See `Target`."""
        depths = range(self.geometries[0].depth)
        return {number << depth for each in numbers for number in each for depth in depths}


class Sampling(NamedTuple):
    """All that a pyramid's plan depends on: its scales, and its features but for their weights."""

    scales: Scales
    structure: Any

    @staticmethod
    def of(scales: Scales, features: Features) -> "Sampling":
        """Returns a value that can be a key."""
        return Sampling(scales, jax.tree.structure(features))

    @property
    def features(self) -> Features:
        """The features, with no weights."""
        return self.structure.unflatten([None] * self.structure.num_leaves)

    @property
    def pooled(self) -> bool:
        """Whether the levels are pooled from a network's feature map."""
        return isinstance(self.features, Network)

    def plan_pooled(self, photo_shape: Shape, targets: Sequence[Any]) -> PooledPlan:
        """Plans all the pooled levels that some targets need."""
        check_size(photo_shape)
        grid = max(each.grid(photo_shape) for each in targets)
        numbers = needed_levels(photo_shape, targets) or {2 * ROW + 2}
        return plan_pooled(photo_shape, grid, numbers, self.scales.per_octave)

    def plan(self, photo_shape: Shape, numbers: Iterable[int], crop: Crop | None = None) -> Plan:
        """Is `plan_pyramid`."""
        return plan_pyramid(photo_shape, sorted(numbers), self.scales, self.features, crop)

    def image_shape(self, photo_shape: Shape, number: int) -> Shape:
        """Returns the height and width of the largest image that a level is made through."""
        halvings, step, _ = self.scales.source(number)
        return self.scales.image_shape(photo_shape, min(halvings, 0), step)

    def finest_shape(self, photo_shape: Shape, targets: Sequence[Target]) -> Shape:
        """Is `image_shape` for the finest level that some targets need."""
        return self.image_shape(photo_shape, min(needed_levels(photo_shape, targets), default=0))


def needed_levels(shape: Shape, targets: Sequence[Target]) -> set[int]:
    """Returns the numbers of all levels that some targets need in a photo."""
    return set().union(*(each.with_part_levels(each.root_levels(shape)) for each in targets))


def level_of_height(rows: int, height: float, per_octave: int) -> float:
    """Returns the fractional level number at which `rows` of cells are `height` pixels high."""
    return round(per_octave * math.log2(height / (CELL_SIZE * rows)), 6)


def levels_between(
    rows: int, per_octave: int, min_size: float, max_size: float | None, last: int
) -> range:
    """Returns the levels up to `last` at which a root of `rows` covers the given heights."""
    if max_size is not None and max_size < math.inf:
        last = min(last, math.ceil(level_of_height(rows, max_size, per_octave)))
    return range(math.floor(level_of_height(rows, min_size, per_octave)), last + 1)


def with_finer_levels(numbers: Iterable[int], depths: int, per_octave: int) -> set[int]:
    """Adds to the numbers of root levels those of the parts, for `depths` resolutions in all."""
    return {number - depth * per_octave for number in numbers for depth in range(depths)}
