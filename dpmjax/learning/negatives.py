"""Hard-negative mining: the placements in a photo that the model wrongly likes."""

import hashlib
import itertools
import math
from collections.abc import Collection, Container
from typing import NamedTuple

import numpy as np
from PIL import Image

from dpmjax.detection import programs
from dpmjax.detection.boxes import clip_boxes, cover, iou
from dpmjax.detection.hierarchy_search import lay_out_roots
from dpmjax.detection.scan import scan
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.learning.cache import NegativeKey
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.vectors import Example, Layout
from dpmjax.models.hierarchy import Hierarchy
from dpmjax.search.roots import Hypotheses

HARD = -1.02  # The margin, and a little more because the solver's hinge is rounded.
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


def backgrounds_of(data: Dataset, most_shrink: float) -> list[Background]:
    """Lists the fully labelled photos, or with none all photos.

    Where they are few, turning them shows more clutter. A large photo is shrunk, by at most
    `most_shrink`, since it would offer millions of negatives far smaller than any object.
    """
    photos = [photo for photo in data.photos if photo.exhaustive] or data.photos
    turns = range(4 if len(photos) < _ENOUGH_PHOTOS else 1)

    def shrink(photo: Photo) -> int:
        return max(
            int(min(math.sqrt(math.prod(photo.shape or ()) / _AMPLE_PIXELS), most_shrink)), 1
        )

    pairs = enumerate(itertools.product(photos, turns))
    return [Background(photo, turn, shrink(photo), number) for number, (photo, turn) in pairs]


def mine(
    layout: Layout,
    model: Hierarchy,
    views: list[programs.View],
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
    image, objects, crowds = background.read(model.label)
    shape = image.shape[0], image.shape[1]
    plans, places = lay_out_roots(model, shape, config.inference, frozenset(steps))

    def key(
        view: programs.View, numbers: np.ndarray, found: Hypotheses[np.ndarray], slot: int
    ) -> NegativeKey:
        geometry = view.component.geometry
        side = 1 if config.inference == "exact" else geometry.root_block
        block = ((found.places[slot, 0] + geometry.overhang) // side).tolist()
        level = int(numbers[found.levels[slot]])
        placement = bytes([view.mirrored]) + found.places[slot].tobytes()
        digest = int.from_bytes(hashlib.blake2b(placement, digest_size=7).digest())
        return NegativeKey((background.number, view.number, level, *block), digest)

    def visit(pyramid: Pyramid, index: int) -> list[tuple[NegativeKey, Example]]:
        plan = plans[index]
        share = math.ceil(quota / len(plans))
        results = []
        candidates: list[tuple[float, int, int]] = []
        for position, view in enumerate(views):
            geometry = view.component.geometry
            roots = places[index][view.number]
            found = programs.search(view.component, pyramid, roots, config.inference)
            slots = np.flatnonzero(found.scores > HARD)
            boxes = np.asarray(
                clip_boxes(programs.boxes_of(geometry, plan, found, slots)[0], shape)
            )
            overlaps = np.maximum(iou(boxes, objects).max(axis=1, initial=0), cover(boxes, crowds))
            slots = slots[overlaps <= config.negative_overlap]
            results.append(found)
            candidates += zip(-found.scores[slots], [position] * len(slots), slots, strict=True)

        chosen: list[dict[NegativeKey, int]] = [{} for _ in views]
        for _, position, slot in sorted(candidates):
            name = key(views[position], np.asarray(plan.levels.number), results[position], slot)
            if name not in known:
                chosen[position][name] = slot
                if sum(map(len, chosen)) == share:
                    break

        negatives: list[tuple[NegativeKey, Example]] = []
        for view, found, named in zip(views, results, chosen, strict=True):
            slots = np.array(list(named.values()), int)
            placements = found.levels[slots], found.places[slots]
            examples = layout.examples(view.number, view.mirrored, pyramid, *placements)
            negatives += zip(named, examples, strict=True)
        return negatives

    return [negative for piece in scan(image, plans, visit) for negative in piece]
