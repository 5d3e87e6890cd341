"""A detector: components of either family, their features, and what is known of each class."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax.errors import InputError, enforce
from dpmjax.features.base import Features
from dpmjax.features.kinds import as_features, assumed_features
from dpmjax.models.cascades import Cascade, StarCascade
from dpmjax.models.hierarchy import Component, Geometry
from dpmjax.models.star import StarComponent, StarGeometry

AnyComponent = Component | StarComponent
AnyGeometry = Geometry | StarGeometry

BOX_WINDOW, BOX_BORDER = (5, 5), 1  # The cells that box filters see, and those outside the box.


def content_of(tree: Any) -> Hashable:
    """Returns a key that is equal for pytrees which hold the same values now."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *(
        (each.shape, each.dtype, hashlib.blake2b(np.ascontiguousarray(each)).digest())
        if isinstance(each, jax.Array | np.ndarray)
        else each
        for each in leaves
    )


@dataclasses.dataclass(frozen=True, eq=False)
class ObjectClass:
    """All that a model knows of one class, but for the weights. Its arrays are read-only.

    Attributes:
        label: Its name.
        method: The name of the default search.
        threshold: The default score that a detection must exceed.
        min_size: The default height in pixels of the smallest object sought. None stands for the
            smallest that needs no enlarged image.
        levels_per_octave: The default density of the pyramid.
        mirror: Whether each component of a hierarchy is also tried mirrored. A star lists its
            mirror images among its components.
        reach: How many cells a star's part may move along each axis. None stands for any distance.
        extra_octave: Whether a star finds objects half the size in an octave of 2-pixel cells.
        covered: A star's box is suppressed if a better one covers more than this share of it.
        overlap: If given, a box is suppressed instead if its IoU with a better one exceeds this.
        rivals: The classes of the same model that it cannot share an object with.
        aspects: On a network's features, the least and the most width over height that is sought.
        voting: Suppressed boxes that score up to this much less than a detection help to place it.
        regression: [views, 4, 2 * filters + 1] predicts x1, y1, x2 and y2 from the filters' places.
        box_filters: [4, 5, 5, channels] predict them instead from a network's feature map.
        cascade: What the cascades need, once calibrated.
        logistic: [2] the slope and offset that turn a score into log odds, once calibrated.
        codebook: [K, channels] the codewords of the bounds. None stands for the features' own.
        trained_on: Digests of the photos that it learned from, by which `evaluate` knows them.
        calibrated_on: The same for those that gave it its probabilities and defaults.
    """

    label: str = "object"
    method: str = "exact"
    threshold: float = -0.5
    min_size: float | None = None
    levels_per_octave: int = 10
    mirror: bool = False
    reach: int | None = 4
    extra_octave: bool = False
    covered: float = 0.5
    voting: float = 0.0
    regression: np.ndarray | None = None
    cascade: Cascade | StarCascade | None = None
    logistic: np.ndarray | None = None
    codebook: np.ndarray | None = None
    trained_on: str = ""
    calibrated_on: str = ""
    overlap: float | None = None
    rivals: tuple[str, ...] = ()
    aspects: tuple[float, float] = (0.25, 4.0)
    box_filters: np.ndarray | None = None

    def __post_init__(self) -> None:
        for name in ("regression", "box_filters", "cascade", "logistic", "codebook"):
            copy = jax.tree.map(
                np.array, getattr(self, name), is_leaf=lambda x: type(x) in (list, tuple)
            )
            jax.tree.map(lambda array: array.setflags(write=False), copy)
            object.__setattr__(self, name, copy)

    @functools.cached_property
    def _content(self) -> Hashable:
        return content_of([getattr(self, name) for name in _PER_CLASS])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectClass) and self._content == other._content

    def __hash__(self) -> int:
        return hash(self._content)

    def __repr__(self) -> str:
        return f"<class {self.label!r}: method {self.method}, threshold {self.threshold:g}>"


_PER_CLASS = tuple(field.name for field in dataclasses.fields(ObjectClass))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Model:
    """A detector of one or many classes. As a pytree, its leaves are its float weights alone.

    The fields of `ObjectClass` may be given as keywords, also to `dataclasses.replace`, and then
    hold for every class. A model of one class has them as attributes.

    Attributes:
        components: The aspects of all classes, class by class. Those of a class are of one family.
        features: What the filters look at. By default HOG, if they have its 32 channels.
        classes: What is known of each class.
        owners: The class of each component.
    """

    components: tuple[Any, ...]
    features: Features
    classes: tuple[ObjectClass, ...] = dataclasses.field(metadata={"static": True})
    owners: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def __init__(
        self,
        components: Sequence[AnyComponent],
        features: Features | str | None = None,
        classes: tuple[ObjectClass, ...] = (),
        owners: tuple[int, ...] = (),
        **settings: Any,
    ) -> None:
        if not components:
            raise InputError("a model must have one or more components")
        classes = classes or (ObjectClass(method=components[0].geometry.USUAL_METHOD),)
        vars(self).update(
            components=tuple(components),
            features=as_features(features or assumed_features(components[0].filters.shape[-1])),
            classes=tuple(dataclasses.replace(c, **settings) if settings else c for c in classes),
            owners=owners if len(classes) > 1 else (0,) * len(components),
        )

    @staticmethod
    def joined(models: Sequence["Model"]) -> "Model":
        """Returns one model with the classes of several, which have the same features."""
        each = [single for model in models for single in model.split()]
        if len({content_of(single.features) for single in each}) != 1:
            raise InputError("give one or more models that all have the same features")
        components = [component for single in each for component in single.components]
        owners = (number for number, single in enumerate(each) for _ in single.components)
        return Model(components, each[0].features, sum((e.classes for e in each), ()), (*owners,))

    def split(self) -> list["Model"]:
        """Returns a model of each class."""
        groups = itertools.groupby(zip(self.owners, self.components, strict=True), lambda p: p[0])
        return [Model([c for _, c in own], self.features, (self.classes[n],)) for n, own in groups]

    def replace(self, **fields: Any) -> "Model":
        """Is `dataclasses.replace`, in which type checkers would not know the classes' fields."""
        return dataclasses.replace(self, **fields)

    def __getattr__(self, name: str) -> Any:
        if name not in _PER_CLASS:
            raise AttributeError(f"a Model has no attribute {name!r}")
        return getattr(self.only_class, name)

    def __repr__(self) -> str:
        names = ", ".join(self.labels)
        return f"<Model of {names}: {len(self.components)} components on {self.features.name}>"

    @property
    def only_class(self) -> ObjectClass:
        """The class of a model that has one."""
        if len(self.classes) > 1:
            raise InputError(f"this takes a model of one class, not of {', '.join(self.labels)}")
        return self.classes[0]

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each class."""
        return tuple(each.label for each in self.classes)

    @property
    def family(self) -> str:
        """Whether its first class is a "hierarchy" or a "star"."""
        return self.geometries[0].FAMILY

    @property
    def pooled(self) -> bool:
        """Whether its levels are pooled from a network's feature map."""
        return hasattr(self.features, "map_cells")  # So has the stand-in for a caller's network.

    @property
    def geometries(self) -> tuple[Any, ...]:
        """The structure of each component."""
        return tuple(each.geometry for each in self.components)

    @property
    def channels(self) -> int:
        """The numbers in a cell of a filter."""
        return self.components[0].filters.shape[-1]

    @property
    def views(self) -> tuple[Any, ...]:
        """All that is searched for: each component, and after it any mirror image of it."""
        if not self.mirror:
            return self.components
        return tuple(v for each in self.components for v in (each, each.mirrored(self.features)))

    @property
    def view_components(self) -> np.ndarray:
        """[views] the number of the component that each view shows."""
        return np.arange(len(self.components), dtype=np.int32).repeat(1 + self.mirror)

    @property
    def native_heights(self) -> list[int]:
        """Each component's least height in pixels that needs no enlarged image."""
        return [each.native_height >> self.extra_octave for each in self.geometries]

    @property
    def smallest_height(self) -> float:
        """The height in pixels of the smallest object that it seeks by default."""
        return self.min_size or min(self.native_heights)

    @property
    def codewords(self) -> np.ndarray:
        """[K, channels] the codebook that the bounds use."""
        codebook = self.features.codebook if self.codebook is None else self.codebook
        if codebook is None or codebook.shape[1] != self.channels:
            raise InputError(
                f"bounds on the {self.label} model need a codebook of {self.channels} channels"
            )
        return codebook

    def check(self) -> None:
        """Refuses a model that the searches would get wrong."""
        owners, weights = list(self.owners), self.features.weights or {}
        rules = {
            "its components in order of class, and some for each": owners == sorted(owners)
            and len(owners) == len(self.components)
            and set(owners) == set(range(len(self.classes))),
            f"the {self.features.channels} channels of its {self.features.name} features": all(
                each.filters.shape[-1] == self.features.channels for each in self.components
            ),
            "a network's features for its box filters": self.pooled
            or all(each.box_filters is None for each in self.classes),
            "feature weights that are float arrays by name": isinstance(weights, dict)
            and all(
                isinstance(name, str) and jnp.issubdtype(getattr(each, "dtype", int), np.floating)
                for name, each in weights.items()
            ),
        }
        enforce(rules, "a model must have")
        for each in self.split():
            kinds = {(one.FAMILY, one.filter_count, one.border) for one in each.geometries}
            rule = (
                "one family, one border and the same number of parts in every component of a class"
            )
            enforce({rule: len(kinds) == 1}, "a model must have")
            enforce(each.components[0].rules(each), f"a {each.family} model must have")


def Hierarchy(components: Sequence[Component], **settings: Any) -> Model:
    """Is `Model`, for components that are hierarchies."""
    if not all(isinstance(each, Component) for each in components):
        raise InputError("a hierarchy is made of `Component`s: for stars, call Model")
    return Model(components, **settings)
