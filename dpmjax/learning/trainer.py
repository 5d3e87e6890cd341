"""Latent SVM training by CCCP (Pedersoli et al., section 3.5).

Each round fixes the best placement of every positive, and then alternates between mining hard
negatives and solving the convex problem. Round 0 has warped positives and parts at rest.
"""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from dpmjax.detection import programs
from dpmjax.detection.boxes import clip_boxes
from dpmjax.errors import InputError
from dpmjax.hosts import on_all_hosts
from dpmjax.io.dataset import Dataset, Photo, class_name
from dpmjax.io.files import naming
from dpmjax.learning import initialise, negatives, positives
from dpmjax.learning.cache import ExampleCache, NegativeKey
from dpmjax.learning.checkpoint import State
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.solver import solve
from dpmjax.learning.survey import budgeted, completed
from dpmjax.learning.vectors import Example, Layout
from dpmjax.models.hierarchy import Hierarchy
from dpmjax.parallel import progress

_SMOOTHING = 0.05
_EASY = -1 - 6 * _SMOOTHING  # A negative below this adds almost nothing to the loss.
_CONVERGED_GROWTH = 1.05
_POSITIVE_MASS = 1000
_LOCKED_SPRING = 1e3

Figures = dict[str, Any]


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
    """The state of one run. `rounds` advances it.

    Attributes:
        config: The settings, with those chosen from the data filled in.
        label: The class.
        layout: The model's structure.
        usable: How many boxes it learns from.
        notes: A sentence for each reason that others are left out.
        weights: [components, width] as the solver sees them.
        history: A row for each finished round: the numbers of its `Round`.
    """

    def __init__(self, data: Dataset, label: str, config: TrainConfig) -> None:
        self.label, self.notes = class_name(label), []
        labelled = [(photo, box) for photo in data.photos for box in _clear_boxes(photo, label)]
        boxes = np.array([box for _, box in labelled])
        config = completed(config, boxes)
        geometries, groups, self._min_size = initialise.design(boxes, config)
        self.layout = Layout(geometries, config.mirror == "symmetric", config.coarse_emphasis)
        native = max(each.native_height for each in geometries)

        reached = [
            row for row, (box, group) in enumerate(zip(boxes, groups, strict=True))
            if positives.within_reach(geometries[group], box, self._min_size)
        ]  # fmt: skip
        if not reached:
            raise InputError(
                f"{data.name}: every box is too small for the model: raise config.max_enlargement"
            )
        if len(reached) < len(boxes):
            self.notes.append(
                f"{len(boxes) - len(reached)} boxes are too small for a model that starts at "
                f"{self._min_size or native:g} pixels high: config.max_enlargement lowers that"
            )
        self.config, self.usable = budgeted(config, len(reached), self.layout.width)
        if self.usable < len(reached):
            self.notes.append(f"{len(reached) - self.usable} boxes do not fit in config.memory_gb")
        # For each photo, its usable boxes as (slot in the cache, first component, box).
        self._positives: dict[Photo, list[tuple[int, int, np.ndarray]]] = {}
        for slot in range(self.usable):
            row = reached[slot * len(reached) // self.usable]
            photo, box = labelled[row]
            self._positives.setdefault(photo, []).append((slot, int(groups[row]), box))
        self._cache = ExampleCache(
            self.usable, cast(int, self.config.cache_size), self.layout.width
        )
        self._batch = cast(int, self.config.mining_batch)

        if not any(photo.exhaustive for photo in data.photos):
            self.notes.append("no photo is known to be fully labelled, so negatives come from all")
        small = np.percentile(boxes[:, 3] - boxes[:, 1], 5)
        backgrounds = negatives.backgrounds_of(data, small / native)
        random = np.random.default_rng(config.seed)
        self._backgrounds = [backgrounds[i] for i in random.permutation(len(backgrounds))]
        self._visits = 0
        # Faint random filters make the first negatives a random sample.
        shape = len(geometries), self.layout.width
        self.weights = 1e-5 * random.standard_normal(shape, np.float32)
        self.history: list[Figures] = []

    @property
    def model(self) -> Hierarchy:
        """The model after the last finished round."""
        return self._model(locked=len(self.history) <= 1)

    def rounds(self) -> Iterator[Round]:
        """Runs the remaining rounds one by one."""
        config = self.config
        start = time.monotonic() - (self.history[-1]["seconds"] if self.history else 0)
        for number in range(len(self.history), config.rounds + 1):
            if number == 1:
                floor = self.layout.floor(config.initial_spring)
                self.weights[:, : floor.shape[1]] = floor
                # A warped crop is no placement that detection could find, so it is never kept.
                self._cache.signs[: self.usable] = 0
            moved = self._update_positives() if number else self._warp_positives()
            figures: Figures = {
                "number": number,
                "objective": self._mine_and_solve(locked=not number),
                "positives": int(np.sum(self._cache.signs > 0)),
                "moved": moved,
                "negatives": self._cache.negatives,
                "seconds": time.monotonic() - start,
            }
            self.history.append(figures)
            yield Round(model=self.model, **figures)

    def state(self) -> State:
        """Returns all that the later rounds depend on."""
        own = {"weights": self.weights, "visits": self._visits, "history": json.dumps(self.history)}
        return self._cache.state() | {name: np.asarray(value) for name, value in own.items()}

    def restore(self, state: State) -> None:
        """Goes on from the `state` of a trainer with the same data and settings."""
        self._cache.restore(state)
        self.weights, self._visits = state["weights"], int(state["visits"])
        self.history = json.loads(state["history"].item())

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
                    (slot, place(group, image, np.asarray(clip_boxes(box, image.shape))))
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
        return self.usable

    def _update_positives(self) -> int:
        views = programs.views(self._model())

        def place(_: int, image: np.ndarray, box: np.ndarray) -> Example | None:
            return positives.best_placement(
                self.layout, views, self._min_size, self.config, image, box
            )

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
        mass = min(_POSITIVE_MASS, self._batch / 3)
        weight = config.positive_weight or max(mass / self.usable, 2)
        c, objective = cast(float, config.c), 0.0
        for _ in range(config.mining_steps):
            saw_all = self._mine(self._model(locked))
            problem = cache.problem(c * weight, c, floor, _SMOOTHING)
            solution = solve(problem, self.weights)
            self.weights, before, objective = solution.weights, objective, solution.objective
            cache.evict(solution.scores, _EASY, self._batch)
            if saw_all and objective < _CONVERGED_GROWTH * before:
                break
        return objective

    def _mine(self, model: Hierarchy) -> bool:
        """Adds a batch of negatives to the cache. Tells whether that took all the photos."""
        views, known = programs.views(model), self._cache.keys()

        total, per_octave = len(self._backgrounds), self.config.levels_per_octave
        scales = min(self.config.mining_scales, per_octave)
        quota = self.config.negatives_per_photo or min(max(self._batch // total, 8), 250)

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
                if added >= self._batch:
                    return False
        return True


def _clear_boxes(photo: Photo, label: str) -> np.ndarray:
    boxes, difficult = photo.boxes(label)
    return boxes[~difficult]
