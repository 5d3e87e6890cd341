r"""Tables 2 to 4: AP, HOG cells and wall time for each class and method.

Speed-up is in HOG cells, against `exact` as it runs and against the least that any exact search
must filter, which leaves out the overlap of its tiles.

Example: python -m dpmjax.experiments.tables2to4 --data=VOC2007 --config=configs/voc2007.py \
             --label=car,horse --train_with=cf,exact --workdir=runs/voc2007
"""

import itertools
from typing import Any

import numpy as np
from absl import flags

from dpmjax.cli.command import Command
from dpmjax.detection.detector import Detector
from dpmjax.experiments import measure
from dpmjax.experiments.study import Study, launch

_METHODS = {
    "exact": "exact",
    "cf-exact, k = 100": "cf-exact",
    "cf": "cf",
    "cf-cascade": "cf-cascade",
    "cf-exact, k = 10": "cf-exact",
}


def main(command: Command) -> None:
    """Runs the experiment."""
    command.flag(
        flags.DEFINE_list, "train_with", ["cf"], "The inference of training: cf, exact or both."
    )
    command.flag(flags.DEFINE_float, "threshold", None, "Default: low enough for the whole curve.")
    study = Study(command, "tables2to4")
    rows: list[dict[str, Any]] = []
    for inference, label in itertools.product(study.given.train_with, study.labels):
        model = study.model(label, inference=inference)
        shared = {
            "trained_with": inference,
            "dense_work": measure.dense_work(model, study.test),
            "pyramid_ms": measure.milliseconds(Detector(model).build_pyramids, study.test),
        }
        # The first four run together, to share the pyramid.
        *usual, few = (model.replace(method=each) for each in _METHODS.values())
        results = measure.accuracy_and_cost(usual, study.test, threshold=study.given.threshold)
        results += measure.accuracy_and_cost(
            [few], study.test, threshold=study.given.threshold, top_k=10
        )
        for name, figures in zip(_METHODS, results, strict=True):
            del figures["curve"]
            rows.append(figures | shared | {"method": name})

    means = ["mean AP"] if len(study.labels) > 1 else []
    costs = ["HOG cells (M)", "speed-up", "against least", "pyramid (ms)", "search (ms)"]
    table: list[list] = [["trained with", "method", *study.labels, *means, *costs]]
    for inference, name in itertools.product(study.given.train_with, _METHODS):
        trained = [row for row in rows if row["trained_with"] == inference]
        own = [row for row in trained if row["method"] == name]
        exact = np.mean([row["work"] for row in trained if row["method"] == "exact"])
        ap, work, least, pyramid, total = (
            float(np.mean([row[key] for row in own]))
            for key in ("ap", "work", "dense_work", "pyramid_ms", "ms")
        )
        table.append(
            [
                *(inference, name, *(row["ap"] for row in own), *[ap] * len(means)),
                *(f"{work / 1e6:.2f}", f"{exact / work:.1f}", f"{least / work:.1f}"),
                *(round(pyramid), round(total - pyramid)),
            ]
        )
    study.write(rows, table=table)


if __name__ == "__main__":
    raise SystemExit(launch(main, __doc__))
