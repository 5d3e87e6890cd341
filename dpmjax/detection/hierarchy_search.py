"""Detection with a hierarchy."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dpmjax.detection import programs
from dpmjax.detection.boxes import clip_boxes
from dpmjax.detection.detections import Detections
from dpmjax.detection.layout import lay_out, with_finer_levels
from dpmjax.detection.model_search import ModelSearch, Piece, survivors
from dpmjax.detection.settings import Settings
from dpmjax.features.plan import Plan
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.hierarchy import Geometry, Hierarchy
from dpmjax.scoring.tiles import Tiles
from dpmjax.search.roots import Hypotheses

_RESCORED_BY_DEFAULT = 100

ByView = list[Hypotheses[np.ndarray]]


class HierarchyTarget(NamedTuple):
    """What decides where a hierarchy's roots stand: see `Target`.

    With `steps`, only levels whose number modulo `per_octave` is one of them are searched.
    """

    geometries: tuple[Geometry, ...]
    method: str
    per_octave: int
    min_size: float | None
    max_size: float | None = None
    steps: frozenset[int] | None = None

    def levels(self, photo_shape: tuple[int, int]) -> set[int]:
        """See `Target`."""
        numbers = (k for each in self.geometries for k in self._root_levels(each, photo_shape))
        return with_finer_levels(numbers, self.geometries[0].depth, self.per_octave)

    def places(self, plan: Plan) -> list[Tiles]:
        """Returns each component's roots."""
        height, width = np.asarray(plan.photo_shape).tolist()
        return [
            programs.roots_for(each, plan, self.method, self._root_levels(each, (height, width)))
            for each in self.geometries
        ]

    def _root_levels(self, geometry: Geometry, photo_shape: tuple[int, int]) -> list[int]:
        sizes = self.min_size, self.max_size
        numbers = programs.root_levels(geometry, photo_shape, self.per_octave, *sizes)
        return [k for k in numbers if self.steps is None or k % self.per_octave in self.steps]


def lay_out_roots(
    model: Hierarchy, shape: tuple[int, ...], method: str, steps: frozenset[int] | None = None
) -> tuple[list[Plan], list[list[Tiles]]]:
    """Returns the pieces that a model needs by default, and its roots, by [piece][component]."""
    sizes = model.levels_per_octave, model.min_size, None
    target = HierarchyTarget(model.geometries, method, *sizes, steps)
    plans, places = lay_out((shape[0], shape[1]), (target,), False, "chains" if steps else "packed")
    return plans, [roots for [roots] in places]


class HierarchySearch(ModelSearch[ByView]):
    """See `ModelSearch`. A piece's result holds the hypotheses of each view."""

    def __init__(self, model: Hierarchy, settings: Settings) -> None:
        self._model, self.settings = model, settings
        self._views = programs.views(model)
        sizes = settings.levels_per_octave, settings.min_size, settings.max_size
        self.target = HierarchyTarget(model.geometries, settings.method, *sizes)
        enlarges = (settings.min_size or math.inf) < max(model.native_heights)
        self.extra_octave = False if enlarges else None
        pruning = model.cascade if settings.method == "cf-cascade" else None
        self._stages = pruning.at(settings.threshold) if pruning else [None] * len(model.components)

    def visit(self, piece: Piece, places: list[Tiles], attempt: int) -> ByView:
        """See `ModelSearch`."""
        method = self.settings.method
        return [
            programs.search(component, piece.pyramid, places[number], method, self._stages[number])
            for component, number, _ in self._views
        ]

    @property
    def revisits(self) -> bool:
        """See `ModelSearch`."""
        return self.settings.method == "cf-exact"

    def second_visit(self, found: list[ByView]) -> Callable[[Pyramid, int], ByView]:
        """Places exactly the parts of the k best hypotheses in the whole photo."""
        if not self.revisits:
            return super().second_visit(found)
        scores = np.sort(np.concatenate([each.scores for piece in found for each in piece]))
        floor = scores[-min(self.settings.top_k or _RESCORED_BY_DEFAULT, len(scores))]
        return lambda pyramid, index: [
            programs.rescore(
                view.component, pyramid, each, (each.scores >= floor) & (each.scores > -np.inf)
            )
            for view, each in zip(self._views, found[index], strict=True)
        ]

    def finish(
        self, image_shape: tuple[int, ...], plans: list[Plan], found: list[ByView]
    ) -> tuple[Detections, bool]:
        """Turns hypotheses above the threshold into clipped, suppressed detections."""
        geometry = self._model.geometries[0]
        shapes = [(4,), (), (geometry.parts - 1, 4), (geometry.depth,)]
        columns = [(*(np.zeros((0, *shape), np.float32) for shape in shapes), np.zeros(0, int))]
        work = 0
        for plan, piece in zip(plans, found, strict=True):
            for (component, number, _), each in zip(self._views, piece, strict=True):
                work += int(each.evaluations) * math.prod(component.geometry.shape)
                slots = np.flatnonzero(each.scores > self.settings.threshold)
                if len(slots):
                    boxes, parts = programs.boxes_of(component.geometry, plan, each, slots)
                    scores, partial = each.scores[slots], each.partial_scores[slots]
                    columns.append(
                        (boxes, scores, parts[:, 1:], partial, np.full(len(slots), number))
                    )
        boxes, scores, parts, partial, numbers = map(np.concatenate, zip(*columns, strict=True))
        boxes = np.asarray(clip_boxes(boxes, image_shape))
        labels = np.full(len(scores), self._model.label)
        candidates = Detections(boxes, scores, labels, parts, numbers, partial, work)
        return candidates[survivors(boxes, scores, "smaller")[: self.settings.top_k]], True
