"""Learns the order of a star's parts and the thresholds of its cascades from photos."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from dpmjax._runtime.hosts import on_all_hosts
from dpmjax._runtime.packing import packable
from dpmjax._runtime.threads import OnEachDevice, progress
from dpmjax.detection.hits import Hits
from dpmjax.detection.model_search import Piece
from dpmjax.detection.scan import scan
from dpmjax.detection.settings import settings_for
from dpmjax.detection.star_search import StarSearch, project_pyramid, rescored
from dpmjax.errors import InputError
from dpmjax.features.hog import mirror_cells
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.io.files import naming
from dpmjax.learning.codebook import principal_axes, sample_cells
from dpmjax.learning.thresholds import stage_thresholds
from dpmjax.models.star import Stages, Star, StarCascade, StarComponent
from dpmjax.search.stars.bank import Bank
from dpmjax.search.stars.records import Placements

# There are 17 tests in a pass, so each must keep nearly everything.
_MIN_DETECTIONS = 250
_FEWEST_DETECTIONS = 10
_PRUNED_SHARE = 0.002
_TRUSTED_RISE = 0.8


@packable
class Terms(NamedTuple):
    """What made up the scores of some detections.

    Attributes:
        components: [n].
        gains: [n, 1 + parts] what the root with the bias, and each part less its move, added.
        costs: [n, parts] the cost of each part's move.
    """

    components: np.ndarray
    gains: np.ndarray
    costs: np.ndarray


def learn_star_cascade(model: Star, data: Dataset, finals: np.ndarray) -> StarCascade:
    """Learns from every detection that `exact` makes, for each of the ascending thresholds."""
    axes = principal_axes(sample_cells(data))
    return fit(model, *record(model, data, axes, finals[0]), axes, finals)


def fit(model: Star, full: Terms, pca: Terms, axes: np.ndarray, finals: np.ndarray) -> StarCascade:
    """Orders the parts, and sets each threshold to what nearly all detections reach."""
    scores, twins = full.gains.sum(axis=1), _twins(model)
    orders, stages = [], []
    for component, twin in zip(model.components, twins, strict=True):
        rows = np.flatnonzero(twins[full.components] == twin)
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        order = _part_order(full.gains[rows[:_MIN_DETECTIONS], 1:])
        both = [_stages(each.gains[rows], each.costs[rows], order) for each in (full, pca)]
        lowest = partial(
            stage_thresholds,
            scores[rows],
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


def record(model: Star, data: Dataset, axes: np.ndarray, lowest: float) -> tuple[Terms, Terms]:
    """Returns the terms of all that `exact` detects above `lowest`: as they are, and in the PCA."""
    search = StarSearch(model, settings_for(model, {"method": "exact", "threshold": lowest}))
    bank, projected = search.bank, OnEachDevice(search.bank.projected(axes))

    def in_photo(photo: Photo) -> list[tuple[Terms, Terms]]:
        with naming(photo.path):
            image = photo.read()
            plans, places = search.lay_out(image.shape)

        def visit(pyramid: Pyramid, index: int) -> Any:
            return search.visit(Piece(pyramid, {}), places[index])

        def revisit(found: list) -> Callable[[Pyramid, int], Any]:
            hits = Hits.joined(list(map(search.hits, (plan.levels for plan in plans), found)))
            kept = np.zeros(len(hits), bool)
            kept[search.survivors(search.refined_boxes(hits, image.shape), hits.scores)] = True
            by_piece = np.split(kept, np.cumsum([len(each.placements.scores) for each in found]))

            def compare(pyramid: Pyramid, index: int) -> tuple[Terms, Terms]:
                full = jax.tree.map(lambda column: column[by_piece[index]], found[index].placements)
                reduced = dataclasses.replace(pyramid, cells=project_pyramid(axes, pyramid))
                roots = full.components, full.levels, full.places[:, 0]
                again = rescored(projected.here(), reduced, places[index], *roots)
                return _terms(bank, full), _terms(bank, again)

            return compare

        return scan(image, plans, visit, revisit)

    found = progress(on_all_hosts(in_photo, data.photos), "calibrating", len(data))
    pairs = [pair for photo in found for pair in photo]
    if not pairs:
        raise InputError(f"{data.name}: its images are too small for the {model.label} model")
    return jax.tree.map(lambda *columns: np.concatenate(columns), *pairs)


def _twins(model: Star) -> np.ndarray:
    """Numbers the components so that mirrored neighbours, whose statistics agree, share one."""
    twins = np.arange(len(model.components))
    for second, (left, right) in enumerate(itertools.pairwise(model.components), 1):
        if np.array_equal(mirror_cells(left.filters), right.filters):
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


def _stages(gains: np.ndarray, costs: np.ndarray, order: np.ndarray) -> Stages:
    """Returns what each detection shows to each test of the cascade, with detections first."""
    running = gains[:, [0, *order + 1]].cumsum(axis=1)
    return Stages(running, running[:, :-1] - costs[:, order])


def _terms(bank: Bank, found: Placements[np.ndarray]) -> Terms:
    moves = found.places[:, 1:] - 2 * found.places[:, :1] - bank.anchors[found.components]
    spring, slope, _ = (field[found.components] for field in bank.springs)
    costs = np.sum((spring * moves + slope) * moves, axis=-1, dtype=np.float32)
    return Terms(found.components, found.gains, costs)
