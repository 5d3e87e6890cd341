"""Measurements that several experiments make."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Unpack

import jax
import numpy as np

from dpmjax._runtime.threads import in_parallel, progress
from dpmjax.detection.detector import Detector
from dpmjax.detection.hierarchy_search import HierarchySearch
from dpmjax.detection.model_search import Piece
from dpmjax.detection.scan import scan
from dpmjax.detection.settings import Options, settings_for
from dpmjax.evaluation.report import evaluate
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.models.hierarchy import Hierarchy

_TIMED_PHOTOS = 12


def accuracy_and_cost(
    models: list[Hierarchy], data: Dataset, **options: Unpack[Options]
) -> list[dict[str, Any]]:
    """Returns each model's figures from `evaluate`, with its warm milliseconds per photo alone."""
    figures = evaluate(models, data, **options).as_json()["classes"]
    return [
        each
        | {"ms": milliseconds(Detector(model, **options | {"threshold": each["threshold"]}), data)}
        for each, model in zip(figures, models, strict=True)
    ]


def pyramid_milliseconds(detector: Detector, data: Dataset) -> float:
    """Returns the share of a detector's time that any method spends on the pyramid."""
    return milliseconds(partial(build_pyramids, detector), data)


def build_pyramids(detector: Detector, image: np.ndarray) -> None:
    """Does only the part of a detector's work that comes before any search."""
    for plans in detector.pyramid_plans(image.shape):
        scan(image, plans, lambda pyramid, _: jax.block_until_ready(pyramid.cells).size)


def dense_work(model: Hierarchy, data: Dataset) -> float:
    """Returns the least HOG cells per photo that an exact search must filter: no tile overlaps."""
    search = HierarchySearch(model, settings_for(model, {"method": "exact"}))

    def cells(photo: Photo) -> int:
        _, roots = search.lay_out(photo.shape or photo.read().shape)
        total = 0
        for number, geometry in enumerate(model.geometries):
            sides = np.array([piece[number].extent for piece in roots], int).reshape(-1, 2)
            sides = sides[sides.all(axis=1)]
            for depth in range(geometry.depth):
                total += 4**depth * int(sides.prod(axis=1).sum()) * math.prod(geometry.shape)
                sides = 2 * (sides - 1) + geometry.window
        return total * (1 + model.mirror)

    return float(np.mean([cells(photo) for photo in data.photos]))


class Comparison(NamedTuple):
    """Hypotheses of `cf` beside the exact solution for the same roots.

    Attributes:
        cf_scores: [n].
        exact_scores: [n].
        same_places: [n, parts] whether both put a part in the same place.
    """

    cf_scores: np.ndarray
    exact_scores: np.ndarray
    same_places: np.ndarray


def compare_with_exact(model: Hierarchy, data: Dataset, least: float) -> Comparison:
    """Rescores every hypothesis of `cf`, before suppression, that scores above `least`."""
    search = HierarchySearch(model, settings_for(model, {"method": "cf"}))

    def compare(photo: Photo) -> list[Comparison]:
        image = photo.read()
        plans, roots = search.lay_out(image.shape)

        def visit(pyramid: Pyramid, index: int) -> list[Comparison]:
            pairs = []
            for view, (cf, _) in enumerate(search.visit(Piece(pyramid, {}), roots[index])):
                chosen = np.asarray(cf.scores > least)
                exact = search.rescored(pyramid, view, cf, chosen)
                same = np.all(cf.places == exact.places, axis=-1)
                pairs.append(
                    Comparison(*(np.asarray(a)[chosen] for a in (cf.scores, exact.scores, same)))
                )
            return pairs

        return [pair for piece in scan(image, plans, visit) for pair in piece]

    found = progress(in_parallel(compare, data.photos), "comparing", len(data))
    pairs = [pair for photo in found for pair in photo]
    return Comparison(*map(np.concatenate, zip(*pairs, strict=True)))


def milliseconds(action: Callable[[np.ndarray], object], data: Dataset) -> float:
    """Times a few photos spread over the set, one at a time: the mean of each one's best of two."""
    best = []
    for photo in data.photos[:: math.ceil(len(data) / _TIMED_PHOTOS)]:
        image, seconds = photo.read(), []
        for _ in range(2):
            start = time.perf_counter()
            action(image)
            seconds.append(time.perf_counter() - start)
        best.append(min(seconds))
    return 1000 * float(np.mean(best))
