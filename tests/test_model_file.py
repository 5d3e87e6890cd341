import hashlib
import json

import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from dpmjax import Geometry, Hierarchy, InputError, StarGeometry, load_model, save_model
from dpmjax.io.model_file import bundled_models
from dpmjax.models.hierarchy import LINKS, Cascade
from tests.synthetic import random_component, random_star

# Version 1, spelled out. Files like this one exist, so it must load as long as dpmjax does.
DESCRIPTION = {
    "version": 1,
    "family": "hierarchy",
    "label": "kite",
    "mirror": True,
    "method": "cf-cascade",
    "threshold": -0.25,
    "min_size": 12.0,
    "levels_per_octave": 5,
    "components": [
        {
            "shape": [2, 3],
            "depth": 2,
            "window": 5,
            "root_block": 2,
            "links": "tree",
            "overhang": [1, 0],
        }
    ],
}
ARRAYS = {
    "components.0.filters": np.arange(5 * 2 * 3 * 32, dtype="f4").reshape(5, 2, 3, 32),
    "components.0.springs": np.full((4, 2), 0.5, "f4"),
    "components.0.laterals": np.zeros((4, 2), "f4"),
    "components.0.bias": np.array(-2, "f4"),
    "cascade.finals": np.array([-1, 0], "f4"),
    "cascade.stages": np.array([[[-3]], [[-2]]], "f4"),
}
# Version 2 adds the star.
STAR_DESCRIPTION = {
    "version": 2,
    "family": "star",
    "label": "kite",
    "reach": None,
    "extra_octave": True,
    "method": "cascade-pca",
    "threshold": -0.25,
    "min_size": 12.0,
    "levels_per_octave": 5,
    "components": [{"shape": [4, 5], "anchors": [[0, 1], [2, 3]]}],
}
STAR_ARRAYS = {
    name: np.arange(number, number + np.prod(shape), dtype="f4").reshape(shape)
    for number, (name, shape) in enumerate(
        {
            "cascade.order": (1, 2),
            "components.0.root": (4, 5, 32),
            "components.0.filters": (2, 6, 6, 32),
            "components.0.springs": (2, 2),
            "components.0.slopes": (2, 2),
            "components.0.biases": (2,),
            "regression": (1, 4, 7),
            "codebook": (3, 32),
            "cascade.finals": (2,),
            "cascade.axes": (32, 6),
            "cascade.full.scores": (2, 1, 3),
            "cascade.full.moves": (2, 1, 2),
            "cascade.pca.scores": (2, 1, 3),
            "cascade.pca.moves": (2, 1, 2),
        }.items()
    )
}
STAR = STAR_DESCRIPTION, STAR_ARRAYS


def written(folder, description=None, arrays=None, like=(DESCRIPTION, ARRAYS)):
    path = folder / "model.safetensors"
    text, arrays = json.dumps(like[0] | (description or {})), like[1] | (arrays or {})
    content = text.encode() + b"".join(array.tobytes() for _, array in sorted(arrays.items()))
    metadata = {"dpmjax": text, "sha256": hashlib.sha256(content).hexdigest()}
    safetensors.numpy.save_file(arrays, path, metadata)
    return path


def assert_equal(model, expected):
    assert jax.tree.structure(model) == jax.tree.structure(expected)
    jax.tree.map(np.testing.assert_array_equal, model, expected)


def test_version_1_loads_whole(tmp_path):
    model = load_model(written(tmp_path))
    [component] = model.components
    assert component.geometry == Geometry((2, 3), 2, 5, 2, "tree", (1, 0))
    for name in ("filters", "springs", "laterals", "bias"):
        np.testing.assert_array_equal(getattr(component, name), ARRAYS[f"components.0.{name}"])
    for name in ("label", "mirror", "method", "threshold", "min_size", "levels_per_octave"):
        assert getattr(model, name) == DESCRIPTION[name]
    assert [model.cascade.at(t).item() for t in (-1.5, -1, -0.1, 0, 7)] == [-np.inf, -3, -3, -2, -2]


@given(
    shapes=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), min_size=1, max_size=3),
    depth=st.integers(1, 3),
    links=st.sampled_from(LINKS),
    label=st.text(min_size=1),
    calibrated=st.booleans(),
)
def test_round_trip(tmp_path_factory, shapes, depth, links, label, calibrated):
    components = tuple(random_component(Geometry(s, depth, links=links)).mirrored() for s in shapes)
    stages = np.full((2, len(shapes), depth - 1), -np.inf, "f4")
    model = Hierarchy(components, Cascade(np.arange(2.0), stages) if calibrated else None, label)
    path = tmp_path_factory.mktemp("model") / "m.safetensors"
    save_model(model, path)
    assert_equal(load_model(path), model)


@pytest.mark.parametrize(
    ("description", "arrays", "cause"),
    [
        ({"version": 4}, {}, "format version 4.*upgrade"),
        ({"version": "1"}, {}, "damaged"),
        ({"components": []}, {}, "bad components"),
        ({"components": [DESCRIPTION["components"][0] | {"depth": 40}]}, {}, "depth is 1 to 4"),
        ({"method": "magic"}, {}, "bad method"),
        ({"threshold": None}, {}, "damaged"),
        ({}, {"components.0.springs": np.zeros((3, 2), "f4")}, "bad components.0.springs"),
        ({}, {"components.0.bias": np.array(np.nan, "f4")}, "bad components.0.bias"),
        ({}, {"cascade.finals": np.array([0, -1], "f4")}, "bad cascade"),
    ],
)
def test_a_bad_model_is_refused_by_name(tmp_path, description, arrays, cause):
    with pytest.raises(InputError, match=f"model.safetensors: .*{cause}"):
        load_model(written(tmp_path, description, arrays))


@given(st.data())
def test_a_cut_or_altered_file_is_refused(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("model") / "m.safetensors"
    save_model(Hierarchy((random_component(Geometry((1, 1), 2)),)), path)
    content = bytearray(path.read_bytes())
    position = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[position:]
    else:
        content[position] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"m\.safetensors: "):
        load_model(path)


def test_another_programs_file_is_refused(tmp_path):
    safetensors.numpy.save_file({"weight": np.ones(3)}, tmp_path / "other")
    with pytest.raises(InputError, match="not a dpmjax model"):
        load_model(tmp_path / "other")


def test_bundled_models_are_calibrated_and_their_springs_are_costs():
    names = {"person", "car", "bicycle", "horse"}
    assert set(bundled_models()) == {"face", *names, *(f"{name}-cf" for name in names)}
    for name in bundled_models():
        model = load_model(name)
        assert model.label == name.removesuffix("-cf") and model.cascade
        assert model.logistic[0] > 0 and all(each.springs.min() > 0 for each in model.components)
        assert model.trained_on
        assert model.logistic @ [model.threshold, 1] == pytest.approx(0, abs=0.05)
        assert isinstance(model, Hierarchy) or not name.endswith("-cf")


@pytest.mark.parametrize("like", [(DESCRIPTION, ARRAYS), STAR], ids=["hierarchy", "star"])
def test_version_3_loads_whole_and_is_written_only_where_needed(tmp_path, like):
    def version(model):
        save_model(model, tmp_path / "saved")
        assert_equal(load_model(tmp_path / "saved"), model)
        with safetensors.safe_open(tmp_path / "saved", "numpy") as file:
            return json.loads(file.metadata()["dpmjax"])["version"]

    assert version(load_model(written(tmp_path, like=like))) == like[0]["version"]
    shapes = {"logistic": (2,), "codebook": (4, 32)}
    shapes["regression"] = (1, 4, 7) if like is STAR else (2, 4, 11)
    arrays = {name: np.random.default_rng(0).random(s, "f4") for name, s in shapes.items()}
    model = load_model(
        written(tmp_path, {"version": 3, "voting": 0.25, "covered": 0.4}, arrays, like)
    )
    for name, expected in arrays.items():
        np.testing.assert_array_equal(getattr(model, name), expected)
    assert model.voting == 0.25 and getattr(model, "covered", 0.4) == 0.4 and version(model) == 3
    with pytest.raises(InputError, match="bad voting"):
        load_model(written(tmp_path, {"version": 3, "voting": -1, "covered": 0.5}, like=like))


def test_version_2_loads_whole(tmp_path):
    model = load_model(written(tmp_path, like=STAR))
    assert model.geometries == (StarGeometry((4, 5), ((0, 1), (2, 3))),)
    for name in STAR_DESCRIPTION.keys() - {"version", "family", "components"}:
        assert getattr(model, name) == STAR_DESCRIPTION[name]
    for name, expected in STAR_ARRAYS.items():
        value = model
        for step in name.split("."):
            value = value[int(step)] if step.isdigit() else getattr(value, step)
        np.testing.assert_array_equal(value, expected)
    save_model(model, tmp_path / "again")
    assert_equal(load_model(tmp_path / "again"), model)


@given(st.integers(0, 999), st.sampled_from([None, 0, 4]), st.booleans())
def test_a_star_makes_the_round_trip(tmp_path_factory, seed, reach, extra_octave):
    model = random_star(seed, reach=reach, extra_octave=extra_octave)
    save_model(model, path := tmp_path_factory.mktemp("model") / "m.safetensors")
    assert_equal(load_model(path), model)


@pytest.mark.parametrize(
    ("description", "arrays", "cause"),
    [
        ({"reach": -1}, {}, "a reach of 0 to"),
        ({"reach": 1.0}, {}, "bad reach"),
        ({"method": "cf"}, {}, "bad method"),
        (
            {"components": [{"shape": [4, 5], "anchors": [[0, 1], [2, 99]]}]},
            {},
            "rests on the root",
        ),
        ({"components": [{"shape": [10**6, 5], "anchors": [[0, 1]]}]}, {}, "1 to 36 cells"),
        ({}, {"components.0.springs": np.zeros((2, 2), "f4")}, "springs of at least"),
        ({}, {"cascade.order": np.zeros((1, 2), "f4")}, "bad cascade.order"),
        ({}, {"codebook": np.zeros((0, 32), "f4")}, "bad codebook"),
        ({}, {"regression": np.zeros((1, 4, 6), "f4")}, "bad regression"),
    ],
)
def test_a_bad_star_is_refused_by_name(tmp_path, description, arrays, cause):
    with pytest.raises(InputError, match=f"model.safetensors: .*{cause}"):
        load_model(written(tmp_path, description, arrays, STAR))
