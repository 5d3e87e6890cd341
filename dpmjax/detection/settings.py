"""The options of detection, checked and completed with a model's defaults."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypedDict, cast

import jax

from dpmjax.errors import InputError, check_types
from dpmjax.features.networks.network import Network, map_grid
from dpmjax.features.plan import MAX_LEVELS_PER_OCTAVE
from dpmjax.features.pooled import FINEST_ROOT_CELL
from dpmjax.io.model_file import bundled_models
from dpmjax.models.model import Model
from dpmjax.search.methods import METHODS, Bounded, Method

# Equal methods become one object that nobody else can change, so that they share their programs.
_first_copy = functools.lru_cache(maxsize=256)(copy.copy)


class Options(TypedDict, total=False):
    """The keywords of `detect`. One that is absent or None takes the model's default.

    Attributes:
        method: A `Method` of the model's family, or the name of one.
        threshold: The score that a detection must exceed.
        top_k: Return at most this many detections for each class. It is also the number of
            hypotheses that `cf-exact` rescores, 100 by default, and the k of branch and bound.
        levels_per_octave: The scales tried for each doubling of size.
        min_size: The height in pixels of the smallest object sought. The image is enlarged if
            that is less than the model's height.
        max_size: The height in pixels of the largest.
        error_probability: The p_e of the bounds: by default 0.05 for `dtbb-bounds`, and else
            0.01. A larger one is faster and misses more. Infinity uses the raw lookups.
        box_regression: Whether a model that can refine its boxes, from its parts and by voting,
            does so.
    """

    method: str | Method | None
    threshold: float | None
    top_k: int | None
    levels_per_octave: int | None
    min_size: float | None
    max_size: float | None
    error_probability: float | None
    box_regression: bool | None


@dataclasses.dataclass(frozen=True)
class Settings:
    """`Options` as they apply to one class."""

    method: Method
    threshold: float
    levels_per_octave: int
    min_size: float | None
    max_size: float | None = None
    top_k: int | None = None
    box_regression: bool = True


def settings_for(model: Model, options: Options) -> Settings:
    """Completes `options` with the defaults of a model of one class. A threshold may be traced."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(
            f"unknown option {min(unknown)!r}: use {', '.join(Options.__annotations__)}"
        )
    given: dict = {name: value for name, value in options.items() if value is not None}
    plain = {n: v for n, v in given.items() if not isinstance(v, Method | jax.core.Tracer)}
    if traced := given.keys() - plain.keys() - {"method", "threshold"}:
        raise InputError(f"{min(traced)} must be a plain value: only threshold may be traced")
    check_types(plain, Options.__annotations__)
    own = {name: getattr(model, name) for name in ("threshold", "levels_per_octave", "min_size")}
    _check_ranges(own | plain)
    method = _method(model, given.pop("method", model.method), given.pop("error_probability", None))
    settings = Settings(method, **own | given)
    smallest = settings.min_size or (0 if model.pooled else min(model.native_heights))
    if settings.max_size is not None and settings.max_size < smallest:
        raise InputError(
            f"max_size is {settings.max_size:g}, but the {model.label} model starts at "
            f"{smallest:g} pixels: give a smaller min_size too"
        )
    return settings


def _check_ranges(values: dict) -> None:
    least = values["min_size"] or 1
    rules: dict[str, tuple[Callable, str]] = {
        "error_probability": (
            lambda chance: 1e-9 <= chance <= 1 or chance == math.inf,
            "from 1e-9 to 1, or inf for raw lookups",
        ),
        "threshold": (lambda score: not math.isnan(score), "a number"),
        "levels_per_octave": (
            lambda count: 1 <= count <= MAX_LEVELS_PER_OCTAVE,
            f"a whole number from 1 to {MAX_LEVELS_PER_OCTAVE}",
        ),
        "top_k": (lambda count: count >= 1, "a whole number from 1"),
        "min_size": (lambda size: 1 <= size < math.inf, "at least 1"),
        "max_size": (lambda size: size >= least, f"at least min_size ({least:g})"),
    }
    for name, (holds, rule) in rules.items():
        if values.get(name) is not None and not holds(values[name]):
            raise InputError(f"{name} must be {rule}, not {values[name]!r}")


def _method(model: Model, given: str | Method, error_probability: float | None) -> Method:
    """Finds a method by name, and checks that it suits the model."""
    known = METHODS[model.family]
    method = given if isinstance(given, Method) else known.get(given)
    if method is None or method.family != model.family:
        twin = f"{model.label}-cf"
        has_twin = given in METHODS["hierarchy"] and twin in bundled_models()
        raise InputError(
            f"method must be one of {', '.join(known)} for the {model.label} model, "
            f"not {given!r}" + (f"; the bundled {twin} has it" if has_twin else "")
        )
    if method.calibrated and model.cascade is None:
        raise InputError(
            f"the {model.label} model has no thresholds for {method.name}: run `dpmjax calibrate`"
        )
    if error_probability is not None and isinstance(method, Bounded):
        method = dataclasses.replace(method, error_probability=float(error_probability))
    return _first_copy(method)


def sizes_sought(model: Model, settings: Settings | None = None) -> str:
    """Says in words how large the objects are that a model can find."""
    least = (settings and settings.min_size) or model.smallest_height
    most = settings and settings.max_size
    heights = (
        f"{least:.0f} to {most:.0f} pixels high" if most else f"{least:.0f} pixels high or more"
    )
    if model.pooled and not ((settings and settings.min_size) or model.min_size):
        inner = min(each.box_shape[0] for each in model.geometries)
        share = (
            inner * FINEST_ROOT_CELL / map_grid((3, 4), cast(Network, model.features).map_cells)[0]
        )
        heights = f"about {share:.0%} of a 4:3 photo's height or more"
        heights += f", and up to {most:.0f} pixels high" if most else ""
    return f"{model.label}: objects are sought if they are {heights}"
