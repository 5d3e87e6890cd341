"""Runs the compiled searches of a hierarchy on the pieces of a photo's pyramid."""

import math
from collections.abc import Container
from typing import NamedTuple

import jax
import numpy as np

from dpmjax.compilation import compiled
from dpmjax.detection.layout import level_of_height, levels_between
from dpmjax.features.plan import Plan
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.hierarchy import Component, Geometry, Hierarchy
from dpmjax.scoring.placement import object_boxes, part_boxes
from dpmjax.scoring.tiles import Tiles
from dpmjax.search.cf import search_cf
from dpmjax.search.exact import EXACT_TILE, rescore_exact, search_exact
from dpmjax.search.roots import Hypotheses, plan_roots

_search_cf = compiled(search_cf)
_search_exact = compiled(search_exact)
_rescore_exact = compiled(rescore_exact)


class View(NamedTuple):
    """One component of a model, as it is or mirrored. The weights are on the device."""

    component: Component
    number: int
    mirrored: bool


def views(model: Hierarchy) -> list[View]:
    """Lists everything that a model searches for."""
    return [
        View(jax.device_put(component.mirrored() if mirrored else component), number, mirrored)
        for number, component in enumerate(jax.device_get(model.components))
        for mirrored in (False, True)[: 1 + model.mirror]
    ]


def root_levels(
    geometry: Geometry,
    photo_shape: tuple[int, int],
    per_octave: int,
    min_size: float | None = None,
    max_size: float | None = None,
) -> range:
    """Returns the levels where the root fits the photo and covers the given object heights."""
    needed_cells = np.maximum(np.subtract(geometry.shape, np.multiply(2, geometry.overhang)), 3)
    coarsest = np.min(np.divide(photo_shape, needed_cells - 0.5)) * geometry.shape[0]
    rows = geometry.shape[0]
    last = math.floor(level_of_height(rows, coarsest, per_octave))
    return levels_between(rows, per_octave, min_size or geometry.native_height, max_size, last)


def roots_for(geometry: Geometry, plan: Plan, method: str, numbers: Container[int]) -> Tiles:
    """Tiles the roots for a method, with a capacity that for most photos follows the bucket."""
    side = EXACT_TILE if method == "exact" else geometry.root_block
    # A root's cell has 4^(depth + 1) pixels; coarser octaves and padding about triple the count.
    usual = 3 * plan.bucket // (4 ** (geometry.depth + 1) * side**2)
    return plan_roots(geometry, plan.levels, side, numbers=numbers, min_capacity=usual)


def search(
    component: Component,
    pyramid: Pyramid,
    roots: Tiles,
    method: str,
    stage_thresholds: np.ndarray | None = None,
) -> Hypotheses[np.ndarray]:
    """Runs `exact`, or else the coarse-to-fine search, and brings the result to the host."""
    if method == "exact":
        return _to_host(_search_exact(component, pyramid, roots))
    if stage_thresholds is None:
        stage_thresholds = np.full(component.geometry.depth - 1, -np.inf, np.float32)
    return _to_host(_search_cf(component, pyramid, roots, stage_thresholds))


def rescore(
    component: Component, pyramid: Pyramid, found: Hypotheses[np.ndarray], chosen: np.ndarray
) -> Hypotheses[np.ndarray]:
    """Runs `rescore_exact` and brings the result to the host."""
    return _to_host(_rescore_exact(component, pyramid, found, chosen))


def boxes_of(
    geometry: Geometry, plan: Plan, found: Hypotheses[np.ndarray], slots: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the unclipped boxes [n, 4] of some hypotheses, and their filters' [n, parts, 4]."""
    cell_size = plan.levels.cell_size[found.levels[slots]]
    parts = part_boxes(geometry, cell_size, found.places[slots])
    return np.asarray(object_boxes(geometry, parts)), np.asarray(parts)


def _to_host(found: Hypotheses[jax.Array]) -> Hypotheses[np.ndarray]:
    return jax.tree.map(np.asarray, found)
