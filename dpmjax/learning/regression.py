"""Learns to predict an object's box from where the parts went."""

import numpy as np

from dpmjax.detection.boxes import clip_boxes
from dpmjax.detection.searcher import Searcher
from dpmjax.evaluation.curves import MIN_OVERLAP
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.learning.positives import search_box
from dpmjax.learning.survey import in_photos
from dpmjax.scoring.extents import regression_terms
from dpmjax.search.placements import Placements

_MAX_PHOTOS = 600
_PLACEMENTS_PER_BOX = 4
_RIDGE = 0.05
_PRIOR_ROWS = 4  # Pulls the mean move of a view with few examples towards none.

# The view [n], the inputs [n, 2 * filters + 1] and the moves wanted [n, 4] of some placements.
Rows = tuple[np.ndarray, np.ndarray, np.ndarray]


def regression_rows(searcher: Searcher, data: Dataset, mirror: bool) -> dict[Photo, Rows]:
    """Finds the best placements on each box. With `mirror`, each photo also counts flipped."""
    label = searcher.model.label
    labelled = tuple(photo for photo in data.photos if len(photo.clear_boxes(label)))
    photos = Dataset(labelled).spread(_MAX_PHOTOS).photos

    def on_box(image: np.ndarray, box: np.ndarray) -> Rows | None:
        def rows(_: object, hits: Placements) -> Rows:
            hits = hits[:_PLACEMENTS_PER_BOX]
            boxes = clip_boxes(hits.boxes, image.shape)
            inputs, units = regression_terms(boxes, hits.filter_boxes)
            moves: np.ndarray = box - np.asarray(boxes)
            return hits.views, np.asarray(inputs), moves / np.asarray(units)

        thick = np.min(box[2:] - box[:2]) >= 2
        return search_box(searcher, image, box, MIN_OVERLAP + 0.1, rows) if thick else None

    def in_photo(photo: Photo, image: np.ndarray) -> list[Rows]:
        boxes = np.asarray(clip_boxes(photo.clear_boxes(label), image.shape))
        found = [on_box(image, box) for box in boxes]
        if mirror:
            flipped = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [image.shape[1], 0] * 2
            found += [on_box(image[:, ::-1], box) for box in flipped]
        return [each for each in found if each]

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
