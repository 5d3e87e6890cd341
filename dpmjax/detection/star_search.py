"""Detection with a mixture of stars."""

import dataclasses
import math
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax._runtime.compilation import Bundle, compiled
from dpmjax._runtime.threads import OnEachDevice
from dpmjax.chunks import Array
from dpmjax.detection import spares
from dpmjax.detection.hits import Hits, survivors
from dpmjax.detection.layout import Target
from dpmjax.detection.model_search import Encoding, ModelSearch, Piece, Wanted, quantisation
from dpmjax.detection.settings import Settings
from dpmjax.features.hog import CHANNEL_MAXIMA
from dpmjax.features.plan import CELL_SIZE, Levels, Plan, reference_levels
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.model_file import codebook_of
from dpmjax.models.star import PART_SIDE, Star, StarGeometry
from dpmjax.scoring import bounds
from dpmjax.scoring.extents import star_boxes
from dpmjax.search.stars import cascade, dtbb, exact
from dpmjax.search.stars.bank import Bank, Filters, pack_star
from dpmjax.search.stars.records import Found, Memory, Placements, blank_memory, map_bytes
from dpmjax.search.stars.rescore import rescore_star
from dpmjax.search.stars.sites import Sites, plan_sites

# One object makes about this many placements in a piece, all but one of which are suppressed.
_PLACEMENTS_PER_OBJECT = 16
_RESCORED_AT_ONCE = 512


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
project_pyramid = compiled(cascade.project_pyramid)


@dataclasses.dataclass(frozen=True)
class StarTarget(Target[StarGeometry]):
    """See `Target`."""

    def last_level(self, geometry: StarGeometry, photo_shape: tuple[int, int]) -> int:
        """Returns the last level of voc-release5's pyramid."""
        return reference_levels(photo_shape, self.per_octave).stop - 1

    def places(
        self, levels: Levels, numbers: Sequence[Container[int]], bucket: int
    ) -> Bundle[Sites]:
        """See `Target`."""
        return Bundle.of(plan_sites(self.geometries, levels, numbers=numbers, pixels=bucket))


class Harvest(NamedTuple):
    """A piece's `Found` on the host, cut to the placements in use."""

    placements: Placements[np.ndarray]
    filtered: int
    approximated: int
    floor: float


class StarSearch(ModelSearch[Star, Harvest]):
    """See `ModelSearch`."""

    def __init__(self, model: Star, settings: Settings) -> None:
        model.check()
        super().__init__(model, settings, StarTarget)
        filters = model.geometries[0].filter_count
        self._no_hits = Hits.none(filters, filters)
        sizes = zip(self.target.min_sizes, model.geometries, strict=True)
        finest_cell = min(size / each.shape[0] for size, each in sizes)
        self.extra_octave = model.extra_octave if finest_cell < CELL_SIZE else None
        self.bank = pack_star(self.model, settings.cell_range or CHANNEL_MAXIMA)
        arguments, self._encoding = _prepare(self.model, self.bank, self.settings)
        self._weights = OnEachDevice((self.bank, arguments))

    def visit(self, piece: Piece, places: Bundle[Sites], attempt: int = 0) -> Harvest:
        """See `ModelSearch`."""
        search, maps = _PROGRAMS[self.settings.method]
        bank, shared = self._weights.here()
        pyramid, arguments = piece.pyramid, dict(shared)
        if self._encoding:
            arguments["cells"] = piece.encoded(self._encoding)
        if "best" in arguments and (top_k := self.settings.top_k):
            best = (1 + _PLACEMENTS_PER_OBJECT * (top_k - 1)) * 8**attempt * piece.batch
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

    def bytes_held(self, places: Bundle[Sites]) -> int:
        """See `ModelSearch`."""
        return map_bytes(self.bank, places.opened(), _PROGRAMS[self.settings.method][1])

    def hits(self, levels: Levels, found: Harvest) -> Hits:
        """See `ModelSearch`."""
        return self._hits(levels, found.placements)

    def survivors(self, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """See `ModelSearch`."""
        return survivors(boxes, scores, "own", self.model.covered)

    def hits_on(self, pyramid: Pyramid, plan: Plan, wanted: Wanted) -> Hits:
        """Tries every root that fits, which for an object cut by the border may reach past it."""
        places = self.target.places(plan.levels, wanted.numbers, plan.bucket)
        sites, roots = places.opened(), [np.zeros((0, 4), np.int32)]
        for level, view in np.argwhere((sites.last_root >= sites.first_root).all(axis=2)):
            first = sites.first_root[view]
            corners = np.indices(sites.last_root[level, view] + 1 - first).reshape(2, -1).T + first
            ends = corners + self.model.geometries[view].shape
            boxes = (
                np.column_stack([corners[:, ::-1], ends[:, ::-1]]) * plan.levels.cell_size[level]
            )
            corners = corners[wanted.fits(boxes)]
            roots.append(np.column_stack([np.tile([view, level], (len(corners), 1)), corners]))
        table = np.concatenate(roots, dtype=np.int32)
        views, levels, corners = table[:, 0], table[:, 1], table[:, 2:]
        placed = rescored(self._weights.here()[0], pyramid, places, views, levels, corners)
        hits = self._hits(plan.levels, placed)
        return hits[hits.scores > -np.inf]

    def _hits(self, table: Levels, found: Placements[np.ndarray]) -> Hits:
        scores, views, levels, places, gains = found
        if not len(scores):
            return self._no_hits
        cell_sizes = table.cell_size[levels]
        filters = np.asarray(star_boxes(self.model.geometries, views, cell_sizes, places))
        return Hits(scores, views, levels, places, gains.cumsum(axis=1), filters[:, 0], filters)

    def _work(self, found: list[Harvest]) -> dict[str, int]:
        cheap = "pca_products" if self.settings.method == "cascade-pca" else "lookups"
        return {
            "work": PART_SIDE**2 * sum(each.filtered for each in found),
            cheap: PART_SIDE**2 * sum(each.approximated for each in found),
        }

    def _floor(self, found: list[Harvest]) -> float:
        return max((each.floor for each in found), default=-math.inf)


def rescored(
    bank: Bank,
    pyramid: Pyramid,
    sites: Bundle[Sites],
    components: np.ndarray,
    levels: np.ndarray,
    corners: np.ndarray,
) -> Placements[np.ndarray]:
    """Is `rescore_star` for any number of roots, with one compiled program."""
    count, filters = len(components), 1 + bank.parts
    scores, gains = np.zeros(count, np.float32), np.zeros((count, filters), np.float32)
    roots = Placements(scores, components, levels, corners[:, None].repeat(filters, axis=1), gains)
    for first in range(0, count, _RESCORED_AT_ONCE):
        rows = np.arange(first, first + _RESCORED_AT_ONCE).clip(max=count - 1)
        used = min(count - first, _RESCORED_AT_ONCE)
        placed = _rescore(bank, pyramid, sites, Placements(*(each[rows] for each in roots)), used)
        for name in ("scores", "places", "gains"):
            getattr(roots, name)[first : first + used] = np.asarray(getattr(placed, name))[:used]
    return roots


@compiled
def _rescore(
    bank: Bank, pyramid: Pyramid, sites: Bundle[Sites], roots: Placements, count: int
) -> Placements[jax.Array]:
    return rescore_star(bank, pyramid, lax.optimization_barrier(sites.opened()), roots, count)


@compiled
def _lookup_table(codebook: np.ndarray, filters: Array) -> bounds.RoundedTable:
    return bounds.lookup_table(codebook, filters).rounded()


def _first_rows(column: jax.Array, count: int) -> np.ndarray:
    """Brings rows to the host. Most pieces have none, and then nothing need be transferred."""
    if not count:
        return np.zeros((0, *column.shape[1:]), column.dtype)
    return np.asarray(column)[:count].copy()


def _prepare(model: Star, bank: Bank, settings: Settings) -> tuple[dict[str, Any], Encoding | None]:
    """Returns the arguments of a method that all photos share, and how it encodes a pyramid."""
    method = settings.method
    encoding: Encoding | None = None
    arguments: dict[str, Any] = {"threshold": np.float32(settings.threshold)}
    if method.startswith("dtbb"):
        arguments["best"] = np.int32(0)
    if method.endswith("bounds"):
        codebook = codebook_of(model)
        arguments["tables"] = Filters(*(_lookup_table(codebook, each) for each in bank.filters))
        arguments["error_probability"] = np.float32(settings.error_probability)
        encoding = quantisation(codebook)
    if model.cascade and method in model.CALIBRATED_METHODS:
        axes, (full, pca) = np.asarray(model.cascade.axes), model.cascade.at(settings.threshold)
        arguments |= {"order": model.cascade.order, "stages": full}
        if method == "cascade-pca":
            arguments |= {"projected": bank.projected(axes).transformed, "stages": (full, pca)}
            encoding = axes.tobytes(), partial(project_pyramid, axes)
    return arguments, encoding
