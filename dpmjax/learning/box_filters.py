"""Learns the filters that move a box onto its object, from a network's feature map.

They are a ridge regression from the window on a jittered box to the moves that undo the jitter. An
edge looks much the same on any object, so the boxes of other classes give a first guess, which
those of the class then correct.
"""

__lazy_modules__ = ["scipy"]

from collections.abc import Container
from typing import NamedTuple

import numpy as np
from scipy import linalg

from dpmjax.detection.boxes import clip_boxes, iou
from dpmjax.features.base import Features
from dpmjax.features.networks.network import FeatureMap
from dpmjax.features.pooled import box_windows
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.learning.survey import in_photos
from dpmjax.models.model import BOX_BORDER, BOX_WINDOW

_MOST_BOXES = 700  # Of the class, and as many of the others.
_WINDOWS, _MOST_WINDOWS_PER_BOX, _FEWEST_WINDOWS_PER_BOX = 5000, 32, 4
_JITTER, _LEAST_OVERLAP = 0.17, 0.45
_SHARED_RIDGE, _OWN_RIDGE = 5.0, 10.0


class Jitters(NamedTuple):
    """Windows [n, rows, columns, channels], their moves [n, 4], and which are of the class [n]."""

    windows: np.ndarray
    moves: np.ndarray
    own: np.ndarray


class BoxFilters:
    """The jittered boxes of some photos, from which filters are fitted."""

    def __init__(self, data: Dataset, label: str, features: Features, mirror: bool) -> None:
        boxes = {photo: _boxes_in(photo, label) for photo in data.photos}
        own, others = (sum(len(each[kind]) for each in boxes.values()) for kind in (0, 1))
        shares = [min(_MOST_BOXES / max(count, 1), 1) for count in (own, others)]
        each = np.clip(_WINDOWS // (own + others), _FEWEST_WINDOWS_PER_BOX, _MOST_WINDOWS_PER_BOX)
        random, self._mirror = np.random.default_rng(0), mirror
        # Whole photos are taken or left, since the cost is in reading them.
        chosen = {
            photo: [
                kind[: len(kind) * (draw < share)] for kind, share in zip(pair, shares, strict=True)
            ]
            for (photo, pair), draw in zip(boxes.items(), random.random(len(boxes)), strict=True)
        }
        photos = [photo for photo, pair in chosen.items() if sum(map(len, pair))]
        seeds = dict(zip(photos, random.spawn(len(photos)), strict=True))

        def visit(photo: Photo, seen: FeatureMap) -> tuple:
            own, others = chosen[photo]
            return tuple(_jitters(seen, own, others, each, seeds[photo]))

        found = in_photos("box regression", photos, visit, features)
        self._rows = {photo: Jitters(*rows) for photo, rows in zip(photos, found, strict=True)}
        # More windows on a box say little more, and should not weaken the regulariser.
        self._weight = 4 / each
        self._sums = self._summed(list(self._rows.values()))

    def fitted(self, without: Container[Photo] = ()) -> np.ndarray | None:
        """Returns filters [4, rows, columns, channels], learned from all but some photos."""
        if not self._rows:
            return None
        left_out = self._summed([rows for photo, rows in self._rows.items() if photo in without])
        own, others = (
            (whole - part) * self._weight for whole, part in zip(self._sums, left_out, strict=True)
        )
        shared = _ridge(own + others, np.zeros((len(own) - 4, 4), np.float32), _SHARED_RIDGE)
        return _ridge(own, shared, _OWN_RIDGE).T.reshape(4, *BOX_WINDOW, -1)

    def _summed(self, each: list[Jitters]) -> list:
        """Returns the products of all columns, the moves last: for the class, and for others."""
        if not each:
            return [0, 0]
        windows, moves, own = map(np.concatenate, zip(*each, strict=True))
        rows = np.hstack([windows.reshape(len(moves), np.prod(windows.shape[1:])), moves])
        sums = [(kind := rows[mask]).T @ kind for mask in (own, ~own)]
        if not self._mirror:
            return sums
        # A mirrored row has the same numbers in another order, and its sides move the other way.
        cells = np.arange(rows.shape[1] - 4).reshape(windows.shape[1:])[:, ::-1]
        order = np.append(cells, cells.size + np.array([2, 1, 0, 3]))
        signs = np.append(np.ones(cells.size), [-1, 1, -1, 1]).astype(np.float32)
        return [(one + one[order][:, order] * np.outer(signs, signs)) / 2 for one in sums]


def _boxes_in(photo: Photo, label: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the boxes [n, 4] of a class, and those [m, 4] of all others."""
    own = photo.clear_boxes(label)
    taken = set(map(tuple, own.tolist()))
    others = [each.box for each in photo.objects if not (each.difficult or each.box in taken)]
    return own, np.reshape(others, (-1, 4))


def _jitters(
    seen: FeatureMap, own: np.ndarray, others: np.ndarray, count: int, random: np.random.Generator
) -> Jitters:
    boxes = np.asarray(clip_boxes(np.concatenate([own, others]), seen.shape))
    sizes = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    noise = random.normal(0, _JITTER, (len(boxes), 2 * count, 4))
    tried = np.asarray(clip_boxes(boxes[:, None] + noise * sizes[:, None], seen.shape))
    near = np.stack([iou(some, box[None])[:, 0] for some, box in zip(tried, boxes, strict=True)])
    near = (near > _LEAST_OVERLAP) & (tried[..., 2:] > tried[..., :2]).all(axis=2)
    box, trial = np.nonzero(near & (near.cumsum(axis=1) <= count))
    jittered = tried[box, trial]
    windows = box_windows(np.asarray(seen.cells), jittered, seen.shape, BOX_WINDOW, BOX_BORDER)
    moves = (boxes[box] - jittered) / np.tile(jittered[:, 2:] - jittered[:, :2], 2)
    return Jitters(windows, moves.astype(np.float32), box < len(own))


def _ridge(sums: np.ndarray, prior: np.ndarray, penalty: float) -> np.ndarray:
    """Returns the weights [inputs, 4] that fit best, less a penalty on leaving a `prior`."""
    products, targets = sums[:-4, :-4], sums[:-4, -4:]
    factor = linalg.cho_factor(products + penalty * np.eye(len(products), dtype=np.float32))
    return np.asarray(prior + linalg.cho_solve(factor, targets - products @ prior), np.float32)
