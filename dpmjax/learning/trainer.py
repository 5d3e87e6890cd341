"""Latent SVM training by CCCP (Pedersoli et al., section 3.5).

Each round fixes the best placement of every positive, and then alternates between mining hard
negatives and solving the convex problem. Round 0 has warped positives and parts at rest. A star
starts as its roots alone, which are a hierarchy of depth 1, and gets its parts in a later round.
A run that goes on from an earlier model has only rounds with parts.
"""

import json
import math
import time
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from dpmjax.errors import InputError, Unlearnable
from dpmjax.io.dataset import Photo
from dpmjax.learning.checkpoint import State
from dpmjax.learning.negatives import mine_negatives
from dpmjax.learning.positives import update_positives, warp_positives
from dpmjax.learning.solver import solve
from dpmjax.learning.task import Task
from dpmjax.learning.vectors import StarLayout
from dpmjax.models.model import Model
from dpmjax.models.star import StarGeometry

_CONVERGED_GROWTH = 1.05
_LOCKED_SPRING = 1e3

Figures = dict[str, Any]


class Round(NamedTuple):
    """The state of training after one round."""

    number: int
    model: Model
    objective: float
    positives: int
    moved: int
    negatives: int
    seconds: float


class Trainer:
    """The state of one run. `rounds` advances it.

    Attributes:
        task: What it learns, with the model's present structure.
        last_round: The number of the last round.
        weights: [components, width] as the solver sees them.
        history: A row for each finished round: the numbers of its `Round`.
    """

    def __init__(self, task: Task) -> None:
        self.task, self._cache, config = task, task.new_cache(), task.config
        self._first_with_parts = 1 + (config.family == "star") * config.recipe.root_rounds
        if task.start:
            self._first_with_parts = 0
        self.last_round = max(self._first_with_parts - 1 + config.recipe.rounds, 0)
        self._key, self._visits = jax.random.key(config.seed), 0
        self.weights = task.first_weights(jax.random.fold_in(self._key, 1))
        self.history: list[Figures] = []

    @property
    def model(self) -> Model:
        """The model after the last finished round."""
        return self._finished(self.weights)

    def model_without(self, photos: Collection[Photo]) -> Model | None:
        """Solves again without the examples of some photos, unless that leaves none of a kind."""
        problem, positives = self.task.problem(self._cache), self.task.positives
        signs, costs = np.array(problem.signs), np.array(problem.costs)
        signs[[each.slot for photo in photos for each in positives.get(photo, ())]] = 0
        mined = {each.number for each in self.task.backgrounds if each.photo in photos}
        signs[self._cache.slots_from(mined)] = 0
        for sign in (1, -1):
            if not (left := np.sum(signs == sign)):
                return None
            # The rest weigh as much as all did, so that scores stay on the scale of the whole.
            costs[problem.signs == sign] *= np.sum(problem.signs == sign) / left
        # From the present weights, the solver would stop before it had forgotten those photos.
        start = np.zeros_like(self.weights)
        problem = self.task.with_prior(problem._replace(signs=signs, costs=costs))
        return self._finished(solve(problem, start).weights)

    def rounds(self) -> Iterator[Round]:
        """Runs the remaining rounds one by one."""
        start = time.monotonic() - (self.history[-1]["seconds"] if self.history else 0)
        for number in range(len(self.history), self.last_round + 1):
            if 0 < number == self._first_with_parts:
                self._free_parts()
            step = self.task, self._cache
            warps = self._is_rigid(number)
            moved = warp_positives(*step) if warps else update_positives(*step, self.weights)
            figures: Figures = {
                "number": number,
                "objective": self._mine_and_solve(),
                "positives": int(np.sum(self._cache.signs > 0)),
                "moved": moved,
                "negatives": self._cache.negatives,
                "seconds": time.monotonic() - start,
            }
            self.history.append(figures)
            yield Round(model=self.model, **figures)

    def state(self) -> State:
        """Returns all that the later rounds depend on."""
        own: dict[str, Any] = {
            "weights": self.weights,
            "visits": self._visits,
            "history": json.dumps(self.history),
        }
        if isinstance(self.task.layout, StarLayout):
            own["anchors"] = [each.anchors for each in self.task.layout.geometries]
        return self._cache.state() | {name: np.asarray(value) for name, value in own.items()}

    def restore(self, state: State, *, examples: bool = True) -> None:
        """Goes on from the `state` of a trainer with the same data and settings.

        Without its `examples`, the boxes may differ a little, and at least one more round is run.
        """
        if "anchors" in state:
            pairs = zip(self.task.layout.geometries, state["anchors"].tolist(), strict=True)
            stars = [
                StarGeometry(each.shape, tuple(map(tuple, at)), each.border) for each, at in pairs
            ]
            self.task = self.task.with_stars(stars)
            self._cache = self.task.new_cache()
        if state["weights"].shape != (len(self.task.layout.geometries), self.task.layout.width):
            raise InputError("it is of a model of another shape: choose another work folder")
        self.weights, self._visits = state["weights"], int(state["visits"])
        self.history = json.loads(state["history"].item())
        if examples:
            self._cache.restore(state)
            self._cache.warped = self._is_rigid(len(self.history) - 1)
        else:
            del self.history[self.last_round :]

    def _free_parts(self) -> None:
        if self.task.config.family == "star":
            self.task, self.weights = self.task.with_parts(self.weights)
            self._cache = self.task.new_cache()
        else:
            self.weights = self.task.with_springs(self.weights, self.task.config.initial_spring)

    def _is_rigid(self, number: int) -> bool:
        """Tells whether a round has warped positives, and its parts at rest."""
        return number <= 0 and not self.task.start

    def _finished(self, weights: np.ndarray) -> Model:
        rigid = self._is_rigid(len(self.history) - 1)
        return self.task.model(self._locked(weights) if rigid else weights)

    def _locked(self, weights: np.ndarray) -> np.ndarray:
        """Returns the weights with springs that keep every part at rest, as in round 0."""
        return self.task.with_springs(weights, _LOCKED_SPRING)

    def _mine_and_solve(self) -> float:
        task, config, cache, objective = self.task, self.task.config, self._cache, 0.0
        recipe = config.recipe
        laps = recipe.mining_laps if len(self.history) < self.last_round else recipe.last_laps
        stop = self._visits + max((laps or math.inf) * len(task.backgrounds), recipe.fewest_visits)
        rigid = self._is_rigid(len(self.history))
        for _ in range(recipe.mining_steps):
            weights = self._locked(self.weights) if rigid else self.weights
            self._visits, full = mine_negatives(self._key, task, cache, weights, self._visits, stop)
            if rigid and not cache.negatives:
                raise Unlearnable("the photos give no background: add some without the object")
            solution = solve(task.problem(cache), self.weights)
            self.weights, before, objective = solution.weights, objective, solution.objective
            cache.evict(solution.scores, recipe.easy, cast(int, config.mining_batch))
            if self._visits >= stop or (not full and objective < _CONVERGED_GROWTH * before):
                break
        return objective
