r"""Figure 1: where `cf` evaluates each resolution, at the scale of a photo's best detection.

Example: python -m dpmjax.experiments.figure1 --data=INRIAPerson --model=person-cf \
             --workdir=runs/inria
"""

import jax.numpy as jnp
import numpy as np
from absl import flags
from matplotlib.figure import Figure

from dpmjax._runtime.compilation import compiled
from dpmjax.cli.command import Command
from dpmjax.detection.detector import detect
from dpmjax.detection.hierarchy_search import HierarchySearch
from dpmjax.detection.model_search import Piece
from dpmjax.detection.scan import scan
from dpmjax.detection.settings import settings_for
from dpmjax.errors import InputError
from dpmjax.experiments.study import Study, launch
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.images import read_image
from dpmjax.models.hierarchy import Component, Hierarchy, parts_at
from dpmjax.plots.detections import draw_detections
from dpmjax.scoring.filters import responses
from dpmjax.scoring.placement import part_levels
from dpmjax.search.roots import Hypotheses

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


def _score_maps(model: Hierarchy, image: np.ndarray) -> list[np.ndarray]:
    """Returns the response of each depth's first filter, with NaN where `cf` did not look."""
    search = HierarchySearch(model, settings_for(model, {"method": "cf"}))
    plans, places = search.lay_out(image.shape)

    def visit(pyramid: Pyramid, index: int) -> list[tuple[float, list[np.ndarray]]]:
        results = []
        for view, (found, _) in enumerate(search.visit(Piece(pyramid, {}), places[index])):
            component, roots = model.views[view], places[index][model.view_components[view]]
            if roots.count:
                level = int(found.levels[found.scores.argmax()])
                first = np.asarray(roots.locate(jnp.arange(roots.capacity))[1])
                bounds = np.asarray(roots.origin)[level], np.asarray(roots.extent)[level]
                maps = _maps_at(component, pyramid, found, level, first, *bounds)
                results.append((float(found.scores.max()), maps))
        return results

    results = [result for piece in scan(image, plans, visit) for result in piece]
    if not results:
        raise InputError("the image is too small for the model")
    return max(results, key=lambda result: result[0])[1]


def _maps_at(
    component: Component,
    pyramid: Pyramid,
    found: Hypotheses[np.ndarray],
    level: int,
    corners: np.ndarray,
    origin: np.ndarray,
    extent: np.ndarray,
) -> list[np.ndarray]:
    geometry = component.geometry
    used = np.asarray((found.levels == level) & np.isfinite(found.scores))
    side, maps = geometry.root_block, []
    for depth, levels in enumerate(part_levels(pyramid, found.levels, geometry.depth)):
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
        corners, side = 2 * np.asarray(found.places[:, part]) - geometry.reach, geometry.window
        origin, extent = 2 * origin - geometry.reach, 2 * (extent - 1) + side
    return maps


if __name__ == "__main__":
    raise SystemExit(launch(main, __doc__))
