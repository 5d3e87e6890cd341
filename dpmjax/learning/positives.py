"""The latent update: the placements of the model on one labelled box."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from PIL import Image

from dpmjax.detection.boxes import area, clip_boxes, iou
from dpmjax.detection.hits import Hits
from dpmjax.detection.layout import level_of_height, levels_between
from dpmjax.detection.model_search import ModelSearch, Wanted
from dpmjax.detection.scan import plan_pieces, scan
from dpmjax.features.plan import CELL_SIZE
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.families import AnyGeometry

_SCALE_RANGE = 0.3  # Octaves either way. Beyond it the areas alone rule out an IoU of 0.7.
_CONTEXT_CELLS = 3  # Root cells around the box: for moving, and for HOG's dropped border.


def search_box[Result](
    search: ModelSearch,
    image: np.ndarray,
    box: np.ndarray,
    overlap: float,
    use: Callable[[Pyramid, Hits], Result],
) -> Result | None:
    """Searches every view, scale and position near `box`, on a crop around it.

    Returns:
        `use(pyramid, hits)` for the placements that have at least the IoU `overlap` with the box,
        best first and with boxes in the image's pixels; or None if there are none.
    """
    target, per_octave = search.target, search.target.per_octave
    candidates = [
        _levels_near(each, box, least, per_octave)
        for each, least in zip(target.geometries, target.min_sizes, strict=True)
    ]
    if not (levels := target.with_part_levels(candidates)):
        return None
    halvings = max(min(levels) // per_octave, 0)
    context = _CONTEXT_CELLS * CELL_SIZE * 2 ** (max(levels) / per_octave)
    region: np.ndarray = box + np.array([-context, -context, context, context])
    x1, y1, x2, y2 = map(round, clip_boxes(region, image.shape).tolist())
    shrink: int = 2**halvings
    origin: np.ndarray = np.array([x1, y1, x1, y1])
    crop = np.asarray(Image.fromarray(image[y1:y2, x1:x2]).reduce(shrink))

    def in_image(boxes: np.ndarray) -> np.ndarray:
        return boxes * shrink + origin

    def fits(boxes: np.ndarray) -> np.ndarray:
        clipped = np.asarray(clip_boxes(in_image(boxes), image.shape))
        return iou(clipped, box[None])[:, 0] >= overlap

    shift = halvings * per_octave
    shape = crop.shape[0], crop.shape[1]
    [plan] = plan_pieces(shape, {k - shift for k in levels}, per_octave, split="whole")
    # The levels keep the numbers that they have in the photo, on which a star's bias depends.
    plan = dataclasses.replace(plan, levels=plan.levels._replace(number=plan.levels.number + shift))
    left, top, right, bottom = (box - origin).tolist()
    wanted = Wanted(candidates, ((top + bottom) / 2 / shrink, (left + right) / 2 / shrink), fits)

    def visit(pyramid: Pyramid, _: int) -> Result | None:
        hits = search.hits_on(pyramid, plan, wanted).best_first()
        hits = dataclasses.replace(hits, boxes=in_image(hits.boxes), filters=in_image(hits.filters))
        return use(pyramid, hits) if len(hits) else None

    return scan(crop, [plan], visit)[0]


def within_reach(geometry: AnyGeometry, box: np.ndarray, min_size: float | None) -> bool:
    """Tells whether the model runs at a scale near enough to the size of `box`."""
    smallest = (min_size or geometry.native_height) / geometry.shape[0]
    thick = np.min(box[2:] - box[:2]) >= 2
    return thick and _matching_cell(geometry, box) >= smallest * 2**-_SCALE_RANGE


def _matching_cell(geometry: AnyGeometry, box: np.ndarray) -> float:
    """Returns the cell size in pixels at which the root has the area of `box`."""
    return math.sqrt(area(box) / math.prod(geometry.shape))


def _levels_near(geometry: AnyGeometry, box: np.ndarray, min_size: float, per_octave: int) -> range:
    rows = geometry.shape[0]
    middle = round(level_of_height(rows, _matching_cell(geometry, box) * rows, per_octave))
    steps = round(_SCALE_RANGE * per_octave)
    levels = levels_between(rows, per_octave, min_size, None, middle + steps)
    return range(max(middle - steps, levels.start), levels.stop)
