"""Chooses the levels that some models need in a photo, and plans each model's places in them."""

import functools
import math
from collections.abc import Hashable, Iterable
from typing import Any, Protocol

from dpmjax.detection.scan import Split, plan_pieces
from dpmjax.features.plan import CELL_SIZE, Plan


class Target(Hashable, Protocol):
    """What a model searches, without its weights. Equal targets share their plans."""

    @property
    def per_octave(self) -> int:
        """The levels in an octave."""

    def levels(self, photo_shape: tuple[int, int]) -> set[int]:
        """Returns the numbers of all the levels that its filters need."""

    def places(self, plan: Plan) -> Any:
        """Returns where its filters stand in one piece of the pyramid."""


@functools.lru_cache(maxsize=128)
def lay_out(
    photo_shape: tuple[int, int],
    targets: tuple[Target, ...],
    extra_octave: bool = False,
    split: Split = "packed",
) -> tuple[list[Plan], list[list[Any]]]:
    """Returns the pieces of a photo's pyramid, and the targets' places, indexed [piece][target]."""
    levels = set().union(*(target.levels(photo_shape) for target in targets))
    plans = plan_pieces(
        photo_shape, levels, targets[0].per_octave, extra_octave=extra_octave, split=split
    )
    return plans, [[target.places(plan) for target in targets] for plan in plans]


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
