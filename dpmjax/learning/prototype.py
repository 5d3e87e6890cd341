"""What the mean of a class's objects says, before any negative has been seen.

A few photos show little of the world's clutter, so an SVM alone learns only what tells the objects
from their own surroundings. On a network's features, their mean tells them from most other things
too. The regulariser pulls towards that, as far as new photos are likely to show new things.
"""

import dataclasses
from typing import Any

import numpy as np

from dpmjax.features.networks.network import ADDED_CHANNELS, FeatureMap
from dpmjax.io.dataset import Dataset
from dpmjax.learning.survey import in_photos
from dpmjax.learning.vectors import Layout

_MARGIN = 4.0  # By how much the mean object outscores the mean cell of all.
_SURROUNDINGS = 0.28  # How much it counts against a box that the object goes on beyond it.
_MOST_PHOTOS = 50
_AMPLE_PHOTOS = 20  # With so many of the class, the prototype counts half.
_FIXED_SCENE, _VARIED = 0.05, 0.12  # Shares of the variance.


def spread_of(cells: np.ndarray) -> np.ndarray:
    """Returns the mean [channels] of a photo's cells [..., channels], and then their variance."""
    flat = cells.reshape(-1, cells.shape[-1])
    return np.append(flat.mean(axis=0), flat.var(axis=0).sum())


def variety(spreads: np.ndarray) -> float:
    """Returns 0 for photos of one scene, up to 1 for everyday ones, given their `spread_of`."""
    if len(spreads) < 2:
        return 1.0
    between = spreads[:, :-1].var(axis=0, ddof=1).sum()
    share = between / (between + spreads[:, -1].mean() + 1e-12)
    return float(np.interp(share, (_FIXED_SCENE, _VARIED), (0, 1)))


def trust_in(data: Dataset, label: str, layout: Layout) -> float:
    """Returns how much the prototype of a class counts, from 0 to 1. Many photos need none."""

    def visit(_: object, seen: FeatureMap) -> np.ndarray:
        return spread_of(np.asarray(seen.cells)[..., :-ADDED_CHANNELS])

    photos = data.spread(_MOST_PHOTOS).photos
    spreads = np.array(list(in_photos("comparing photos", photos, visit, layout.features)))
    having = sum(bool(len(photo.clear_boxes(label))) for photo in data.photos)
    # Photos without the class show the clutter themselves, and halve the need.
    return variety(spreads) / (1 + (having / _AMPLE_PHOTOS) ** 2) / (2 - having / len(data))


def prototype(layout: Layout, means: np.ndarray) -> np.ndarray:
    """Returns weights [components, width] whose roots match the mean examples of the same shape."""

    def matched(mean: Any) -> Any:
        zeros, border = mean.geometry.zeros(layout.features.channels), mean.geometry.border
        cells, root = (getattr(each, "root", each.filters[0]) for each in (mean, zeros))
        inner = np.s_[border : -border or None, border : -border or None, :-ADDED_CHANNELS]
        root[..., :-ADDED_CHANNELS] = -_SURROUNDINGS * cells[inner].mean(axis=(0, 1))
        root[inner] = cells[inner]
        if (score := np.vdot(root, cells)) <= 0:  # The component has no examples.
            return mean.geometry.zeros(layout.features.channels)
        root *= _MARGIN / score
        bias = "biases" if hasattr(zeros, "biases") else "bias"
        return dataclasses.replace(zeros, **{bias: getattr(zeros, bias) - _MARGIN})

    return layout.weights(list(map(matched, layout.unscaled(means))))
