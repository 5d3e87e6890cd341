"""Detection with a hierarchy."""

import dataclasses
import math
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from dpmjax._runtime.compilation import compiled
from dpmjax._runtime.threads import OnEachDevice
from dpmjax.detection.hits import Hits, survivors
from dpmjax.detection.layout import Target, level_of_height
from dpmjax.detection.model_search import ModelSearch, Piece, Wanted, quantisation
from dpmjax.detection.settings import Settings
from dpmjax.features.plan import Levels, Plan
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.model_file import codebook_of
from dpmjax.models.hierarchy import Geometry, Hierarchy
from dpmjax.scoring.bounds import lookup_table
from dpmjax.scoring.extents import object_boxes, part_boxes
from dpmjax.scoring.tiles import Tiles
from dpmjax.search.cf import search_cf
from dpmjax.search.cf_bounds import search_cf_bounds
from dpmjax.search.exact import EXACT_TILE, rescore_exact, search_exact
from dpmjax.search.roots import Hypotheses, plan_roots

_RESCORED_BY_DEFAULT = 100

_search_cf = compiled(search_cf)
_search_cf_bounds = compiled(search_cf_bounds)
_search_exact = compiled(search_exact)
_rescore_exact = compiled(rescore_exact)
_lookup_table = compiled(lookup_table)


@dataclasses.dataclass(frozen=True)
class HierarchyTarget(Target[Geometry]):
    """See `Target`. The roots' tiles suit either `exact` or the coarse-to-fine searches."""

    exact: bool = False

    def last_level(self, geometry: Geometry, photo_shape: tuple[int, int]) -> int:
        """Returns the last level at which the root fits the photo."""
        sides = zip(photo_shape, geometry.shape, geometry.overhang, strict=True)
        cell = min(pixels / (max(cells - 2 * over, 3) - 0.5) for pixels, cells, over in sides)
        coarsest = cell * geometry.shape[0]
        return math.floor(level_of_height(geometry.shape[0], coarsest, self.per_octave))

    def places(self, levels: Levels, numbers: Sequence[Container[int]], bucket: int) -> list[Tiles]:
        """Returns each component's roots."""

        def roots(geometry: Geometry, own: Container[int]) -> Tiles:
            side = EXACT_TILE if self.exact else geometry.root_block
            # A root's cell has 4^(depth + 1) pixels. Coarser octaves and padding triple the count.
            usual = max(3 * bucket // (4 ** (geometry.depth + 1) * side**2), 1)
            return plan_roots(geometry, levels, side, numbers=own, min_capacity=usual)

        return list(map(roots, self.geometries, numbers))


class Searched(NamedTuple):
    """One view's hypotheses in a piece, and how many times a filter's score was looked up."""

    found: Hypotheses[np.ndarray]
    looked_up: int = 0


class HierarchySearch(ModelSearch[Hierarchy, list[Searched]]):
    """See `ModelSearch`. A piece's result has an item for each view."""

    def __init__(self, model: Hierarchy, settings: Settings) -> None:
        method = settings.method
        super().__init__(model, settings, partial(HierarchyTarget, exact=method == "exact"))
        views, depth = self.model.views, model.geometries[0].depth
        self._numbers = model.view_components.tolist()
        self._views = OnEachDevice(views)
        self._no_hits = Hits.none(model.geometries[0].filter_count, depth)
        enlarges = (settings.min_size or math.inf) < max(model.native_heights)
        self.extra_octave = False if enlarges else None
        self._stages = np.full((len(model.components), depth - 1), -np.inf, np.float32)
        if model.cascade and method in ("cf-cascade", "cf-bounds"):
            self._stages = model.cascade.at(self.settings.threshold)
        if method == "cf-bounds":
            codebook = codebook_of(model)
            self._encoding = quantisation(codebook)
            self._tables = OnEachDevice([_lookup_table(codebook, each.filters) for each in views])

    def visit(self, piece: Piece, places: list[Tiles], attempt: int = 0) -> list[Searched]:
        """See `ModelSearch`."""
        return [self._search(piece, view, places[n]) for view, n in enumerate(self._numbers)]

    @property
    def revisits(self) -> bool:
        """See `ModelSearch`."""
        return self.settings.method == "cf-exact"

    def second_visit(
        self, found: list[list[Searched]], batch: int
    ) -> Callable[[Pyramid, int], list[Searched]]:
        """Places exactly the parts of the k best hypotheses in each whole photo."""
        if not self.revisits:
            return super().second_visit(found, batch)
        every = [each for piece in found for each, _ in piece]
        scores: np.ndarray = np.concatenate([each.scores for each in every])
        levels: np.ndarray = np.concatenate([each.levels for each in every])
        most, floors = self.settings.top_k or _RESCORED_BY_DEFAULT, np.zeros(batch)
        for photo in range(batch):
            own: np.ndarray = scores[levels % batch == photo]
            own.sort()
            floors[photo] = own[-most:].min(initial=np.inf)

        def rescore(pyramid: Pyramid, view: int, each: Hypotheses[np.ndarray]) -> Searched:
            floor: np.ndarray = floors[each.levels % batch]
            chosen = (each.scores >= floor) & (each.scores > -np.inf)
            return Searched(self.rescored(pyramid, view, each, chosen))

        return lambda pyramid, index: [
            rescore(pyramid, view, each) for view, (each, _) in enumerate(found[index])
        ]

    def rescored(
        self, pyramid: Pyramid, view: int, found: Hypotheses[np.ndarray], chosen: np.ndarray
    ) -> Hypotheses[np.ndarray]:
        """Is `rescore_exact` for one view."""
        return _to_host(_rescore_exact(self._views.here()[view], pyramid, found, chosen))

    def hits(self, levels: Levels, found: list[Searched]) -> Hits:
        """See `ModelSearch`."""
        least = self.settings.threshold
        return Hits.joined([self._hits(levels, v, e, least) for v, (e, _) in enumerate(found)])

    def survivors(self, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """See `ModelSearch`."""
        return survivors(boxes, scores, "smaller")

    def hits_on(self, pyramid: Pyramid, plan: Plan, wanted: Wanted) -> Hits:
        """Tries the 3 x 3 roots nearest the object's centre in each level."""
        # Each of the few roots is followed: the best of their block may miss the box.
        side, found = 3 if self.settings.method == "exact" else 1, [self._no_hits]
        for view, number in enumerate(self._numbers):
            roots = plan_roots(
                self.model.geometries[number], plan.levels, side,
                numbers=wanted.numbers[number], around=wanted.centre, min_capacity=128,
            )  # fmt: skip
            if roots.count:
                each, _ = self._search(Piece(pyramid, {}), view, roots)
                found.append(self._hits(plan.levels, view, each, -np.inf))
        hits = Hits.joined(found)
        return hits[wanted.fits(hits.boxes)]

    def _search(self, piece: Piece, view: int, roots: Tiles) -> Searched:
        settings, scene = self.settings, (self._views.here()[view], piece.pyramid, roots)
        stages = self._stages[self._numbers[view]]
        if settings.method == "exact":
            return Searched(_to_host(_search_exact(*scene)))
        if settings.method != "cf-bounds":
            return Searched(_to_host(_search_cf(*scene, stages)))
        found, looked_up = _search_cf_bounds(
            *scene, self._tables.here()[view], piece.encoded(self._encoding),
            float(settings.error_probability), float(settings.threshold), stages,
        )  # fmt: skip
        return Searched(_to_host(found), int(looked_up))

    def _hits(self, table: Levels, view: int, found: Hypotheses[np.ndarray], least: float) -> Hits:
        if not len(slots := np.flatnonzero(found.scores > least)):
            return self._no_hits
        geometry = self.model.geometries[self._numbers[view]]
        levels, places = found.levels[slots], found.places[slots]
        filters = np.asarray(part_boxes(geometry, table.cell_size[levels], places))
        views, boxes = np.full(len(slots), view), np.asarray(object_boxes(geometry, filters))
        partial_scores = found.partial_scores[slots]
        return Hits(found.scores[slots], views, levels, places, partial_scores, boxes, filters)

    def _work(self, found: list[list[Searched]]) -> dict[str, int]:
        cells = [math.prod(self.model.geometries[number].shape) for number in self._numbers]
        sized = [pair for piece in found for pair in zip(cells, piece, strict=True)]
        return {
            "work": sum(size * int(each.found.evaluations) for size, each in sized),
            "lookups": sum(size * each.looked_up for size, each in sized),
        }


def _to_host(found: Hypotheses[jax.Array]) -> Hypotheses[np.ndarray]:
    return jax.tree.map(np.asarray, found)
