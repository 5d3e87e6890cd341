"""Hard-negative mining: the placements in a photo that the model wrongly likes."""

import math
from collections.abc import Collection, Container
from typing import NamedTuple

import numpy as np

from dpmjax.detection import programs
from dpmjax.detection.boxes import clip_boxes, iou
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


class Background(NamedTuple):
    """A photo to mine, after some quarter turns anticlockwise."""

    photo: Photo
    turns: int = 0

    def read(self, label: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the turned image, and the turned boxes [n, 4] of the class."""
        image, boxes = self.photo.read(), self.photo.boxes(label)[0]
        for _ in range(self.turns):
            (x1, y1, x2, y2), width = boxes.T, image.shape[1]
            image, boxes = np.rot90(image), np.column_stack([y1, width - x2, y2, width - x1])
        return image, boxes


def backgrounds_of(data: Dataset) -> list[Background]:
    """Lists the fully labelled photos. Where they are few, turning them shows more clutter."""
    photos = [photo for photo in data.photos if photo.exhaustive]
    turns = range(4 if len(photos) < _ENOUGH_PHOTOS else 1)
    return [Background(photo, turn) for photo in photos for turn in turns]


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
    image, objects = background.read(model.label)
    shape = image.shape[0], image.shape[1]
    plans, places = lay_out_roots(model, shape, config.inference, frozenset(steps))

    def key(
        view: programs.View, numbers: np.ndarray, found: Hypotheses[np.ndarray], slot: int
    ) -> NegativeKey:
        geometry = view.component.geometry
        side = 1 if config.inference == "exact" else geometry.root_block
        block = ((found.places[slot, 0] + geometry.overhang) // side).tolist()
        neighbourhood = (
            background.photo.path,
            background.turns,
            view.number,
            int(numbers[found.levels[slot]]),
            *block,
        )
        return NegativeKey(neighbourhood, (view.mirrored, found.places[slot].tobytes()))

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
            slots = slots[iou(boxes, objects).max(axis=1, initial=0) <= config.negative_overlap]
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
