"""The ways to search, as values. A subclass of `Method` or `StarMethod` adds another."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from dpmjax._kernels.arrays import Array
from dpmjax.features.plan import Levels
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.model import Model
from dpmjax.scoring.bounds import lookup_table, quantise_pyramid
from dpmjax.scoring.filters import project_pyramid
from dpmjax.search.cf import search_cf
from dpmjax.search.cf_bounds import search_cf_bounds
from dpmjax.search.exact import EXACT_TILE, rescore_exact, search_exact
from dpmjax.search.placements import Placements
from dpmjax.search.roots import Region, plan_roots
from dpmjax.search.stars.bank import Bank, Filters, pack_star
from dpmjax.search.stars.cascade import search_cascade_bounds, search_cascade_pca
from dpmjax.search.stars.dtbb import search_dtbb, search_dtbb_bounds
from dpmjax.search.stars.exact import rescore_star, search_star_exact
from dpmjax.search.stars.sites import plan_sites

# A function of an array and a pyramid, and that array. Classes with equal ones share the result.
Encoder = tuple[Callable[[Array, Pyramid], Any], np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """A way to search with a hierarchy. Its other attributes are its settings, all hashable.

    Attributes:
        name: What messages and reports call it. By default, its class's name.
        family: The family of models that it searches.
        calibrated: Whether it needs the model's cascade.
        rescored: How many of a photo's best hypotheses then get their parts placed exactly.
        search: Takes one item of `weights`, a pyramid, one item of `plan` and a `Query`, and
            returns `Placements`. A subclass defines it, in pure JAX.
    """

    name: ClassVar[str] = "own"
    family: ClassVar[str] = "hierarchy"
    calibrated: ClassVar[bool] = False
    rescored: ClassVar[int] = 0
    search: ClassVar[Callable[..., Placements]]
    rescore: ClassVar[Callable[..., Placements]] = staticmethod(rescore_exact)

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def weights(self, model: Model) -> list[Any]:
        """Returns the weights for each call of `search`: a hierarchy's views, one by one."""
        return list(model.views)

    def aids(self, model: Model, weights: Any, number: int, threshold: Array) -> Any:
        """Returns the pytree that call `number` finds in its query. The arguments may be traced."""
        return None

    def encoder(self, model: Model) -> Encoder | None:
        """Returns what gives the query its encoded cells, if it needs any."""
        return None

    def tile_side(self, geometry: Any) -> int:
        """Returns how many roots a side the search takes together."""
        return geometry.root_block

    def plan(
        self, geometries: Sequence[Any], levels: Levels, regions: Sequence[Region], pixels: int
    ) -> list[Any]:
        """Returns the roots for each call, given each view's, with room for a photo of `pixels`."""
        # A root's cell has 4^(depth + 1) pixels, and coarser octaves add more than half as many.
        return [
            plan_roots(each, levels, self.tile_side(each), region, pixels // 4**each.depth * 2 // 5)
            for each, region in zip(geometries, regions, strict=True)
        ]


class StarMethod(Method):
    """A way to search with a mixture of stars, all of whose components go through one call."""

    family = "star"
    rescore = staticmethod(rescore_star)

    def weights(self, model: Model) -> list[Any]:
        """Returns the model's one `Bank`."""
        return [pack_star(model)]

    def plan(
        self, geometries: Sequence[Any], levels: Levels, regions: Sequence[Region], pixels: int
    ) -> list[Any]:
        """Returns the model's one `Sites`."""
        return [plan_sites(geometries, levels, regions, pixels)]


@dataclasses.dataclass(frozen=True, eq=False)
class Bounded(Method):
    """A method that looks scores up, and trusts bounds that fail with a chance of at most p_e."""

    error_probability: float = 0.01

    def encoder(self, model: Model) -> Encoder:
        """Returns the quantiser."""
        return quantise_pyramid, model.codewords

    def tables(self, model: Model, bank: Bank) -> tuple[Filters, np.float32]:
        """Returns a star's rounded lookup tables, and p_e."""
        tables = (lookup_table(model.codewords, each.weights).rounded() for each in bank.filters)
        return Filters(*tables), np.float32(self.error_probability)


class Exact(Method):
    """Dynamic programming: the best placement for every root."""

    name = "exact"
    search = staticmethod(search_exact)

    def tile_side(self, geometry: Any) -> int:
        """See `Method`."""
        return EXACT_TILE


class Cf(Method):
    """Coarse to fine: one hypothesis for each block of roots."""

    name = "cf"
    search = staticmethod(search_cf)

    def aids(self, model: Model, weights: Any, number: int, threshold: Array) -> Any:
        """Returns thresholds that prune nothing, so that the cascade shares its program."""
        return np.full(weights.geometry.depth - 1, -np.inf, np.float32)


class CfCascade(Cf):
    """`cf`, which drops a hypothesis that scores too little after any depth."""

    name = "cf-cascade"
    calibrated = True

    def aids(self, model: Model, weights: Any, number: int, threshold: Array) -> Any:
        """Returns the model's thresholds, if it has any."""
        if model.cascade is None:
            return super().aids(model, weights, number, threshold)
        return model.cascade.at(threshold)[model.view_components[number]]


class CfExact(Cf):
    """`cf`, and then `exact` for the roots of its best hypotheses: `top_k`, or else 100."""

    name = "cf-exact"
    rescored = 100


class CfBounds(Bounded):
    """`cf` on lookups, and then with full filters wherever the bounds leave hope."""

    name = "cf-bounds"
    search = staticmethod(search_cf_bounds)

    def aids(self, model: Model, weights: Any, number: int, threshold: Array) -> Any:
        """See `search_cf_bounds`."""
        table = lookup_table(model.codewords, weights.filters)
        stages = CfCascade().aids(model, weights, number, threshold)
        return table, np.float32(self.error_probability), stages


class StarExact(StarMethod):
    """Distance transforms: the best placement for every root."""

    name = "exact"
    search = staticmethod(search_star_exact)


class Dtbb(StarMethod):
    """Dual-tree branch and bound, which finds what `exact` does."""

    name = "dtbb"
    search = staticmethod(search_dtbb)


@dataclasses.dataclass(frozen=True, eq=False)
class DtbbBounds(Bounded, StarMethod):
    """`dtbb` on bounds. It adds up nine intervals where others form one, so its p_e is larger."""

    error_probability: float = 0.05
    name = "dtbb-bounds"
    search = staticmethod(search_dtbb_bounds)

    def aids(self, model: Model, weights: Any, number: int, threshold: Array) -> Any:
        """See `search_dtbb_bounds`."""
        return self.tables(model, weights)


class CascadePca(StarMethod):
    """The cascade of parts, first in the cells' principal subspace."""

    name = "cascade-pca"
    calibrated = True
    search = staticmethod(search_cascade_pca)

    def encoder(self, model: Model) -> Encoder:
        """Returns the projection."""
        return project_pyramid, model.cascade.axes

    def aids(self, model: Model, weights: Any, number: int, threshold: Array) -> Any:
        """See `search_cascade_pca`."""
        cascade = model.cascade
        return weights.projected(cascade.axes).filters, cascade.order, *cascade.at(threshold)


class CascadeBounds(Bounded, StarMethod):
    """The cascade of parts, first on upper bounds."""

    name = "cascade-bounds"
    calibrated = True
    search = staticmethod(search_cascade_bounds)

    def aids(self, model: Model, weights: Any, number: int, threshold: Array) -> Any:
        """See `search_cascade_bounds`."""
        return *self.tables(model, weights), model.cascade.order, model.cascade.at(threshold)[0]


_ALL = (
    *(Exact(), Cf(), CfCascade(), CfExact(), CfBounds()),
    *(StarExact(), Dtbb(), DtbbBounds(), CascadePca(), CascadeBounds()),
)
METHODS: dict[str, dict[str, Method]] = {
    family: {each.name: each for each in _ALL if each.family == family}
    for family in ("hierarchy", "star")
}
METHOD_NAMES = tuple(dict.fromkeys(each.name for each in _ALL))
