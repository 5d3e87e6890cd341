"""All that stays fixed while a class is learned: the boxes, the backgrounds and the structure."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from dpmjax.detection.searcher import Searcher
from dpmjax.detection.settings import settings_for
from dpmjax.errors import InputError, Unlearnable
from dpmjax.evaluation.report import lacks_background
from dpmjax.features.base import Features
from dpmjax.features.kinds import as_features
from dpmjax.features.plan import CELL_SIZE
from dpmjax.io.dataset import Dataset, Photo, class_name
from dpmjax.io.images import read_header
from dpmjax.learning import initialise
from dpmjax.learning.cache import ExampleCache
from dpmjax.learning.choices import chosen
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.earlier import Start, design_of
from dpmjax.learning.prototype import prototype, trust_in
from dpmjax.learning.solver import Problem
from dpmjax.learning.star_parts import with_parts
from dpmjax.learning.vectors import HierarchyLayout, Layout, StarLayout
from dpmjax.models.model import Model
from dpmjax.models.star import StarGeometry
from dpmjax.search.methods import Method

_SMOOTHING = 0.05
_POOLED_OVERLAP = 0.3
_ENOUGH_PHOTOS = 100
_AMPLE_PIXELS = 400_000
_MOST_PIXELS = 17_500_000
_OTHER_GB = 2.5


class Positive(NamedTuple):
    """A box [4], with its slot in the cache and its first component."""

    slot: int
    component: int
    box: np.ndarray


class Background(NamedTuple):
    """A photo to mine, its quarter turns anticlockwise, its shrinking, and its place among all."""

    photo: Photo
    turns: int = 0
    shrink: int = 1
    number: int = 0


@dataclasses.dataclass(frozen=True, repr=False)
class Task:
    """One class to learn. Weights are [components, width], as the solver sees them.

    Attributes:
        label: The class.
        config: The settings, with those chosen from the data filled in.
        layout: The model's present structure. A star starts as a hierarchy of its roots alone.
        defaults: The model's: what it seeks.
        positives: The boxes that it learns from.
        backgrounds: What is mined.
        notes: A sentence for each thing that is left out.
        start: An earlier model to go on from, if any.
        trust: How much the `prototype` counts, from 0 to 1.
    """

    label: str
    config: TrainConfig
    layout: Layout
    defaults: dict[str, Any]
    positives: dict[Photo, list[Positive]]
    backgrounds: list[Background]
    notes: list[str]
    start: Start | None = None
    trust: float = 0

    @staticmethod
    def of(
        data: Dataset, label: str, config: TrainConfig | None = None, init: Model | None = None
    ) -> "Task":
        """Shapes a model for the boxes of a class, and chooses what it learns from.

        An earlier model of that one class, `init`, gives its shape, its features and its weights.
        """
        (config := config or TrainConfig()).check()
        data.require(label)
        boxes = np.concatenate([photo.clear_boxes(label) for photo in data.photos])
        config = initialise.completed(chosen(data, label, config, init), boxes, len(data))
        features, recipe = as_features(cast(Features, config.features)), config.recipe
        design, star = initialise.design(boxes, config), config.family == "star"
        if init:
            design = design_of(init, config, design)
        whole = (StarLayout if star else HierarchyLayout)(
            design.geometries, recipe.mirror, features, recipe.coarse_emphasis
        )
        positives, config, notes = _select(data, label, design, config, whole.width)
        if features.mirror_order is None:
            notes.append(f"{features.name} features have no mirror_order, so nothing is mirrored")
        if not any(photo.exhaustive for photo in data.photos):
            notes.append("no photo is known to be fully labelled, so negatives come from all")
        small = np.percentile(boxes[:, 3] - boxes[:, 1], 5)
        enlargement = max(design.native_height / (design.min_size or math.inf), 1)
        backgrounds = backgrounds_of(data, small / design.native_height, enlargement, config.pooled)
        if lacks_background([each.photo for each in backgrounds], label):
            raise Unlearnable(
                f"{data.name}: every {label} fills its photo, so there is no background to learn "
                "from: add photos without the object, or with room around it"
            )
        first: Layout = whole
        if star and not init:
            roots = tuple(config.hierarchy(each.box_shape, 1) for each in design.geometries)
            first = HierarchyLayout(roots, recipe.mirror, features)
        defaults: dict[str, Any] = {
            "min_size": design.min_size,
            "levels_per_octave": recipe.levels_per_octave,
        }
        if config.pooled:
            both = [initialise.aspects_of(boxes), *([init.aspects] if init else [])]
            defaults |= {
                "aspects": (min(min(both)), max(map(max, both))),
                "overlap": _POOLED_OVERLAP,
            }
        start = Start.of(init, whole, data) if init else None
        trust = trust_in(data, label, whole) if config.pooled else 0
        name = class_name(label)
        return Task(name, config, first, defaults, positives, backgrounds, notes, start, trust)

    @property
    def boxes(self) -> int:
        """How many boxes it learns from."""
        return sum(map(len, self.positives.values()))

    def new_cache(self) -> ExampleCache:
        """Returns empty slots for its examples."""
        return ExampleCache(self.boxes, cast(int, self.config.cache_size), self.layout.width)

    def first_weights(self, key: jax.Array) -> np.ndarray:
        """Returns faint random weights, which make the first negatives a random sample."""
        if self.start:
            return self.start.weights
        shape = len(self.layout.geometries), self.layout.width
        return 1e-5 * generator(key).standard_normal(shape, np.float32)

    def with_springs(self, weights: np.ndarray, cost: float) -> np.ndarray:
        """Returns weights in which a squared cell of any part's displacement has this cost."""
        floor = self.layout.floor(cost)
        return np.concatenate([floor, weights[:, floor.shape[1] :]], axis=1)

    def with_parts(self, weights: np.ndarray) -> tuple["Task", np.ndarray]:
        """Cuts a star's parts from its trained roots. The new task needs a new cache."""
        config, layout = self.config, self.layout
        if config.family != "star" or isinstance(layout, StarLayout):
            raise InputError("only a star's roots get parts, and only once")
        choices = config.recipe.parts, config.mirror == "symmetric", layout.features
        stars = [with_parts(each, *choices) for each in layout.components(weights)]
        task = self.with_stars([each.geometry for each in stars])
        return task, task.with_springs(task.layout.weights(stars), config.initial_spring)

    def with_stars(self, geometries: list[StarGeometry]) -> "Task":
        """Returns the task for stars of a given structure."""
        rest = self.layout.mirror, self.layout.features, self.config.recipe.coarse_emphasis
        return dataclasses.replace(self, layout=StarLayout(tuple(geometries), *rest))

    def problem(self, cache: ExampleCache) -> Problem:
        """Returns the convex problem of the examples held now. It shares the cache's memory."""
        config, c = self.config, cast(float, self.config.c)
        # With too little weight on the positives, the cheapest model calls everything background.
        # With more than the cached negatives can balance, it calls everything an object.
        mass = min(config.recipe.positive_mass, cast(int, config.mining_batch) / 3)
        weight = config.positive_weight or max(mass / self.boxes, 2)
        problem = cache.problem(c * weight, c, self.layout.floor(config.min_spring), _SMOOTHING)
        return self.with_prior(problem)

    def with_prior(self, problem: Problem) -> Problem:
        """Adds what is known beside a problem's examples: an earlier model, or their prototype."""
        absent, priors = self.start.absent if self.start else 0, []
        if self.start:
            priors.append(absent * self.start.weights)
        if self.trust:
            slots = np.flatnonzero(problem.signs > 0)
            own = (slots[problem.components[slots] == n] for n in range(len(problem.floor)))
            means = [problem.features[e].sum(axis=0, dtype="f4") / max(len(e), 1) for e in own]
            priors.append((1 - absent) * self.trust * prototype(self.layout, np.stack(means)))
        return problem._replace(prior=np.sum(priors, axis=0, dtype=np.float32) if priors else None)

    def model(self, weights: np.ndarray) -> Model:
        """Returns the model that some weights stand for, not yet calibrated."""
        config, min_size = self.config, self.defaults["min_size"]
        if config.family == "star" and not (isinstance(self.layout, StarLayout) or config.pooled):
            # Alone, the roots could run an octave finer than they will with parts.
            min_size = min_size or CELL_SIZE * min(each.shape[0] for each in self.layout.geometries)
        return self.layout.model(
            weights, label=self.label, **self.defaults | {"min_size": min_size}
        )

    def searcher(self, weights: np.ndarray) -> Searcher:
        """Returns the search that training uses: `config.inference`, where that suits the model."""
        model, method = self.model(weights), self.config.recipe.inference
        if (method.family if isinstance(method, Method) else "hierarchy") != model.family:
            method = model.method
        hard = self.config.recipe.hard
        return Searcher(model, settings_for(model, {"method": method, "threshold": hard}))


def generator(key: jax.Array) -> np.random.Generator:
    """Returns NumPy's generator for a key: for `jax.random.key(seed)`, that of the same seed."""
    if not isinstance(key, jax.Array):
        raise InputError(f"expected a key, such as jax.random.key(0), not {type(key).__name__}")
    return np.random.default_rng(np.asarray(jax.random.key_data(key))[::-1].tolist())


def backgrounds_of(
    data: Dataset, most_shrink: float, enlargement: float = 1, pooled: bool = False
) -> list[Background]:
    """Lists the fully labelled photos, or with none all photos.

    Where they are few, turning them shows more clutter. A large photo is shrunk, by at most
    `most_shrink`, since it would offer millions of negatives far smaller than any object. Only one
    that would take minutes after the model's `enlargement` is shrunk further. A network sees
    each photo once, as it is.
    """
    photos = [photo for photo in data.photos if photo.exhaustive] or data.photos
    if pooled:
        return [Background(photo, number=number) for number, photo in enumerate(photos)]
    turns = range(4 if len(photos) < _ENOUGH_PHOTOS else 1)

    def shrink(photo: Photo) -> int:
        pixels = math.prod(photo.shape or ())
        ample = int(min(math.sqrt(pixels / _AMPLE_PIXELS), most_shrink))
        return max(ample, math.ceil(enlargement * math.sqrt(pixels / _MOST_PIXELS)))

    pairs = enumerate(itertools.product(photos, turns))
    return [Background(photo, turn, shrink(photo), number) for number, (photo, turn) in pairs]


def _select(
    data: Dataset, label: str, design: initialise.Design, config: TrainConfig, width: int
) -> tuple[dict[Photo, list[Positive]], TrainConfig, list[str]]:
    """Takes the boxes that are large enough and fit in memory. Also sizes the cache, with notes."""
    labelled = [(photo, box) for photo in data.photos for box in photo.clear_boxes(label)]
    map_cells = getattr(config.features, "map_cells", 0)

    def reaches(photo: Photo, box: np.ndarray, geometry: Any) -> bool:
        if not map_cells:
            return initialise.within_reach(geometry, box, design.min_size)
        return initialise.within_map(
            geometry, box, photo.shape or read_header(photo.path).shape, map_cells
        )

    reached = [
        (photo, box, group)
        for (photo, box), group in zip(labelled, design.groups.tolist(), strict=True)
        if reaches(photo, box, design.geometries[group])
    ]
    lever, notes = "config.min_size" if config.min_size else "config.max_enlargement", []
    limit = f"a model that starts at {design.min_size or design.native_height:g} pixels high"
    if map_cells:
        lever, limit = "a larger config.map_cells", f"the least size in a map of {map_cells} cells"
    if not reached:
        raise Unlearnable(
            f"{data.name}: every box is too small for the model: {lever} lowers its smallest size"
        )
    if small := len(labelled) - len(reached):
        notes.append(f"{small} boxes are too small for {limit}: {lever} lowers that")
    wanted = min(len(reached), config.most_boxes or len(reached))
    if wanted < len(reached):
        notes.append(
            f"{len(reached) - wanted} boxes are beyond config.most_boxes, and not learned from"
        )
    config, count = budgeted(config, wanted, width)
    if count < wanted:
        notes.append(f"{wanted - count} boxes do not fit in config.memory_gb")
    positives: dict[Photo, list[Positive]] = {}
    for slot in range(count):
        photo, box, group = reached[slot * len(reached) // count]
        positives.setdefault(photo, []).append(Positive(slot, group, box))
    return positives, config, notes


def half_of_memory(config: TrainConfig) -> int:
    """Returns the bytes that the examples may take. Kept features may take as many."""
    return int((config.memory_gb - _OTHER_GB) * 2**30 / 2)


def budgeted(config: TrainConfig, boxes: int, width: int) -> tuple[TrainConfig, int]:
    """Sizes the cache for examples of `width` features. Also returns how many boxes fit in it."""
    # Resuming holds the cache twice for a moment, and the rest of the process needs room too.
    row_bytes = width * np.dtype(np.float16).itemsize
    rows = half_of_memory(config) // row_bytes
    positives = min(boxes, rows // 3)
    negatives = config.cache_size or min(
        max(config.recipe.usual_cache, 2 * positives, config.mining_batch or 0), rows - positives
    )
    batch = config.mining_batch or min(
        max(config.recipe.usual_batch, positives // 2),
        negatives if config.cache_size else negatives // 3,
    )
    if positives + negatives > rows or batch > negatives:
        raise InputError(
            f"config.memory_gb = {config.memory_gb:g} holds {rows - positives} negatives of this "
            "model: raise it, or lower config.cache_size and config.mining_batch"
        )
    return dataclasses.replace(config, cache_size=negatives, mining_batch=batch), positives
