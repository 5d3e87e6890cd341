"""Learns the order of a star's parts and the thresholds of its cascades from photos."""

import dataclasses
import itertools
from functools import partial
from typing import Any

import jax
import numpy as np

from dpmjax._runtime.compilation import compiled
from dpmjax._runtime.packing import packable
from dpmjax.detection.scan import scan
from dpmjax.detection.searcher import Searcher
from dpmjax.detection.settings import settings_for
from dpmjax.errors import InputError
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.learning.codebook import principal_axes, sample_cells
from dpmjax.learning.near import rescored
from dpmjax.learning.survey import in_photos
from dpmjax.learning.thresholds import stage_thresholds
from dpmjax.models.cascades import Stages, StarCascade
from dpmjax.models.model import Model
from dpmjax.models.star import StarComponent
from dpmjax.scoring.filters import project_pyramid
from dpmjax.search.placements import Placements

# There are 17 tests in a pass, so each must keep nearly everything.
_MIN_DETECTIONS = 250
_FEWEST_DETECTIONS = 10
_PRUNED_SHARE = 0.002
_TRUSTED_RISE = 0.8
_project = compiled(project_pyramid)
packable(Placements)


def learn_star_cascade(model: Model, data: Dataset, finals: np.ndarray) -> StarCascade:
    """Orders the parts, and sets each test to what nearly all above each of the `finals` pass."""
    axes = principal_axes(sample_cells(data, model.features), model.features.outside)
    recorded, twins = _record(model, data, axes, finals[0]), _twins(model)
    orders, stages = [], []
    for component, twin in zip(model.components, twins, strict=True):
        rows = np.flatnonzero(twins[recorded[0].views] == twin)
        rows = rows[np.argsort(-recorded[0].scores[rows], kind="stable")]
        full, pca = (each[rows] for each in recorded)
        order = _part_order(np.diff(full.partial_scores[:_MIN_DETECTIONS]))
        both = [_stages(model, each, order) for each in (full, pca)]
        lowest = partial(
            stage_thresholds,
            full.scores,
            finals=finals,
            least=_MIN_DETECTIONS,
            fewest=_FEWEST_DETECTIONS,
            share=_PRUNED_SHARE,
        )
        orders.append(order)
        stages.append([jax.tree.map(lowest, each, _slopes(component, order)) for each in both])
    by_component = jax.tree.map(lambda *each: np.stack(each, axis=1), *stages)
    # The last test of the full filters is the detection threshold itself.
    by_component[0].scores[..., -1] = finals[:, None]
    return StarCascade(finals, np.array(orders, np.int32), axes, *by_component)


def _record(model: Model, data: Dataset, axes: np.ndarray, lowest: float) -> list[Placements]:
    """Returns all that `exact` detects above `lowest`: as it is, and rescored in the PCA."""
    settings = settings_for(model, {"method": "exact", "threshold": lowest})
    flat = [
        dataclasses.replace(each, root=each.root @ axes, filters=each.filters @ axes)
        for each in jax.device_get(model.components)
    ]
    projected = Model(flat, reach=model.reach, extra_octave=model.extra_octave)
    searcher, in_subspace = Searcher(model, settings), Searcher(projected, settings)

    def in_photo(_: Photo, image: np.ndarray) -> list[Any]:
        pieces = searcher.lay_out(image.shape)

        def visit(pyramid: Pyramid, index: int) -> Any:
            levels, [roots] = pieces[index].plan.levels, pieces[index].roots
            return searcher.hits(levels, searcher.search(pyramid, roots))

        def compare(
            index: int, full: Placements, pyramid: Pyramid
        ) -> tuple[Placements, Placements]:
            reduced = dataclasses.replace(pyramid, cells=_project(axes, pyramid))
            return full, rescored(in_subspace, reduced, pieces[index].roots[0][0], full)

        def revisit(found: list[Placements]) -> dict:
            kept = np.zeros(len(hits := Placements.joined(found)), bool)
            kept[searcher.finder.survivors(hits, image.shape)[0]] = True
            by_piece = np.split(kept, np.cumsum(list(map(len, found))))
            return {n: partial(compare, n, each[by_piece[n]]) for n, each in enumerate(found)}

        return scan(image, searcher.features, pieces, visit, revisit)

    found = in_photos("calibrating", data.photos, in_photo, model.features)
    if not (pairs := [pair for photo in found for pair in photo]):
        raise InputError(f"{data.name}: its images are too small for the {model.label} model")
    return list(map(Placements.joined, zip(*pairs, strict=True)))


def _twins(model: Model) -> np.ndarray:
    """Numbers the components so that mirrored neighbours, whose statistics agree, share one."""
    twins, mirrors = np.arange(len(model.components)), model.features.mirror_order is not None
    for second, (left, right) in enumerate(itertools.pairwise(model.components), 1):
        if mirrors and np.array_equal(model.features.mirrored(left.filters), right.filters):
            twins[second] = twins[second - 1]
    return twins


def _part_order(gains: np.ndarray) -> np.ndarray:
    """Takes next, again and again, the part that leaves the rest of the gains [n, parts] surest."""
    order, left = [], list(range(gains.shape[1]))
    while len(left) > 1 and len(gains):
        rests = gains[:, left].sum(axis=1, keepdims=True) - gains[:, left]
        order.append(left.pop(rests.var(axis=0).argmin()))
    return np.array(order + left)


def _slopes(component: StarComponent, order: np.ndarray) -> Stages:
    """Returns how much of a rise in the final score each test can count on having seen.

    A rare class has hardly any detections above the background, so its thresholds for higher scores
    are extrapolated. An object outscores the background along the weights, so each filter adds in
    proportion to its squared length.
    """
    energies = [np.sum(component.root**2), *np.sum(component.filters**2, axis=(1, 2, 3))[order]]
    shares = _TRUSTED_RISE * np.cumsum(energies) / max(sum(energies), 1e-20)
    return Stages(shares, shares[:-1])


def _stages(model: Model, found: Placements, order: np.ndarray) -> Stages:
    """Returns what each detection shows to each test of the cascade, with detections first."""
    each = [(own.geometry.anchors, own.springs, own.slopes) for own in model.components]
    anchors, springs, slopes = np.array(each, np.float32)[found.views].swapaxes(0, 1)
    moves = found.places[:, 1:] - 2 * found.places[:, :1] - anchors
    costs = np.sum((springs * moves + slopes) * moves, axis=-1)
    running = np.diff(found.partial_scores, prepend=0)[:, [0, *order + 1]].cumsum(axis=1)
    return Stages(running, running[:, :-1] - costs[:, order])
