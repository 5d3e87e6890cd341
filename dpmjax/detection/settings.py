"""The options of detection, checked and completed with a model's defaults."""

import dataclasses
import math
from numbers import Integral
from typing import TypedDict

from dpmjax.errors import InputError, check_types
from dpmjax.io.model_file import bundled_models
from dpmjax.models.families import MAX_LEVELS_PER_OCTAVE, Model, smallest_height
from dpmjax.models.hierarchy import Hierarchy

# `dtbb-bounds` adds up nine intervals where the others form one, so it can afford a larger p_e.
_ERROR_PROBABILITIES = {"dtbb-bounds": 0.05, "cascade-bounds": 0.01, "cf-bounds": 0.01}


class Options(TypedDict, total=False):
    """The keywords of `detect`. One that is absent or None takes the model's default.

    Attributes:
        method: One of the model's `METHODS`.
        threshold: The score that a detection must exceed.
        top_k: Return at most this many detections for each model. It is also the number of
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

    method: str | None
    threshold: float | None
    top_k: int | None
    levels_per_octave: int | None
    min_size: float | None
    max_size: float | None
    error_probability: float | None
    box_regression: bool | None


@dataclasses.dataclass(frozen=True)
class Settings:
    """`Options` as they apply to one model, and for a caller's own features their `cell_range`."""

    method: str
    threshold: float
    levels_per_octave: int
    min_size: float | None
    max_size: float | None = None
    top_k: int | None = None
    error_probability: float = 1.0
    box_regression: bool = True
    cell_range: float | None = None

    def __post_init__(self) -> None:
        rules = {
            "error_probability": (
                1e-9 <= self.error_probability <= 1 or self.error_probability == math.inf,
                "from 1e-9 to 1, or inf for raw lookups",
            ),
            "threshold": (not math.isnan(self.threshold), "a number"),
            "levels_per_octave": (
                isinstance(self.levels_per_octave, Integral)
                and 1 <= self.levels_per_octave <= MAX_LEVELS_PER_OCTAVE,
                f"a whole number from 1 to {MAX_LEVELS_PER_OCTAVE}",
            ),
            "top_k": (
                self.top_k is None or (isinstance(self.top_k, Integral) and self.top_k >= 1),
                "a whole number from 1",
            ),
            "min_size": (self.min_size is None or 1 <= self.min_size < math.inf, "at least 1"),
            "max_size": (
                self.max_size is None or self.max_size >= (self.min_size or 1),
                f"at least min_size ({self.min_size or 1:g})",
            ),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise InputError(f"{name} must be {rule}, not {getattr(self, name)!r}")


def settings_for(model: Model, options: Options) -> Settings:
    """Completes `options` with the model's defaults."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(
            f"unknown option {min(unknown)!r}: use {', '.join(Options.__annotations__)}"
        )
    check_types(options, Options.__annotations__)
    defaults = Settings(model.method, model.threshold, model.levels_per_octave, model.min_size)
    given: dict = {name: value for name, value in options.items() if value is not None}
    given.setdefault(
        "error_probability", _ERROR_PROBABILITIES.get(given.get("method", model.method), 1.0)
    )
    settings = dataclasses.replace(defaults, **given)
    if settings.method not in model.METHODS:
        hierarchy = f"{model.label}-cf"
        has_twin = settings.method in Hierarchy.METHODS and hierarchy in bundled_models()
        raise InputError(
            f"method must be one of {', '.join(model.METHODS)} for the {model.label} model, "
            f"not {settings.method!r}" + (f"; the bundled {hierarchy} has it" if has_twin else "")
        )
    if settings.method in model.CALIBRATED_METHODS and model.cascade is None:
        raise InputError(
            f"the {model.label} model has no thresholds for {settings.method}: "
            "run `dpmjax calibrate`"
        )
    smallest = smallest_height(dataclasses.replace(model, min_size=settings.min_size))
    if settings.max_size is not None and settings.max_size < smallest:
        raise InputError(
            f"max_size is {settings.max_size:g}, but the {model.label} model starts at "
            f"{smallest:g} pixels: give a smaller min_size too"
        )
    return settings


def sizes_sought(model: Model, settings: Settings | None = None) -> str:
    """Says in words how large the objects are that a model can find."""
    least = (settings and settings.min_size) or smallest_height(model)
    most = settings and settings.max_size
    heights = (
        f"{least:.0f} to {most:.0f} pixels high" if most else f"{least:.0f} pixels high or more"
    )
    return f"{model.label}: objects are sought if they are {heights}"
