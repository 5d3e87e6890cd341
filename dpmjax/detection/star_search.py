"""Detection with a mixture of stars."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax.chunks import Array
from dpmjax.compilation import Bundle, compiled
from dpmjax.detection import spares
from dpmjax.detection.boxes import clip_boxes
from dpmjax.detection.detections import Detections
from dpmjax.detection.layout import levels_between, with_finer_levels
from dpmjax.detection.model_search import ModelSearch, Piece, survivors
from dpmjax.detection.settings import Settings
from dpmjax.features.plan import CELL_SIZE, Plan, reference_levels
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.model_file import codebook_of
from dpmjax.models.star import PART_SIDE, Star, StarGeometry
from dpmjax.parallel import OnEachDevice
from dpmjax.scoring import bounds
from dpmjax.scoring.star_boxes import regress_boxes, star_boxes
from dpmjax.search.stars import cascade, dtbb, exact
from dpmjax.search.stars.bank import Bank, Filters, pack_star
from dpmjax.search.stars.records import Found, Memory, Placements, blank_memory
from dpmjax.search.stars.sites import Sites, plan_sites

# One object makes about this many placements in a piece, all but one of which are suppressed.
_PLACEMENTS_PER_OBJECT = 16

_Encoding = tuple[Hashable, Callable[[Pyramid], Any]]


def _program(search: Callable[..., Found]) -> Callable[..., tuple]:
    """Compiles a search with few arguments and results. Each costs microseconds in every call."""

    def run(
        bank: Bank, pyramid: Pyramid, sites: Bundle[Sites], arguments: dict, memory: Memory
    ) -> tuple:
        found = search(
            bank, pyramid, lax.optimization_barrier(sites.opened()), **arguments, memory=memory
        )
        floor = jnp.asarray(found.floor, jnp.float32).view(jnp.int32)
        counts = jnp.array([found.count, found.filtered, found.approximated, floor], jnp.int32)
        return counts, found.placements, found.memory

    run.__name__ = search.__name__
    return compiled(run, donate_argnames="memory")


# For each method: its program, and the maps that it fills.
_PROGRAMS = {
    "exact": (_program(exact.search_star_exact), exact.FULL_MAPS),
    "dtbb": (_program(dtbb.search_dtbb), exact.FULL_MAPS),
    "dtbb-bounds": (_program(dtbb.search_dtbb_bounds), dtbb.BOUND_MAPS),
    "cascade-pca": (_program(cascade.search_cascade_pca), cascade.CASCADE_MAPS),
    "cascade-bounds": (_program(cascade.search_cascade_bounds), cascade.CASCADE_MAPS),
}
_quantise = compiled(bounds.quantise_pyramid)
project_pyramid = compiled(cascade.project_pyramid)


class StarTarget(NamedTuple):
    """What decides where a star's filters stand: see `Target`. `min_sizes` are by component."""

    geometries: tuple[StarGeometry, ...]
    per_octave: int
    min_sizes: tuple[float, ...]
    max_size: float | None

    def levels(self, photo_shape: tuple[int, int]) -> set[int]:
        """See `Target`."""
        numbers = (number for each in self._root_levels(photo_shape) for number in each)
        return with_finer_levels(numbers, 2, self.per_octave)

    def places(self, plan: Plan) -> Bundle[Sites]:
        """See `Target`."""
        height, width = np.asarray(plan.photo_shape).tolist()
        numbers = self._root_levels((height, width))
        return Bundle.of(
            plan_sites(self.geometries, plan.levels, numbers=numbers, pixels=plan.bucket)
        )

    def _root_levels(self, photo_shape: tuple[int, int]) -> list[range]:
        last = reference_levels(photo_shape, self.per_octave).stop - 1
        return [
            levels_between(each.shape[0], self.per_octave, min_size, self.max_size, last)
            for each, min_size in zip(self.geometries, self.min_sizes, strict=True)
        ]


class Harvest(NamedTuple):
    """A piece's `Found` on the host, cut to the placements in use."""

    placements: Placements[np.ndarray]
    filtered: int
    approximated: int
    floor: float


class StarSearch(ModelSearch[Harvest]):
    """See `ModelSearch`."""

    def __init__(self, model: Star, settings: Settings) -> None:
        model.check()
        self._model, self.settings = jax.device_get(model), settings
        min_sizes = tuple(settings.min_size or native for native in model.native_heights)
        self.target = StarTarget(
            model.geometries, settings.levels_per_octave, min_sizes, settings.max_size
        )
        cells = (
            size / each.shape[0] for size, each in zip(min_sizes, model.geometries, strict=True)
        )
        self.extra_octave = model.extra_octave if min(cells) < CELL_SIZE else None
        bank = pack_star(self._model)
        arguments, self._encoding = _prepare(self._model, bank, settings)
        self._weights = OnEachDevice((bank, arguments))

    def visit(self, piece: Piece, places: Bundle[Sites], attempt: int) -> Harvest:
        """See `ModelSearch`."""
        search, maps = _PROGRAMS[self.settings.method]
        bank, shared = self._weights.here()
        pyramid, arguments = piece.pyramid, dict(shared)
        if self._encoding:
            arguments["cells"] = piece.encoded(*self._encoding)
        if "best" in arguments and (top_k := self.settings.top_k):
            best = (1 + _PLACEMENTS_PER_OBJECT * (top_k - 1)) * 8**attempt
            arguments["best"] = np.int32(min(best, 2**30))
        key = maps, pyramid.lanes, bank.anchors.shape, len(bank.block_offsets), places.structure
        memory = spares.take(
            key, lambda: blank_memory(bank, places.opened(), pyramid.lanes, maps, np)
        )
        counts, placements, memory = search(bank, pyramid, places, arguments, memory)
        counts = np.asarray(counts)
        spares.give(key, memory)
        count, filtered, approximated, _ = counts.tolist()
        placements = Placements(*(_first_rows(column, count) for column in placements))
        return Harvest(placements, filtered, approximated, float(counts.view(np.float32)[-1]))

    def finish(
        self, image_shape: tuple[int, ...], plans: list[Plan], found: list[Harvest]
    ) -> tuple[Detections, bool]:
        """See `ModelSearch`."""
        candidates = self.candidates(image_shape, plans, found)
        # Suppression goes best first, so it is right down to where some piece stopped looking.
        floor = max((each.floor for each in found), default=-math.inf)
        candidates = candidates[candidates.scores > floor]
        kept = survivors(candidates.boxes, candidates.scores, "own")[: self.settings.top_k]
        complete = floor <= np.float32(self.settings.threshold) or len(kept) == self.settings.top_k
        return candidates[kept], bool(complete)

    def candidates(
        self, image_shape: tuple[int, ...], plans: list[Plan], found: list[Harvest]
    ) -> Detections:
        """Returns the placements of all pieces in order, with their boxes, before suppression."""
        model, filters = self._model, 1 + len(self._model.geometries[0].anchors)
        columns: list[tuple] = [
            (
                np.zeros(0, "f4"),
                np.zeros(0, int),
                np.zeros((0, filters), "f4"),
                np.zeros((0, filters, 4), "f4"),
            )
        ]
        for plan, (each, *_) in zip(plans, found, strict=True):
            if len(each.scores):
                cell_sizes = plan.levels.cell_size[each.levels]
                boxes = star_boxes(model.geometries, each.components, cell_sizes, each.places)
                columns.append((each.scores, each.components, each.gains.cumsum(axis=1), boxes))
        scores, components, partial_scores, parts = map(np.concatenate, zip(*columns, strict=True))
        boxes = clip_boxes(parts[:, 0], image_shape)
        if self.settings.box_regression and model.regression is not None:
            boxes = clip_boxes(
                regress_boxes(model.regression[components], boxes, parts), image_shape
            )

        cells = PART_SIDE**2
        approximated = cells * sum(each.approximated for each in found)
        by_pca = self.settings.method == "cascade-pca"
        return Detections(
            boxes=np.asarray(boxes),
            scores=scores,
            labels=np.full(len(scores), model.label),
            parts=parts[:, 1:],
            components=components,
            partial_scores=partial_scores,
            work=cells * sum(each.filtered for each in found),
            lookups=0 if by_pca else approximated,
            pca_products=approximated if by_pca else 0,
        )


@compiled
def _lookup_table(codebook: np.ndarray, filters: Array) -> bounds.RoundedTable:
    return bounds.lookup_table(codebook, filters).rounded()


def _first_rows(column: jax.Array, count: int) -> np.ndarray:
    """Brings rows to the host. Most pieces have none, and then nothing need be transferred."""
    if not count:
        return np.zeros((0, *column.shape[1:]), column.dtype)
    return np.asarray(column)[:count].copy()


def _prepare(
    model: Star, bank: Bank, settings: Settings
) -> tuple[dict[str, Any], _Encoding | None]:
    """Returns the arguments of a method that all photos share, and how it encodes a pyramid."""
    method = settings.method
    encoding: _Encoding | None = None
    arguments: dict[str, Any] = {"threshold": np.float32(settings.threshold)}
    if method.startswith("dtbb"):
        arguments["best"] = np.int32(0)
    if method.endswith("bounds"):
        codebook = codebook_of(model)
        arguments["tables"] = Filters(*(_lookup_table(codebook, each) for each in bank.filters))
        arguments["error_probability"] = np.float32(settings.error_probability)
        encoding = codebook.tobytes(), partial(_quantise, codebook)
    if model.cascade and method in model.CALIBRATED_METHODS:
        axes, (full, pca) = np.asarray(model.cascade.axes), model.cascade.at(settings.threshold)
        arguments |= {"order": model.cascade.order, "stages": full}
        if method == "cascade-pca":
            arguments |= {"projected": bank.projected(axes).transformed, "stages": (full, pca)}
            encoding = axes.tobytes(), partial(project_pyramid, axes)
    return arguments, encoding
