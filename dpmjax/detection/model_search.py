"""One model's share of the work of detection. Each family has a subclass."""

import abc
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from dpmjax.compilation import compiled
from dpmjax.detection.boxes import Overlap, suppress_sorted
from dpmjax.detection.detections import Detections
from dpmjax.detection.layout import Target
from dpmjax.detection.settings import Settings
from dpmjax.features.plan import Plan
from dpmjax.features.pyramid import Pyramid

Result = TypeVar("Result")
Encoded = TypeVar("Encoded")

_suppress_sorted = compiled(suppress_sorted, static_argnames="overlap")


class Piece(NamedTuple):
    """A piece of a pyramid, and the encodings of it that models share."""

    pyramid: Pyramid
    encodings: dict[Hashable, Any]

    def encoded(self, key: Hashable, encode: Callable[[Pyramid], Encoded]) -> Encoded:
        """Returns `encode(pyramid)`, computed once for each key."""
        if key not in self.encodings:
            self.encodings[key] = encode(self.pyramid)
        return self.encodings[key]


class ModelSearch(abc.ABC, Generic[Result]):
    """Searches the pieces of a pyramid one by one, then makes detections of all the results.

    Attributes:
        settings: The options as they apply to the model.
        target: What it searches.
        extra_octave: Whether its levels under the 4-pixel octave have 2-pixel cells. None if it
            needs no such level, and so can share a pyramid of either kind.
    """

    settings: Settings
    target: Target
    extra_octave: bool | None

    @abc.abstractmethod
    def visit(self, piece: Piece, places: Any, attempt: int) -> Result:
        """Searches a piece. `attempt` counts how often `finish` has asked for more."""

    @property
    def revisits(self) -> bool:
        """Whether it needs every piece again, once it has seen them all."""
        return False

    def second_visit(self, found: list[Result]) -> Callable[[Pyramid, int], Result]:
        """Returns what to do with each piece then."""
        return lambda _, index: found[index]

    @abc.abstractmethod
    def finish(
        self, image_shape: tuple[int, ...], plans: list[Plan], found: list[Result]
    ) -> tuple[Detections, bool]:
        """Returns the detections, and whether they are complete. If not, visit again."""


def survivors(boxes: np.ndarray, scores: np.ndarray, overlap: Overlap) -> np.ndarray:
    """Returns the indices that suppression keeps, best first."""
    # Ties go by position, so that the result does not depend on how the pyramid was split.
    order = np.lexsort((*boxes.T, -scores))
    if not len(order):
        return order
    slots = 1024
    while slots < len(order):
        slots *= 16
    padded = np.zeros((slots, 4), np.float32)
    padded[: len(order)] = boxes[order]
    return order[np.asarray(_suppress_sorted(padded, len(order), overlap=overlap))[: len(order)]]
