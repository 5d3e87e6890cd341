"""A model as named arrays and a description, and back with every check.

docs/model-file.md describes the format.
"""

import collections
import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from dpmjax.errors import InputError
from dpmjax.features.base import Features, Given
from dpmjax.features.hog import HOG
from dpmjax.features.kinds import FEATURES, assumed_features
from dpmjax.features.networks.network import (
    ADDED_CHANNELS,
    FEWEST_MAP_CELLS,
    MOST_MAP_CELLS,
    Network,
)
from dpmjax.features.plan import MAX_LEVELS_PER_OCTAVE
from dpmjax.models.cascades import PCA_CHANNELS, Cascade, Stages, StarCascade
from dpmjax.models.hierarchy import Geometry
from dpmjax.models.model import BOX_WINDOW, Model, ObjectClass, content_of
from dpmjax.models.star import StarGeometry
from dpmjax.scoring.bounds import MAX_CODEWORDS
from dpmjax.search.methods import METHODS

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
_ARRAYS = "components", "cascade", "regression", "box_filters", "codebook", "logistic"
# These came with version 4, and are written only where they are not as an `ObjectClass` has them.
_LATER = "overlap", "rivals", "aspects"
_REALS = "threshold", "min_size", "voting", "covered"
_LEAST_FINITE = float(np.finfo(np.float32).min)
_IDENTITY = "name", "channels", "source"

Arrays = dict[str, np.ndarray]
Description = dict[str, Any]


def encode(model: Model) -> tuple[Description, Arrays]:
    """Flattens a model, in the oldest version that holds it, so that most releases open it."""
    classes = [_described(each) for each in model.split()]
    trees = [{name: getattr(each, name) for name in _ARRAYS} for each in model.split()]
    later = any(name in classes[0] for name in _LATER) or model.geometries[0].border
    if len(classes) > 1 or later or model.features.name != assumed_features(model.channels).name:
        features = {name: getattr(model.features, name, "") for name in _IDENTITY}
        if model.pooled:
            features["map_cells"] = vars(model.features)["map_cells"]
        description = {"version": 4, "features": features, "classes": classes}
        shared = None
        if len(trees) > 1 and len({content_of(each["codebook"]) for each in trees}) == 1:
            shared, *_ = [each.pop("codebook") for each in trees]
        arrays = {
            "classes": trees,
            "features": model.features.weights,
            "shared": {"codebook": shared},
        }
        return description, _named(arrays)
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
    groups: dict[str, Arrays] = collections.defaultdict(dict)
    for name, array in arrays.items():
        *group, rest = name.split(".", 2 if name.startswith("classes.") else 1)
        groups[".".join(group)][rest] = array
    weights, classes = groups.pop("features", {}), description["classes"]
    shared = groups.pop("shared", {})
    require(len(classes) == len(groups) > 0, "classes")
    own = (shared | groups[f"classes.{number}"] for number in range(len(classes)))
    model = Model.joined(list(map(_class, classes, own)))
    name, channels, source = (description["features"][key] for key in _IDENTITY)
    require(name and type(name) is type(source) is str and channels == model.channels, "features")
    weights = {n: _checked(arrays, f"features.{n}", each.shape) for n, each in weights.items()}
    features = Given(model.channels)
    if name != Given.name:
        vars(features).update(name=name, source=source, weights=weights or None)
    if (map_cells := description["features"].get("map_cells")) is not None:
        require(
            type(map_cells) is int and FEWEST_MAP_CELLS <= map_cells <= MOST_MAP_CELLS, "features"
        )
        vars(features).update(map_cells=map_cells)
    model = dataclasses.replace(model, features=fitted(FEATURES.get(name, features), features))
    model.check()
    return model


def fitted(features: Features, recorded: Features) -> Features:
    """Returns `features` with the weights of those in a file, if they are of that kind."""
    map_cells = vars(recorded).get("map_cells")
    if recorded.name == features.name:
        require(bool(map_cells) == hasattr(features, "map_cells"), "features")
    if recorded.name == features.name and isinstance(features, Network) and map_cells:
        projection = features.width, recorded.channels - ADDED_CHANNELS
        shapes = None, {"mean": projection[:1], "projection": projection}
        require(jax.tree.map(np.shape, recorded.weights) in shapes, "features")
        features = features.fitted(map_cells, recorded.weights)
    for name in ["channels"] if recorded.name == Given.name else _IDENTITY:
        if (given := getattr(features, name, "")) != (wanted := getattr(recorded, name, "")):
            raise InputError(f"it needs features with {name} {wanted!r}, not {given!r}")
    if recorded.name == Given.name or not (features.weights or recorded.weights):
        return features
    has, needs = (jax.tree.map(np.shape, each.weights or {}) for each in (features, recorded))
    if has != needs and (has or features.name in FEATURES):
        raise InputError(f"it holds feature weights of the shapes {needs}, not {has}")
    return features.tree_unflatten(features.tree_flatten()[1], (recorded.weights,))


def require(condition: Any, field: str) -> None:
    """Refuses a model unless a condition on one of its fields holds."""
    if not condition:
        raise InputError(f"the model is damaged: bad {field}")


def _described(model: Model) -> Description:
    fields = {name: getattr(model, name) for name in _FIELDS[model.family]}
    fields = {name: value for name, value in fields.items() if name not in _RECORDS or value}
    fields |= {n: v for n in _LATER if (v := getattr(model, n)) != getattr(ObjectClass, n)}
    geometries = [dataclasses.asdict(each) for each in model.geometries]
    geometries = [{n: v for n, v in each.items() if v or n != "border"} for each in geometries]
    return {"family": model.family, **fields, "components": geometries}


def _named(tree: Any) -> Arrays:
    leaves = jax.tree.leaves_with_path(tree)
    return {keystr(p, simple=True, separator="."): np.array(x, "f4", order="C") for p, x in leaves}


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
    fields: Description = {name: (_RECORDS | description)[name] for name in _FIELDS[family]}
    for name, value in fields.items():  # All but real numbers have their default's type.
        kind = type(getattr(ObjectClass, name))
        require(name in _REALS or type(value) is kind or (name, value) == ("reach", None), name)
    require(listed := description["components"], "components")
    model = Model([_component(family, each, n, arrays) for n, each in enumerate(listed)], **fields)
    model.check()
    model = Model(model.components, **fields, **_later(description), **_extras(model, arrays))
    require(model.label, "label")
    require(model.method in METHODS[family], "method")
    require(model.cascade or not METHODS[family][model.method].calibrated, "method")
    require(math.isfinite(model.threshold), "threshold")
    require(model.min_size is None or 1 <= model.min_size < math.inf, "min_size")
    require(0 <= model.voting < math.inf, "voting")
    require(1 <= model.levels_per_octave <= MAX_LEVELS_PER_OCTAVE, "levels_per_octave")
    return model


def _later(description: Description) -> dict[str, Any]:
    """Reads the optional fields that both families have."""
    overlap, rivals, aspects = (description.get(n, getattr(ObjectClass, n)) for n in _LATER)
    require(overlap is None or 0 <= overlap <= 1, "overlap")
    require(not isinstance(rivals, str) and all(type(each) is str for each in rivals), "rivals")
    require(len(aspects) == 2 and 0 < aspects[0] <= aspects[1] < math.inf, "aspects")
    return {"overlap": overlap, "rivals": tuple(rivals), "aspects": tuple(aspects)}


def _extras(model: Model, arrays: Arrays) -> dict[str, Any]:
    """Reads the optional arrays that both families have."""
    words = len(np.atleast_1d(arrays.get("codebook", 0)))
    require(1 <= words <= MAX_CODEWORDS, "codebook")
    shapes = {
        "regression": (len(model.view_components), 4, 2 * model.geometries[0].filter_count + 1),
        "box_filters": (4, *BOX_WINDOW, model.channels),
        "codebook": (words, model.channels),
        "logistic": (2,),
    }
    extras = {name: _checked(arrays, name, shapes[name]) for name in shapes if name in arrays}
    return {"cascade": _cascade(model, arrays) if "cascade.finals" in arrays else None, **extras}


def _cascade(model: Model, arrays: Arrays) -> Cascade | StarCascade:
    finals = _checked(arrays, "cascade.finals", (arrays["cascade.finals"].size,))
    require(len(finals) > 0 and (np.diff(finals) > 0).all(), "cascade.finals")
    count, parts = len(model.components), model.geometries[0].filter_count - 1

    def thresholds(name: str, stages: int) -> np.ndarray:
        return _checked(arrays, f"cascade.{name}", (len(finals), count, stages), least=-np.inf)

    if model.family == "hierarchy":
        return Cascade(finals, thresholds("stages", model.geometries[0].depth - 1))
    order = _checked(arrays, "cascade.order", (count, parts))
    require((np.sort(order) == np.arange(parts)).all(), "cascade.order")
    full, pca = (
        Stages(thresholds(f"{name}.scores", 1 + parts), thresholds(f"{name}.moves", parts))
        for name in ("full", "pca")
    )
    axes = _checked(arrays, "cascade.axes", (model.channels, PCA_CHANNELS))
    return StarCascade(finals, order.astype(np.int32), axes, full, pca)


def _component(family: str, fields: Description, number: int, arrays: Arrays) -> Any:
    """Fills a component of zeros with the arrays of the same names and shapes."""
    geometry: Any
    require(type(border := fields.get("border", 0)) is int, "geometry")
    if family == "star":
        anchors = tuple(map(_pair, fields["anchors"]))
        geometry = StarGeometry(_pair(fields["shape"]), anchors, border)
    else:
        require(all(type(fields[n]) is int for n in ("depth", "window", "root_block")), "geometry")
        pairs: Description = {name: _pair(fields[name]) for name in ("shape", "overhang")}
        geometry = Geometry(**(fields | pairs))
    shape = arrays["components.0.filters"].shape
    require(len(shape) == 4 and 0 not in shape, "components.0.filters")
    return jax.tree.map_with_path(
        lambda path, zeros: _checked(arrays, f"components.{number}.{path[0].name}", zeros.shape),
        geometry.zeros(shape[-1]),
    )


def _pair(values: Any) -> tuple[int, int]:
    require(len(values) == 2 and all(type(value) is int for value in values), "geometry")
    return values[0], values[1]


def _checked(arrays: Arrays, name: str, shape: tuple, least: float = _LEAST_FINITE) -> np.ndarray:
    array = arrays[name]
    require(array.shape == shape and array.dtype == np.float32, name)
    require(((least <= array) & (array < np.inf)).all(), name)
    return array
