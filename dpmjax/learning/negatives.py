"""Hard-negative mining: the placements in a photo that the model wrongly likes."""

import hashlib
import itertools
import math
from collections.abc import Collection, Container, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from dpmjax.detection.boxes import clip_boxes, cover, iou
from dpmjax.detection.model_search import ModelSearch, Piece
from dpmjax.detection.scan import scan
from dpmjax.features.plan import MAX_PIXELS, MAX_SIDE
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.learning.cache import NegativeKey
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.vectors import Example, Layout
from dpmjax.models.hierarchy import Geometry

_ENOUGH_PHOTOS = 100
_AMPLE_PIXELS = 400_000


class Background(NamedTuple):
    """A photo to mine.

    Attributes:
        photo: The photo.
        turns: It is first given this many quarter turns anticlockwise.
        shrink: And it is shrunk by this factor.
        number: Its place among all backgrounds.
    """

    photo: Photo
    turns: int = 0
    shrink: int = 1
    number: int = 0

    def read(self, label: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the image as it is mined, and the class's boxes [n, 4] and crowds [m, 4]."""
        image, objects = self.photo.read(), self.photo.boxes(label)[0]
        image = np.asarray(Image.fromarray(image).reduce(self.shrink))
        boxes = np.concatenate([objects, self.photo.crowd_boxes(label)]) / self.shrink
        for _ in range(self.turns):
            (x1, y1, x2, y2), width = boxes.T, image.shape[1]
            image, boxes = np.rot90(image), np.column_stack([y1, width - x2, y2, width - x1])
        return image, boxes[: len(objects)], boxes[len(objects) :]


def backgrounds_of(data: Dataset, most_shrink: float, enlargement: float = 1) -> list[Background]:
    """Lists the fully labelled photos, or with none all photos.

    Where they are few, turning them shows more clutter. A large photo is shrunk, by at most
    `most_shrink`, since it would offer millions of negatives far smaller than any object. Only one
    that would be huge after the model's `enlargement` is shrunk further.
    """
    photos = [photo for photo in data.photos if photo.exhaustive] or data.photos
    turns = range(4 if len(photos) < _ENOUGH_PHOTOS else 1)

    def shrink(photo: Photo) -> int:
        pixels, longest = math.prod(photo.shape or ()), max(photo.shape or [1])
        ample = int(min(math.sqrt(pixels / _AMPLE_PIXELS), most_shrink))
        needed = enlargement * max(math.sqrt(pixels / MAX_PIXELS), longest / MAX_SIDE)
        # A pyramid's finest level may be a step finer than the smallest object asks for.
        return max(ample, math.ceil(3 * needed) if needed > 0.5 else 1)

    pairs = enumerate(itertools.product(photos, turns))
    return [Background(photo, turn, shrink(photo), number) for number, (photo, turn) in pairs]


def mine(
    layout: Layout,
    search: ModelSearch,
    config: TrainConfig,
    background: Background,
    steps: Collection[int],
    quota: int,
    known: Container[NegativeKey],
) -> list[tuple[NegativeKey, Example]]:
    """Returns the hardest negatives of a photo that are not `known`, away from its boxes.

    Only levels whose number modulo the levels per octave is in `steps` are searched. They share
    the `quota` equally, so that each piece of the pyramid is done with after one visit.
    """
    image, objects, crowds = background.read(search.model.label)
    plans, places = search.lay_out(image.shape, frozenset(steps))
    side = 1 if config.inference == "exact" else config.root_block
    origins = [
        each.overhang if isinstance(each, Geometry) else (0, 0) for each in layout.geometries
    ]

    def visit(pyramid: Pyramid, index: int) -> list[tuple[NegativeKey, Example]]:
        levels = plans[index].levels
        hits = search.hits(levels, search.visit(Piece(pyramid, {}), places[index]))
        boxes = np.asarray(clip_boxes(hits.boxes, image.shape))
        overlaps = np.maximum(iou(boxes, objects).max(axis=1, initial=0), cover(boxes, crowds))
        rows = np.flatnonzero(overlaps <= config.negative_overlap)

        rows = rows[np.argsort(-hits.scores[rows], kind="stable")]

        def new_ones(component: int) -> Iterator[tuple[NegativeKey, int]]:
            seen = set()
            for row in rows[hits.views[rows] // layout.flips == component].tolist():
                mirrored = int(hits.views[row]) % layout.flips
                block = ((hits.places[row, 0] + origins[component]) // side).tolist()
                near = background.number, component, int(levels.number[hits.levels[row]]), *block
                # Only the best of a neighbourhood counts in the loss.
                if (near, mirrored) not in seen:
                    seen.add((near, mirrored))
                    placement = bytes([mirrored]) + hits.places[row].tobytes()
                    digest = int.from_bytes(hashlib.blake2b(placement, digest_size=7).digest())
                    if (key := NegativeKey(near, digest)) not in known:
                        yield key, row

        # The components take turns. One that got no negatives would learn to accept everything.
        count = len(layout.geometries)
        order = ((background.number + index + turn) % count for turn in range(count))
        turns = itertools.chain.from_iterable(itertools.zip_longest(*map(new_ones, order)))
        chosen = dict(itertools.islice(filter(None, turns), math.ceil(quota / len(plans))))
        examples = layout.examples(pyramid, hits[np.array(list(chosen.values()), int)])
        return list(zip(chosen, examples, strict=True))

    return [negative for piece in scan(image, plans, visit) for negative in piece]
