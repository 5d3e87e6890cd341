"""Chooses the levels that some models need in a photo, and plans each model's places in them."""

import abc
import dataclasses
import functools
import math
from collections.abc import Container, Iterable, Sequence
from typing import Any

from dpmjax.detection.scan import Split, plan_pieces
from dpmjax.features.plan import CELL_SIZE, Levels, Plan
from dpmjax.models.hierarchy import Geometry
from dpmjax.models.star import StarGeometry


@dataclasses.dataclass(frozen=True)
class Target[Structure: (Geometry, StarGeometry)](abc.ABC):
    """What a model searches, without its weights. Equal targets share their plans.

    Attributes:
        geometries: The structure of each component.
        per_octave: The levels in an octave.
        min_sizes: For each component, the height in pixels of the smallest object sought.
        max_size: The height of the largest.
        steps: If given, only levels whose number modulo `per_octave` is one of these are searched.
    """

    geometries: tuple[Structure, ...]
    per_octave: int
    min_sizes: tuple[float, ...]
    max_size: float | None = None
    steps: frozenset[int] | None = None

    @abc.abstractmethod
    def last_level(self, geometry: Structure, photo_shape: tuple[int, int]) -> int:
        """Returns the number of the coarsest level at which a root is sought."""

    @abc.abstractmethod
    def places(self, levels: Levels, numbers: Sequence[Container[int]], bucket: int) -> Any:
        """Returns where the filters stand, given the level numbers of each component's root.

        There is room for a photo of `bucket` pixels, so that few array shapes occur.
        """

    def root_levels(self, photo_shape: tuple[int, int]) -> list[list[int]]:
        """Returns the level numbers of each component's root."""
        return [
            [
                number
                for number in levels_between(
                    each.shape[0], self.per_octave, least, self.max_size,
                    self.last_level(each, photo_shape),
                )
                if self.steps is None or number % self.per_octave in self.steps
            ]
            for each, least in zip(self.geometries, self.min_sizes, strict=True)
        ]  # fmt: skip

    def with_part_levels(self, numbers: Iterable[Iterable[int]]) -> set[int]:
        """Returns the numbers of all levels that the filters need, given those of each root."""
        roots = (number for each in numbers for number in each)
        return with_finer_levels(roots, self.geometries[0].depth, self.per_octave)


@functools.lru_cache(maxsize=128)
def lay_out(
    shape: tuple[int, int],
    targets: tuple[Target, ...],
    extra_octave: bool,
    split: Split,
    batch: int,
) -> tuple[list[Plan], list[list[Any]]]:
    """Returns the pieces of a photo's pyramid, and the targets' places, indexed [piece][target]."""
    roots = [(target, target.root_levels(shape)) for target in targets]
    levels = set().union(*(target.with_part_levels(numbers) for target, numbers in roots))
    plans = plan_pieces(
        shape, levels, targets[0].per_octave, extra_octave=extra_octave, split=split, batch=batch
    )
    return plans, [
        [target.places(plan.levels, numbers, plan.bucket) for target, numbers in roots]
        for plan in plans
    ]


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
