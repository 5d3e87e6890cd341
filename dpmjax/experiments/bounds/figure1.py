r"""Figure 1: one part's score, its estimate by lookup, and the bounds around that.

Example: python -m dpmjax.experiments.bounds.figure1 --data=VOC2007 --model=bicycle_final.mat \
             --workdir=runs/bounds
"""

import numpy as np
from absl import flags
from matplotlib.figure import Figure

from dpmjax.cli.command import Command
from dpmjax.errors import InputError
from dpmjax.experiments.bounds.intervals import Intervals, part_intervals
from dpmjax.experiments.bounds.study import BoundsStudy
from dpmjax.experiments.study import launch
from dpmjax.io.images import read_image

_CELL_SIZE = 8


def main(command: Command) -> None:
    """Runs the experiment, on the part that scores highest in the photo."""
    command.flag(
        flags.DEFINE_string, "image", None, "The photo. Default: the first with the class."
    )
    study = BoundsStudy(command, "figure1")
    model, photos = study.models[0], study.test.photos
    first = next((photo for photo in photos if len(photo.boxes(model.label)[0])), photos[0])
    image = read_image(study.given.image or first.path)
    if min(image.shape[:2]) < 8 * _CELL_SIZE:
        raise InputError("the image is too small for a part")
    every = part_intervals(model, image, _CELL_SIZE)
    row, _, part = np.unravel_index(every.scores.argmax(), every.scores.shape)
    own = Intervals(*(values[..., part] for values in every))
    scores, estimates, radius = own.scores, own.estimates, own.radius(0.5)

    figure = Figure((11, 7.5), layout="constrained")
    axes = figure.subplot_mosaic("abc;def;ggg")
    same = {"vmin": (estimates - radius).min(), "vmax": scores.max()}
    panels = [
        ("photo", image, {}),
        ("score s", scores, same),
        ("estimate by lookup", estimates, same),
        ("standard deviation of its error", np.sqrt(own.variances), {}),
        ("lower bound, $p_e$ = 0.5", estimates - radius, same),
        ("upper bound, $p_e$ = 0.5", estimates + radius, same),
    ]
    for name, (title, values, limits) in zip("abcdef", panels, strict=True):
        axes[name].imshow(values, "turbo", **limits)
        axes[name].set(title=title, xticks=[], yticks=[])
    axes["b"].axhline(float(row), color="white", linewidth=0.7)
    line, columns = axes["g"], np.arange(scores.shape[1])
    for chance in (0.05, 0.5):
        low, high = (estimates[row] + side * own.radius(chance)[row] for side in (-1, 1))
        line.fill_between(
            columns, low, high, color="C0", alpha=chance / 2 + 0.1, label=f"$p_e$ = {chance}"
        )
    line.plot(estimates[row], "C0", label="estimate")
    line.plot(scores[row], "k", label="score")
    line.set(xlabel="column along the white line")
    line.legend(ncols=4)
    outside = float(np.mean(abs(scores - estimates) > radius))
    study.write({"part": part, "share_outside_at_0.5": outside}, figure=figure)


if __name__ == "__main__":
    raise SystemExit(launch(main, __doc__))
