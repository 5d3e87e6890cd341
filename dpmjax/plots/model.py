"""Draws a model: its filters at each resolution, and its springs."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse, Rectangle

from dpmjax.io.model_file import ModelLike, as_model
from dpmjax.models.hierarchy import Component, parts_at
from dpmjax.models.star import PART_SIDE, Star, StarComponent
from dpmjax.plots.saving import Picture

_GLYPH = 21
_DRAWN_COST = 0.01


def draw_model(model: ModelLike) -> Figure:
    """Returns a row of pictures for each component: the filters of each depth, then the springs."""
    model = as_model(model)
    shapes = np.array([each.shape for each in model.geometries])
    aspects = shapes[:, 0] / shapes[:, 1]
    panels = 3 if isinstance(model, Star) else model.geometries[0].depth + 1
    width = min(3.2, 5.5 / aspects.max())
    figure = Picture(
        (width * panels + 0.4, (width * aspects + 0.5).sum() + 0.7), layout="constrained"
    )
    figure.suptitle(model.label, parse_math=False)
    rows = figure.subplots(len(shapes), panels, squeeze=False, height_ratios=aspects)
    for number, row in enumerate(rows):
        if isinstance(model, Star):
            _draw_star(row, model.components[number], model.reach)
        else:
            for depth, axes in enumerate(row[:-1]):
                draw_filters(axes, model.components[number], depth)
            _draw_springs(row[-1], model.components[number])
    links = "" if isinstance(model, Star) else " Red: lateral links, thicker if stiffer."
    figure.supxlabel(f"Ellipses: the move that costs {_DRAWN_COST}.{links}", fontsize="small")
    return figure


def filter_picture(weights: np.ndarray) -> np.ndarray:
    """Draws the edges that a filter [rows, columns, 32] rewards, as a grey image."""
    y, x = np.mgrid[:_GLYPH, :_GLYPH] - _GLYPH // 2
    angles = np.arange(9)[:, None, None] * np.pi / 9
    # An edge runs across its gradient.
    strokes = np.clip(1.2 - abs(x * np.cos(angles) + y * np.sin(angles)), 0, 1)
    strokes *= np.hypot(y, x) <= _GLYPH // 2
    strength = weights[..., :27].clip(0).reshape(*weights.shape[:2], 3, 9).sum(axis=2)
    cells = (strength[..., None, None] * strokes).max(axis=2)
    return cells.swapaxes(1, 2).reshape(len(weights) * _GLYPH, -1)


def draw_filters(axes: Axes, component: Component, depth: int) -> None:
    """Draws the filters of one depth where they rest."""
    geometry, parts = component.geometry, parts_at(depth)
    shape = np.multiply(geometry.shape, 2**depth)
    _draw_placed(axes, np.asarray(component.filters[parts]), geometry.rest_places[parts], shape)


def _draw_placed(axes: Axes, filters: np.ndarray, places: np.ndarray, shape: np.ndarray) -> None:
    """Draws filters [n, rows, columns, 32] at places [n, 2] in an area of `shape` cells."""
    rows, columns = filters.shape[1:3]
    places = places - np.minimum(places.min(axis=0), 0)
    height, width = np.maximum(shape, places.max(axis=0) + filters.shape[1:3])
    picture = np.zeros((height * _GLYPH, width * _GLYPH))
    for weights, (y, x) in zip(filters, places, strict=True):
        under = picture[y * _GLYPH : (y + rows) * _GLYPH, x * _GLYPH : (x + columns) * _GLYPH]
        np.maximum(under, filter_picture(weights), out=under)
        axes.add_patch(Rectangle((x, y), columns, rows, fill=False, color="#2196f3", linewidth=0.7))
    brightest = np.percentile(picture, 99.8) or 1
    axes.imshow(picture, "gray", vmin=0, vmax=brightest, extent=(0, width, height, 0))
    axes.set_title(f"{len(filters)} parts" if len(filters) > 1 else "root", fontsize="medium")
    axes.set_axis_off()


def _draw_star(row: list[Axes], component: StarComponent, reach: int | None) -> None:
    shape, anchors = np.array(component.geometry.shape), np.array(component.geometry.anchors)
    _draw_placed(row[0], np.asarray(component.root)[None], np.zeros((1, 2), int), shape)
    _draw_placed(row[1], np.asarray(component.filters), anchors, 2 * shape)
    springs = np.asarray(component.springs)
    centres = (anchors + PART_SIDE / 2 - component.slopes / (2 * springs)) / 2
    moves = np.sqrt(_DRAWN_COST / springs).clip(max=reach)
    for (y, x), (height, width) in zip(centres, moves, strict=True):
        row[2].plot([shape[1] / 2, x], [shape[0] / 2, y], color="#2196f3", linewidth=0.7)
        row[2].add_patch(Ellipse((x, y), width, height, color="#2196f3", alpha=0.35))
    _frame_springs(row[2], component.geometry.shape)


def _draw_springs(axes: Axes, component: Component) -> None:
    geometry = component.geometry
    cell = 0.5 ** geometry.part_depths[:, None]
    centres = ((geometry.rest_places + np.divide(geometry.shape, 2)) * cell)[:, ::-1]
    stiffness = np.asarray(component.laterals).mean(axis=1)
    for part in range(1, geometry.parts):
        parent, quadrant = divmod(part - 1, 4)
        axes.plot(*centres[[parent, part]].T, color="#2196f3", linewidth=0.7)
        if stiffness[part - 1] > 0:
            sibling = 4 * parent + 1 + (quadrant + 1) % 4
            width = 0.3 + 2 * stiffness[part - 1] / stiffness.max()
            axes.plot(*centres[[part, sibling]].T, color="#f44336", linewidth=width, alpha=0.7)
        moves = np.sqrt(_DRAWN_COST / np.maximum(component.springs[part - 1], 1e-9))
        height, width = 2 * np.minimum(moves, geometry.reach) * cell[part]
        axes.add_patch(Ellipse(centres[part], width, height, color="#2196f3", alpha=0.35))
    _frame_springs(axes, geometry.shape)


def _frame_springs(axes: Axes, shape: tuple[int, int]) -> None:
    axes.set(xlim=(0, shape[1]), ylim=(shape[0], 0), xticks=[], yticks=[])
    axes.set_aspect("equal")
    axes.set_title("springs", fontsize="medium")
