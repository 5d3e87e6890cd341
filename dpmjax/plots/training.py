"""Draws how a training run went."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from dpmjax.evaluation.curves import Curve
from dpmjax.plots.saving import Picture


def draw_curves(objectives: Sequence[float], curve: Curve, photos: str) -> Figure:
    """Plots the loss after each round, and precision against recall on some `photos`."""
    figure = Picture((9, 3.6), layout="constrained")
    loss, accuracy = figure.subplots(1, 2)
    loss.plot(objectives, "o-")
    loss.set(title="loss", xlabel="round", ylabel="SVM objective", ylim=(0, None))
    loss.locator_params(axis="x", integer=True)
    accuracy.plot(curve.recall, curve.precision)
    title = f"AP {curve.ap:.3f} on {photos}"
    accuracy.set(title=title, xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    return figure
