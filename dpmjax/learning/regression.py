"""Learns to predict an object's box from where the parts went."""

import math

import numpy as np

from dpmjax.detection.boxes import clip_boxes
from dpmjax.detection.searcher import Searcher
from dpmjax.evaluation.curves import MIN_OVERLAP
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.learning.near import search_boxes
from dpmjax.learning.survey import in_photos
from dpmjax.scoring.extents import regression_terms
from dpmjax.search.placements import Placements

_MAX_PHOTOS = 600
_PLACEMENTS_PER_BOX = 4
_RIDGE = 0.05
_PRIOR_ROWS = 4  # Pulls the mean move of a view with few examples towards none.

# The view [n], the inputs [n, 2 * filters + 1] and the moves wanted [n, 4] of some placements.
Rows = tuple[np.ndarray, np.ndarray, np.ndarray]


def regression_rows(
    searcher: Searcher, data: Dataset, mirror: bool, most_boxes: int | None = None
) -> dict[Photo, Rows]:
    """Finds the best placements on each box. With `mirror`, each photo also counts flipped."""
    label = searcher.model.label
    labelled = tuple(photo for photo in data.photos if len(photo.clear_boxes(label)))
    share = min((most_boxes or math.inf) / (1 + mirror) / max(data.count(label), 1), 1)
    photos = Dataset(labelled).spread(min(math.ceil(share * len(labelled)), _MAX_PHOTOS)).photos

    def on_boxes(image: np.ndarray, boxes: np.ndarray) -> list[Rows]:
        def rows(box: np.ndarray, hits: Placements) -> Rows:
            found = clip_boxes(hits.boxes, image.shape)
            inputs, units = regression_terms(found, hits.filter_boxes)
            moves: np.ndarray = box - np.asarray(found)
            return hits.views, np.asarray(inputs), moves / np.asarray(units)

        boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).min(axis=1) >= 2]
        best = search_boxes(
            searcher, image, boxes, MIN_OVERLAP + 0.1, lambda _, hits: hits[:_PLACEMENTS_PER_BOX]
        )
        return [rows(box, hits) for box, hits in zip(boxes, best, strict=True) if hits]

    def in_photo(photo: Photo, image: np.ndarray) -> list[Rows]:
        boxes = np.asarray(clip_boxes(photo.clear_boxes(label), image.shape))
        flipped = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [image.shape[1], 0] * 2
        return on_boxes(image, boxes) + (on_boxes(image[:, ::-1], flipped) if mirror else [])

    results = in_photos("box regression", photos, in_photo)
    return {photo: _joined(own) for photo, own in zip(photos, results, strict=True) if own}


def fit_regression(rows: list[Rows], views: int) -> np.ndarray | None:
    """Returns each view's weights [views, 4, 2 * filters + 1], if there are any rows."""
    if not rows:
        return None
    numbers, inputs, moves = _joined(rows)
    return np.stack([ridge(inputs[numbers == n], moves[numbers == n]) for n in range(views)])


def _joined(rows: list[Rows]) -> Rows:
    views, inputs, moves = map(np.concatenate, zip(*rows, strict=True))
    return views, inputs, moves


def ridge(inputs: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Returns the weights [4, k] that take inputs [n, k], whose last is 1, nearest moves [n, 4]."""
    centres = inputs[:, :-1].astype(float)
    mean = centres.sum(axis=0) / max(len(inputs), 1)
    centres -= mean
    penalty = _RIDGE * np.eye(len(mean))
    slopes = np.linalg.solve(centres.T @ centres + penalty, centres.T @ moves)
    offsets = moves.sum(axis=0) / (len(moves) + _PRIOR_ROWS) - mean @ slopes
    return np.vstack([slopes, offsets]).T.astype(np.float32)
