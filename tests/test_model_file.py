import dataclasses
import hashlib
import json

import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from dpmjax import InputError, load_model, save_model
from dpmjax.features.base import Features, Given
from dpmjax.io.model_file import bundled_models, model_bytes, model_digest
from dpmjax.models.cascades import Cascade
from dpmjax.models.hierarchy import LINKS, Geometry
from dpmjax.models.model import Model
from dpmjax.models.star import StarGeometry
from dpmjax.plots.model import draw_model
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
# Version 4 lists classes, and names the features.
MANY_DESCRIPTION = {
    "version": 4,
    "features": {"name": "tinted", "channels": 32, "source": ""},
    "classes": [
        {name: value for name, value in each.items() if name != "version"}
        for each in (
            DESCRIPTION | {"voting": 0.0},
            STAR_DESCRIPTION | {"label": "owl", "voting": 0.5, "covered": 0.25},
        )
    ],
}
MANY_ARRAYS = {
    **{f"classes.0.{name}": array for name, array in ARRAYS.items()},
    **{f"classes.1.{name}": array for name, array in STAR_ARRAYS.items()},
    "features.mix": np.arange(3 * 32, dtype="f4").reshape(3, 32),
}
MANY = MANY_DESCRIPTION, MANY_ARRAYS


class Tinted(Features):
    name, channels, mirror_order = "tinted", 32, tuple(range(32))

    def __init__(self, **attributes):
        vars(self).update(attributes)


def blank(features, **settings):
    return Model([Geometry((2, 3), 2).zeros(features.channels)], features, **settings)


def description_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["dpmjax"])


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
    cascade = Cascade(np.arange(2, dtype="f4"), stages) if calibrated else None
    model = Model(components, cascade=cascade, label=label)
    path = tmp_path_factory.mktemp("model") / "m.safetensors"
    save_model(model, path)
    assert_equal(load_model(path), model)


@pytest.mark.parametrize(
    ("description", "arrays", "cause"),
    [
        ({"version": 5}, {}, "format version 5.*upgrade"),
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
    save_model(Model([random_component(Geometry((1, 1), 2))]), path)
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
    assert set(bundled_models()) == {"face", "voc", *names, *(f"{name}-cf" for name in names)}
    for name, model in ((n, each) for n in bundled_models() for each in load_model(n).split()):
        assert name in (model.label, f"{model.label}-cf", "voc") and model.cascade
        assert model.logistic[0] > 0 and all(each.springs.min() > 0 for each in model.components)
        assert model.trained_on
        assert model.logistic @ [model.threshold, 1] == pytest.approx(0, abs=0.05)
        assert model.family == "hierarchy" or not name.endswith("-cf")


@pytest.mark.parametrize("like", [(DESCRIPTION, ARRAYS), STAR], ids=["hierarchy", "star"])
def test_version_3_loads_whole_and_is_written_only_where_needed(tmp_path, like):
    def version(model):
        save_model(model, tmp_path / "saved")
        assert_equal(load_model(tmp_path / "saved"), model)
        return description_of(tmp_path / "saved")["version"]

    assert version(load_model(written(tmp_path, like=like))) == like[0]["version"]
    shapes = {"logistic": (2,), "codebook": (4, 32)}
    shapes["regression"] = (1, 4, 7) if like is STAR else (2, 4, 11)
    arrays = {name: np.random.default_rng(0).random(s, "f4") for name, s in shapes.items()}
    model = load_model(
        written(tmp_path, {"version": 3, "voting": 0.25, "covered": 0.4}, arrays, like)
    )
    for name, expected in arrays.items():
        np.testing.assert_array_equal(getattr(model, name), expected)
    assert model.voting == 0.25 and version(model) == 3
    assert model.covered == (0.4 if like is STAR else 0.5)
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


@pytest.mark.parametrize("name", bundled_models())
def test_a_bundled_model_keeps_its_digest_and_has_only_float_weights(name):
    model = load_model(name)
    with safetensors.safe_open(bundled_models()[name], "numpy") as file:
        assert model_digest(model) == file.metadata()["sha256"]
    slopes = jax.eval_shape(jax.grad(lambda m: m.components[0].filters.sum()), model)
    assert jax.tree.structure(slopes) == jax.tree.structure(model)
    weights = model.components, model.features.weights
    assert len(jax.tree.leaves(model)) == len(jax.tree.leaves(weights))


def test_version_4_loads_whole(tmp_path):
    path, supplied = written(tmp_path, like=MANY), Tinted(gain=2)
    model = load_model(path, features=supplied)
    assert type(model.features) is Tinted and model.features.gain == 2 and supplied.weights is None
    np.testing.assert_array_equal(model.features.weights["mix"], MANY_ARRAYS["features.mix"])
    assert len(jax.tree.leaves(model)) == 4 + 5 + 1
    save_model(model, tmp_path / "again")
    assert description_of(tmp_path / "again") == MANY_DESCRIPTION
    assert_equal(load_model(tmp_path / "again", Tinted(gain=2)), model)

    kite, owl = (dataclasses.replace(each, features="hog") for each in model.split())
    assert_equal(kite, load_model(written(tmp_path)))
    changes = {"version": 3, "label": "owl", "voting": 0.5, "covered": 0.25}
    assert_equal(owl, load_model(written(tmp_path, changes, like=STAR)))


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        (None, r"'tinted' features are not in this dpmjax.*features="),
        ("hog", "name 'tinted', not 'hog'"),
        (Tinted, "or a `Features`"),
        (Tinted(channels=3, mirror_order=None), "channels 32, not 3"),
        (Tinted(source="sha256:12"), "source '', not 'sha256:12'"),
        (Tinted(weights={"mix": np.zeros(3)}), r"shapes {'mix': \(3, 32\)}"),
    ],
)
def test_features_that_are_missing_or_not_the_files_are_refused(tmp_path, features, cause):
    with pytest.raises(InputError, match=f"model.safetensors: .*{cause}"):
        load_model(written(tmp_path, like=MANY), features)


@pytest.mark.parametrize(
    ("description", "arrays", "cause"),
    [
        ({"classes": []}, {}, "bad classes"),
        ({"classes": "kite"}, {}, "damaged"),
        ({"classes": MANY_DESCRIPTION["classes"] * 2}, {}, "damaged"),
        ({"classes": MANY_DESCRIPTION["classes"][:1]}, {}, "bad classes"),
        ({"features": "os.system"}, {}, "damaged"),
        ({"features": {"name": ["a"], "channels": 32, "source": ""}}, {}, "bad features"),
        ({"features": {"name": "tinted", "channels": 9, "source": ""}}, {}, "bad features"),
        ({"features": {"name": "hog-colour", "channels": 32, "source": ""}}, {}, "channels 32"),
        ({"features": {"name": "hog", "channels": 32, "source": ""}}, {}, "feature weights"),
        ({}, {"features.mix": np.array([np.nan], "f4")}, "bad features.mix"),
        ({}, {"classes.1.components.0.springs": np.zeros((2, 2), "f4")}, "springs of at least"),
    ],
)
def test_a_bad_version_4_is_refused_by_name(tmp_path, description, arrays, cause):
    with pytest.raises(InputError, match=f"model.safetensors: .*{cause}"):
        load_model(written(tmp_path, description, arrays, MANY), Tinted())


@pytest.mark.parametrize(
    ("model", "version"),
    [
        (blank(Given(5)), 3),
        (blank(Given(32)), 4),
        (Model([Geometry((2, 2), 1).zeros(40)], "hog-colour"), 4),
        (Model.joined([blank(Given(5), label=str(number)) for number in range(12)]), 4),
    ],
)
def test_our_own_features_and_given_cells_need_no_argument(tmp_path, model, version):
    save_model(model, path := tmp_path / "m")
    assert description_of(path)["version"] == version
    assert_equal(load_model(path), model)
    if isinstance(model.features, Given):
        features = Tinted(channels=model.channels, mirror_order=None)
        assert load_model(path, features).features is features


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (blank(Tinted(weights={"index": np.arange(3)})), "float arrays by name"),
        (blank(Tinted(weights={"layer": {"mix": np.zeros(3)}})), "float arrays by name"),
        (blank(Tinted(), method="mine"), "bad method"),
        (blank(Tinted(), extra_octave=True), "no extra octave"),
        (Model([Geometry((2, 2), 1).zeros(5)], "hog"), "32 channels of its hog features"),
    ],
)
def test_what_a_file_would_lose_is_not_saved(model, cause):
    with pytest.raises(InputError, match=cause):
        model_bytes(model)


def test_show_and_convert_take_many_classes_on_unknown_features(cli, tmp_path):
    path = written(tmp_path, like=MANY)
    status, out, _ = cli("show", path, "--output=model.png")
    assert status == 0 and all(words in out for words in ("kite: ", "owl: ", "tinted, 32 channels"))
    status, out, _ = cli("convert", path, "--output=copy.safetensors")
    assert status == 0 and "kite, owl, 2 components" in out
    assert_equal(load_model("copy.safetensors", Tinted()), load_model(path, Tinted()))


@pytest.mark.parametrize("shape", [(2, 3), (5, 4, 3)])
def test_filters_are_drawn_as_their_features_picture_them(shape):
    colour = np.float32([1, 0.5, 0] if len(shape) == 3 else 1)
    figure = draw_model(blank(Tinted(picture=lambda _: np.broadcast_to(colour, shape))))
    for axes in figure.axes[:2]:
        assert (axes.images[0].get_array() == colour).all()
