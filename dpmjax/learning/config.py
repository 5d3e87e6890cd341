"""Everything that a training run can be told."""

import dataclasses
import math
from typing import Any, NamedTuple

from dpmjax.errors import InputError, check_types
from dpmjax.features.base import Features
from dpmjax.features.kinds import as_features
from dpmjax.features.networks.network import FEWEST_MAP_CELLS, MOST_MAP_CELLS, Network
from dpmjax.features.plan import MAX_LEVELS_PER_OCTAVE
from dpmjax.features.pooled import POOLED_LEVELS
from dpmjax.models.hierarchy import Geometry
from dpmjax.models.model import AnyGeometry
from dpmjax.models.star import MAX_PARTS, PART_SIDE, StarGeometry
from dpmjax.search.methods import METHOD_NAMES, METHODS, Method

MAX_ASPECTS = 8


class Recipe(NamedTuple):
    """What a hierarchy uses where the config leaves it open. Most fields are `TrainConfig`'s.

    Attributes:
        boxes_per_component: How many boxes each component needs, up to `most_components`.
        hard: Negatives are mined above this score. The margin is at -1, and its corner is rounded.
        easy: They are dropped under this one.
        positive_mass: As how many negatives the positives count together, at least.
        usual_batch: The least `mining_batch`.
        usual_cache: The least `cache_size`.
        last_laps: Is `mining_laps` for the last round.
        fewest_visits: Neither limit ends a round's mining before so many visits to photos.
    """

    mirror: str = "symmetric"
    max_root_cells: int = 30
    mining_steps: int = 3
    mining_laps: float | None = None
    latent_folds: int = 1
    c: float = 0.002
    negatives_per_photo: int = 8
    boxes_per_component: int = 80
    most_components: int = 2
    hard: float = -1.02
    easy: float = -1.3
    positive_mass: int = 1000
    usual_batch: int = 3000
    usual_cache: int = 16000
    last_laps: float | None = None
    fewest_visits: int = 0
    window: int = 3
    root_block: int = 3
    links: str = "lateral"
    inference: str | Method = "cf"
    parts: int = 8
    root_rounds: int = 1
    members: int = 1
    levels_per_octave: int = 10
    positive_overlap: float = 0.7
    negative_overlap: float = 0.2
    rounds: int = 5
    coarse_emphasis: float = 1.0


# A star's search costs far more than a solve. So it solves often, and mines well ahead.
_STAR_RECIPE = Recipe(
    mirror="latent",
    max_root_cells=48,
    mining_steps=8,
    mining_laps=1,
    latent_folds=6,
    c=0.005,
    negatives_per_photo=24,
    boxes_per_component=36,
    most_components=3,
    hard=-1.1,
    easy=-1.8,
)
# A network's cells tell most of the background apart at once, so few negatives are hard.
_NETWORK_RECIPE = Recipe(
    mining_steps=12,
    mining_laps=0.15,
    last_laps=1,
    fewest_visits=80,
    hard=-1.08,
    easy=-1.5,
    most_components=1,
    positive_mass=150,
    usual_batch=450,
    usual_cache=6000,
    parts=4,
    root_rounds=0,
    levels_per_octave=POOLED_LEVELS,
    negative_overlap=0.25,
    rounds=2,
)
# The fields that only one family has.
_FAMILY_FIELDS = {
    "hierarchy": ("depth", "window", "root_block", "links"),
    "star": ("parts", "root_rounds", "members"),
}
# Fields that need no look at the data, once the family and the features are known.
_PLAIN_FIELDS = Recipe._fields[Recipe._fields.index("window") :]


def _within(least: float, most: float, default: float | None = None) -> Any:
    return dataclasses.field(default=default, metadata={"range": (least, most)})


@dataclasses.dataclass
class TrainConfig:
    """Settings of `train`. Those that default to None follow from the data and the features.

    Attributes:
        components: The number of aspect ratios to model.
        root_rows: The height of every filter in cells. Give `root_columns` with it.
        root_columns: Their width.
        max_root_cells: The largest area of a root chosen from the data.
        depth: The number of resolutions: 3, or 2 for small objects.
        window: The paper's m for the parts.
        root_block: The paper's m for the root.
        links: "lateral", "tree" or "rigid": see `Geometry`.
        mirror: "latent" learns one facing of each component and tries it both ways. "symmetric"
            learns components that equal their mirror image, which is the same as adding flipped
            examples. "none" is for objects whose mirror image is not the object.
        overhang: The share of the root that may cross the image's border, up to 0.5.
        max_enlargement: By how much the model may enlarge photos to find small objects.
        levels_per_octave: The density of the pyramid.
        inference: The search for latent updates and mining: "cf" or "exact", or a `Method`.
        c: The weight of the hinge loss against the regulariser.
        positive_weight: How many times a positive's loss counts. By default twice, or more if
            that is needed for them to count as a thousand together.
        coarse_emphasis: Above 1, coarser filters are regularised less, by this factor squared for
            each depth. They then carry more of the score, and guide `cf` better.
        positive_overlap: The IoU that a positive's placement needs with its box.
        negative_overlap: The largest IoU that a negative may have with a box of the class.
        initial_spring: The cost of a squared cell of displacement when the parts are first freed.
        min_spring: The least such cost.
        rounds: The rounds of latent updates.
        mining_steps: The most times that a round mines and solves.
        mining_batch: How many new negatives end a step of mining.
        mining_scales: How many scales of each octave one visit to a photo searches.
        negatives_per_photo: The most negatives that one visit takes. By default 8, or 24 for a
            star, or more where the photos are too few to fill a batch.
        cache_size: The most negatives held.
        memory_gb: The memory that the whole process may take. It bounds examples and features.
        holdout: The share of photos set aside for calibration, if there is no validation split
            to spare and they hold enough boxes. Otherwise training cross-validates.
        threshold: The model's working point.
        method: The model's default search.
        seed: Fixes all random choices.
        family: "hierarchy" or "star". A field that only one of them has selects that one.
        parts: The number of parts in each component of a star.
        root_rounds: The rounds of latent updates before a star gets its parts.
        root_scale: A factor on the area of roots that are chosen from the data.
        members: How many stars, each of another design, to train and pool into one model.
        min_size: The height in pixels of the smallest object that the model seeks.
        mining_laps: The most passes over the photos that a round before the last mines.
        box_regression: Whether the model refines its boxes, from its parts and by voting.
        latent_folds: Latent updates split the photos into this many folds, and place each fold's
            boxes with weights learned from the others. With 1 they use the model's own.
        features: What the filters look at: a name, or a `Features`. By default HOG, with colour
            where that sets the objects apart.
        map_cells: About how many cells a network makes of a photo. More find smaller objects.
        channels: How many numbers a network's cells are reduced to.
        most_boxes: A class learns from at most so many of its boxes, taken evenly.
    """

    components: int | None = _within(1, MAX_ASPECTS)
    root_rows: int | None = None
    root_columns: int | None = None
    max_root_cells: int | None = _within(9, 100)
    depth: int | None = None
    window: int | None = None
    root_block: int | None = None
    links: str | None = None
    mirror: str | None = None
    overhang: float = _within(0, 0.5, default=0.34)
    max_enlargement: float | None = _within(1, 8)
    levels_per_octave: int | None = _within(1, MAX_LEVELS_PER_OCTAVE)

    inference: str | Method | None = None
    c: float | None = _within(1e-7, 1e3)
    positive_weight: float | None = _within(1e-3, 1e3)
    coarse_emphasis: float | None = _within(0.25, 4)
    positive_overlap: float | None = _within(0.1, 0.95)
    negative_overlap: float | None = _within(0, 0.5)
    initial_spring: float = _within(0, 1e3, default=0.02)
    min_spring: float = _within(0, 1e3, default=0.002)
    rounds: int | None = _within(0, 1000)
    mining_steps: int | None = _within(1, 1000)
    mining_batch: int | None = _within(1, 10**6)
    mining_scales: int = _within(1, MAX_LEVELS_PER_OCTAVE, default=3)
    negatives_per_photo: int | None = _within(1, 10**4)
    cache_size: int | None = _within(1, 10**6)
    memory_gb: float = _within(3, 1e6, default=8.0)
    holdout: float = _within(0, 0.5, default=0.1)
    threshold: float | None = _within(-100, 100)
    method: str | None = None
    seed: int = _within(0, 2**32, default=0)

    family: str | None = None
    parts: int | None = _within(1, MAX_PARTS)
    root_rounds: int | None = _within(0, 1000)
    root_scale: float = _within(0.25, 4, default=1.0)
    members: int | None = _within(1, 4)
    min_size: float | None = _within(4, 10**4)
    mining_laps: float | None = _within(0.01, 1000)
    box_regression: bool = True
    latent_folds: int | None = _within(1, 20)
    features: str | Features | None = None
    map_cells: int | None = _within(FEWEST_MAP_CELLS, MOST_MAP_CELLS)
    channels: int | None = _within(16, 256)
    most_boxes: int | None = _within(1, 10**9)

    @property
    def pooled(self) -> bool:
        """Whether its features are a network's."""
        return isinstance(as_features(self.features or "hog"), Network)

    @property
    def recipe(self) -> Recipe:
        """The settings, with what the family and the features use in place of the open ones."""
        usual = _STAR_RECIPE if self.implied_family() == "star" else Recipe()
        given = {n: v for n, v in vars(self).items() if n in Recipe._fields and v is not None}
        return (_NETWORK_RECIPE if self.pooled else usual)._replace(**given)

    def implied_family(self) -> str | None:
        """Returns the family that is named, or that alone has one of the fields that are set."""
        if self.family:
            return self.family
        causes = {
            f: n for f, own in _FAMILY_FIELDS.items() for n in own if vars(self)[n] is not None
        }
        if self.inference is not None:
            causes[getattr(self.inference, "family", "hierarchy")] = "inference"
        if len(having := [family for family in METHODS if self.method in METHODS[family]]) == 1:
            causes[having[0]] = "method"
        if len(causes) > 1:
            raise InputError(
                f"config.{causes['hierarchy']} is a hierarchy's and config.{causes['star']} a "
                "star's: give one of them, or name config.family"
            )
        # A star's root would need other sizes, and its parts need a round.
        shaped = self.root_rows or self.rounds == 0
        return next(iter(causes), "hierarchy" if shaped else None)

    def where_open(self, choices: dict[str, Any]) -> "TrainConfig":
        """Takes those of some choices whose fields are open."""
        own = {name: value for name, value in choices.items() if vars(self)[name] is None}
        return dataclasses.replace(self, **own)

    def filled(self) -> "TrainConfig":
        """Fills in the plain fields. An open family becomes a hierarchy, and open features HOG."""
        plain = {name: getattr(self.recipe, name) for name in _PLAIN_FIELDS}
        family, features = self.implied_family() or "hierarchy", self.features or "hog"
        return dataclasses.replace(self, family=family, features=features, **plain)

    def check(self) -> None:
        """Raises an error that names the first setting of the wrong type or out of range."""
        fields = dataclasses.fields(self)
        types = {each.name: each.type for each in fields}
        if unknown := vars(self).keys() - types.keys():
            raise InputError(f"config has no field {min(unknown)}; it has {', '.join(types)}")
        if self.features is not None:
            as_features(self.features)
        choices: dict[str, Any] = {
            "family": METHODS,
            "mirror": ("latent", "symmetric", "none"),
            "inference": ("cf", "exact"),
            "method": METHODS.get(str(self.family), METHOD_NAMES),
        }
        own = {"features", "inference"} if isinstance(self.inference, Method) else {"features"}
        plain = {name: value for name, value in vars(self).items() if name not in own}
        check_types(plain, types | {"inference": str | None}, "config.")
        for name, allowed in choices.items():
            if (value := plain.get(name)) is not None and value not in allowed:
                raise InputError(
                    f"config.{name} must be one of {', '.join(allowed)}, not {value!r}"
                )
        family = self.implied_family()
        if isinstance(it := self.inference, Method) and (it.family != family or it.calibrated):
            raise InputError(f"config.inference must search a {family} that has no cascade")
        ranges = {each.name: each.metadata["range"] for each in fields if each.metadata}
        for name, (least, most) in ranges.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise InputError(f"config.{name} must be from {least:g} to {most:g}, not {value}")
        if (self.root_rows is None) != (self.root_columns is None):
            raise InputError("config.root_rows and config.root_columns must be given together")
        if (self.mining_batch or 0) > (self.cache_size or math.inf):
            raise InputError("config.mining_batch must not exceed config.cache_size")
        if not self.pooled and (self.map_cells or self.channels):
            raise InputError("config.map_cells and config.channels need a network's features")
        shape, recipe = (self.root_rows or 3, self.root_columns or 3), self.recipe
        if family == "star":
            if not recipe.rounds:
                raise InputError("config.rounds must be at least 1 for a star to get its parts")
            if 2 * min(shape) < PART_SIDE:
                raise InputError("a star's config.root_rows and config.root_columns are at least 3")
            if recipe.mirror == "symmetric" and recipe.parts % 2:
                raise InputError("config.parts must be even in a symmetric star")
            self.hierarchy(shape, 1)
        elif recipe.members > 1:
            raise InputError("config.members is for stars alone")
        if self.pooled and recipe.members > 1:
            raise InputError("config.members is not for a network's features")
        self.geometry(shape)

    def geometry(self, shape: tuple[int, int]) -> AnyGeometry:
        """Returns the structure of a component whose box has some cells, with blank anchors."""
        if self.implied_family() == "star":
            root = self.hierarchy(shape, 1)
            return StarGeometry(root.shape, ((0, 0),) * self.recipe.parts, root.border)
        return self.hierarchy(shape, 3 - self.pooled if self.depth is None else self.depth)

    def hierarchy(self, shape: tuple[int, int], depth: int) -> Geometry:
        """Returns the structure of a hierarchy. With a depth of 1, it is a root alone.

        On a network's features the root gets a border, by which alone it may cross the image's.
        """
        border, (rows, columns), recipe = int(self.pooled), shape, self.recipe
        over = (
            border or math.floor(self.overhang * rows),
            border or math.floor(self.overhang * columns),
        )
        bordered = rows + 2 * border, columns + 2 * border
        return Geometry(
            bordered, depth, recipe.window, recipe.root_block, recipe.links, over, border
        )
