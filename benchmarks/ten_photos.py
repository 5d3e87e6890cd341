"""Trains each of four VOC classes on ten random photos, three times, and measures it on `val`.

Usage: python benchmarks/ten_photos.py VOC2007 [FEATURES]
"""

import dataclasses
import sys
import time

import numpy as np

import dpmjax

LABELS, PHOTOS, DRAWS = ("car", "bicycle", "horse", "person"), 10, 3


def drawn(data: dpmjax.Dataset, label: str, seed: int) -> dpmjax.Dataset:
    """Returns random photos of a class, with no other class's boxes and no other split."""
    having = [photo for photo in data.photos if len(photo.clear_boxes(label))]
    chosen = (having[n] for n in np.random.default_rng(seed).permutation(len(having))[:PHOTOS])
    own = (
        dataclasses.replace(p, objects=tuple(each for each in p.objects if each.label == label))
        for p in chosen
    )
    return dpmjax.Dataset(tuple(own))


def main(folder: str, features: str = "dinov2") -> None:
    """Prints each draw's AP, and their mean."""
    train, val = (dpmjax.load_dataset(folder, split) for split in ("train", "val"))
    start = time.monotonic()
    models = [
        dpmjax.train(drawn(train, label, seed), label, features=features, quiet=True)
        for seed in range(DRAWS)
        for label in LABELS
    ]
    print(f"{(time.monotonic() - start) / len(models):.0f} s a run, in one process")
    report = dpmjax.evaluate(models, val)
    aps = np.reshape([each.curve.ap for each in report.classes], (DRAWS, len(LABELS)))
    for label, own in zip(LABELS, aps.T, strict=True):
        print(f"{label}: {own.mean():.3f}, from {own.round(3)}")
    print(f"mean: {report.ap:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
