"""Hard-negative mining: the placements in a photo that the model wrongly likes."""

import contextlib
import hashlib
import itertools
import math
from collections.abc import Collection, Container, Iterator
from typing import cast

import jax
import numpy as np
from PIL import Image

from dpmjax._runtime.hosts import on_all_hosts
from dpmjax._runtime.threads import progress
from dpmjax.detection.boxes import clip_boxes, cover, iou
from dpmjax.detection.scan import scan
from dpmjax.detection.searcher import Searcher
from dpmjax.features.base import Features
from dpmjax.features.networks.network import FeatureMap
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.files import naming
from dpmjax.learning.cache import ExampleCache, NegativeKey
from dpmjax.learning.survey import seen
from dpmjax.learning.task import Background, Task, generator
from dpmjax.learning.vectors import Example
from dpmjax.search.methods import Exact


def mine_negatives(
    key: jax.Array,
    task: Task,
    cache: ExampleCache,
    weights: np.ndarray,
    start: int = 0,
    stop: float = math.inf,
) -> tuple[int, bool]:
    """Adds `config.mining_batch` hard negatives to the cache, or what one pass over all finds.

    Visits go round the photos, in an order that the key shuffles, and each lap searches other
    scales. So either give a new key each time, or the same one and `start` at the last result.

    Returns:
        The number of the next visit, at most `stop`, and whether the batch is full.
    """
    config, searcher, known = task.config, task.searcher(weights), cache.keys()
    order, per_octave = (
        generator(key).permutation(len(task.backgrounds)),
        config.recipe.levels_per_octave,
    )
    scales, batch = min(config.mining_scales, per_octave), cast(int, config.mining_batch)
    usual = min(max(batch // len(order), config.recipe.negatives_per_photo), 250)
    quota = config.negatives_per_photo or usual

    def visit(number: int) -> list[tuple[NegativeKey, Example]]:
        lap, index = divmod(number, len(order))
        background = task.backgrounds[order[index]]
        steps = {(lap + index + i * per_octave // scales) % per_octave for i in range(scales)}
        with naming(background.photo.path):
            return mine(task, searcher, background, steps, quota, known)

    added, visits = 0, range(start, math.ceil(min(start + len(order), stop)))
    with contextlib.closing(on_all_hosts(visit, visits)) as found:
        for following, mined in enumerate(
            progress(found, "hard negatives", len(visits)), start + 1
        ):
            added += sum(cache.add_negative(*negative) for negative in mined)
            if added >= batch:
                return following, True
    return visits.stop, False


def as_mined(
    background: Background, label: str, features: Features | None = None
) -> tuple[np.ndarray | FeatureMap, np.ndarray, np.ndarray]:
    """Returns the image shrunk and turned, and the class's boxes [n, 4] and crowds [m, 4] in it."""
    photo, turns, shrink, _ = background
    image, objects = seen(photo, features), photo.boxes(label)[0]
    if isinstance(image, FeatureMap):
        return image, objects, photo.crowd_boxes(label)
    image = np.asarray(Image.fromarray(image).reduce(shrink))
    boxes = np.concatenate([objects, photo.crowd_boxes(label)]) / shrink
    for _ in range(turns):
        (x1, y1, x2, y2), width = boxes.T, image.shape[1]
        image, boxes = np.rot90(image), np.column_stack([y1, width - x2, y2, width - x1])
    return image, boxes[: len(objects)], boxes[len(objects) :]


def mine(
    task: Task,
    searcher: Searcher,
    background: Background,
    steps: Collection[int],
    quota: int,
    known: Container[NegativeKey],
) -> list[tuple[NegativeKey, Example]]:
    """Returns the hardest negatives of a photo that are not `known`, away from its boxes.

    Only levels whose number modulo the levels per octave is in `steps` are searched. They share
    the `quota` equally, so that each piece of the pyramid is done with after one visit. A pooled
    pyramid is searched whole.
    """
    config, layout = task.config, task.layout
    image, objects, crowds = as_mined(background, task.label, layout.features)
    pieces = searcher.lay_out(image.shape, None if config.pooled else frozenset(steps))
    side = 1 if config.inference in ("exact", Exact()) else config.recipe.root_block
    overhangs = [getattr(each, "overhang", 0) for each in layout.geometries]

    def visit(pyramid: Pyramid, index: int) -> list[tuple[NegativeKey, Example]]:
        levels = pieces[index].plan.levels
        hits = searcher.hits(levels, searcher.search(pyramid, pieces[index].roots[0]))
        roots = hits.places[:, 0] + levels.origin[hits.levels]
        boxes = np.asarray(clip_boxes(hits.boxes, image.shape))
        overlaps = np.maximum(iou(boxes, objects).max(axis=1, initial=0), cover(boxes, crowds))
        rows = np.flatnonzero(overlaps <= config.recipe.negative_overlap)
        rows = rows[np.argsort(-hits.scores[rows], kind="stable")]

        def new_ones(component: int) -> Iterator[tuple[NegativeKey, int]]:
            met = set()
            for row in rows[hits.views[rows] // layout.flips == component].tolist():
                mirrored = int(hits.views[row]) % layout.flips
                block = ((roots[row] + overhangs[component]) // side).tolist()
                near = background.number, component, int(levels.number[hits.levels[row]]), *block
                # Only the best of a neighbourhood counts in the loss.
                if (near, mirrored) not in met:
                    met.add((near, mirrored))
                    placement = bytes([mirrored]) + hits.places[row].tobytes()
                    digest = int.from_bytes(hashlib.blake2b(placement, digest_size=7).digest())
                    if (key := NegativeKey(near, digest)) not in known:
                        yield key, row

        # The components take turns. One that got no negatives would learn to accept everything.
        count = len(layout.geometries)
        order = ((background.number + index + turn) % count for turn in range(count))
        turns = itertools.chain.from_iterable(itertools.zip_longest(*map(new_ones, order)))
        chosen = dict(itertools.islice(filter(None, turns), math.ceil(quota / len(pieces))))
        examples = layout.examples(pyramid, hits[np.array(list(chosen.values()), int)])
        return list(zip(chosen, examples, strict=True))

    return [
        negative for piece in scan(image, searcher.features, pieces, visit) for negative in piece
    ]
