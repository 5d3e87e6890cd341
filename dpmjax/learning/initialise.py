"""The start of training: root shapes from the boxes, and first examples from warped crops."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from dpmjax.detection.layout import with_finer_levels
from dpmjax.detection.scan import plan_pieces, scan
from dpmjax.features.plan import CELL_SIZE
from dpmjax.features.pyramid import Pyramid
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.recipes import RECIPES, Recipe
from dpmjax.learning.vectors import Example, Layout
from dpmjax.models.families import AnyGeometry
from dpmjax.models.hierarchy import MAX_FILTER_CELLS
from dpmjax.models.star import MAX_ROOT_SIDE

MIN_ROOT_SIDE = 3
USUAL_ENLARGEMENT = 2
_CONTEXT_CELLS = 2  # HOG drops one ring of cells, and normalises with it.


class Design(NamedTuple):
    """The components' structures, each box's first component [boxes], and the model's min_size."""

    geometries: tuple[AnyGeometry, ...]
    groups: np.ndarray
    min_size: float | None

    @property
    def native_height(self) -> int:
        """The least height in pixels at which no component needs an enlarged image."""
        return max(each.native_height for each in self.geometries)


def design(boxes: np.ndarray, config: TrainConfig) -> Design:
    """Shares boxes [n, 4] equally between components by aspect ratio, and shapes each root."""
    sides: np.ndarray = boxes[:, 2:] - boxes[:, :2]
    widths, heights = sides.clip(min=1).T
    enlargement = config.max_enlargement or USUAL_ENLARGEMENT
    recipe, aspects = RECIPES[config.family], np.log(heights / widths)
    count = min(config.components or _component_count(aspects, recipe), len(boxes))
    groups = np.argsort(np.argsort(aspects, kind="stable")) * count // len(boxes)
    # The side in pixels of the smallest root cell that the allowed enlargement gives.
    cell = config.geometry((1, 1)).native_height / enlargement

    def shape(members: np.ndarray) -> tuple[int, int]:
        if config.root_rows and config.root_columns:
            return config.root_rows, config.root_columns
        small_area = np.percentile((widths * heights)[members], 12)
        cells = min(small_area / cell**2, config.max_root_cells or recipe.max_root_cells)
        rows, columns = _root_shape(
            math.exp(np.median(aspects[members])), min(cells * config.root_scale, MAX_FILTER_CELLS)
        )
        longest = MAX_ROOT_SIDE if config.family == "star" else MAX_FILTER_CELLS
        return min(rows, longest), min(columns, longest)

    geometries = tuple(config.geometry(shape(groups == group)) for group in range(count))
    native = max(each.native_height for each in geometries)
    # Leave room for objects a little smaller than the small ones seen.
    wanted = max(0.9 * np.percentile(heights, 5), native / enlargement)
    min_size = config.min_size or (float(round(wanted)) if wanted < native else None)
    return Design(geometries, groups, min_size)


def warped_example(layout: Layout, component: int, image: np.ndarray, box: np.ndarray) -> Example:
    """Stretches the image so that the root covers `box` exactly, with every part at rest."""
    geometry = layout.geometries[component]
    rows, columns = np.add(geometry.shape, 2 * _CONTEXT_CELLS)
    context = np.tile((box[2:] - box[:2]) / geometry.shape[::-1] * _CONTEXT_CELLS, 2)
    region = box + context * [-1, -1, 1, 1]
    # Cut and shrink first, so that the padded crop's size follows the model's and not the photo's.
    root_cell = CELL_SIZE * 2 ** (geometry.depth - 1)
    factors = np.maximum((region[2:] - region[:2]) / (columns, rows) // (2 * root_cell), 1)
    start, end = (
        np.maximum(region[:2] // factors, 0) * factors,
        np.ceil(region[2:] / factors) * factors,
    )
    nearby = image[int(start[1]) : int(end[1]), int(start[0]) : int(end[0])]
    source = np.asarray(Image.fromarray(nearby).reduce(tuple(factors.astype(int).tolist())))
    region = (region - np.tile(start, 2)) / np.tile(factors, 2)
    x1, y1, x2, y2 = np.concatenate([np.floor(region[:2]), np.ceil(region[2:])]).astype(int)
    crop = source.take(np.arange(y1, y2), 0, mode="clip").take(np.arange(x1, x2), 1, mode="clip")
    size = int(columns * root_cell), int(rows * root_cell)
    inside = tuple(region - [x1, y1, x1, y1])
    warped = np.asarray(Image.fromarray(crop).resize(size, Image.Resampling.BILINEAR, inside))

    def extract(pyramid: Pyramid, _: int) -> Example:
        places = geometry.rest_places + _CONTEXT_CELLS * 2 ** geometry.part_depths[:, None]
        root_entry = np.array([geometry.depth - 1], np.int32)
        view = component * layout.flips
        [features] = layout.features(pyramid, view, root_entry, places[None].astype(np.int32))
        return Example(component, features.astype(np.float16))

    levels = with_finer_levels([geometry.depth - 1], geometry.depth, per_octave=1)
    return scan(warped, plan_pieces(size[::-1], levels, per_octave=1), extract)[0]


def face_one_way(layout: Layout, component: int, features: np.ndarray) -> np.ndarray:
    """Mirrors some of a component's examples [n, width] so that they tend to face the same way.

    The difference between an example and its mirror image changes sign with its facing, so the
    main axis of those differences separates left from right.
    """
    mirrored = layout.mirrored(component, features)
    stride = max(len(features) // 1000, 1)
    sample = features[::stride].astype(np.float32) - mirrored[::stride]
    axis = np.linalg.eigh(sample @ sample.T)[1][:, -1] @ sample
    facing = np.array([row @ axis for row in features])
    return np.where(facing[:, None] < 0, mirrored, features)


def _component_count(aspects: np.ndarray, recipe: Recipe) -> int:
    """Uses more components where one aspect ratio would fit too many boxes badly."""
    if np.subtract(*np.percentile(aspects, [90, 10])) <= math.log(2):
        return 1
    return int(np.clip(len(aspects) // recipe.boxes_per_component, 1, recipe.most_components))


def _root_shape(aspect: float, cells: float) -> tuple[int, int]:
    """Returns rows and columns with about the given ratio and at most about the given area."""
    elongation = max(aspect, 1 / aspect)
    short = max(math.floor(math.sqrt(cells / elongation) + 0.25), MIN_ROOT_SIDE)
    long = min(round(short * elongation), MAX_FILTER_CELLS // short)
    return (long, short) if aspect > 1 else (short, long)
