r"""Figure 2: precision and recall of the cascades and of branch and bound, beside `exact`.

Example: python -m dpmjax.experiments.bounds.figure2 --data=VOC2007 --model=bicycle_final.mat \
             --workdir=runs/bounds
"""

import functools
import math

from absl import flags
from matplotlib.figure import Figure

from dpmjax.cli.command import Command
from dpmjax.evaluation.curves import Curve
from dpmjax.evaluation.report import evaluate
from dpmjax.experiments.bounds.study import BoundsStudy
from dpmjax.experiments.study import launch

_CHANCES = (0.01, 0.05, 0.5, math.inf)
_PANELS = {
    "cascades": [
        ("exact", None),
        ("cascade-pca", None),
        *(("cascade-bounds", p) for p in _CHANCES),
    ],
    "branch and bound": [("exact", None), ("dtbb", None), *(("dtbb-bounds", p) for p in _CHANCES)],
}


def main(command: Command) -> None:
    """Runs the experiment on the first model."""
    command.flag(flags.DEFINE_float, "threshold", -0.9, "Where the curves end.")
    study = BoundsStudy(command, "figure2")
    model = study.calibrated(study.models[0])

    @functools.cache
    def curve(method: str, chance: float | None) -> Curve:
        report = evaluate(
            model,
            study.test,
            method=method,
            error_probability=chance,
            threshold=study.given.threshold,
        )
        return report.classes[0].curve

    figure, aps = Figure((10, 4.2), layout="constrained"), {}
    for axes, (title, methods) in zip(
        figure.subplots(1, 2, sharey=True), _PANELS.items(), strict=True
    ):
        for method, chance in methods:
            setting = {None: "", math.inf: ", raw lookup"}.get(chance, f", p_e = {chance}")
            found = curve(method, chance)
            aps[method + setting] = found.ap
            style = {"color": "0.8", "linewidth": 5} if method == "exact" else {"linewidth": 1.2}
            axes.plot(
                found.recall, found.precision, label=f"{method}{setting}: {found.ap:.3f}", **style
            )
        axes.set(title=title, xlabel="recall", ylabel="precision", xlim=(0, None), ylim=(0, 1.02))
        axes.legend(loc="lower left")
    study.write(aps, table=[["method", "AP"], *aps.items()], figure=figure)


if __name__ == "__main__":
    raise SystemExit(launch(main, __doc__))
