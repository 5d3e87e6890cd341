"""Measures what parts add on a network's features, and what each method saves.

Usage: python benchmarks/network_methods.py VOC2007

It trains `person` on 400 photos of `train`, and searches 200 of `val`. Times leave out the network.
"""

import dataclasses
import sys
import time

import dpmjax
from dpmjax._runtime.memo import keeping
from dpmjax.learning.choices import with_features
from dpmjax.search import METHODS

LABEL, THRESHOLD = "person", -0.9
MODELS = {
    # A root alone has no moves with which to reach a box, or to make up for a block's best root.
    "Root alone": {"depth": 1, "root_block": 1, "positive_overlap": 0.55},
    "Hierarchy": {"family": "hierarchy"},
    "Star": {"family": "star"},
}


def main(folder: str) -> None:
    """Prints a row for each model and method."""
    train, val = (dpmjax.load_dataset(folder, split) for split in ("train", "val"))
    train, val = train.spread(400), val.spread(200)
    usual = dpmjax.TrainConfig(features="dinov2", method="exact", holdout=0.2)
    shared, images = with_features(train, [LABEL], usual), [p.read() for p in val.photos[:20]]
    print("| Model | Method | AP | Cells filtered | ms |\n" + "| --- " * 5 + "|")
    for name, fields in MODELS.items():
        model = dpmjax.train(train, LABEL, dataclasses.replace(shared, **fields), quiet=True)
        for method in METHODS[model.family] if model.geometries[0].depth > 1 else ["cf"]:
            [report] = dpmjax.evaluate(model, val, method=method, threshold=THRESHOLD).classes
            detector = dpmjax.Detector(model, method=method, threshold=THRESHOLD)
            start = time.perf_counter()
            for image in images:
                detector(image)
            took = 1000 * (time.perf_counter() - start) / len(images)
            figures = f"{report.curve.ap:.3f} | {report.work / 1e6:.2f} M | {took:.0f}"
            print(f"| {name} | `{method}` | {figures} |", flush=True)


if __name__ == "__main__":
    with keeping(2**30):  # So the network runs once on each photo.
        main(sys.argv[1])
