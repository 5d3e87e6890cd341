r"""Figure 9: AP against speed-up in HOG cells, as the cascade prunes harder.

Each point prunes with the thresholds calibrated for one final score, and keeps all survivors.
Speed-up is against the least that an exact search must filter.

Example: python -m dpmjax.experiments.figure9 --data=VOC2007 --model=car-cf,horse-cf \
             --workdir=runs/voc2007
"""

import numpy as np
from matplotlib.figure import Figure

from dpmjax.cli.command import Command
from dpmjax.detection.settings import settings_for
from dpmjax.evaluation.report import WHOLE_CURVE_THRESHOLD, evaluate
from dpmjax.experiments.measure import dense_work
from dpmjax.experiments.study import Study, launch
from dpmjax.models.cascades import Cascade
from dpmjax.models.model import Model

# The calibrated final score, and an amount added to its stage thresholds to prune harder still.
_STRENGTHS = [(-np.inf, 0), (-0.8, 0), (-0.5, 0), (-0.5, 0.15), (-0.5, 0.3), (-0.5, 0.5)]


def main(command: Command) -> None:
    """Runs the experiment."""
    study = Study(command, "figure9")
    figure = Figure((5.5, 4), layout="constrained")
    axes = figure.subplots()
    results = {}
    for label in study.labels:
        model = study.model(label)
        least = dense_work(model, study.test)
        points: list[dict] = []
        variants = [_pruning(model, *strength) for strength in _STRENGTHS]
        reports = evaluate(variants, study.test, method="cf-cascade").classes
        for (final, extra), report in zip(_STRENGTHS, reports, strict=True):
            setting = {"final": final if np.isfinite(final) else None, "extra": extra}
            points.append(setting | {"speed_up": least / report.work, "ap": report.curve.ap})
        results[label] = points
        axes.plot([each["speed_up"] for each in points], [each["ap"] for each in points], "o-")
    for text in axes.legend(axes.lines, study.labels).get_texts():
        text.set_parse_math(False)
    axes.set(xscale="log", xlabel="speed-up over exact, in HOG cells", ylabel="AP", ylim=(0, None))
    axes.grid(which="both", alpha=0.3)
    study.write(results, figure=figure)


def _pruning(model: Model, final: float, extra: float) -> Model:
    settings_for(model, {"method": "cf-cascade"})  # Refuses an uncalibrated model.
    finals = np.array([WHOLE_CURVE_THRESHOLD], np.float32)
    return model.replace(cascade=Cascade(finals, model.cascade.at(final)[None] + extra))


if __name__ == "__main__":
    raise SystemExit(launch(main, __doc__))
