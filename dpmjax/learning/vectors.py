"""Components and placements as the flat vectors that the solver sees."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.arrays import Array, ceil_div
from dpmjax._runtime.compilation import compiled
from dpmjax._runtime.packing import packable
from dpmjax.errors import InputError
from dpmjax.features.base import Features
from dpmjax.features.pyramid import Pyramid
from dpmjax.learning.solver import WIDTH_MULTIPLE
from dpmjax.models.hierarchy import Component, Geometry
from dpmjax.models.model import AnyGeometry, Model
from dpmjax.models.star import MIN_SPRING, StarComponent, StarGeometry
from dpmjax.scoring.placement import placement_features
from dpmjax.search.placements import Placements

# A larger feature gives its weight a weaker regulariser. The bias should hardly have one.
BIAS_FEATURE = 10.0
SPRING_FEATURE = 0.5
_COVERED = 0.4  # voc-release5 suppresses at 0.5, which leaves more duplicates.
_BATCH = 8


@packable
class Example(NamedTuple):
    """A placement's features [width], in the frame of the component whose number it carries."""

    component: int
    features: np.ndarray


@dataclasses.dataclass(frozen=True)
class Layout(abc.ABC):
    """A vector holds a component's arrays, the springs first, then zeros up to a common width.

    Attributes:
        geometries: The structure of each component.
        mirror: As in `TrainConfig`.
        features: What the filters look at.
        coarse_emphasis: The factor on the cells for each depth above the finest.
    """

    geometries: tuple[Any, ...]
    mirror: str
    features: Features
    coarse_emphasis: float = 1.0

    ARRAYS: ClassVar[tuple[str, ...]]

    @abc.abstractmethod
    def floor(self, spring: float) -> np.ndarray:
        """Returns the bounds [components, links] that give every link at least this cost."""

    @abc.abstractmethod
    def model(self, weights: np.ndarray, **defaults: Any) -> Model:
        """Returns the model that the solver's weights [components, width] stand for."""

    @abc.abstractmethod
    def _set_scales(self, arrays: Any) -> None:
        """Overwrites the ones in a component with the factors on its features."""

    def _mirrored(self, component: Any) -> Any:
        return component.mirrored(self.features)

    def _view_geometry(self, component: int, mirrored: bool) -> AnyGeometry:
        return self.geometries[component]

    @property
    def flips(self) -> int:
        """How many views the model has of each component."""
        return 2 if self.mirror == "latent" else 1

    @functools.cached_property
    def width(self) -> int:
        """The length of every vector."""
        zeros = (each.zeros(self.features.channels) for each in self.geometries)
        multiple = WIDTH_MULTIPLE * 16
        return (
            ceil_div(max(len(_flatten(self.ARRAYS, each)) for each in zeros), multiple) * multiple
        )

    def components(self, weights: np.ndarray) -> tuple[Any, ...]:
        """Returns the components of the solver's weights [components, width]."""
        if np.shape(weights) != (shape := self._scales.shape):
            raise InputError(f"expected weights of shape {shape}, not {np.shape(weights)}")
        return tuple(map(self._unflatten, self.geometries, np.asarray(weights) * self._scales))

    def unscaled(self, vectors: np.ndarray) -> tuple[Any, ...]:
        """Returns examples [components, width] in the shape of the components."""
        return tuple(map(self._unflatten, self.geometries, vectors / self._scales))

    def weights(self, components: list[Any]) -> np.ndarray:
        """Is the inverse of `components`."""
        rows = [np.asarray(_flatten(self.ARRAYS, each), np.float32) for each in components]
        return np.stack([np.pad(row, (0, self.width - len(row))) for row in rows]) / self._scales

    def mirrored(self, component: int, vectors: np.ndarray) -> np.ndarray:
        """Mirrors vectors [..., width] of one component."""
        order, negated = self._mirror_orders[component]
        vectors = vectors.take(order, axis=-1)
        vectors[..., negated] *= -1
        return vectors

    def examples(self, pyramid: Pyramid, hits: Placements) -> list[Example]:
        """Extracts the example of each placement, in order."""
        vectors = np.zeros((len(hits), self.width), np.float16)
        for view in np.unique(hits.views).tolist():
            rows = hits.views == view
            vectors[rows] = self.vectors(pyramid, view, hits.levels[rows], hits.places[rows])
        return list(map(Example, (hits.views // self.flips).tolist(), vectors))

    def vectors(self, pyramid: Pyramid, view: int, levels: Array, places: Array) -> np.ndarray:
        """Returns [n, width] for one view's root levels [n] and places [n, filters, 2]."""
        component, mirrored = divmod(view, self.flips)
        geometry = self._view_geometry(component, bool(mirrored))
        vectors = np.zeros((len(levels), self.width), np.float32)
        for first in range(0, len(levels), _BATCH):
            batch = np.arange(first, first + _BATCH).clip(max=len(levels) - 1)
            flat = _flat_features(self.ARRAYS, geometry, pyramid, levels[batch], places[batch])
            wanted = np.asarray(flat)[: len(levels) - first]
            vectors[first : first + _BATCH, : wanted.shape[1]] = wanted
        vectors *= self._scales[component]
        if not abs(vectors).max(initial=0) <= np.finfo(np.float16).max:
            raise InputError(f"{self.features.name} features must be finite, and are best under 1")
        if self.mirror == "symmetric":
            return (vectors + self.mirrored(component, vectors)) / 2
        return self.mirrored(component, vectors) if mirrored else vectors

    @functools.cached_property
    def _scales(self) -> np.ndarray:
        """[components, width] the factor on each feature, and so on the weight that it gets."""
        scales = np.ones((len(self.geometries), self.width), np.float32)
        for arrays in map(self._unflatten, self.geometries, scales):
            self._set_scales(arrays)
        return scales

    @functools.cached_property
    def _mirror_orders(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each component: where each mirrored value comes from, and which change sign."""
        orders = []
        for geometry in self.geometries:
            numbers = np.arange(1.0, self.width + 1)
            moved = _flatten(self.ARRAYS, self._mirrored(self._unflatten(geometry, numbers)))
            numbers[: len(moved)] = moved
            orders.append((np.abs(numbers).astype(int) - 1, np.flatnonzero(numbers < 0)))
        return orders

    def _unflatten(self, geometry: AnyGeometry, vector: np.ndarray) -> Any:
        """Returns a component whose arrays share the vector's memory."""
        zeros: Any = geometry.zeros(self.features.channels)
        likes = {name: getattr(zeros, name) for name in self.ARRAYS}
        pieces = np.split(vector, np.cumsum([like.size for like in likes.values()]))
        pairs = zip(likes.items(), pieces, strict=False)
        return dataclasses.replace(zeros, **{n: a.reshape(like.shape) for (n, like), a in pairs})


class HierarchyLayout(Layout):
    """See `Layout`."""

    geometries: tuple[Geometry, ...]
    ARRAYS = ("springs", "laterals", "bias", "filters")

    def floor(self, spring: float) -> np.ndarray:
        """See `Layout`."""
        geometry = self.geometries[0]
        lateral = spring if geometry.links == "lateral" else 0
        bounds = np.repeat([spring, lateral], 2 * (geometry.filter_count - 1)) / SPRING_FEATURE
        return np.tile(bounds.astype(np.float32), (len(self.geometries), 1))

    def model(self, weights: np.ndarray, **defaults: Any) -> Model:
        """See `Layout`."""
        return Model(self.components(weights), self.features, mirror=self.flips == 2, **defaults)

    def _set_scales(self, arrays: Component) -> None:
        arrays.springs[...] = arrays.laterals[...] = SPRING_FEATURE
        arrays.bias[...] = BIAS_FEATURE
        coarseness = arrays.geometry.depth - 1 - arrays.geometry.filter_depths
        arrays.filters[...] = self.coarse_emphasis ** coarseness[:, None, None, None]


class StarLayout(Layout):
    """See `Layout`. Each part of a symmetric star has a twin at its anchor's mirror image."""

    geometries: tuple[StarGeometry, ...]
    ARRAYS = ("springs", "slopes", "biases", "filters", "root")

    def floor(self, spring: float) -> np.ndarray:
        """See `Layout`."""
        shape = len(self.geometries), 2 * len(self.geometries[0].anchors)
        return np.full(shape, max(spring, 2 * MIN_SPRING) / SPRING_FEATURE, np.float32)

    def model(self, weights: np.ndarray, **defaults: Any) -> Model:
        """See `Layout`."""
        stars = self.components(weights)
        if self.flips == 2:
            stars = tuple(view for each in stars for view in (each, each.mirrored(self.features)))
        return Model(stars, self.features, covered=_COVERED, **defaults)

    def _set_scales(self, arrays: StarComponent) -> None:
        arrays.springs[...] = arrays.slopes[...] = SPRING_FEATURE
        arrays.biases[...] = BIAS_FEATURE
        arrays.root[...] = self.coarse_emphasis

    def _mirrored(self, component: StarComponent) -> StarComponent:
        mirrored = component.mirrored(self.features)
        if self.mirror != "symmetric":
            return mirrored
        twins = list(map(mirrored.geometry.anchors.index, component.geometry.anchors))
        names = "filters", "springs", "slopes"
        return dataclasses.replace(mirrored, **{n: getattr(mirrored, n)[twins] for n in names})

    def _view_geometry(self, component: int, mirrored: bool) -> StarGeometry:
        return self.geometries[component].mirrored() if mirrored else self.geometries[component]


def _flatten(names: tuple[str, ...], component: Any) -> Array:
    arrays = [getattr(component, name).reshape(-1) for name in names]
    return component.filters.__array_namespace__().concat(arrays)


@functools.partial(compiled, static_argnames=("names", "geometry"))
def _flat_features(
    names: tuple[str, ...], geometry: AnyGeometry, pyramid: Pyramid, levels: Array, places: Array
) -> jax.Array:
    def one(level: Array, places: Array) -> jax.Array:
        return jnp.asarray(_flatten(names, placement_features(geometry, pyramid, level, places)))

    return jax.vmap(one)(levels, places)
