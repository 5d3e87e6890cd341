r"""Figure 1: where `cf` evaluates each resolution, at the scale of a photo's best detection.

Example: python -m dpmjax.experiments.figure1 --data=INRIAPerson --model=person-cf \
             --workdir=runs/inria
"""

import jax.numpy as jnp
import numpy as np
from absl import flags
from matplotlib.figure import Figure

from dpmjax._kernels.tiles import Tiles
from dpmjax._runtime.compilation import Bundle, compiled
from dpmjax.cli.command import Command
from dpmjax.detection.detector import detect
from dpmjax.errors import InputError
from dpmjax.experiments.measure import over_cf
from dpmjax.experiments.study import Study, launch
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.images import read_image
from dpmjax.models.hierarchy import Component, parts_at
from dpmjax.models.model import Model
from dpmjax.plots.detections import draw_detections
from dpmjax.scoring.filters import responses
from dpmjax.search.placements import Placements

_responses = compiled(responses, static_argnames="side")


def main(command: Command) -> None:
    """Runs the experiment."""
    command.flag(
        flags.DEFINE_string, "image", None, "The photo. Default: the first with the class."
    )
    study = Study(command, "figure1")
    label = study.labels[0]
    study.test.require(label)
    first = next(photo for photo in study.test.photos if len(photo.boxes(label)[0]))
    image, model = read_image(study.given.image or first.path), study.model(label)
    maps = _score_maps(model, image)

    figure = Figure((3.2 * (len(maps) + 1), 3.7), layout="constrained")
    photo, *panels = figure.subplots(1, len(maps) + 1, subplot_kw={"xticks": [], "yticks": []})
    photo.imshow(draw_detections(image, detect(model, image, method="cf")))
    photo.set_title("detections")
    shares = [float(np.isfinite(scores).mean()) for scores in maps]
    for depth, axes in enumerate(panels):
        axes.imshow(maps[depth], "turbo", interpolation="nearest")
        axes.set_title(
            f"{'one part of depth ' + str(depth) if depth else 'root'}: {shares[depth]:.0%}"
        )
    study.write({"share_of_places_evaluated": shares}, figure=figure)


def _score_maps(model: Model, image: np.ndarray) -> list[np.ndarray]:
    """Returns the response of each depth's first filter, with NaN where `cf` did not look."""

    def look(_: object, view: int, pyramid: Pyramid, roots: Bundle, found: Placements) -> tuple:
        if not found.count:
            return -np.inf, []
        return found.scores.max(), _maps_at(model.views[view], pyramid, roots.opened(), found)

    if not (results := [each for each in over_cf(model, image, look) if each[1]]):
        raise InputError("the image is too small for the model")
    return max(results, key=lambda result: result[0])[1]


def _maps_at(
    component: Component, pyramid: Pyramid, roots: Tiles, found: Placements
) -> list[np.ndarray]:
    geometry, level = component.geometry, found.levels[found.scores.argmax()]
    used = (found.levels == level) & np.isfinite(found.scores)
    corners = np.asarray(roots.locate(jnp.arange(roots.capacity))[1])
    origin, extent = np.asarray(roots.origin)[level], np.asarray(roots.extent)[level]
    side, maps = geometry.root_block, []
    for depth, levels in enumerate(pyramid.depth_levels(found.levels, geometry.depth)):
        part = parts_at(depth).start
        values = np.asarray(
            _responses(component.filters[part, None], pyramid, levels, corners[None], side)
        )
        scores = np.full(extent + side, np.nan)
        for (y, x), window in zip(
            corners[used] - origin, values[0].transpose(2, 0, 1)[used], strict=True
        ):
            scores[y : y + side, x : x + side] = window
        maps.append(scores[: extent[0], : extent[1]])
        # A first child rests at its parent's corner.
        corners, side = 2 * found.places[:, part] - geometry.reach, geometry.window
        origin, extent = 2 * origin - geometry.reach, 2 * (extent - 1) + side
    return maps


if __name__ == "__main__":
    raise SystemExit(launch(main, __doc__))
