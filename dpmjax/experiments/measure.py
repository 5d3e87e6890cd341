"""Measurements that several experiments make."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import numpy as np

from dpmjax._runtime.compilation import Bundle
from dpmjax._runtime.threads import in_parallel, progress
from dpmjax.detection.detector import Detector
from dpmjax.detection.scan import scan
from dpmjax.detection.searcher import Searcher, searcher_for
from dpmjax.detection.settings import Options, settings_for
from dpmjax.evaluation.report import evaluate
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.models.model import Model
from dpmjax.search.placements import Placements

_TIMED_PHOTOS = 12


def accuracy_and_cost(
    models: list[Model], data: Dataset, **options: Unpack[Options]
) -> list[dict[str, Any]]:
    """Returns each model's figures from `evaluate`, with its warm milliseconds per photo alone."""
    figures = evaluate(models, data, **options).as_json()["classes"]
    return [
        each
        | {"ms": milliseconds(Detector(model, **options | {"threshold": each["threshold"]}), data)}
        for each, model in zip(figures, models, strict=True)
    ]


def dense_work(model: Model, data: Dataset) -> float:
    """Returns the least cells per photo that an exact search must filter: no tile overlaps."""
    searcher = searcher_for(model, settings_for(model, {"method": "exact"}))

    def cells(photo: Photo) -> int:
        pieces, total = searcher.lay_out(photo.shape or photo.read().shape), 0
        for view, geometry in enumerate(each.geometry for each in model.views):
            extents = [each.roots[0][view].opened().extent for each in pieces]
            sides = np.array([side for each in extents for side in each if side.all()], int)
            for depth in range(geometry.depth if len(sides) else 0):
                total += 4**depth * int(sides.prod(axis=1).sum()) * math.prod(geometry.shape)
                sides = 2 * (sides - 1) + geometry.window
        return total

    return float(np.mean([cells(photo) for photo in data.photos]))


def over_cf[Result](
    model: Model,
    image: np.ndarray,
    look: Callable[[Searcher, int, Pyramid, Bundle, Placements], Result],
) -> list[Result]:
    """Calls `look(searcher, view, pyramid, roots, found)` on `cf`'s slots in every piece."""
    searcher = searcher_for(model, settings_for(model, {"method": "cf"}))
    pieces = searcher.lay_out(image.shape)

    def visit(pyramid: Pyramid, index: int) -> list[Result]:
        [roots] = pieces[index].roots
        found = enumerate(searcher.search(pyramid, roots))
        return [look(searcher, view, pyramid, roots[view], each) for view, each in found]

    return [each for piece in scan(image, searcher.features, pieces, visit) for each in piece]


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


def compare_with_exact(model: Model, data: Dataset, least: float) -> Comparison:
    """Rescores every hypothesis of `cf`, before suppression, that scores above `least`."""

    def compare(
        searcher: Searcher, view: int, pyramid: Pyramid, roots: Bundle, cf: Placements
    ) -> Comparison:
        exact = searcher.rescore(view, pyramid, roots, cf, chosen := cf.scores > least)
        same = np.all(cf.places == exact.places, axis=-1)
        return Comparison(cf.scores[chosen], exact.scores[chosen], same[chosen])

    compared = in_parallel(lambda photo: over_cf(model, photo.read(), compare), data.photos)
    found = progress(compared, "comparing", len(data))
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
