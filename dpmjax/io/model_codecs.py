"""A model as named arrays and a description, and back with every check.

docs/model-file.md describes the format.
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from dpmjax.errors import InputError
from dpmjax.features.base import Features, Given
from dpmjax.features.hog import HOG
from dpmjax.features.kinds import FEATURES, assumed_features
from dpmjax.features.plan import MAX_LEVELS_PER_OCTAVE
from dpmjax.models.cascades import PCA_CHANNELS, Cascade, Stages, StarCascade
from dpmjax.models.hierarchy import Geometry
from dpmjax.models.model import AnyGeometry, Model
from dpmjax.models.star import StarGeometry
from dpmjax.scoring.bounds import MAX_CODEWORDS

try:  # TEMPORARY, until search/methods.py is written.
    from dpmjax.search.methods import METHODS
except ImportError:
    from types import SimpleNamespace as _N

    METHODS = {
        f: {n: _N(calibrated="cascade" in n) for n in ns.split()}
        for f, ns in {
            "hierarchy": "exact cf cf-cascade cf-exact cf-bounds",
            "star": "exact dtbb dtbb-bounds cascade-pca cascade-bounds",
        }.items()
    }

FORMAT_VERSION = 4
_BEFORE_VERSION_3 = {"voting": 0.0, "covered": 0.5}
# These change no detection, so they need no version: a release that lacks them passes over them.
_RECORDS = {"trained_on": "", "calibrated_on": ""}
_DEFAULTS = "method", "threshold", "min_size", "levels_per_octave", "voting"
# A model's digest depends on this order.
_FIELDS = {
    "hierarchy": ("label", "mirror", *_DEFAULTS, *_RECORDS),
    "star": ("label", "reach", "extra_octave", *_DEFAULTS, "covered", *_RECORDS),
}
_ARRAYS = "components", "cascade", "regression", "codebook", "logistic"

Arrays = dict[str, np.ndarray]
Description = dict[str, Any]


def encode(model: Model) -> tuple[Description, Arrays]:
    """Flattens a model, in the oldest version that holds it, so that most releases open it."""
    classes = [_described(each) for each in model.split()]
    trees = [{name: getattr(each, name) for name in _ARRAYS} for each in model.split()]
    features = model.features
    if len(classes) > 1 or features.name != assumed_features(model.channels).name:
        description = {"version": 4, "features": _identity(features), "classes": classes}
        return description, _named({"classes": trees, "features": features.weights})
    if _needs_version_3(model):
        return {"version": 3, **classes[0]}, _named(trees[0])
    fields = {name: v for name, v in classes[0].items() if name not in _BEFORE_VERSION_3}
    return {"version": 2 if model.family == "star" else 1, **fields}, _named(trees[0])


def decode(description: Description, arrays: Arrays) -> Model:
    """Rebuilds a model, unless it is damaged or too new. `Given` stands in for others' features."""
    if (version := description["version"]) > FORMAT_VERSION:
        raise InputError(
            f"the model has format version {version}, and this dpmjax reads up to "
            f"{FORMAT_VERSION}: upgrade dpmjax"
        )
    if version < 4:
        return _class(description | (_BEFORE_VERSION_3 if version < 3 else {}), arrays)
    require(description["classes"], "classes")
    model = Model.joined([
        _class(each, _under(f"classes.{number}.", arrays))
        for number, each in enumerate(description["classes"])
    ])  # fmt: skip
    features = _features(description["features"], arrays, model.channels)
    return dataclasses.replace(model, features=features)


def fitted(features: Features, recorded: Features) -> Features:
    """Returns `features` with the weights of those in a file, if they are of that kind."""
    given, wanted = _identity(features), _identity(recorded)
    unnamed = recorded.name == Given.name
    for name in ["channels"] if unnamed else wanted:
        if given[name] != wanted[name]:
            raise InputError(f"it needs features with {name} {wanted[name]!r}, not {given[name]!r}")
    if unnamed or not (features.weights or recorded.weights):
        return features
    has, needs = (jax.tree.map(np.shape, each.weights or {}) for each in (features, recorded))
    if has != needs and (has or features.name in FEATURES):
        raise InputError(f"it holds feature weights of the shapes {needs}, not {has}")
    return features.tree_unflatten(features.tree_flatten()[1], (recorded.weights,))


def require(condition: Any, field: str) -> None:
    """Refuses a model unless a condition on one of its fields holds."""
    if not condition:
        raise InputError(f"the model is damaged: bad {field}")


def _features(fields: Description, arrays: Arrays, channels: int) -> Features:
    name, source = fields["name"], fields["source"]
    require(
        name and type(name) is type(source) is str and fields["channels"] == channels, "features"
    )
    features = Given(channels)
    if name != Given.name:
        shapes = {n: each.shape for n, each in _under("features.", arrays).items()}
        weights = {n: _finite(arrays, f"features.{n}", shape) for n, shape in shapes.items()}
        vars(features).update(name=name, source=source, weights=weights or None)
    return fitted(FEATURES[name], features) if name in FEATURES else features


def _identity(features: Features) -> Description:
    return {name: getattr(features, name, "") for name in ("name", "channels", "source")}


def _described(model: Model) -> Description:
    fields = {name: getattr(model, name) for name in _FIELDS[model.family]}
    fields = {name: value for name, value in fields.items() if name not in _RECORDS or value}
    geometries = [dataclasses.asdict(each) for each in model.geometries]
    return {"family": model.family, **fields, "components": geometries}


def _named(tree: Any) -> Arrays:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.array(leaf, "f4", order="C")
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name[len(prefix) :]: each for name, each in arrays.items() if name.startswith(prefix)}


def _needs_version_3(model: Model) -> bool:
    """Tells whether a release that reads version 2 would lose or refuse something."""
    extras = [] if model.family == "star" else [model.regression, model.codebook]
    return (
        model.channels != HOG.channels
        or any(getattr(model, name) != old for name, old in _BEFORE_VERSION_3.items())
        or model.method == "cf-bounds"
        or any(each is not None for each in [*extras, model.logistic])
    )


def _class(description: Description, arrays: Arrays) -> Model:
    """Rebuilds one class, on the features that versions 1 to 3 assume."""
    require((family := description["family"]) in tuple(_FIELDS), "family")
    fields = {name: (_RECORDS | description)[name] for name in _FIELDS[family]}
    for name in _RECORDS:
        require(isinstance(fields[name], str), name)
    for name in ("mirror", "extra_octave"):
        require(isinstance(fields.get(name, False), bool), name)
    require(fields.get("reach") is None or type(fields["reach"]) is int, "reach")
    geometry, cascade = (_star, _star_cascade) if family == "star" else (_hierarchy, _cascade)
    require(description["components"], "components")
    geometries = enumerate(map(geometry, description["components"]))
    model = Model([_filled(each, number, arrays) for number, each in geometries], **fields)
    model.check()
    thresholds = cascade(model, arrays) if "cascade.finals" in arrays else None
    model = dataclasses.replace(model, cascade=thresholds, **_extras(model, arrays))  # type: ignore[call-arg]
    require(isinstance(model.label, str) and model.label, "label")
    require(model.method in tuple(METHODS[family]), "method")
    require(model.cascade or not METHODS[family][model.method].calibrated, "method")
    require(math.isfinite(model.threshold), "threshold")
    require(model.min_size is None or 1 <= model.min_size < math.inf, "min_size")
    require(0 <= model.voting < math.inf, "voting")
    levels = model.levels_per_octave
    require(type(levels) is int and 1 <= levels <= MAX_LEVELS_PER_OCTAVE, "levels_per_octave")
    return model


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


def _hierarchy(fields: Description) -> Geometry:
    require(all(type(fields[n]) is int for n in ("depth", "window", "root_block")), "geometry")
    return Geometry(**(fields | {name: _pair(fields[name]) for name in ("shape", "overhang")}))


def _star(fields: Description) -> StarGeometry:
    return StarGeometry(_pair(fields["shape"]), tuple(map(_pair, fields["anchors"])))


def _cascade(model: Model, arrays: Arrays) -> Cascade:
    finals = _finals(arrays)
    shape = len(finals), len(model.components), model.geometries[0].depth - 1
    return Cascade(finals, _thresholds(arrays, "cascade.stages", shape))


def _star_cascade(model: Model, arrays: Arrays) -> StarCascade:
    count, parts = len(model.components), len(model.geometries[0].anchors)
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
    return StarCascade(finals, order.astype(np.int32), axes, full, pca)


def _filled(geometry: AnyGeometry, number: int, arrays: Arrays) -> Any:
    """Fills a component of zeros with the arrays of the same names and shapes."""
    shape = arrays["components.0.filters"].shape
    require(len(shape) == 4 and 0 not in shape, "components.0.filters")
    zeros = geometry.zeros(shape[-1])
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
