"""The latent update: the placements of the model on the labelled boxes."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
from PIL import Image

from dpmjax._kernels.arrays import Array
from dpmjax._kernels.tiles import Tiles
from dpmjax._runtime.compilation import Bundle
from dpmjax.detection.boxes import clip_boxes, iou
from dpmjax.detection.pieces import Piece
from dpmjax.detection.scan import scan
from dpmjax.detection.searcher import Searcher
from dpmjax.errors import InputError
from dpmjax.features.plan import CELL_SIZE, Levels
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.dataset import Photo
from dpmjax.learning.cache import ExampleCache
from dpmjax.learning.folds import weights_without_each_fold
from dpmjax.learning.initialise import face_one_way, levels_near, warped_example
from dpmjax.learning.survey import in_photos
from dpmjax.learning.task import Positive, Task
from dpmjax.learning.vectors import Example
from dpmjax.models.hierarchy import Geometry
from dpmjax.search.methods import Exact
from dpmjax.search.placements import Placements
from dpmjax.search.roots import Region, plan_roots
from dpmjax.search.stars.sites import Sites

_RESCORED_AT_ONCE = 512


def warp_positives(task: Task, cache: ExampleCache) -> int:
    """Gives each box a crop stretched to its root, with the parts at rest. Returns their number."""

    def place(image: np.ndarray, positive: Positive) -> Example:
        return warped_example(task.layout, positive.component, image, positive.box)

    for slot, example in _placed(task, "first positives", place):
        cache.set_positive(slot, example)
    cache.warped = True
    if task.config.mirror == "latent":
        for group in np.unique(cache.components[: task.boxes]).tolist():
            slots = np.flatnonzero(cache.components[: task.boxes] == group)
            cache.features[slots] = face_one_way(task.layout, group, cache.features[slots])
    return task.boxes


def update_positives(task: Task, cache: ExampleCache, weights: np.ndarray) -> int:
    """Is CCCP's concave step: gives each box the best placement on it, and counts those that moved.

    An older placement stays if it scores higher. A warped crop never does.
    """
    # A photo's boxes look alike, so they share a fold.
    sizes, weights = list(map(len, task.positives.values())), np.asarray(weights)
    folds = np.repeat(np.arange(len(sizes)) % cast(int, task.config.latent_folds), sizes)
    judges = weights_without_each_fold(task.problem(cache), weights, folds)
    searchers, overlap = list(map(task.searcher, judges)), task.config.positive_overlap
    if cache.warped:
        cache.signs[: task.boxes], cache.warped = 0, False

    def best(pyramid: Pyramid, hits: Placements) -> Example:
        return task.layout.examples(pyramid, hits[:1])[0]

    def place(image: np.ndarray, positive: Positive) -> Example | None:
        return search_box(searchers[folds[positive.slot]], image, positive.box, overlap, best)

    placed = _placed(task, "latent positives", place)
    moved = sum(cache.offer_positive(slot, new, judges[folds[slot]]) for slot, new in placed)
    if not cache.signs[: task.boxes].any():
        raise InputError(
            "the model fits none of the boxes: change the root's shape, or lower "
            "config.positive_overlap"
        )
    return moved


def _placed(
    task: Task, what: str, place: Callable[[np.ndarray, Positive], Example | None]
) -> Iterator[tuple[int, Example]]:
    """Yields the slot and example of each box that `place(image, positive)` gives one."""

    def visit(photo: Photo, image: np.ndarray) -> list[tuple[int, Example]]:
        own = task.positives[photo]
        own = [each._replace(box=np.asarray(clip_boxes(each.box, image.shape))) for each in own]
        return [(each.slot, example) for each in own if (example := place(image, each))]

    return (pair for found in in_photos(what, list(task.positives), visit) for pair in found)


def search_box[Result](
    searcher: Searcher,
    image: np.ndarray,
    box: np.ndarray,
    overlap: float,
    use: Callable[[Pyramid, Placements], Result],
) -> Result | None:
    """Searches every view, scale and position near `box`, on a crop around it.

    Returns:
        `use(pyramid, hits)` for the placements that have at least the IoU `overlap` with the box,
        best first and with boxes in the image's pixels; or None if there are none.
    """
    target, per_octave = searcher.target, searcher.target.per_octave
    pairs = zip(target.geometries, target.min_sizes, strict=True)
    numbers = [levels_near(each, box, least, per_octave) for each, least in pairs]
    if not (levels := target.with_part_levels(numbers)):
        return None
    # The crop leaves a root cell for moving, and those that the features see: all, if not local.
    reach = searcher.model.features.reach
    halvings = 0 if reach is None else max(min(levels) // per_octave, 0)
    cells = math.inf if reach is None else 1 + max(reach, 2)
    context = np.array([-1, -1, 1, 1]) * cells * CELL_SIZE * 2 ** (max(levels) / per_octave)
    x1, y1, x2, y2 = map(round, clip_boxes(box + context, image.shape).tolist())
    shrink, shift, origin = 2**halvings, halvings * per_octave, np.array([x1, y1, x1, y1])
    crop = np.asarray(Image.fromarray(image[y1:y2, x1:x2]).reduce(shrink))
    piece = Piece.of(searcher.sampling.plan(crop.shape[:2], {k - shift for k in levels}))
    # The levels keep the numbers that they have in the photo, on which a star's bias depends.
    table = piece.plan.levels._replace(number=piece.plan.levels.number + shift)

    def fits(boxes: np.ndarray) -> Array:
        return iou(clip_boxes(boxes * shrink + origin, image.shape), box[None])[:, 0] >= overlap

    def visit(pyramid: Pyramid, _: int) -> Result | None:
        pyramid = dataclasses.replace(pyramid, levels=table)
        if searcher.model.family == "star":
            [sites] = target.roots(table, numbers, piece.bucket)
            roots = _roots_that_fit(searcher, table, sites, fits)
            found = [rescored(searcher, pyramid, Bundle.of(sites), roots)]
        else:
            centre = ((box - origin) / shrink).reshape(2, 2).mean(axis=0)[::-1]
            found = searcher.search(pyramid, _roots_around(searcher, table, numbers, centre))
        hits = searcher.hits(table, found, -np.inf)
        hits = hits[fits(hits.boxes)].best_first()
        moved = {name: hits.rows[name] * shrink + origin for name in ("boxes", "filter_boxes")}
        return use(pyramid, hits.replace(**moved)) if len(hits) else None

    return scan(crop, searcher.features, [piece], visit)[0]


def rescored(searcher: Searcher, pyramid: Pyramid, sites: Bundle, roots: Placements) -> Placements:
    """Places a star's parts for any number of roots, with one compiled program."""
    slots = np.arange(_RESCORED_AT_ONCE)
    chunks = [roots[:0]]
    for first in range(0, len(roots), len(slots)):
        chunk, used = roots[(first + slots) % len(roots)], first + slots < len(roots)
        chunks.append(searcher.rescore(0, pyramid, sites, chunk, used)[used])
    return Placements.joined(chunks)


def _roots_around(
    searcher: Searcher, levels: Levels, numbers: list[range], centre: np.ndarray
) -> list[Bundle]:
    """Returns each view's 3 x 3 roots nearest a pixel (y, x), in each of its levels."""
    # Each of the few roots is followed: the best of their block may miss the box.
    side, roots = 3 if isinstance(searcher.settings.method, Exact) else 1, []
    middle = centre / np.maximum(levels.cell_size, 1e-3)[:, None]
    for geometry, own in zip(searcher.target.geometries, numbers, strict=True):
        nearest = np.round(middle - np.divide(geometry.shape, 2)).astype(int)
        region = Region.of(levels, own).within(nearest - 1, nearest + 2)
        tiles: Any = plan_roots(cast(Geometry, geometry), levels, 1, region)
        roots.append(Bundle.of(Tiles.covering(tiles.origin, tiles.extent, side, places=4)))
    return roots


def _roots_that_fit(searcher: Searcher, levels: Levels, sites: Sites, fits: Callable) -> Placements:
    """Returns a star's roots whose boxes fit. Those of a cut object may cross the border."""
    geometries, rows = searcher.target.geometries, [np.zeros((0, 4), np.int32)]
    for level, view in np.argwhere((sites.last_root >= sites.first_root).all(axis=2)):
        first, last = sites.first_root[level, view], sites.last_root[level, view]
        corners = np.indices((last + 1 - first).tolist()).reshape(2, -1).T + first
        boxes = np.hstack([corners[:, ::-1], (corners + geometries[view].shape)[:, ::-1]])
        corners = corners[fits(boxes * levels.cell_size[level])]
        rows.append(np.column_stack([np.tile([view, level], (len(corners), 1)), corners]))
    table, filters = np.concatenate(rows, dtype=np.int32), geometries[0].filter_count
    return Placements.empty(len(table), filters, filters, np).replace(
        views=table[:, 0], levels=table[:, 1], places=table[:, None, 2:].repeat(filters, axis=1)
    )
