"""The latent update: the best placement of the model on each labelled box."""

import math
from itertools import chain

import numpy as np
from PIL import Image

from dpmjax.detection import programs
from dpmjax.detection.boxes import area, clip_boxes, iou
from dpmjax.detection.layout import level_of_height, levels_between, with_finer_levels
from dpmjax.detection.scan import plan_pieces, scan
from dpmjax.features.plan import CELL_SIZE
from dpmjax.features.pyramid import Pyramid
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.vectors import Example, Layout
from dpmjax.models.hierarchy import Geometry
from dpmjax.search.roots import plan_roots

_SCALE_RANGE = 0.3  # Octaves either way. Beyond it the areas alone rule out an IoU of 0.7.
_CONTEXT_CELLS = 3  # Root cells around the box: for moving, and for HOG's dropped border.


def best_placement(
    layout: Layout,
    views: list[programs.View],
    min_size: float | None,
    config: TrainConfig,
    image: np.ndarray,
    box: np.ndarray,
) -> Example | None:
    """Searches every component, flip, scale and position near `box`, on a crop around it.

    Returns the best-scoring placement whose box overlaps it enough, if there is one.
    """
    per_octave = config.levels_per_octave
    candidates = [_levels_near(each, box, min_size, config) for each in layout.geometries]
    if not any(candidates):
        return None
    root_cell = CELL_SIZE * 2 ** (max(each[-1] for each in candidates if each) / per_octave)
    finest = (
        min(each[0] for each in candidates if each) - (layout.geometries[0].depth - 1) * per_octave
    )
    halvings = max(finest // per_octave, 0)
    crop, box = _crop(image, box, _CONTEXT_CELLS * root_cell, 2**halvings)
    numbers = [[number - halvings * per_octave for number in each] for each in candidates]
    levels = with_finer_levels(chain(*numbers), layout.geometries[0].depth, per_octave)
    [plan] = plan_pieces((crop.shape[0], crop.shape[1]), levels, per_octave, split="whole")
    centre = (box[1] + box[3]) / 2, (box[0] + box[2]) / 2

    def visit(pyramid: Pyramid, _: int) -> Example | None:
        best_score, best = -np.inf, None
        for component, number, mirrored in views:
            if not numbers[number]:
                continue
            # Each of the few roots is followed: the best of their block may miss the box.
            side = 3 if config.inference == "exact" else 1
            roots = plan_roots(
                component.geometry,
                plan.levels,
                side,
                numbers=numbers[number],
                around=centre,
                min_capacity=128,
            )
            found = programs.search(component, pyramid, roots, config.inference)
            slots = np.flatnonzero(found.scores > best_score)
            boxes = programs.boxes_of(component.geometry, plan, found, slots)[0]
            overlaps = iou(np.asarray(clip_boxes(boxes, crop.shape)), box[None])[:, 0]
            if len(slots := slots[overlaps >= config.positive_overlap]):
                slot = slots[[found.scores[slots].argmax()]]
                best_score = found.scores[slot[0]]
                best = number, mirrored, pyramid, found.levels[slot], found.places[slot]
        return layout.examples(*best)[0] if best else None

    return scan(crop, [plan], visit)[0]


def within_reach(geometry: Geometry, box: np.ndarray, min_size: float | None) -> bool:
    """Tells whether the model runs at a scale near enough to the size of `box`."""
    smallest = (min_size or geometry.native_height) / geometry.shape[0]
    thick = np.min(box[2:] - box[:2]) >= 2
    return thick and _matching_cell(geometry, box) >= smallest * 2**-_SCALE_RANGE


def _matching_cell(geometry: Geometry, box: np.ndarray) -> float:
    """Returns the cell size in pixels at which the root has the area of `box`."""
    return math.sqrt(area(box) / math.prod(geometry.shape))


def _levels_near(
    geometry: Geometry, box: np.ndarray, min_size: float | None, config: TrainConfig
) -> range:
    per_octave = config.levels_per_octave
    rows = geometry.shape[0]
    middle = round(level_of_height(rows, _matching_cell(geometry, box) * rows, per_octave))
    steps = round(_SCALE_RANGE * per_octave)
    levels = levels_between(
        rows, per_octave, min_size or geometry.native_height, None, middle + steps
    )
    return range(max(middle - steps, levels.start), levels.stop)


def _crop(
    image: np.ndarray, box: np.ndarray, context: float, shrink: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the box's surroundings, shrunk by a whole factor, and the box within them."""
    region = clip_boxes(box + context * np.array([-1, -1, 1, 1]), image.shape)
    x1, y1, x2, y2 = np.round(region).astype(int)
    crop = np.asarray(Image.fromarray(image[y1:y2, x1:x2]).reduce(shrink))
    return crop, (box - [x1, y1, x1, y1]) / shrink
