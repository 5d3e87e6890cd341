"""The scores of an object and of its parts at every place, as differentiable maps."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import chex
import jax
import numpy as np

from dpmjax._kernels.arrays import Array
from dpmjax._kernels.tiles import Tiles
from dpmjax._runtime.devices import use_kernels
from dpmjax.detection.fixed import plan_whole, source_of, whole_pyramid
from dpmjax.detection.searcher import searcher_for
from dpmjax.detection.settings import settings_for
from dpmjax.features.plan import Levels
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.model_file import ModelLike, as_model
from dpmjax.models.model import Model
from dpmjax.search.exact import exact_maps
from dpmjax.search.stars.exact import star_maps
from dpmjax.search.stars.sites import Sites

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoreMap:
    """One view's scores in one level, for each place of its root.

    Attributes:
        scores: [rows, columns] the object's, with its parts at their best places.
        parts: [filters, rows, columns] the response of the root, and of each part at that place.
        origin: The cell (y, x) of the root's top left corner at row and column 0.
        cell_size: The height of the root's cells in pixels.
        cell_width: Their width, which differs only on a network's features.
    """

    scores: Array
    parts: Array
    origin: tuple[int, int] = dataclasses.field(metadata=_STATIC)
    cell_size: float = dataclasses.field(metadata=_STATIC)
    cell_width: float = dataclasses.field(metadata=_STATIC)


def score_maps(
    model: ModelLike,
    image: Array | Pyramid,
    *,
    levels_per_octave: int | None = None,
    min_size: float | None = None,
    max_size: float | None = None,
) -> list[dict[int, ScoreMap]]:
    """Returns what `exact` scores at every root: for each view, class by class, a map by level.

    It is pure, and differentiable in the weights, the pixels and a pyramid's cells.

    Args:
        model: A model, or a name or path.
        image: [height, width, 3] RGB from 0 to 255; or a pyramid, whose table must be concrete.
        levels_per_octave: As for `detect`. It and the sizes choose the levels of an image.
        min_size: As for `detect`.
        max_size: As for `detect`.
    """
    sizes: Any = {
        "levels_per_octave": levels_per_octave,
        "min_size": min_size,
        "max_size": max_size,
    }
    sources: dict = {}
    pyramids: dict = {}

    def of_class(model: Model) -> list[dict[int, ScoreMap]]:
        searcher = searcher_for(model, settings_for(model, sizes | {"method": "exact"}))
        target, sampling = searcher.target, searcher.sampling
        if isinstance(image, Pyramid):
            image.check_fits(model.channels, model.label)
            pyramid, levels = image, jax.device_get(image.levels)
            roots = target.roots(levels, [levels.number.tolist()] * len(target.geometries))
        else:
            chex.assert_shape(image, (None, None, 3))
            plan, [roots] = plan_whole(image.shape, (target,), sampling)
            if (grid := getattr(plan, "grid", None)) not in sources:
                sources[grid] = source_of(model.features, image, plan)
            if (key := (sampling, plan.levels.number.tobytes())) not in pyramids:
                pyramids[key] = jax.jit(whole_pyramid)(model.features, sources[grid], plan)
            pyramid, levels = pyramids[key], plan.levels
        solve = star_maps if model.family == "star" else exact_maps
        calls = zip(searcher.finder.weights, roots, strict=True)
        return [e for w, own in calls for e in _maps(solve, w, pyramid, own, _slots(levels, own))]

    # The dense kernels have no loop whose length is data, so gradients pass through them.
    with use_kernels("dense"):
        return [view for each in as_model(model).split() for view in of_class(each)]


def _slots(levels: Levels, roots: Tiles | Sites) -> list[dict[int, ScoreMap]]:
    """Returns the maps of one call's views, holding each place's slot instead of its scores."""
    if isinstance(roots, Sites):
        tiles, first, last = roots.roots, roots.first_root, roots.last_root
    else:
        tiles, first, last = (
            roots,
            roots.origin[:, None],
            (roots.origin + roots.extent - 1)[:, None],
        )
    views: list[dict[int, ScoreMap]] = [{} for _ in range(first.shape[1])]
    for entry, view in np.argwhere((last >= first).all(axis=2)).tolist():
        slots = tiles.slots(entry, first[entry, view], last[entry, view])
        cell = float(levels.cell_size[entry]), float(levels.cell_width[entry])
        place = tuple(first[entry, view].tolist()), *cell
        views[view][int(levels.number[entry])] = ScoreMap(slots, slots, *place)
    return views


@partial(jax.jit, static_argnames="solve")
def _maps(
    solve: Callable, weights: Any, pyramid: Pyramid, roots: Any, slots: list[dict[int, ScoreMap]]
) -> list[dict[int, ScoreMap]]:
    def filled(table: jax.Array, own: ScoreMap) -> ScoreMap:
        values = table.T[:, own.scores]
        return dataclasses.replace(own, scores=values[0], parts=values[1:])

    pairs = zip(solve(weights, pyramid, roots), slots, strict=True)
    return [{k: filled(table, own) for k, own in by_level.items()} for table, by_level in pairs]
