"""Rebuilds what each network is known to give on everyday photos: a mean and a covariance.

Usage: python benchmarks/everyday.py VOC2007

It takes 200 training photos, and no labels. The files in dpmjax/pretrained are replaced.
"""

import sys
from pathlib import Path

import numpy as np

import dpmjax
from dpmjax.features import FEATURES, Network
from dpmjax.learning.survey import in_photos

PHOTOS, AXES = 200, 160


def everyday(network: Network, data: dpmjax.Dataset) -> np.ndarray:
    """Returns the mean, and then the main axes times their deviations: [1 + axes, width]."""
    found = in_photos(network.name, data.photos, lambda _, image: network.kept_activations(image))
    cells = np.concatenate([each.reshape(-1, network.width) for each in found])
    mean = cells.mean(axis=0)
    variances, axes = np.linalg.eigh((cells - mean).T @ (cells - mean) / len(cells))
    return np.vstack([mean, (axes * np.sqrt(variances.clip(0))).T[::-1][:AXES]])


if __name__ == "__main__":
    photos = dpmjax.load_dataset(sys.argv[1], "train").spread(PHOTOS)
    for name, features in FEATURES.items():
        if isinstance(features, Network):
            path = Path(__file__).parents[1] / "dpmjax" / "pretrained" / f"everyday-{name}.npy"
            np.save(path, everyday(features, photos).astype(np.float16))
