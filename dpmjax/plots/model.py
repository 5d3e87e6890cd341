"""Draws a model: its filters at each resolution, and its springs."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Ellipse, Rectangle

from dpmjax.features.base import Features
from dpmjax.features.hog import HOG
from dpmjax.io.model_file import ModelLike, read_model
from dpmjax.models.hierarchy import Component, parts_at
from dpmjax.models.model import Model
from dpmjax.models.star import PART_SIDE, StarComponent
from dpmjax.plots.saving import Picture

_DRAWN_COST = 0.01


def draw_model(model: ModelLike) -> Figure:
    """Returns a panel for each class, with a row for each component: filters, then springs."""
    classes = (model if isinstance(model, Model) else read_model(model)).split()
    columns = math.ceil(math.sqrt(len(classes)))
    grid = math.ceil(len(classes) / columns), columns
    figure = Picture(layout="constrained")
    areas = figure.subfigures(*grid, squeeze=False).flat if len(classes) > 1 else [figure]
    sizes = [_draw_class(area, each) for area, each in zip(areas, classes, strict=False)]
    figure.set_size_inches(np.max(sizes, axis=0) * grid[::-1])
    return figure


def _draw_class(figure: Figure | SubFigure, model: Model) -> tuple[float, float]:
    """Returns the width and height in inches that the drawing needs."""
    aspects = np.array([each.shape[0] / each.shape[1] for each in model.geometries])
    panels = model.geometries[0].depth + 1
    figure.suptitle(model.label, parse_math=False)
    rows = figure.subplots(len(aspects), panels, squeeze=False, height_ratios=list(aspects))
    for row, component in zip(rows, model.components, strict=True):
        if model.family == "star":
            _draw_star(row, component, model.features, model.reach)
        else:
            for depth, axes in enumerate(row[:-1]):
                draw_filters(axes, component, depth, model.features)
            _draw_springs(row[-1], component)
        high, wide = component.geometry.shape
        row[-1].set(xlim=(0, wide), ylim=(high, 0), xticks=[], yticks=[], aspect="equal")
        row[-1].set_title("springs", fontsize="medium")
    links = "" if model.family == "star" else " Red: lateral links, thicker if stiffer."
    figure.supxlabel(f"Ellipses: the move that costs {_DRAWN_COST}.{links}", fontsize="small")
    width = min(3.2, 5.5 / aspects.max())
    return width * panels + 0.4, (width * aspects + 0.5).sum() + 0.7


def draw_filters(axes: Axes, component: Component, depth: int, features: Features = HOG) -> None:
    """Draws the filters of one depth where they rest."""
    geometry, parts = component.geometry, parts_at(depth)
    shape = np.multiply(geometry.shape, 2**depth)
    _draw_placed(axes, features, component.filters[parts], geometry.rest_places[parts], shape)


def _draw_placed(axes: Axes, features: Features, filters: Any, places: Any, shape: Any) -> None:
    """Draws filters [n, rows, columns, channels] at places [n, 2] in an area of `shape` cells."""
    rows, columns = filters.shape[1:3]
    places = places - np.minimum(places.min(axis=0), 0)
    height, width = np.maximum(shape, places.max(axis=0) + np.array([rows, columns]))
    drawn = np.stack([np.atleast_3d(features.picture(each)) for each in np.asarray(filters)])
    zoom = math.ceil(drawn.shape[1] / rows)
    for axis, cells in enumerate((rows, columns), 1):  # A picture may have any size.
        drawn = drawn.take(np.arange(cells * zoom) * drawn.shape[axis] // (cells * zoom), axis)
    picture = np.zeros((height * zoom, width * zoom, 3))
    for pixels, (y, x) in zip(drawn, places, strict=True):
        under = picture[y * zoom : (y + rows) * zoom, x * zoom : (x + columns) * zoom]
        np.maximum(under, pixels, out=under)
        axes.add_patch(Rectangle((x, y), columns, rows, fill=False, color="#2196f3", linewidth=0.7))
    brightest = np.percentile(picture, 99.8) or 1
    axes.imshow((picture / brightest).clip(max=1), extent=(0, width, height, 0))
    axes.set_title(f"{len(filters)} parts" if len(filters) > 1 else "root", fontsize="medium")
    axes.set_axis_off()


def _draw_star(row: list[Axes], star: StarComponent, features: Features, reach: int | None) -> None:
    shape, anchors = np.array(star.geometry.shape), np.array(star.geometry.anchors)
    _draw_placed(row[0], features, star.root[None], np.zeros((1, 2), int), shape)
    _draw_placed(row[1], features, star.filters, anchors, 2 * shape)
    springs = np.asarray(star.springs)
    centres = (anchors + PART_SIDE / 2 - star.slopes / (2 * springs)) / 2
    moves = np.sqrt(_DRAWN_COST / springs).clip(max=reach)
    for (y, x), (height, width) in zip(centres, moves, strict=True):
        row[2].plot([shape[1] / 2, x], [shape[0] / 2, y], color="#2196f3", linewidth=0.7)
        row[2].add_patch(Ellipse((x, y), width, height, color="#2196f3", alpha=0.35))


def _draw_springs(axes: Axes, component: Component) -> None:
    geometry = component.geometry
    cell = 0.5 ** geometry.filter_depths[:, None]
    centres = ((geometry.rest_places + np.divide(geometry.shape, 2)) * cell)[:, ::-1]
    stiffness = np.asarray(component.laterals).mean(axis=1)
    for part in range(1, geometry.filter_count):
        parent, quadrant = divmod(part - 1, 4)
        axes.plot(*centres[[parent, part]].T, color="#2196f3", linewidth=0.7)
        if stiffness[part - 1] > 0:
            sibling = 4 * parent + 1 + (quadrant + 1) % 4
            width = 0.3 + 2 * stiffness[part - 1] / stiffness.max()
            axes.plot(*centres[[part, sibling]].T, color="#f44336", linewidth=width, alpha=0.7)
        moves = np.sqrt(_DRAWN_COST / np.maximum(component.springs[part - 1], 1e-9))
        height, width = 2 * np.minimum(moves, geometry.reach) * cell[part]
        axes.add_patch(Ellipse(centres[part], width, height, color="#2196f3", alpha=0.35))
