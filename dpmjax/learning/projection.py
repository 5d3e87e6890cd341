"""Fits a network to some photos: the size of its feature map, and the projection of its cells."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dpmjax.errors import InputError
from dpmjax.features.networks.network import (
    ADDED_CHANNELS,
    MOST_MAP_CELLS,
    USUAL_MAP_CELLS,
    Network,
)
from dpmjax.features.pooled import FINEST_ROOT_CELL, box_shares
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.learning.classes import FEWEST_BOXES
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.prototype import spread_of, variety
from dpmjax.learning.survey import in_photos, readable

USUAL_CHANNELS = 64
_MOST_CELLS = 200_000  # Of all the photos that the projection is fitted on.
_OBJECT_CELLS = 2.3  # What the shorter side of a class's middling box should span.
_MOST_DOUBLINGS = 2  # Attention costs the square of the cells.
_ON_OBJECTS = 0.7  # The share of the weight that the cells in boxes have.
_WHITENING = 0.35  # With 0.5, all channels would have the same variance.
_EVERYDAY_PHOTOS = 90  # As how many photos the bundled statistics count.
_BUNDLED = Path(__file__).parents[1] / "pretrained"
_RARITY = 0.7  # With 1, every class would weigh the same.


def fitted_network(
    network: Network, data: Dataset, labels: Sequence[str], config: TrainConfig
) -> Network:
    """Returns a network that suits the boxes of some classes. One that is fitted stays as it is."""
    if network.weights:
        return network
    network.frozen()  # A download, or its failure, comes before any long work.
    usable, notes = readable(data.with_photos(photo for photo in data.photos if photo.labelled))
    if not (labels := [label for label in labels if usable.count(label)]):
        raise InputError(f"{data.name}: no photo with a box is left. {'. '.join(notes)}")
    sized = network.fitted(config.map_cells or _map_cells(usable, labels, config.min_size), None)
    sample = _balanced(usable, labels, _MOST_CELLS // sized.map_cells)
    counts = {label: sample.count(label) for label in labels}
    in_boxes = sum(count ** (1 - _RARITY) for count in counts.values())

    def moments(photo: Photo, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cells = sized.kept_activations(image)
        weights = np.full(cells.shape[:2], (1 - _ON_OBJECTS) / len(sample) / cells[..., 0].size)
        for label in filter(counts.get, labels):
            down, across = box_shares(photo.clear_boxes(label), image.shape, cells.shape, (1, 1), 0)
            weights += (
                down[:, 0].T @ across[:, 0] * _ON_OBJECTS / in_boxes / counts[label] ** _RARITY
            )
        rows = np.insert(cells.reshape(weights.size, -1), 0, 1, axis=1)
        rows *= np.sqrt(weights, dtype=np.float32).reshape(-1, 1)
        return rows.T @ rows, spread_of(cells)

    summed, spreads = np.zeros((network.width + 1,) * 2), []
    for each, spread in in_photos(f"running {network.name}", sample.photos, moments):
        summed += each
        spreads.append(spread)
    summed /= summed[0, 0]
    if (path := _BUNDLED / f"everyday-{network.name}.npy").exists():
        # A few varied photos have not shown the clutter that the next ones will.
        share = variety(np.array(spreads)) * _EVERYDAY_PHOTOS / (_EVERYDAY_PHOTOS + len(sample))
        rows = np.insert(np.load(path).astype(float), 0, 0, axis=1)
        rows[0, 0] = 1
        summed += share * (rows.T @ rows - summed)
    channels = min((config.channels or USUAL_CHANNELS) - ADDED_CHANNELS, network.width)
    return network.fitted(sized.map_cells, _principal(summed, channels))


def _principal(moments: np.ndarray, channels: int) -> dict:
    """Returns the mean and the projection, given the moments of cells that start with a one.

    A projected cell has a length of about 1, as HOG's has.
    """
    mean = moments[0, 1:]
    variances, axes = np.linalg.eigh(moments[1:, 1:] - np.outer(mean, mean))
    variances, axes = variances[::-1][:channels], axes[:, ::-1][:, :channels]
    variances = variances.clip(1e-6 * variances[0] + 1e-12)
    # An axis's sign is arbitrary, and should not depend on the machine.
    axes = axes * np.sign(axes[abs(axes).argmax(axis=0), np.arange(channels)])
    scales = variances**-_WHITENING / math.sqrt(np.sum(variances ** (1 - 2 * _WHITENING)))
    return {"mean": mean.astype(np.float32), "projection": (axes * scales).astype(np.float32)}


def _map_cells(data: Dataset, labels: Sequence[str], min_size: float | None) -> int:
    """Returns the usual size of a map, or more where a class's objects would be lost in it."""

    def middling(label: str) -> float:
        """Returns the shorter side of its median box, in the sides of a square photo."""
        boxes = (p.clear_boxes(label) / math.sqrt(math.prod(p.shape or ())) for p in data.photos)
        joined = np.concatenate(list(boxes))
        return float(np.median((joined[:, 2:] - joined[:, :2]).min(axis=1)))

    # A stray label or two should not slow all the classes.
    common = [label for label in labels if data.count(label) >= FEWEST_BOXES] or labels
    wanted = (_OBJECT_CELLS / max(min(map(middling, common)), 1e-6)) ** 2
    steps = np.clip(round(2 * math.log2(wanted / USUAL_MAP_CELLS)), 0, 2 * _MOST_DOUBLINGS)
    cells = USUAL_MAP_CELLS * 2 ** (steps / 2)
    if min_size:
        pixels = np.median([math.prod(photo.shape or ()) for photo in data.photos])
        cells = max(cells, pixels * (3 * FINEST_ROOT_CELL / min_size) ** 2)
    if cells > MOST_MAP_CELLS:
        raise InputError("config.min_size is too small a share of these photos for a network")
    return round(cells)


def _balanced(data: Dataset, labels: Sequence[str], count: int) -> Dataset:
    """Returns up to `count` photos with boxes, for which the classes take turns."""
    having = (data.with_photos(p for p in data.photos if len(p.clear_boxes(n))) for n in labels)
    turns = itertools.zip_longest(*(each.spread(count).photos for each in having))
    distinct = dict.fromkeys(filter(None, itertools.chain.from_iterable(turns)))
    return data.with_photos(itertools.islice(distinct, count))
