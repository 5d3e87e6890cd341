"""Star models through `detect`, `calibrate`, the commands and the experiments, on real photos."""

import dataclasses
import importlib
import json

import numpy as np
import pytest

import dpmjax
from dpmjax import InputError
from dpmjax.cli.main import main
from dpmjax.detection import searcher
from dpmjax.experiments.study import launch
from dpmjax.learning.thresholds import stage_thresholds
from dpmjax.search import METHODS
from tests.synthetic import noise


@pytest.fixture(scope="module")
def voc(shared):
    return shared / "VOC2007"


@pytest.fixture(scope="module")
def star(voc, release5):
    """The VOC person, calibrated."""
    data = dpmjax.load_dataset(voc, "train").spread(40)
    return dpmjax.calibrate(dpmjax.load_model(release5("person")), data)


@pytest.fixture(scope="module")
def photos(voc):
    people = [p for p in dpmjax.load_dataset(voc, "val").photos if len(p.boxes("person")[0]) > 2]
    return [photo.read() for photo in people[:8]]


def assert_same(found, expected, atol=1e-4):
    assert len(found) == len(expected)
    np.testing.assert_allclose(found.scores, expected.scores, atol=atol, rtol=0)
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-3)


@pytest.mark.parametrize("method", list(METHODS["star"])[1:])
def test_each_method_keeps_the_detections_of_exact_for_a_third_of_the_work(star, photos, method):
    exact, found = (list(dpmjax.detect_many(star, photos, method=m)) for m in ("exact", method))
    kept = [
        (abs(b.boxes - box) < 0.01).all(axis=1) @ (abs(b.scores - score) < 1e-3)
        for a, b in zip(exact, found, strict=True)
        for box, score in zip(a.boxes, a.scores, strict=True)
    ]
    assert len(kept) >= 20 and np.mean(kept) >= (0.9 if "cascade" in method else 1)
    work, lookups, pca = (
        sum(getattr(f, n) for f in found) for n in ("work", "lookups", "pca_products")
    )
    assert (work < sum(each.work for each in exact) / 3) == (method != "dtbb")
    assert (lookups > 0, pca > 0) == ("bounds" in method, "pca" in method)


@pytest.mark.parametrize("method", list(METHODS["star"])[1:])
def test_nothing_is_lost_in_a_crowd_at_a_very_low_threshold(star, photos, method):
    # Every place of every component is a candidate, in more than one batch.
    options = {"threshold": -1e3, "box_regression": False, "levels_per_octave": 1}
    expected = dpmjax.detect(star, photos[0], method="exact", **options)
    assert len(expected) > 15
    assert_same(dpmjax.detect(star, photos[0], method=method, **options), expected)


@pytest.mark.parametrize("method", ["dtbb", "dtbb-bounds"])
@pytest.mark.parametrize("top_k", [1, 4, 12])
def test_the_best_k_are_the_first_k_of_all(star, photos, method, top_k):
    options = {"threshold": -np.inf, "levels_per_octave": 2}
    expected = dpmjax.detect(star, photos[1], method="exact", **options)[:top_k]
    assert_same(dpmjax.detect(star, photos[1], method=method, top_k=top_k, **options), expected)


def test_the_best_k_are_sought_again_when_suppression_leaves_too_few(star, photos, monkeypatch):
    monkeypatch.setattr("dpmjax.detection.searcher._PLACEMENTS_PER_OBJECT", 0)
    options = {"threshold": -np.inf, "levels_per_octave": 2, "top_k": 8}
    found, expected = (
        dpmjax.detect(star, photos[1], method=m, **options) for m in ("dtbb", "exact")
    )
    assert_same(found, expected, 0)
    assert found.work >= 2 * expected.work


def test_results_do_not_depend_on_the_company(star, person, release5, photos):
    inria, car = (dpmjax.load_model(release5(name)) for name in ("inriaperson", "car"))
    # The enlarged car and the extra octave want different cells for the same levels.
    models = [star, person, inria, dataclasses.replace(car, min_size=24), star]
    image, options = photos[0][50:200, 100:260], {"method": "exact", "threshold": -2.5}
    for model, found in zip(
        models, dpmjax.Detector(models, **options).by_model(image), strict=True
    ):
        assert len(found)
        assert_same(found, dpmjax.detect(model, image, **options), 0)


def test_classes_share_one_quantisation(star, release5, photos, monkeypatch):
    calls, quantise = [], searcher._encode
    monkeypatch.setattr(searcher, "_encode", lambda *a: calls.append(1) or quantise(*a))
    models = [star, dpmjax.load_model(release5("car"))]
    dpmjax.detect(models, photos[0], method="dtbb-bounds", levels_per_octave=1, threshold=0.123)
    assert len(calls) == 1


def test_weights_changed_in_place_take_effect(release5, photos):
    model = dpmjax.load_model(release5("person"))
    before = dpmjax.detect(model, photos[0])
    for component in model.components:
        component.biases[:] += 1
    assert dpmjax.detect(model, photos[0]).scores[0] == pytest.approx(before.scores[0] + 1)


@pytest.mark.parametrize("shape", [(1, 1), (39, 900), (900, 39)])
def test_an_image_too_small_has_no_detections(star, shape):
    found = dpmjax.detect(star, noise(*shape), method="dtbb", threshold=-9, top_k=2)
    assert (found.boxes.shape, found.parts.shape, found.work) == ((0, 4), (0, 8, 4), 0)


def test_size_limits_skip_levels_and_change_nothing_else(star, photos):
    every = dpmjax.detect(star, photos[0], method="exact", box_regression=False)
    height = every.boxes[0, 3] - every.boxes[0, 1]
    sizes = {"min_size": 0.9 * height, "max_size": 1.3 * height}
    some = dpmjax.detect(star, photos[0], method="exact", box_regression=False, **sizes)
    assert_same(some[:1], every[:1])
    assert some.work < 0.7 * every.work


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "cf"}, "one of exact, dtbb, .* for the car model, not 'cf'"),
        ({"method": "cascade-bounds"}, "run `dpmjax calibrate`"),
        ({"error_probability": 0}, "error_probability must be"),
        ({"error_probability": 5}, "error_probability must be"),
        ({"error_probability": float("nan")}, "error_probability must be"),
    ],
)
def test_bad_options_are_named(release5, options, cause):
    with pytest.raises(InputError, match=cause):
        dpmjax.Detector(dpmjax.load_model(release5("car")), **options)


def test_calibration_prunes_harder_at_higher_thresholds_and_shares_between_mirrors(star):
    cascade = star.cascade
    for steps in (*cascade.full, *cascade.pca):
        assert np.isfinite(steps).all() and (np.diff(steps, axis=0) >= 0).all()
        np.testing.assert_allclose(steps[:, ::2], steps[:, 1::2], atol=1e-5)
    assert np.isneginf(cascade.at(-5)[0].scores).all()
    assert METHODS["star"][star.method].calibrated


def test_few_detections_give_thresholds_as_safe_as_many():
    random, finals = np.random.default_rng(0), np.float32([-9])
    options = {"finals": finals, "least": 250, "fewest": 10, "share": 0}
    means = [
        stage_thresholds(np.zeros(n), random.normal(size=(n, 500)), **options).mean()
        for n in (15, 250, 9)
    ]
    assert means[0] == pytest.approx(means[1], abs=0.15) and means[2] == -np.inf


def test_convert_calibrate_show_and_detect_as_commands(release5, shared, devkit, tmp_path, capsys):
    def run(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    car, tuned = tmp_path / "car.safetensors", tmp_path / "tuned.safetensors"
    photo = shared / "release5/reference/000034.png"
    assert "car, 6 components" in run("convert", release5("car"), f"--output={car}")
    from_mat, converted, plain = (
        json.loads(run("detect", photo, *flags))
        for flags in (
            [f"--model={release5('car')}"],
            [f"--model={car}"],
            [f"--model={car}", "--nobox_regression"],
        )
    )
    assert from_mat == converted and len(plain) == 1 and plain[0]["box"] != converted[0]["box"]
    run(
        "calibrate",
        f"--data={devkit}",
        "--split=val",
        f"--model={car}",
        f"--output={tuned}",
        "--codewords=32",
    )
    assert dpmjax.load_model(tuned).codebook.shape == (32, 32) and dpmjax.load_model(tuned).cascade
    assert "8 parts that move up to 4 cells" in run("show", tuned, f"--output={tmp_path / 'm.png'}")
    assert main(["convert", str(release5("person_grammar")), f"--output={tmp_path / 'no'}"]) == 1
    assert capsys.readouterr().err.count("\n") == 1 and not (tmp_path / "no").exists()


@pytest.fixture
def experiment(star, voc, tmp_path):
    def run(name, *flags):
        dpmjax.save_model(star, tmp_path / "m.safetensors")
        module = importlib.import_module(f"dpmjax.experiments.bounds.{name}")
        common = [f"--data={voc}", f"--model={tmp_path / 'm.safetensors'}", f"--workdir={tmp_path}"]
        assert launch(module.main, module.__doc__, [*common, *flags]) == 0
        return json.loads((tmp_path / f"{name}.json").read_text())["results"]

    return run


def test_figure1(experiment):
    assert 0.05 < experiment("figure1")["share_outside_at_0.5"] < 0.5


def test_figure2(experiment):
    aps = experiment("figure2", "--photos=6", "--threshold=-0.5")
    assert aps["dtbb"] == aps["exact"] > aps["dtbb-bounds, raw lookup"]


def test_table1(experiment):
    rows = experiment("table1", "--photos=2", "--threshold=-0.5")["rows"]
    assert [row["share of exact's work"] < 0.5 for row in rows] == [False] * 2 + [True] * 5


def test_failures(experiment):
    rates = experiment("failures", "--photos=1")["fails (%)"]
    assert rates[0] == 0 and rates[1] <= rates[2] < 5 < rates[3] < 50
