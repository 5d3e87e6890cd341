"""Searches every view, scale and position near a labelled box."""

import dataclasses
import math
from collections.abc import Callable, Container, Iterable, Sequence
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
from dpmjax.features.networks.network import FeatureMap
from dpmjax.features.plan import CELL_SIZE, Levels
from dpmjax.features.pooled import ROW
from dpmjax.features.pyramid import Pyramid
from dpmjax.learning.initialise import levels_near
from dpmjax.models.hierarchy import Geometry
from dpmjax.search.methods import Exact
from dpmjax.search.placements import Placements
from dpmjax.search.roots import Region, plan_roots
from dpmjax.search.stars.sites import Sites

_RESCORED_AT_ONCE = 512
_NEAREST_POOLED = 6  # Levels.

Seen = np.ndarray | FeatureMap
Fits = Callable[[np.ndarray], Array]


def search_boxes[Result](
    searcher: Searcher,
    image: Seen,
    boxes: Iterable[np.ndarray],
    overlap: float,
    use: Callable[[Pyramid, Placements], Result],
) -> list[Result | None]:
    """Finds the placements that have at least the IoU `overlap` with each of a photo's boxes.

    Returns:
        For each box, `use(pyramid, hits)` with the hits best first and their boxes in the image's
        pixels; or None if there are none.
    """
    if not isinstance(image, FeatureMap):
        return [_in_crop(searcher, image, box, overlap, use) for box in boxes]
    [piece], target = searcher.lay_out(image.shape), searcher.target
    searched = [
        np.array(each, int) for each in target.root_levels((image.shape[0], image.shape[1]))
    ]

    def on_box(pyramid: Pyramid, box: np.ndarray) -> Result | None:
        def nearest(geometry: Any, numbers: np.ndarray) -> list[int]:
            inner = np.array(geometry.box_shape)
            sides = inner * image.shape[:2] / np.stack(np.divmod(numbers, ROW), axis=1)
            misfit = abs(np.log(sides / (box[2:] - box[:2])[::-1])).sum(axis=1)
            return list(numbers[np.argsort(misfit, kind="stable")[:_NEAREST_POOLED]].tolist())

        def fits(found: np.ndarray) -> Array:
            return iou(clip_boxes(found, image.shape), box[None])[:, 0] >= overlap

        numbers = list(map(nearest, target.geometries, searched))
        hits = _hits_near(searcher, pyramid, piece.bucket, numbers, box, fits)
        return use(pyramid, hits) if len(hits) else None

    return scan(image, searcher.features, [piece], lambda own, _: [on_box(own, b) for b in boxes])[
        0
    ]


def _in_crop[Result](
    searcher: Searcher,
    image: np.ndarray,
    box: np.ndarray,
    overlap: float,
    use: Callable[[Pyramid, Placements], Result],
) -> Result | None:
    """Is `search_boxes` for one box, on a pyramid of the few levels and pixels around it."""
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
        hits = _hits_near(searcher, pyramid, piece.bucket, numbers, (box - origin) / shrink, fits)
        moved = {name: hits.rows[name] * shrink + origin for name in ("boxes", "filter_boxes")}
        return use(pyramid, hits.replace(**moved)) if len(hits) else None

    return scan(crop, searcher.features, [piece], visit)[0]


def _hits_near(
    searcher: Searcher,
    pyramid: Pyramid,
    bucket: int,
    numbers: Sequence[Container[int]],
    box: np.ndarray,
    fits: Fits,
) -> Placements:
    """Returns the placements that fit, best first, in each view's levels of some numbers."""
    table = pyramid.levels
    if searcher.model.family == "star":
        [sites] = searcher.target.roots(table, numbers, bucket)
        roots = _roots_that_fit(searcher, table, sites, fits)
        found = [rescored(searcher, pyramid, Bundle.of(sites), roots)]
    else:
        centre = box.reshape(2, 2).mean(axis=0)[::-1]
        found = searcher.search(pyramid, _roots_around(searcher, table, numbers, centre))
    hits = searcher.hits(table, found, -np.inf)
    return hits[fits(hits.boxes)].best_first()


def rescored(searcher: Searcher, pyramid: Pyramid, sites: Bundle, roots: Placements) -> Placements:
    """Places a star's parts for any number of roots, with one compiled program."""
    slots = np.arange(_RESCORED_AT_ONCE)
    chunks = [roots[:0]]
    for first in range(0, len(roots), len(slots)):
        chunk, used = roots[(first + slots) % len(roots)], first + slots < len(roots)
        chunks.append(searcher.rescore(0, pyramid, sites, chunk, used)[used])
    return Placements.joined(chunks)


def _roots_around(
    searcher: Searcher, levels: Levels, numbers: Sequence[Container[int]], centre: np.ndarray
) -> list[Bundle]:
    """Returns each view's 3 x 3 roots nearest a pixel (y, x), in each of its levels."""
    # Each of the few roots is followed: the best of their block may miss the box.
    side, roots = 3 if isinstance(searcher.settings.method, Exact) else 1, []
    middle = centre / np.column_stack([levels.cell_size, levels.cell_width]).clip(1e-3)
    for geometry, own in zip(searcher.target.geometries, numbers, strict=True):
        nearest = np.round(middle - np.divide(geometry.shape, 2)).astype(int)
        region = Region.of(levels, own).within(nearest - 1, nearest + 2)
        tiles: Any = plan_roots(cast(Geometry, geometry), levels, 1, region)
        roots.append(Bundle.of(Tiles.covering(tiles.origin, tiles.extent, side, places=4)))
    return roots


def _roots_that_fit(searcher: Searcher, levels: Levels, sites: Sites, fits: Fits) -> Placements:
    """Returns a star's roots whose boxes fit. Those of a cut object may cross the border."""
    geometries, rows = searcher.target.geometries, [np.zeros((0, 4), np.int32)]
    for level, view in np.argwhere((sites.last_root >= sites.first_root).all(axis=2)):
        first, last = sites.first_root[level, view], sites.last_root[level, view]
        corners = np.indices((last + 1 - first).tolist()).reshape(2, -1).T + first
        boxes = np.hstack([corners[:, ::-1], (corners + geometries[view].shape)[:, ::-1]])
        cell = [levels.cell_width[level], levels.cell_size[level]] * 2
        corners = corners[fits((boxes + searcher.finder.frames.inset) * cell)]
        rows.append(np.column_stack([np.tile([view, level], (len(corners), 1)), corners]))
    table, filters = np.concatenate(rows, dtype=np.int32), geometries[0].filter_count
    return Placements.empty(len(table), filters, filters, np).replace(
        views=table[:, 0], levels=table[:, 1], places=table[:, None, 2:].repeat(filters, axis=1)
    )
