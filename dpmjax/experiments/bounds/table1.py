r"""Table 1: each method's time after the pyramid, with the detections it keeps and its work.

All the models given run together. Times are for a few photos spread over the set.

Example: python -m dpmjax.experiments.bounds.table1 --data=VOC2007 --model=release5/VOC2007 \
             --photos=100 --workdir=runs/bounds
"""

import numpy as np
from absl import flags

from dpmjax.cli.command import Command
from dpmjax.detection.detections import Detections
from dpmjax.detection.detector import Detector
from dpmjax.evaluation.report import detect_in_photos
from dpmjax.experiments.bounds.study import BoundsStudy
from dpmjax.experiments.measure import milliseconds
from dpmjax.experiments.study import launch
from dpmjax.notes import say

_METHODS = [
    ("exact", None),
    ("dtbb", None),
    ("dtbb-bounds", 0.05),
    ("dtbb-bounds", 0.01),
    ("cascade-pca", None),
    ("cascade-bounds", 0.05),
    ("cascade-bounds", 0.01),
]


def main(command: Command) -> None:
    """Runs the experiment."""
    command.flag(flags.DEFINE_multi_float, "threshold", [-0.5, -0.7, -1.0], "May be repeated.")
    study = BoundsStudy(command, "table1")
    models = [study.calibrated(model) for model in study.models]
    pyramid = milliseconds(Detector(models).build_pyramids, study.test)
    rows = []
    for threshold in study.given.threshold:
        for method, chance in _METHODS:
            detector = Detector(
                models, method=method, threshold=threshold, error_probability=chance
            )
            columns, _, notes = detect_in_photos(detector, study.test)
            say(*notes)
            found = [each for column in columns for each in column]
            if method == "exact":
                exact, total = found, sum(map(len, found))
            rows.append(
                {
                    "threshold": f"{threshold:g}",
                    "method": method + (f", p_e = {chance}" if chance else ""),
                    "ms after the pyramid": round(milliseconds(detector, study.test) - pyramid, 1),
                    "detections": sum(map(len, found)),
                    "share of exact's kept": sum(map(_shared, exact, found)) / total
                    if total
                    else None,
                    "share of exact's work": _work(found) / max(_work(exact), 1),
                }
            )
    results = {"pyramid_ms": pyramid, "rows": rows}
    study.write(results, table=[list(rows[0]), *(list(row.values()) for row in rows)])


def _shared(exact: Detections, found: Detections) -> int:
    """Counts the exact detections that are found with the same box and score."""
    same = (abs(exact.boxes[:, None] - found.boxes) < 0.01).all(axis=-1)
    return int(np.sum((same & (abs(exact.scores[:, None] - found.scores) < 1e-3)).any(axis=1)))


def _work(found: list[Detections]) -> int:
    return sum(each.work for each in found)


if __name__ == "__main__":
    raise SystemExit(launch(main, __doc__))
