"""The latent update: the placements of the model on the labelled boxes."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from dpmjax.detection.boxes import clip_boxes
from dpmjax.errors import Unlearnable
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.dataset import Photo
from dpmjax.learning.cache import ExampleCache
from dpmjax.learning.folds import weights_without_each_fold
from dpmjax.learning.initialise import face_one_way, warped_example
from dpmjax.learning.near import Seen, search_boxes
from dpmjax.learning.survey import in_photos
from dpmjax.learning.task import Positive, Task
from dpmjax.learning.vectors import Example
from dpmjax.search.placements import Placements


def warp_positives(task: Task, cache: ExampleCache) -> int:
    """Gives each box a crop stretched to its root, with the parts at rest. Returns their number."""

    def place(image: Seen, own: list[Positive]) -> list[Example]:
        return [warped_example(task.layout, each.component, image, each.box) for each in own]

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
    searchers, overlap = list(map(task.searcher, judges)), task.config.recipe.positive_overlap
    warped, cache.warped = cache.warped, False
    # A pooled window is much like a placement, so it stays where the coarse levels offer none.
    if warped and not task.config.pooled:
        cache.signs[: task.boxes] = 0

    def best(pyramid: Pyramid, hits: Placements) -> Example:
        return task.layout.examples(pyramid, hits[:1])[0]

    def place(image: Seen, own: list[Positive]) -> list[Example | None]:
        boxes = [each.box for each in own]
        return search_boxes(searchers[folds[own[0].slot]], image, boxes, overlap, best)

    moved = 0
    for slot, new in _placed(task, "latent positives", place):
        cache.signs[slot] *= not warped
        moved += cache.offer_positive(slot, new, judges[folds[slot]])
    if not cache.signs[: task.boxes].any():
        raise Unlearnable(
            "the model fits none of the boxes: change the root's shape, or lower "
            "config.positive_overlap"
        )
    return moved


def _placed(
    task: Task, what: str, place: Callable[[Seen, list[Positive]], Sequence[Example | None]]
) -> Iterator[tuple[int, Example]]:
    """Yields the slot and example of each box that `place(image, its positives)` gives one."""

    def visit(photo: Photo, image: Seen) -> list[tuple[int, Example]]:
        own = task.positives[photo]
        own = [each._replace(box=np.asarray(clip_boxes(each.box, image.shape))) for each in own]
        return [(each.slot, new) for each, new in zip(own, place(image, own), strict=True) if new]

    found = in_photos(what, list(task.positives), visit, task.layout.features)
    return (pair for pairs in found for pair in pairs)
