"""The start of training: root shapes from the boxes, and first examples from warped crops."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from dpmjax.detection.boxes import area
from dpmjax.detection.layout import Sampling, level_of_height, levels_between
from dpmjax.detection.pieces import Piece
from dpmjax.detection.scan import scan
from dpmjax.features.kinds import as_features
from dpmjax.features.networks.network import FeatureMap, map_grid
from dpmjax.features.plan import CELL_SIZE, Scales
from dpmjax.features.pooled import FINEST_ROOT_CELL, box_windows, with_shapes
from dpmjax.features.pyramid import Pyramid, pyramid_from_levels
from dpmjax.learning.config import Recipe, TrainConfig
from dpmjax.learning.vectors import Example, Layout
from dpmjax.models.hierarchy import MAX_FILTER_CELLS, Geometry
from dpmjax.models.model import AnyGeometry
from dpmjax.models.star import MAX_ROOT_SIDE

MIN_ROOT_SIDE = 3
USUAL_ENLARGEMENT = 2
_CONTEXT_CELLS = 2  # A level drops one ring of cells, and HOG normalises with it.
_BOXES_AT_USUAL_C, _PHOTOS_AT_USUAL_C = 2500, 400
_LEAST_FILL = 0.5  # Of the smallest root.
_SCALE_RANGE = 0.3  # Octaves either way. Beyond it the areas alone rule out an IoU of 0.7.


class Design(NamedTuple):
    """The components' structures, each box's first component [boxes], and the model's min_size."""

    geometries: tuple[AnyGeometry, ...]
    groups: np.ndarray
    min_size: float | None

    @property
    def native_height(self) -> int:
        """The least height in pixels at which no component needs an enlarged image."""
        return max(each.native_height for each in self.geometries)


def completed(
    config: TrainConfig, boxes: np.ndarray, photos: int = _PHOTOS_AT_USUAL_C
) -> TrainConfig:
    """Chooses the open settings that follow from the number and sizes of the boxes [n, 4]."""
    small = max(float(np.percentile((boxes[:, 2:] - boxes[:, :2]).min(axis=1), 30)), 1)

    def enlargement(depth: int) -> float:
        """Returns what it takes for the smallest root to fit the smaller boxes."""
        geometry = dataclasses.replace(config, depth=depth).geometry((MIN_ROOT_SIDE, 1))
        return geometry.native_height / small

    deep = not config.pooled and enlargement(3) <= (config.max_enlargement or USUAL_ENLARGEMENT)
    depth = config.depth or 2 + deep
    names = "mirror", "max_root_cells", "mining_steps", "mining_laps", "latent_folds"
    chosen = {name: getattr(config.recipe, name) for name in names if getattr(config, name) is None}
    if as_features(config.features or "hog").mirror_order is None:
        chosen["mirror"] = "none"
    # A network finds few hard negatives in few photos, and they would count for too little.
    scarcity = max(_PHOTOS_AT_USUAL_C / photos, 1) ** 0.25 if config.pooled else 1
    # C suits five filters, and one has a fifth of their cells.
    scarcity *= 5 if config.pooled and depth == 1 and config.family != "star" else 1
    return dataclasses.replace(
        config,
        **chosen,
        depth=depth,
        max_enlargement=config.max_enlargement
        or float(np.clip(enlargement(depth), USUAL_ENLARGEMENT, 4)),
        # Beyond a few thousand boxes the loss is a mean, so that it never swamps the regulariser.
        c=config.c or config.recipe.c * scarcity * min(_BOXES_AT_USUAL_C / len(boxes), 1),
    )


def design(boxes: np.ndarray, config: TrainConfig) -> Design:
    """Shares boxes [n, 4] equally between components by aspect ratio, and shapes each root."""
    sides: np.ndarray = boxes[:, 2:] - boxes[:, :2]
    widths, heights = sides.clip(min=1).T
    enlargement = config.max_enlargement or USUAL_ENLARGEMENT
    recipe, aspects = config.recipe, np.log(heights / widths)
    count = min(config.components or _component_count(aspects, recipe), len(boxes))
    groups = np.argsort(np.argsort(aspects, kind="stable")) * count // len(boxes)
    if config.pooled:  # Its levels stretch, so one root serves every shape and size.
        inner = config.root_rows or MIN_ROOT_SIDE, config.root_columns or MIN_ROOT_SIDE
        return Design((config.geometry(inner),) * count, groups, None)
    # The side in pixels of the smallest root cell that the allowed enlargement gives.
    cell = config.geometry((1, 1)).native_height / enlargement

    def shape(members: np.ndarray) -> tuple[int, int]:
        if config.root_rows and config.root_columns:
            return config.root_rows, config.root_columns
        small_area = np.percentile((widths * heights)[members], 12)
        cells = min(small_area / cell**2, recipe.max_root_cells)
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


def aspects_of(boxes: np.ndarray) -> tuple[float, float]:
    """Returns the least and most width over height to seek. Few boxes [n, 4] get a wider margin."""
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).clip(min=1).T
    least, most = np.percentile(widths / heights, [2, 98])
    margin = 1.3 + 2 / math.sqrt(len(boxes))
    return float(f"{least / margin:.3g}"), float(f"{most * margin:.3g}")


def warped_example(
    layout: Layout, component: int, image: np.ndarray | FeatureMap, box: np.ndarray
) -> Example:
    """Stretches the image so that the root covers `box` exactly, with every part at rest."""
    geometry = layout.geometries[component]

    def extract(pyramid: Pyramid, before: int) -> Example:
        """Takes the root from the last level, with so many of its cells before it."""
        shifts = before << geometry.filter_depths[:, None]
        places = (geometry.rest_places + shifts)[None].astype(np.int32)
        root_entry, view = np.array([geometry.depth - 1], np.int32), component * layout.flips
        [features] = layout.vectors(pyramid, view, root_entry, places)
        return Example(component, features.astype(np.float16))

    if isinstance(image, FeatureMap):
        return extract(_pooled_on(image, box, geometry), 1)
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

    plan = Sampling.of(Scales(1), layout.features).plan(size[::-1], range(geometry.depth))
    return scan(
        warped, layout.features, [Piece.of(plan)], lambda own, _: extract(own, _CONTEXT_CELLS)
    )[0]


def _pooled_on(seen: FeatureMap, box: np.ndarray, geometry: Geometry) -> Pyramid:
    """Returns a level for each depth, whose window on a box starts one root's cell in."""
    cells, levels = np.asarray(seen.cells), {}
    sides = (box[2:] - box[:2])[::-1] / seen.shape[:2] * cells.shape[:2]
    heights, widths = np.log2(sides / geometry.box_shape)
    for depth in range(geometry.depth):
        shape = geometry.shape[0] << depth, geometry.shape[1] << depth
        [window] = box_windows(cells, box[None], seen.shape, shape, geometry.border << depth)
        window = with_shapes(window, np.array(heights - depth), np.array(widths - depth))
        before = (1 << depth) - 1, 0  # The level's own ring is one more.
        levels[-depth] = np.pad(window, [before, before, (0, 0)])
    return pyramid_from_levels(levels, levels_per_octave=1, outside=np.zeros(cells.shape[-1]))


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


def within_reach(geometry: AnyGeometry, box: np.ndarray, min_size: float | None) -> bool:
    """Tells whether the model runs at a scale near enough to the size of `box`."""
    smallest = (min_size or geometry.native_height) / geometry.shape[0]
    thick = np.min(box[2:] - box[:2]) >= 2
    return thick and _matching_cell(geometry, box) >= smallest * 2**-_SCALE_RANGE


def within_map(
    geometry: AnyGeometry, box: np.ndarray, shape: tuple[int, ...], map_cells: int
) -> bool:
    """Is `within_reach` for a network's feature map of a photo of some shape."""
    sides = (box[2:] - box[:2])[::-1] / shape[:2] * map_grid(shape, map_cells)
    least = np.multiply(geometry.box_shape, FINEST_ROOT_CELL)
    return bool(np.minimum(sides / least, 1).prod() >= _LEAST_FILL)


def _matching_cell(geometry: AnyGeometry, box: np.ndarray) -> float:
    """Returns the cell size in pixels at which the root has the area of `box`."""
    return math.sqrt(area(box) / math.prod(geometry.shape))


def levels_near(geometry: AnyGeometry, box: np.ndarray, min_size: float, per_octave: int) -> range:
    """Returns the numbers of the levels at which the root has about the size of `box`."""
    rows = geometry.shape[0]
    middle = round(level_of_height(rows, _matching_cell(geometry, box) * rows, per_octave))
    steps = round(_SCALE_RANGE * per_octave)
    levels = levels_between(rows, per_octave, min_size, None, middle + steps)
    return range(max(middle - steps, levels.start), levels.stop)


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
