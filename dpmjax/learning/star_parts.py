"""Gives a trained root its parts (Felzenszwalb et al., PAMI 2010, section 5.2)."""

import dataclasses

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from dpmjax.features.base import Features
from dpmjax.features.networks.network import Network
from dpmjax.models.hierarchy import Component
from dpmjax.models.star import PART_SIDE, StarComponent, StarGeometry

# Small beside the root's, so that the parts refine its first placements and do not overrule them.
_PART_LENGTH = 0.1
_SWEEPS = 3

Anchor = tuple[int, int]


def with_parts(rigid: Component, parts: int, symmetric: bool, features: Features) -> StarComponent:
    """Returns a star whose parts are cut from the enlarged root. Its springs are zero."""
    root = np.asarray(rigid.filters)[0]
    fine = ndimage.zoom(root, (2, 2, 1), order=3, mode="nearest", grid_mode=True)
    # A channel that marks the outside says nothing of the object.
    own = (features.outside == 0) | features.outside.all()
    # A network's channels are centred, so negative weights say as much of it as positive ones.
    signed = isinstance(features, Network)
    energy = np.sum((fine if signed else fine.clip(0))[..., own] ** 2, axis=-1)
    anchors = place_anchors(energy, parts, symmetric)
    filters = np.stack([fine[y : y + PART_SIDE, x : x + PART_SIDE] for y, x in anchors])
    # With no mean, the parts add about nothing to the background's score, and the bias holds.
    if not signed:
        filters[..., own] -= filters[..., own].mean(axis=(1, 2, 3), keepdims=True)
    lengths = np.sqrt(np.sum(filters**2, axis=(1, 2, 3), keepdims=True))
    return dataclasses.replace(
        StarGeometry(rigid.geometry.shape, anchors, rigid.geometry.border).zeros(features.channels),
        root=root,
        filters=filters * (_PART_LENGTH / np.maximum(lengths, 1e-12)),
        biases=np.full(2, rigid.bias),
    )


def place_anchors(energy: np.ndarray, parts: int, symmetric: bool) -> tuple[Anchor, ...]:
    """Covers as much of `energy` [rows, columns] as it can with the parts' squares.

    Each is put down greedily, and then lifted and put down again in turn. Symmetric parts come in
    pairs, and no two share an anchor unless there are too few.
    """
    last = energy.shape[1] - PART_SIDE
    groups: list[list[Anchor]] = [[] for _ in range(parts // 2 if symmetric else parts)]
    for turn in list(range(len(groups))) * _SWEEPS:
        groups[turn], left = [], energy.copy()
        taken = [anchor for group in groups for anchor in group]
        for y, x in taken:
            # What a part covers keeps a little worth, which spreads the spare parts evenly.
            left[y : y + PART_SIDE, x : x + PART_SIDE] *= 0.1
        sums = sliding_window_view(left, (PART_SIDE, PART_SIDE)).sum(axis=(2, 3))
        if symmetric:
            # Twins that overlap cover less together. On the axis they would be one part.
            gaps = np.abs(last - 2 * np.arange(last + 1))
            sums *= (PART_SIDE + np.minimum(gaps, PART_SIDE)) * (gaps > 0)
        for anchor in taken:
            sums[anchor] = -1
        y, x = divmod(int(sums.argmax()), last + 1)
        groups[turn] = [(y, x), (y, last - x)] if symmetric else [(y, x)]
    return tuple(anchor for group in groups for anchor in group)
