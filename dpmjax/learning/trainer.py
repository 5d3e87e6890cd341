"""Latent SVM training by CCCP (Pedersoli et al., section 3.5).

Each round fixes the best placement of every positive, and then alternates between mining hard
negatives and solving the convex problem. Round 0 has warped positives and parts at rest. A star
starts as its roots alone, which are a hierarchy of depth 1, and gets its parts in a later round.
"""

import contextlib
import json
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from dpmjax._runtime.hosts import on_all_hosts
from dpmjax._runtime.threads import progress
from dpmjax.detection.boxes import clip_boxes
from dpmjax.detection.detector import search_for
from dpmjax.detection.hits import Hits
from dpmjax.detection.model_search import ModelSearch
from dpmjax.detection.settings import Options, settings_for
from dpmjax.errors import InputError
from dpmjax.evaluation.report import lacks_background
from dpmjax.features.plan import CELL_SIZE
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.dataset import Dataset, Photo, class_name
from dpmjax.io.files import naming
from dpmjax.learning import initialise, negatives, positives
from dpmjax.learning.cache import ExampleCache, NegativeKey
from dpmjax.learning.checkpoint import State
from dpmjax.learning.choices import completed
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.folds import weights_without_each_fold
from dpmjax.learning.recipes import RECIPES
from dpmjax.learning.selection import Positive, select
from dpmjax.learning.solver import Problem, solve
from dpmjax.learning.star_parts import with_parts
from dpmjax.learning.vectors import Example, HierarchyLayout, Layout, StarLayout
from dpmjax.models.families import Model
from dpmjax.models.star import Star, StarGeometry

_SMOOTHING = 0.05
_CONVERGED_GROWTH = 1.05
_POSITIVE_MASS = 1000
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
        config: The settings, with those chosen from the data filled in.
        label: The class.
        layout: The model's present structure.
        last_round: The number of the last round.
        usable: How many boxes it learns from.
        notes: A sentence for each reason that others are left out.
        weights: [components, width] as the solver sees them.
        history: A row for each finished round: the numbers of its `Round`.
    """

    def __init__(self, data: Dataset, label: str, config: TrainConfig) -> None:
        self.label = class_name(label)
        boxes = np.concatenate([photo.clear_boxes(label) for photo in data.photos])
        config, self._recipe = completed(config, boxes), RECIPES[config.family]
        self._design = design = initialise.design(boxes, config)
        star, mirror = config.family == "star", cast(str, config.mirror)
        whole = (StarLayout if star else HierarchyLayout)(
            design.geometries, mirror, config.coarse_emphasis
        )
        self._positives, self.config, self.notes = select(data, label, design, config, whole.width)
        self.usable = sum(map(len, self._positives.values()))
        self._batch = cast(int, self.config.mining_batch)
        self._first_with_parts = 1 + star * config.root_rounds
        self.last_round = self._first_with_parts - 1 + config.rounds
        roots = tuple(config.hierarchy(each.shape, 1) for each in design.geometries)
        self._use(HierarchyLayout(roots, mirror) if star else whole)

        if not any(photo.exhaustive for photo in data.photos):
            self.notes.append("no photo is known to be fully labelled, so negatives come from all")
        small = np.percentile(boxes[:, 3] - boxes[:, 1], 5)
        enlargement = max(design.native_height / (design.min_size or math.inf), 1)
        backgrounds = negatives.backgrounds_of(data, small / design.native_height, enlargement)
        if lacks_background([each.photo for each in backgrounds], label):
            raise InputError(
                f"{data.name}: every {label} fills its photo, so there is no background to learn "
                "from: add photos without the object, or with room around it"
            )
        random = np.random.default_rng(config.seed)
        self._backgrounds = [backgrounds[i] for i in random.permutation(len(backgrounds))]
        self._visits = 0
        # Faint random filters make the first negatives a random sample.
        shape = len(design.geometries), self.layout.width
        self.weights = 1e-5 * random.standard_normal(shape, np.float32)
        self.history: list[Figures] = []

    @property
    def model(self) -> Model:
        """The model after the last finished round."""
        return self._finished(self.weights)

    @property
    def photos_with_positives(self) -> int:
        """How many photos its boxes are in."""
        return len(self._positives)

    def model_without(self, photos: Collection[Photo]) -> Model | None:
        """Solves again without the examples of some photos, unless that leaves none of a kind."""
        problem = self._problem()
        signs, costs = np.array(problem.signs), np.array(problem.costs)
        signs[[each.slot for photo in photos for each in self._positives.get(photo, ())]] = 0
        mined = {each.number for each in self._backgrounds if each.photo in photos}
        signs[self._cache.slots_from(mined)] = 0
        for sign in (1, -1):
            if not (left := np.sum(signs == sign)):
                return None
            # The rest weigh as much as all did, so that scores stay on the scale of the whole.
            costs[problem.signs == sign] *= np.sum(problem.signs == sign) / left
        # From the present weights, the solver would stop before it had forgotten those photos.
        start = np.zeros_like(self.weights)
        return self._finished(solve(problem._replace(signs=signs, costs=costs), start).weights)

    def search(self, weights: np.ndarray | None = None) -> ModelSearch:
        """Returns the search that training uses, by default with the present weights."""
        model = self._model(self.weights if weights is None else weights)
        method = "exact" if isinstance(model, Star) else self.config.inference
        options: Options = {"method": method, "threshold": self._recipe.hard}
        return search_for(model, settings_for(model, options))

    def rounds(self) -> Iterator[Round]:
        """Runs the remaining rounds one by one."""
        start = time.monotonic() - (self.history[-1]["seconds"] if self.history else 0)
        for number in range(len(self.history), self.last_round + 1):
            if number == self._first_with_parts:
                self._free_parts()
            moved = self._update_positives() if number else self._warp_positives()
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
        if isinstance(self.layout, StarLayout):
            own["anchors"] = [each.anchors for each in self.layout.geometries]
        return self._cache.state() | {name: np.asarray(value) for name, value in own.items()}

    def restore(self, state: State, *, examples: bool = True) -> None:
        """Goes on from the `state` of a trainer with the same data and settings.

        Without its `examples`, the boxes may differ a little, and at least one more round is run.
        """
        if "anchors" in state:
            pairs = zip(self.layout.geometries, state["anchors"].tolist(), strict=True)
            geometries = (StarGeometry(each.shape, tuple(map(tuple, at))) for each, at in pairs)
            self._use(self._stars(geometries))
        if state["weights"].shape != (len(self.layout.geometries), self.layout.width):
            raise InputError("it is of a model of another shape: choose another work folder")
        self.weights, self._visits = state["weights"], int(state["visits"])
        self.history = json.loads(state["history"].item())
        if examples:
            self._cache.restore(state)
        else:
            del self.history[self.last_round :]

    def _use(self, layout: Layout) -> None:
        """Starts an empty cache for a structure."""
        slots = self.usable, cast(int, self.config.cache_size)
        self.layout, self._cache = layout, ExampleCache(*slots, layout.width)

    def _stars(self, geometries: Iterable[StarGeometry]) -> StarLayout:
        return StarLayout(tuple(geometries), self.layout.mirror, self.config.coarse_emphasis)

    def _free_parts(self) -> None:
        config = self.config
        if config.family == "star":
            rigid = self.layout.components(self.weights)
            stars = [with_parts(each, config.parts, config.mirror == "symmetric") for each in rigid]
            self._use(self._stars(each.geometry for each in stars))
            self.weights = self.layout.weights(stars)
        floor = self.layout.floor(config.initial_spring)
        self.weights[:, : floor.shape[1]] = floor

    def _finished(self, weights: np.ndarray) -> Model:
        return self._model(self._locked(weights) if len(self.history) <= 1 else weights)

    def _locked(self, weights: np.ndarray) -> np.ndarray:
        """Returns the weights with springs that keep every part at rest, as in round 0."""
        floor = self.layout.floor(_LOCKED_SPRING)
        return np.concatenate([floor, weights[:, floor.shape[1] :]], axis=1)

    def _model(self, weights: np.ndarray) -> Model:
        min_size = self._design.min_size
        if self.config.family == "star" and not isinstance(self.layout, StarLayout):
            # Alone, the roots could run an octave finer than they will with parts.
            min_size = min_size or CELL_SIZE * min(each.shape[0] for each in self.layout.geometries)
        per_octave = self.config.levels_per_octave
        return self.layout.model(
            weights, label=self.label, min_size=min_size, levels_per_octave=per_octave
        )

    def _placed(
        self, what: str, place: Callable[[np.ndarray, list[Positive]], list[Example | None]]
    ) -> Iterator[tuple[int, Example]]:
        """Yields the slot and example of each box that `place(image, its positives)` gives one."""

        def visit(photo: Photo) -> list[tuple[int, Example]]:
            with naming(photo.path):
                image = photo.read()
                own = [
                    each._replace(box=np.asarray(clip_boxes(each.box, image.shape)))
                    for each in self._positives[photo]
                ]
                pairs = zip(own, place(image, own), strict=True)
                return [(each.slot, example) for each, example in pairs if example]

        for results in progress(on_all_hosts(visit, self._positives), what, len(self._positives)):
            yield from results

    def _warp_positives(self) -> int:
        def place(image: np.ndarray, own: list[Positive]) -> list[Example | None]:
            return [initialise.warped_example(self.layout, n, image, box) for _, n, box in own]

        cache = self._cache
        for slot, example in self._placed("first positives", place):
            cache.set_positive(slot, example)
        if self.config.mirror == "latent":
            for group in np.unique(cache.components[: self.usable]).tolist():
                slots = np.flatnonzero(cache.components[: self.usable] == group)
                features = cache.features[slots]
                cache.features[slots] = initialise.face_one_way(self.layout, group, features)
        return self.usable

    def _update_positives(self) -> int:
        cache, overlap = self._cache, self.config.positive_overlap
        # A photo's boxes look alike, so they share a fold.
        sizes = list(map(len, self._positives.values()))
        folds = np.repeat(np.arange(len(sizes)) % cast(int, self.config.latent_folds), sizes)
        judges = weights_without_each_fold(self._problem(), self.weights, folds)
        searches = list(map(self.search, judges))
        if len(self.history) == 1:
            # A warped crop is no placement that detection could find, so it is never kept.
            cache.signs[: self.usable] = 0

        def best(pyramid: Pyramid, hits: Hits) -> Example:
            return self.layout.examples(pyramid, hits[:1])[0]

        def place(image: np.ndarray, own: list[Positive]) -> list[Example | None]:
            search = searches[folds[own[0].slot]]
            return [positives.search_box(search, image, each.box, overlap, best) for each in own]

        placed = self._placed("latent positives", place)
        moved = sum(cache.offer_positive(slot, new, judges[folds[slot]]) for slot, new in placed)
        if not cache.signs[: self.usable].any():
            raise InputError(
                "the model fits none of the boxes: change the root's shape, or lower "
                "config.positive_overlap"
            )
        return moved

    def _problem(self) -> Problem:
        config, c = self.config, cast(float, self.config.c)
        # With too little weight on the positives, the cheapest model calls everything background.
        # With more than the cached negatives can balance, it calls everything an object.
        mass = min(_POSITIVE_MASS, self._batch / 3)
        weight = config.positive_weight or max(mass / self.usable, 2)
        return self._cache.problem(c * weight, c, self.layout.floor(config.min_spring), _SMOOTHING)

    def _mine_and_solve(self) -> float:
        config, cache, objective = self.config, self._cache, 0.0
        laps = config.mining_laps if len(self.history) < self.last_round else None
        last_visit = self._visits + (laps or math.inf) * len(self._backgrounds)
        for _ in range(cast(int, config.mining_steps)):
            search = self.search(self.weights if self.history else self._locked(self.weights))
            saw_all = self._mine(search, last_visit - self._visits)
            if not self.history and not cache.negatives and saw_all:
                raise InputError("the photos give no background: add some without the object")
            solution = solve(self._problem(), self.weights)
            self.weights, before, objective = solution.weights, objective, solution.objective
            cache.evict(solution.scores, self._recipe.easy, self._batch)
            if self._visits >= last_visit or (saw_all and objective < _CONVERGED_GROWTH * before):
                break
        return objective

    def _mine(self, search: ModelSearch, most_visits: float) -> bool:
        """Adds a batch of negatives to the cache. Tells whether that took all the photos."""
        known = self._cache.keys()
        total, per_octave = len(self._backgrounds), self.config.levels_per_octave
        scales = min(self.config.mining_scales, per_octave)
        usual = self._recipe.negatives_per_photo
        quota = self.config.negatives_per_photo or min(max(self._batch // total, usual), 250)

        def visit(number: int) -> list[tuple[NegativeKey, Example]]:
            # Visits go round the photos, and each lap searches other scales.
            lap, index = divmod(number, total)
            background = self._backgrounds[index]
            steps = {(lap + index + i * per_octave // scales) % per_octave for i in range(scales)}
            with naming(background.photo.path):
                return negatives.mine(
                    self.layout, search, self.config, background, steps, quota, known
                )

        added = 0
        visits = range(self._visits, self._visits + math.ceil(min(total, most_visits)))
        with contextlib.closing(on_all_hosts(visit, visits)) as found:
            for mined in progress(found, "hard negatives", len(visits)):
                self._visits += 1
                added += sum(self._cache.add_negative(*negative) for negative in mined)
                if added >= self._batch:
                    return False
        return True
