"""One model's share of the work of detection and of training. Each family has a subclass."""

import abc
import dataclasses
import math
from collections.abc import Callable, Container, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from dpmjax._runtime.compilation import compiled
from dpmjax.detection.boxes import clip_boxes
from dpmjax.detection.detections import Detections
from dpmjax.detection.hits import Hits
from dpmjax.detection.layout import Target, lay_out
from dpmjax.detection.scan import Split
from dpmjax.detection.settings import Settings
from dpmjax.detection.voting import lowest_voter, voted_boxes
from dpmjax.features.plan import Levels, Plan
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.families import Model
from dpmjax.scoring.bounds import quantise_pyramid
from dpmjax.scoring.extents import regress_boxes

Encoding = tuple[Hashable, Callable[[Pyramid], Any]]

_quantise = compiled(quantise_pyramid)


class Piece(NamedTuple):
    """A piece of the pyramid of `batch` photos, and the encodings of it that models share."""

    pyramid: Pyramid
    encodings: dict[Hashable, Any]
    batch: int = 1

    def encoded(self, encoding: Encoding) -> Any:
        """Given a key and a function of the pyramid, returns its value, computed once for a key."""
        key, encode = encoding
        if key not in self.encodings:
            self.encodings[key] = encode(self.pyramid)
        return self.encodings[key]


def quantisation(codebook: np.ndarray) -> Encoding:
    """Returns the encoding of cells as codewords."""
    return codebook.tobytes(), partial(_quantise, codebook)


class Wanted(NamedTuple):
    """The roots that may explain one labelled object.

    Attributes:
        numbers: The level numbers for each component.
        centre: The object's middle (y, x) in pixels.
        fits: Tells which of some boxes [n, 4] overlap it enough.
    """

    numbers: Sequence[Container[int]]
    centre: tuple[float, float]
    fits: Callable[[np.ndarray], np.ndarray]


class ModelSearch[Family: Model, Result](abc.ABC):
    """Searches the pieces of a pyramid one by one, then makes detections of all the results.

    Attributes:
        model: The model, on the host.
        settings: The options as they apply to it, with a threshold low enough for all voters.
        target: What it searches.
        extra_octave: Whether its levels under the 4-pixel octave have 2-pixel cells. None if it
            needs no such level, and so can share a pyramid of either kind.
    """

    extra_octave: bool | None
    _no_hits: Hits

    def __init__(self, model: Family, settings: Settings, target: Callable[..., Target]) -> None:
        self.model: Family = jax.device_get(model)
        self._threshold = settings.threshold
        self._voting = model.voting if settings.box_regression else 0
        least = float(lowest_voter(settings.threshold, self._voting))
        self.settings = dataclasses.replace(settings, threshold=least)
        min_sizes = tuple(settings.min_size or native for native in model.native_heights)
        self.target = target(
            model.geometries, settings.levels_per_octave, min_sizes, settings.max_size
        )

    def lay_out(
        self, shape: tuple[int, ...], steps: frozenset[int] | None = None
    ) -> tuple[list[Plan], list[Any]]:
        """Returns the pieces that this search alone needs in a photo, and its places in each."""
        target = dataclasses.replace(self.target, steps=steps)
        split: Split = "chains" if steps else "packed"
        plans, places = lay_out((shape[0], shape[1]), (target,), bool(self.extra_octave), split, 1)
        return plans, [own for [own] in places]

    @abc.abstractmethod
    def visit(self, piece: Piece, places: Any, attempt: int = 0) -> Result:
        """Searches a piece. `attempt` counts how often `finish` has asked for more."""

    def bytes_held(self, places: Any) -> int:
        """Returns the size of the maps that a visit fills."""
        return 0

    @property
    def revisits(self) -> bool:
        """Whether it needs every piece again, once it has seen them all."""
        return False

    def second_visit(self, found: list[Result], batch: int) -> Callable[[Pyramid, int], Result]:
        """Returns what to do with each piece then."""
        return lambda _, index: found[index]

    @abc.abstractmethod
    def hits(self, levels: Levels, found: Result) -> Hits:
        """Returns the placements of one piece that beat the threshold."""

    @abc.abstractmethod
    def hits_on(self, pyramid: Pyramid, plan: Plan, wanted: Wanted) -> Hits:
        """Returns the placements that fit one object, whatever their scores."""

    @abc.abstractmethod
    def survivors(self, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Returns the indices that the family's suppression keeps, best first."""

    @abc.abstractmethod
    def _work(self, found: list[Result]) -> dict[str, int]:
        """Returns the counts of `Detections`."""

    def _floor(self, found: list[Result]) -> float:
        """Returns a score above which nothing is missing."""
        return -math.inf

    def refined_boxes(self, hits: Hits, image_shape: tuple[int, ...]) -> np.ndarray:
        """Returns the boxes [n, 4] that suppression compares: regressed and clipped."""
        boxes, regression = clip_boxes(hits.boxes, image_shape), self.model.regression
        if self.settings.box_regression and regression is not None:
            moved = regress_boxes(regression[hits.views], boxes, hits.filters)
            boxes = clip_boxes(moved, image_shape)
        return np.asarray(boxes)

    def finish(
        self, image_shape: tuple[int, ...], tables: list[Levels], found: list[Result], batch: int
    ) -> tuple[list[Detections], bool]:
        """Returns each photo's detections, and whether all are complete. If not, visit again."""
        hits = Hits.joined([self._no_hits, *map(self.hits, tables, found)])
        floor, work = self._floor(found), {n: v // batch for n, v in self._work(found).items()}
        stopped = floor > np.float32(self.settings.threshold)
        by_photo = [hits[hits.levels % batch == i] for i in range(batch)] if batch > 1 else [hits]
        detections = [
            self._detections(each, image_shape, floor if stopped else None, work)
            for each in by_photo
        ]
        return detections, not stopped or all(len(e) == self.settings.top_k for e in detections)

    def _detections(
        self, hits: Hits, image_shape: tuple[int, ...], floor: float | None, work: dict[str, Any]
    ) -> Detections:
        boxes, reported = self.refined_boxes(hits, image_shape), hits.scores > self._threshold
        # Suppression goes best first, so it is right down to where some piece stopped looking.
        if floor is not None:
            reported &= lowest_voter(hits.scores, self._voting) > floor
        rows = np.flatnonzero(reported)
        kept = rows[self.survivors(boxes[rows], hits.scores[rows])[: self.settings.top_k]]
        boxes = voted_boxes(boxes, hits.scores, kept, self._voting) if self._voting else boxes[kept]
        hits = hits[kept]
        return Detections(
            boxes=boxes,
            scores=hits.scores,
            labels=np.full(len(hits), self.model.label),
            parts=hits.filters[:, 1:],
            components=self.model.view_components[hits.views],
            partial_scores=hits.partial_scores,
            probabilities=probabilities(self.model, hits.scores),
            **work,
        )


def probabilities(model: Model, scores: np.ndarray) -> np.ndarray:
    """Returns the chance [n] that each detection is right, or NaN if the model cannot tell."""
    if model.logistic is None:
        return np.full_like(scores, np.nan)
    slope, offset = np.asarray(model.logistic)
    return np.exp(-np.logaddexp(0, -(slope * scores + offset)))
