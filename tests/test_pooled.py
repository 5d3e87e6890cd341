"""Pooled pyramids against brute force, and every method, class and caller on them."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpmjax
from dpmjax import Dataset, InputError, Labelled, Model, TrainConfig
from dpmjax._runtime import memo
from dpmjax.detection.boxes import iou
from dpmjax.features.networks.network import SHAPE_CHANNELS
from dpmjax.features.pooled import ROW, box_windows, divisions, shares
from dpmjax.io.model_file import model_digest, read_model
from dpmjax.learning import Task, trainer, warp_positives
from dpmjax.learning.workdir import train_in
from dpmjax.scoring.extents import box_moves
from dpmjax.search import METHODS
from tests.tiny import Tiny, fruit

pytestmark = pytest.mark.usefixtures("quick_compiles")
TINY = TrainConfig(features=Tiny(), map_cells=192, channels=16, rounds=1, mining_steps=3, c=0.02)


@pytest.fixture(scope="module")
def orchard(tmp_path_factory):
    return fruit(tmp_path_factory.mktemp("train"), 8)


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    return fruit(tmp_path_factory.mktemp("test"), 6, seed=1)


@pytest.fixture(scope="module")
def model(orchard, tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("run"), orchard, None, TINY)


@pytest.fixture(scope="module")
def star(orchard, model):
    config = dataclasses.replace(TINY, parts=2, features=model.features)
    return dpmjax.train(orchard, "plum", config, quiet=True)


@given(st.integers(1, 12))
def test_every_division_has_its_double(per_octave):
    counts = divisions(per_octave, 1, 400)
    assert all(2 * count in counts for count in counts if count <= 200)
    assert sum(128 <= count < 256 for count in counts) == per_octave


@given(st.floats(-3, 12), st.floats(0.1, 9))
def test_an_interval_takes_as_much_as_lies_inside(start, size):
    taken = shares(np.array([start]), np.array([size]), 10)[0]
    inside = max(min(start + size, 10) - max(start, 0), 0)
    assert taken.min() >= 0 and taken.sum() == pytest.approx(inside / size, abs=1e-4)


def test_a_cell_is_the_mean_of_the_map_under_it(model, market):
    pyramid = jax.device_get(dpmjax.feature_pyramid(market.photos[0].read(), model.features))
    cells, numbers = pyramid.feature_map[..., :-SHAPE_CHANNELS], pyramid.levels.number.tolist()
    assert cells.shape[:2] == (12, 16)
    for rows, columns in (3, 4), (12, 3), (8, 6), (4, 16):
        level = pyramid.level(numbers.index(ROW * rows + columns), padding=(1, 1))
        fine = cells.repeat(rows, axis=0).repeat(columns, axis=1)
        means = fine.reshape(rows, 12, columns, 16, -1).mean(axis=(1, 3))
        np.testing.assert_allclose(level[1:-1, 1:-1, :-SHAPE_CHANNELS], means, atol=1e-5)
        assert not level[[0, -1]].any() and not level[:, [0, -1]].any()


def test_a_warped_box_is_the_placement_that_lies_on_it(model, market):
    box = (40.0, 20.0, 100.0, 80.0)  # Three cells each way, of the level of 6 x 8.
    photo = dataclasses.replace(market.photos[0], objects=(Labelled(box, "plum"),))
    task = Task.of(Dataset((photo,)), "plum", dataclasses.replace(TINY, features=model.features))
    warp_positives(task, cache := task.new_cache())
    pyramid = dpmjax.feature_pyramid(photo.read(), model.features)
    [geometry], level = task.layout.geometries, pyramid.levels.number.tolist().index(6 * ROW + 8)
    places = geometry.rest_places + (np.array([0, 1]) << geometry.filter_depths[:, None])
    placed = task.layout.vectors(pyramid, 0, np.int32([level]), np.int32([places]))
    np.testing.assert_allclose(cache.features[0], placed[0], atol=5e-3)


def test_box_filters_answer_to_the_window_on_each_box():
    random = np.random.default_rng(0)
    cells, filters = random.normal(size=(6, 8, 3)), random.normal(0, 0.01, (4, 5, 5, 3))
    boxes = np.array([[0, 0, 80, 60], [11, 5, 19, 47], [50, 40, 79, 59]], float)
    moves = np.einsum("nyxc,kyxc->nk", box_windows(cells, boxes, (60, 80), (5, 5), 1), filters)
    wanted = boxes + moves * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    np.testing.assert_allclose(box_moves(filters, cells)(boxes, (60, 80)), wanted, atol=1e-3)


def test_one_run_learns_every_class_with_tight_boxes(model, market):
    assert model.labels == ("cherry", "plum") and model.geometries[0].filter_count == 5
    report = dpmjax.evaluate(model, market)
    assert [each.curve.ap > 0.95 for each in report.classes] == [True, True]
    overlaps = [
        iou(found.boxes[:1], photo.clear_boxes(each.label)).max()
        for each in report.classes
        for photo, found in zip(market.photos, each.detections, strict=True)
    ]
    assert np.mean(overlaps) > 0.8


@pytest.mark.parametrize("family", ["hierarchy", "star"])
def test_every_method_runs(model, star, market, family):
    own = star if family == "star" else model.split()[1]
    assert own.family == family
    for method in METHODS[family]:
        assert dpmjax.evaluate(own, market, method=method, threshold=-0.9).ap > 0.8, method


@pytest.mark.parametrize("family", ["hierarchy", "star"])
def test_exact_finds_the_best_score_of_the_maps(model, star, market, family):
    own, image = star if family == "star" else model.split()[1], market.photos[0].read()
    best = max(float(each.scores.max()) for each in dpmjax.score_maps(own, image)[0].values())
    found = dpmjax.detect(own, image, method="exact", threshold=-1)
    assert found.scores[0] == pytest.approx(best, abs=2e-3)


def test_branch_and_bound_is_exact(star, market):
    exact, dtbb = (
        dpmjax.detect(star, market.photos[1].path, method=each, threshold=-1.3)
        for each in ("exact", "dtbb")
    )
    assert len(exact) > 1
    np.testing.assert_allclose(dtbb.scores, exact.scores, atol=1e-4)


def test_every_caller_gives_the_same_detections(model, market):
    images = np.stack([photo.read() for photo in market.photos[:2]])
    options = {"threshold": -1.2, "method": "cf"}
    with dpmjax.use_kernels("dense"):
        pure = jax.jit(
            jax.vmap(lambda image: dpmjax.detect_fixed(model, image, max_candidates=512, **options))
        )(images)
        batched = list(dpmjax.detect_many(model, images, **options))
    for number, image in enumerate(images):
        wanted, pyramid = (
            dpmjax.detect(model, image, **options),
            dpmjax.feature_pyramid(image, model.features),
        )
        given = dpmjax.detect_in_pyramid(model, pyramid, **options)
        for found in pure.of_photo(number).trimmed(), batched[number], given:
            assert list(found.labels) == list(wanted.labels)
            np.testing.assert_allclose(found.boxes, wanted.boxes, atol=0.5)
            np.testing.assert_allclose(found.scores, wanted.scores, atol=5e-3)


def test_models_with_their_own_projections_share_the_network(model, market, monkeypatch):
    runs, activations = [], Tiny.activations
    monkeypatch.setattr(Tiny, "activations", lambda *all: runs.append(1) or activations(*all))
    other = model.replace(
        features=jax.tree.map(lambda each: 1.01 * each, model.features), rivals=()
    )
    found = dpmjax.detect([model, other], market.photos[0].path, threshold=-0.5)
    assert set(found.classes) == {0, 1, 2, 3} and len(runs) == 1


def test_a_smaller_min_size_enlarges_the_map_up_to_a_limit(model, market):
    image = market.photos[0].read()
    usual, fine = (dpmjax.detect(model, image, min_size=size).work for size in (None, 14))
    assert fine > 1.5 * usual > dpmjax.detect(model, image, min_size=80).work
    with pytest.raises(InputError, match="too small a share"):
        dpmjax.detect(model, image, min_size=2)


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (700, 2)])
def test_any_shape_of_photo_is_searched(model, shape):
    assert not len(dpmjax.detect(model, np.full((*shape, 3), 100, np.uint8), threshold=0.5))


def test_rivals_leave_one_label_and_the_winners_score(model, market):
    plum = model.split()[1]
    [weights] = plum.components
    weaker = [dataclasses.replace(weights, bias=weights.bias - 0.1)]
    twin = plum.replace(components=weaker, label="damson", rivals=("plum",))
    both, image = Model.joined([twin, plum.replace(rivals=("damson",))]), market.photos[0].read()
    alone = dpmjax.detect(plum, image, threshold=-0.5)
    assert len(dpmjax.detect(both.replace(rivals=()), image, threshold=-0.5)) == 2 * len(alone) > 0
    found = dpmjax.detect(both, image, threshold=-0.5)
    assert set(found.labels) == {"plum"} and found.scores.tolist() == alone.scores.tolist()
    second = dpmjax.detect(both, image, threshold=-1.3)
    on_it = iou(second.boxes, alone.boxes[:1])[:, 0] > 0.9
    np.testing.assert_allclose(second.scores[on_it], [alone.scores[0], -1.1], atol=1e-4)


def test_the_likelier_rival_wins_whatever_its_score(model, market):
    plum = model.split()[1].replace(logistic=np.float32([4, 0]), rivals=("damson",))
    [weights] = plum.components
    louder = [dataclasses.replace(weights, bias=weights.bias + 0.5)]
    twin = plum.replace(
        components=louder, label="damson", rivals=("plum",), logistic=np.float32([4, -3])
    )
    found = dpmjax.detect(Model.joined([twin, plum]), market.photos[0].path, threshold=-0.5)
    assert found.labels[0] == "plum" and (iou(found.boxes[:1], found.boxes)[0] > 0.5).sum() == 1


def test_a_class_scores_the_same_alone_in_a_report(model, market):
    whole, [one] = (
        dpmjax.evaluate(model, market),
        dpmjax.evaluate(model, market, label="plum").classes,
    )
    assert model.classes[1].rivals == ("cherry",)
    np.testing.assert_equal(one.curve.scores, whole.classes[1].curve.scores)


def test_a_file_holds_the_projection_and_names_the_network(model, tmp_path):
    dpmjax.save_model(model, tmp_path / "model.safetensors")
    again = dpmjax.load_model(tmp_path, features=Tiny())
    assert model_digest(again) == model_digest(model) == model_digest(read_model(tmp_path))
    assert again.features.map_cells == 192 and set(again.features.weights) == {"mean", "projection"}
    other = type("Other", (Tiny,), {"source": "seed 1"})()
    with pytest.raises(InputError, match="source 'seed 0'"):
        dpmjax.load_model(tmp_path, features=other)


def test_the_network_runs_once_a_photo_and_a_stopped_run_ends_the_same(
    model, orchard, tmp_path, monkeypatch, capsys
):
    runs, activations, update = [], Tiny.activations, trainer.update_positives
    monkeypatch.setattr(Tiny, "activations", lambda *all: runs.append(1) or activations(*all))

    def stop(task, *rest):
        if task.label == "plum":
            raise KeyboardInterrupt
        return update(task, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "update_positives", stop)
        train_in(tmp_path, orchard, None, TINY)
    assert len(runs) == len(orchard) and not memo.is_keeping()
    assert model_digest(train_in(tmp_path, orchard, None, TINY)) == model_digest(model)
    said = capsys.readouterr().err
    assert "1-cherry already holds the model" in said and "resuming after round 0" in said
    assert "mean AP" in said.splitlines()[-1] and not (tmp_path / "projection.npz").exists()
    with pytest.raises(InputError, match="different label"):
        train_in(tmp_path, orchard, "plum", TINY)


def test_classes_and_photos_are_added_and_a_rare_class_is_named(model, market, tmp_path, capsys):
    more = fruit(tmp_path / "more", 4, seed=2, labels=("lime", "plum"))
    first, *rest = more.photos
    odd = Labelled((1, 1, 40, 40), "../quince"), Labelled((1, 1, 30, 30))
    more = more.with_photos([dataclasses.replace(first, objects=first.objects + odd), *rest])
    config = TrainConfig(rounds=1, mining_steps=3, c=0.02)
    grown = train_in(tmp_path / "run", more, None, config, init=model)
    said = capsys.readouterr().err
    assert "../quince is not trained: it has 1 usable box" in said and "1 box has no class" in said
    assert json.loads((tmp_path / "run/metrics.json").read_text())["left_out"]
    assert (
        grown.labels == ("cherry", "plum", "lime") and "kept from the earlier model: cherry" in said
    )
    np.testing.assert_equal(grown.components[0].filters, model.components[0].filters)
    assert grown.classes[1].rivals == ("cherry", "lime") and len(grown.classes[1].trained_on) == 144
    with pytest.warns(UserWarning, match="no box in these photos, and no AP: lime"):
        assert dpmjax.evaluate(grown, market).ap > 0.95
    assert (
        dpmjax.evaluate(grown, fruit(tmp_path / "new", 4, 3, ("lime", "plum")), label="lime").ap
        > 0.9
    )
    with pytest.raises(InputError, match="features tiny, which cannot become hog"):
        dpmjax.train(more, init=model, features="hog")
