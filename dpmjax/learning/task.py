"""All that stays fixed while a class is learned: the boxes, the backgrounds and the structure."""

import dataclasses
import itertools
import math
from typing import NamedTuple, cast

import jax
import numpy as np

from dpmjax.detection.searcher import Searcher
from dpmjax.detection.settings import settings_for
from dpmjax.errors import InputError
from dpmjax.evaluation.report import lacks_background
from dpmjax.features.kinds import as_features
from dpmjax.features.plan import CELL_SIZE
from dpmjax.io.dataset import Dataset, Photo, class_name
from dpmjax.learning import initialise
from dpmjax.learning.cache import ExampleCache
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.solver import Problem
from dpmjax.learning.star_parts import with_parts
from dpmjax.learning.vectors import HierarchyLayout, Layout, StarLayout
from dpmjax.models.model import Model
from dpmjax.models.star import StarGeometry
from dpmjax.search.methods import Method

_SMOOTHING = 0.05
_POSITIVE_MASS = 1000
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
        min_size: The model's.
        positives: The boxes that it learns from.
        backgrounds: What is mined.
        notes: A sentence for each thing that is left out.
    """

    label: str
    config: TrainConfig
    layout: Layout
    min_size: float | None
    positives: dict[Photo, list[Positive]]
    backgrounds: list[Background]
    notes: list[str]

    @staticmethod
    def of(data: Dataset, label: str, config: TrainConfig | None = None) -> "Task":
        """Shapes a model for the boxes of a class, and chooses what it learns from."""
        (config := config or TrainConfig()).check()
        data.require(label)
        boxes = np.concatenate([photo.clear_boxes(label) for photo in data.photos])
        config, features = initialise.completed(config, boxes), as_features(config.features)
        design, mirror = initialise.design(boxes, config), cast(str, config.mirror)
        star = config.family == "star"
        whole = (StarLayout if star else HierarchyLayout)(
            design.geometries, mirror, features, config.coarse_emphasis
        )
        positives, config, notes = _select(data, label, design, config, whole.width)
        if features.mirror_order is None:
            notes.append(f"{features.name} features have no mirror_order, so nothing is mirrored")
        if not any(photo.exhaustive for photo in data.photos):
            notes.append("no photo is known to be fully labelled, so negatives come from all")
        small = np.percentile(boxes[:, 3] - boxes[:, 1], 5)
        enlargement = max(design.native_height / (design.min_size or math.inf), 1)
        backgrounds = backgrounds_of(data, small / design.native_height, enlargement)
        if lacks_background([each.photo for each in backgrounds], label):
            raise InputError(
                f"{data.name}: every {label} fills its photo, so there is no background to learn "
                "from: add photos without the object, or with room around it"
            )
        roots = tuple(config.hierarchy(each.shape, 1) for each in design.geometries)
        first = HierarchyLayout(roots, mirror, features) if star else whole
        name = class_name(label)
        return Task(name, config, first, design.min_size, positives, backgrounds, notes)

    @property
    def boxes(self) -> int:
        """How many boxes it learns from."""
        return sum(map(len, self.positives.values()))

    def new_cache(self) -> ExampleCache:
        """Returns empty slots for its examples."""
        return ExampleCache(self.boxes, cast(int, self.config.cache_size), self.layout.width)

    def first_weights(self, key: jax.Array) -> np.ndarray:
        """Returns faint random weights, which make the first negatives a random sample."""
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
        choices = config.parts, config.mirror == "symmetric", layout.features
        stars = [with_parts(each, *choices) for each in layout.components(weights)]
        task = self.with_stars([each.geometry for each in stars])
        return task, task.with_springs(task.layout.weights(stars), config.initial_spring)

    def with_stars(self, geometries: list[StarGeometry]) -> "Task":
        """Returns the task for stars of a given structure."""
        rest = self.layout.mirror, self.layout.features, self.config.coarse_emphasis
        return dataclasses.replace(self, layout=StarLayout(tuple(geometries), *rest))

    def problem(self, cache: ExampleCache) -> Problem:
        """Returns the convex problem of the examples held now. It shares the cache's memory."""
        config, c = self.config, cast(float, self.config.c)
        # With too little weight on the positives, the cheapest model calls everything background.
        # With more than the cached negatives can balance, it calls everything an object.
        mass = min(_POSITIVE_MASS, cast(int, config.mining_batch) / 3)
        weight = config.positive_weight or max(mass / self.boxes, 2)
        return cache.problem(c * weight, c, self.layout.floor(config.min_spring), _SMOOTHING)

    def model(self, weights: np.ndarray) -> Model:
        """Returns the model that some weights stand for, not yet calibrated."""
        min_size, per_octave = self.min_size, self.config.levels_per_octave
        if self.config.family == "star" and not isinstance(self.layout, StarLayout):
            # Alone, the roots could run an octave finer than they will with parts.
            min_size = min_size or CELL_SIZE * min(each.shape[0] for each in self.layout.geometries)
        return self.layout.model(
            weights, label=self.label, min_size=min_size, levels_per_octave=per_octave
        )

    def searcher(self, weights: np.ndarray) -> Searcher:
        """Returns the search that training uses: `config.inference`, where that suits the model."""
        model, method = self.model(weights), self.config.inference
        if (method.family if isinstance(method, Method) else "hierarchy") != model.family:
            method = model.method
        hard = self.config.recipe.hard
        return Searcher(model, settings_for(model, {"method": method, "threshold": hard}))


def generator(key: jax.Array) -> np.random.Generator:
    """Returns NumPy's generator for a key: for `jax.random.key(seed)`, that of the same seed."""
    if not isinstance(key, jax.Array):
        raise InputError(f"expected a key, such as jax.random.key(0), not {type(key).__name__}")
    return np.random.default_rng(np.asarray(jax.random.key_data(key))[::-1].tolist())


def backgrounds_of(data: Dataset, most_shrink: float, enlargement: float = 1) -> list[Background]:
    """Lists the fully labelled photos, or with none all photos.

    Where they are few, turning them shows more clutter. A large photo is shrunk, by at most
    `most_shrink`, since it would offer millions of negatives far smaller than any object. Only one
    that would take minutes after the model's `enlargement` is shrunk further.
    """
    photos = [photo for photo in data.photos if photo.exhaustive] or data.photos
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
    reached = [
        (photo, box, group)
        for (photo, box), group in zip(labelled, design.groups.tolist(), strict=True)
        if initialise.within_reach(design.geometries[group], box, design.min_size)
    ]
    lever, notes = "config.min_size" if config.min_size else "config.max_enlargement", []
    if not reached:
        raise InputError(
            f"{data.name}: every box is too small for the model: {lever} lowers its smallest size"
        )
    if len(reached) < len(labelled):
        notes.append(
            f"{len(labelled) - len(reached)} boxes are too small for a model that starts at "
            f"{design.min_size or design.native_height:g} pixels high: {lever} lowers that"
        )
    config, count = budgeted(config, len(reached), width)
    if count < len(reached):
        notes.append(f"{len(reached) - count} boxes do not fit in config.memory_gb")
    positives: dict[Photo, list[Positive]] = {}
    for slot in range(count):
        photo, box, group = reached[slot * len(reached) // count]
        positives.setdefault(photo, []).append(Positive(slot, group, box))
    return positives, config, notes


def budgeted(config: TrainConfig, boxes: int, width: int) -> tuple[TrainConfig, int]:
    """Sizes the cache for examples of `width` features. Also returns how many boxes fit in it."""
    # Resuming holds the cache twice for a moment, and the rest of the process needs room too.
    row_bytes = width * np.dtype(np.float16).itemsize
    rows = int((config.memory_gb - _OTHER_GB) * 2**30 / 2) // row_bytes
    positives = min(boxes, rows // 3)
    negatives = config.cache_size or min(
        max(16000, 2 * positives, config.mining_batch or 0), rows - positives
    )
    batch = config.mining_batch or min(
        max(3000, positives // 2), negatives if config.cache_size else negatives // 3
    )
    if positives + negatives > rows or batch > negatives:
        raise InputError(
            f"config.memory_gb = {config.memory_gb:g} holds {rows - positives} negatives of this "
            "model: raise it, or lower config.cache_size and config.mining_batch"
        )
    return dataclasses.replace(config, cache_size=negatives, mining_batch=batch), positives
