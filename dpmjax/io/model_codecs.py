"""Each family of models as named arrays and a description, and back with every check.

docs/model-file.md describes the format.
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from dpmjax.errors import InputError
from dpmjax.features.hog import CHANNELS
from dpmjax.models.families import MAX_LEVELS_PER_OCTAVE, Model
from dpmjax.models.hierarchy import Cascade, Component, Geometry, Hierarchy
from dpmjax.models.star import PCA_CHANNELS, Stages, Star, StarCascade, StarComponent, StarGeometry
from dpmjax.scoring.bounds import MAX_CODEWORDS

FORMAT_VERSION = 3
_BEFORE_VERSION_3 = {"voting": 0.0, "covered": 0.5}
# These change no detection, so they need no version: a release that lacks them passes over them.
_RECORDS = {"trained_on": "", "calibrated_on": ""}

Arrays = dict[str, np.ndarray]
Description = dict[str, Any]


def encode(model: Model) -> tuple[Description, Arrays]:
    """Flattens a model whose arrays are on the host."""
    is_star = isinstance(model, Star)
    description = {
        # The oldest version that can hold the model, so that as many releases as possible open it.
        "version": 3 if _needs_version_3(model) else 2 if is_star else 1,
        "family": "star" if is_star else "hierarchy",
        **{name: getattr(model, name) for name in _static_fields(type(model))},
        "components": [dataclasses.asdict(each) for each in model.geometries],
    }
    if description["version"] < 3:
        description = {name: v for name, v in description.items() if name not in _BEFORE_VERSION_3}
    description = {n: v for n, v in description.items() if n not in _RECORDS or v}
    leaves = jax.tree.leaves_with_path(model)
    return description, {
        jax.tree_util.keystr(path, simple=True, separator="."): np.array(
            leaf, np.float32, order="C"
        )
        for path, leaf in leaves
    }


def decode(description: Description, arrays: Arrays) -> Model:
    """Rebuilds a model, and refuses one that is damaged or too new."""
    if description["version"] > FORMAT_VERSION:
        raise InputError(
            f"the model has format version {description['version']}, and this dpmjax reads up to "
            f"{FORMAT_VERSION}: upgrade dpmjax"
        )
    require(description["family"] in ("hierarchy", "star"), "family")
    description = _RECORDS | description
    if description["version"] < 3:
        description = description | _BEFORE_VERSION_3
    for name in _RECORDS:
        require(isinstance(description[name], str), name)
    model = (_star if description["family"] == "star" else _hierarchy)(description, arrays)
    model = dataclasses.replace(model, **_extras(model, arrays))
    require(isinstance(model.label, str) and model.label, "label")
    require(model.method in model.METHODS, "method")
    require(model.cascade or model.method not in model.CALIBRATED_METHODS, "method")
    require(math.isfinite(model.threshold), "threshold")
    require(model.min_size is None or 1 <= model.min_size < math.inf, "min_size")
    require(0 <= model.voting < math.inf, "voting")
    per_octave = model.levels_per_octave
    require(
        type(per_octave) is int and 1 <= per_octave <= MAX_LEVELS_PER_OCTAVE, "levels_per_octave"
    )
    return model


def require(condition: Any, field: str) -> None:
    """Refuses a model unless a condition on one of its fields holds."""
    if not condition:
        raise InputError(f"the model is damaged: bad {field}")


def _needs_version_3(model: Model) -> bool:
    """Tells whether a release that reads version 2 would lose or refuse something."""
    extras = [] if isinstance(model, Star) else [model.regression, model.codebook]
    return (
        model.channels != CHANNELS
        or any(getattr(model, name, old) != old for name, old in _BEFORE_VERSION_3.items())
        or model.method == "cf-bounds"
        or any(each is not None for each in [*extras, model.logistic])
    )


def _extras(model: Model, arrays: Arrays) -> dict[str, Any]:
    """Reads the optional arrays that both families have."""
    words = len(np.atleast_1d(arrays.get("codebook", 0)))
    require(1 <= words <= MAX_CODEWORDS, "codebook")
    shapes = {
        "regression": (len(model.view_components), 4, 2 * model.geometries[0].filter_count + 1),
        "codebook": (words, model.channels),
        "logistic": (2,),
    }
    return {name: _finite(arrays, name, shape) for name, shape in shapes.items() if name in arrays}


def _channels(arrays: Arrays) -> int:
    shape = arrays["components.0.filters"].shape
    require(len(shape) == 4 and 0 not in shape, "components.0.filters")
    return shape[-1]


def _hierarchy(description: Description, arrays: Arrays) -> Hierarchy:
    components = []
    for number, fields in enumerate(description["components"]):
        pairs = {name: _pair(fields[name]) for name in ("shape", "overhang")}
        require(all(type(fields[n]) is int for n in ("depth", "window", "root_block")), "geometry")
        zeros = Component.zeros(Geometry(**(fields | pairs)), _channels(arrays))
        components.append(_filled(zeros, number, arrays))
    require(len({each.geometry.depth for each in components}) == 1, "components")
    cascade = None
    if "cascade.finals" in arrays:
        finals = _finals(arrays)
        shape = len(finals), len(components), components[0].geometry.depth - 1
        cascade = Cascade(finals, _thresholds(arrays, "cascade.stages", shape))
    require(isinstance(description["mirror"], bool), "mirror")
    defaults = {name: description[name] for name in _static_fields(Hierarchy)}
    return Hierarchy(tuple(components), cascade, **defaults)


def _star(description: Description, arrays: Arrays) -> Star:
    geometries = [
        StarGeometry(_pair(fields["shape"]), tuple(map(_pair, fields["anchors"])))
        for fields in description["components"]
    ]
    components = (
        _filled(StarComponent.zeros(each, _channels(arrays)), n, arrays)
        for n, each in enumerate(geometries)
    )
    require(isinstance(description["extra_octave"], bool), "extra_octave")
    require(description["reach"] is None or type(description["reach"]) is int, "reach")
    model = Star(tuple(components), **{name: description[name] for name in _static_fields(Star)})
    model.check()

    count, parts = len(geometries), len(geometries[0].anchors)
    if "cascade.finals" in arrays:
        finals, order = _finals(arrays), _finite(arrays, "cascade.order", (count, parts))
        require((np.sort(order) == np.arange(parts)).all(), "cascade.order")
        full, pca = (
            Stages(
                _thresholds(arrays, f"cascade.{name}.scores", (len(finals), count, 1 + parts)),
                _thresholds(arrays, f"cascade.{name}.moves", (len(finals), count, parts)),
            )
            for name in ("full", "pca")
        )
        axes = _finite(arrays, "cascade.axes", (model.channels, PCA_CHANNELS))
        cascade = StarCascade(finals, order.astype(np.int32), axes, full, pca)
        model = dataclasses.replace(model, cascade=cascade)
    return model


def _static_fields(family: type) -> list[str]:
    return [field.name for field in dataclasses.fields(family) if field.metadata.get("static")]


def _filled(zeros: Any, number: int, arrays: Arrays) -> Any:
    """Fills a component of zeros with the arrays of the same names and shapes."""
    weights = {
        name: _finite(arrays, f"components.{number}.{name}", array.shape)
        for name, array in vars(zeros).items()
        if name != "geometry"
    }
    return dataclasses.replace(zeros, **weights)


def _pair(values: Any) -> tuple[int, int]:
    require(len(values) == 2 and all(type(value) is int for value in values), "geometry")
    return values[0], values[1]


def _finals(arrays: Arrays) -> np.ndarray:
    finals = _finite(arrays, "cascade.finals", (arrays["cascade.finals"].size,))
    require(len(finals) > 0 and (np.diff(finals) > 0).all(), "cascade.finals")
    return finals


def _finite(arrays: Arrays, name: str, shape: tuple[int, ...]) -> np.ndarray:
    array = _thresholds(arrays, name, shape)
    require(np.isfinite(array).all(), name)
    return array


def _thresholds(arrays: Arrays, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Returns an array that may hold minus infinity."""
    array = arrays[name]
    require(array.shape == shape and array.dtype == np.float32 and (array < np.inf).all(), name)
    return array
