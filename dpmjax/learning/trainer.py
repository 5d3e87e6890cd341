"""Latent SVM training by CCCP (Pedersoli et al., section 3.5).

Each round fixes the best placement of every positive, and then alternates between mining hard
negatives and solving the convex problem. Round 0 has warped positives and parts at rest.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dpmjax.detection import programs
from dpmjax.detection.boxes import clip_boxes
from dpmjax.errors import InputError
from dpmjax.io.dataset import Dataset, Photo, class_name
from dpmjax.io.files import naming
from dpmjax.learning import initialise, negatives, positives
from dpmjax.learning.cache import ExampleCache, NegativeKey
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.solver import solve
from dpmjax.learning.vectors import Example, Layout
from dpmjax.models.hierarchy import Hierarchy
from dpmjax.hosts import on_all_hosts
from dpmjax.parallel import progress

_SMOOTHING = 0.05
_EASY = -1 - 6 * _SMOOTHING  # A negative below this adds almost nothing to the loss.
_CONVERGED_GROWTH = 1.05
_POSITIVE_MASS = 1000
_LOCKED_SPRING = 1e3


class Round(NamedTuple):
    """The state of training after one round."""

    number: int
    model: Hierarchy
    objective: float
    positives: int
    moved: int
    negatives: int
    seconds: float


class Trainer:
    """The state of one run. `rounds` advances it."""

    def __init__(self, data: Dataset, label: str, config: TrainConfig) -> None:
        self.config, self.label = config, class_name(label)
        random = np.random.default_rng(config.seed)
        backgrounds = negatives.backgrounds_of(data)
        if not backgrounds:
            raise InputError(
                f"{data.name}: nothing to take negatives from. Its photos may hold unlabelled "
                "objects, so add some without the class in a folder `neg`"
            )
        labelled = [(photo, box) for photo in data.photos for box in _clear_boxes(photo, label)]
        boxes = np.array([box for _, box in labelled])
        geometries, groups, self._min_size = initialise.design(boxes, config)
        self.layout = Layout(geometries, config.mirror == "symmetric", config.coarse_emphasis)

        # For each photo, its usable boxes as (slot in the cache, first component, box).
        self._positives: dict[Photo, list[tuple[int, int, np.ndarray]]] = {}
        slots = itertools.count()
        for (photo, box), group in zip(labelled, groups, strict=True):
            if positives.within_reach(geometries[group], box, self._min_size):
                self._positives.setdefault(photo, []).append((next(slots), int(group), box))
        self.usable = next(slots)
        self.too_small = len(labelled) - self.usable
        if not self.usable:
            raise InputError(
                f"{data.name}: every box is too small for the model: raise config.max_enlargement"
            )
        self._cache = ExampleCache(self.usable, config.cache_size, self.layout.width)
        self._warped = False
        self._backgrounds = [backgrounds[i] for i in random.permutation(len(backgrounds))]
        self._visits = 0
        # Faint random filters make the first negatives a random sample.
        shape = len(geometries), self.layout.width
        self.weights = 1e-5 * random.standard_normal(shape, np.float32)

    def rounds(self) -> Iterator[Round]:
        """Runs the rounds one by one."""
        config, start = self.config, time.monotonic()
        for number in range(config.rounds + 1):
            if number == 1:
                floor = self.layout.floor(config.initial_spring)
                self.weights[:, : floor.shape[1]] = floor
            moved = self._update_positives() if number else self._warp_positives()
            objective = self._mine_and_solve(locked=not number)
            counts = int(np.sum(self._cache.signs > 0)), moved, self._cache.negatives
            yield Round(
                number, self._model(not number), objective, *counts, time.monotonic() - start
            )

    def _model(self, locked: bool = False) -> Hierarchy:
        weights = self.weights.copy()
        if locked:
            floor = self.layout.floor(_LOCKED_SPRING)
            weights[:, : floor.shape[1]] = floor
        return Hierarchy(
            self.layout.components(weights),
            label=self.label,
            mirror=self.config.mirror == "latent",
            min_size=self._min_size,
            levels_per_octave=self.config.levels_per_octave,
        )

    def _for_each_positive(
        self, what: str, place: Callable[[int, np.ndarray, np.ndarray], Example | None]
    ) -> Iterator[tuple[int, Example]]:
        """Yields the slot and `place(first component, image, box)` of each box that gets one."""

        def visit(photo: Photo) -> list[tuple[int, Example | None]]:
            with naming(photo.path):
                image = photo.read()
                return [
                    (slot, place(group, image, _visible(box, image)))
                    for slot, group, box in self._positives[photo]
                ]

        for results in progress(on_all_hosts(visit, self._positives), what, len(self._positives)):
            yield from ((slot, example) for slot, example in results if example is not None)

    def _warp_positives(self) -> int:
        def place(group: int, image: np.ndarray, box: np.ndarray) -> Example:
            return initialise.warped_example(self.layout, group, image, box)

        cache = self._cache
        for slot, example in self._for_each_positive("first positives", place):
            cache.set_positive(slot, example)
        if self.config.mirror == "latent":
            for group in np.unique(cache.components[: self.usable]).tolist():
                slots = np.flatnonzero(cache.components[: self.usable] == group)
                features = cache.features[slots]
                cache.features[slots] = initialise.face_one_way(self.layout, group, features)
        self._warped = True
        return self.usable

    def _update_positives(self) -> int:
        views = programs.views(self._model())

        def place(_: int, image: np.ndarray, box: np.ndarray) -> Example | None:
            return positives.best_placement(
                self.layout, views, self._min_size, self.config, image, box
            )

        # A warped crop is no placement that detection could find, so it is never the one to keep.
        if self._warped:
            self._cache.signs[: self.usable], self._warped = 0, False
        placed = self._for_each_positive("latent positives", place)
        moved = sum(self._cache.offer_positive(*each, self.weights) for each in placed)
        if not self._cache.signs[: self.usable].any():
            raise InputError(
                "the model fits none of the boxes: change the root's shape, or lower "
                "config.positive_overlap"
            )
        return moved

    def _mine_and_solve(self, locked: bool) -> float:
        config, cache = self.config, self._cache
        floor = self.layout.floor(config.min_spring)
        # With too little weight on the positives, the cheapest model calls everything background.
        # With more than the cached negatives can balance, it calls everything an object.
        mass = min(_POSITIVE_MASS, config.mining_batch / 3)
        weight = config.positive_weight or max(mass / self.usable, 2)
        objective = 0.0
        for _ in range(config.mining_steps):
            saw_all = self._mine(self._model(locked))
            problem = cache.problem(config.c * weight, config.c, floor, _SMOOTHING)
            solution = solve(problem, self.weights)
            self.weights, before, objective = solution.weights, objective, solution.objective
            cache.evict(solution.scores, _EASY, config.mining_batch)
            if saw_all and objective < _CONVERGED_GROWTH * before:
                break
        return objective

    def _mine(self, model: Hierarchy) -> bool:
        """Adds a batch of negatives to the cache. Tells whether that took all the photos."""
        views, known = programs.views(model), self._cache.keys()

        total, per_octave = len(self._backgrounds), self.config.levels_per_octave
        scales = min(self.config.mining_scales, per_octave)
        quota = self.config.negatives_per_photo or min(
            max(self.config.mining_batch // total, 8), 250
        )

        def visit(number: int) -> list[tuple[NegativeKey, Example]]:
            # Visits go round the photos, and each lap searches other scales.
            lap, index = divmod(number, total)
            background = self._backgrounds[index]
            steps = {(lap + index + i * per_octave // scales) % per_octave for i in range(scales)}
            with naming(background.photo.path):
                return negatives.mine(
                    self.layout, model, views, self.config, background, steps, quota, known
                )

        added = 0
        with contextlib.closing(
            on_all_hosts(visit, range(self._visits, self._visits + total))
        ) as found:
            for mined in progress(found, "hard negatives", total):
                self._visits += 1
                added += sum(self._cache.add_negative(*negative) for negative in mined)
                if added >= self.config.mining_batch:
                    return False
        return True


def _clear_boxes(photo: Photo, label: str) -> np.ndarray:
    boxes, difficult = photo.boxes(label)
    return boxes[~difficult]


def _visible(box: np.ndarray, image: np.ndarray) -> np.ndarray:
    clipped = np.asarray(clip_boxes(box, image.shape))
    if min(clipped[2:] - clipped[:2]) < 1:
        raise InputError(f"the box at ({box[0]:g}, {box[1]:g}) lies outside the image")
    return clipped
