"""Draws how a training run went."""

import textwrap
from collections.abc import Sequence

from matplotlib.figure import Figure

from dpmjax.evaluation.curves import Curve
from dpmjax.plots.saving import Picture


def draw_curves(objectives: Sequence[float], curve: Curve | None, photos: str) -> Figure:
    """Plots the loss after each round, and precision against recall on some `photos`."""
    figure = Picture((9, 3.6), layout="constrained")
    loss, accuracy = figure.subplots(1, 2)
    loss.plot(objectives, "o-")
    loss.set(title="loss", xlabel="round", ylabel="SVM objective", ylim=(0, None))
    loss.locator_params(axis="x", integer=True)
    if curve:
        accuracy.plot(curve.recall, curve.precision)
    title = f"AP {curve.ap:.3f} on {photos}" if curve else "AP was not measured"
    accuracy.set_title(textwrap.fill(title, 56), fontsize="medium", parse_math=False)
    accuracy.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    return figure
