import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest

import dpmjax
from dpmjax import Dataset, InputError, Labelled, TrainConfig
from dpmjax.cli.config_flag import load_config
from dpmjax.detection.boxes import clip_boxes, iou
from dpmjax.features.hog import HOG
from dpmjax.learning import Task, calibration, holdout, initialise, near, negatives
from dpmjax.learning.task import Background
from dpmjax.learning.trainer import Trainer
from dpmjax.learning.vectors import HierarchyLayout
from dpmjax.search import METHODS

CONFIGS = Path(__file__).parents[1] / "configs"
SMALL = TrainConfig(
    family="hierarchy",
    features="hog",
    components=1,
    root_rows=3,
    root_columns=3,
    levels_per_octave=3,
    rounds=2,
    mining_steps=2,
    mining_batch=300,
    cache_size=600,
)


@pytest.fixture(scope="module")
def trained(data):
    """A finished run with a latent flip: its trainer, its rounds and its model."""
    trainer = Trainer(Task.of(data, "flag", dataclasses.replace(SMALL, mirror="latent")))
    rounds = list(trainer.rounds())
    return trainer, rounds, rounds[-1].model


@pytest.mark.parametrize(
    "changes",
    [
        {"components": 2, "root_rows": None, "root_columns": None, "mirror": "latent", "depth": 2},
        {"inference": "exact", "links": "tree", "depth": 2, "mirror": "none"},
        {"links": "rigid", "window": 5, "root_block": 2, "depth": 2},
        {"depth": 1, "root_rows": 6, "root_columns": 6, "root_block": 1},
    ],
    ids=lambda changes: ",".join(f"{name}={value}" for name, value in changes.items()),
)
def test_every_variant_learns(data, unseen, changes):
    # At the usual C, so small a model hardly leaves the margin, and rounding decides its AP.
    model = dpmjax.train(data, "Flag", dataclasses.replace(SMALL, c=0.02, **changes), quiet=True)
    assert dpmjax.evaluate(model, unseen, method="cf").ap > 0.85
    for component in model.components:
        assert (component.springs > 0).all()
        assert ((component.laterals > 0) == (component.geometry.links == "lateral")).all()
    if len(model.components) == 2:
        wide, tall = (component.geometry.shape for component in model.components)
        assert wide[0] < wide[1] and tall[0] > tall[1]


def test_the_latent_flip_learns_one_facing(trained, unseen):
    model = trained[2]
    assert dpmjax.evaluate(model, unseen).ap > 0.85
    one_way = dataclasses.replace(model, mirror=False)
    scores = np.array(
        [dpmjax.detect(one_way, p.read(), threshold=-9).scores[0] for p in unseen.photos]
    )
    left = np.array([(25 + index) % 4 < 2 for index in range(len(unseen))])
    low, high = sorted([scores[left], scores[~left]], key=np.mean)
    assert low.max() < high.min()


def test_the_same_seed_gives_the_same_symmetric_model(data):
    first, second = (dpmjax.train(data, "flag", SMALL, quiet=True) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)
    [component] = first.components
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), component, component.mirrored()
    )


def test_mined_negatives_are_hard_away_from_objects_and_score_as_in_detection(trained, unseen):
    trainer, _, model = trained
    # Raising the bias makes everything hard, the object most of all.
    [component] = model.components
    model = dataclasses.replace(
        model, components=(dataclasses.replace(component, bias=component.bias + 5),)
    )
    photo, task = unseen.photos[0], trainer.task
    searcher = task.searcher(task.layout.weights(model.components))

    def mine(photo, known=()):
        return dict(negatives.mine(task, searcher, Background(photo), range(3), 3, known))

    def best_score(mined):
        return max(trainer.weights[0] @ example.features for example in mined.values()) + 5

    best = dpmjax.detect(model, photo.read()).scores[0]
    assert best_score(mine(dataclasses.replace(photo, objects=()))) == pytest.approx(best, abs=2e-3)
    mined = mine(photo)
    assert len(mined) == 3 and best_score(mined) < best - 0.2
    assert not mine(photo, mined).keys() & mined.keys()


def test_photos_with_unlabelled_objects_are_mined_only_for_want_of_others(data, monkeypatch):
    photos = [dataclasses.replace(p, exhaustive=index < 3) for index, p in enumerate(data.photos)]
    mined, mine = set(), negatives.mine
    monkeypatch.setattr(negatives, "mine", lambda *a: mined.add(a[2].photo) or mine(*a))
    next(Trainer(Task.of(Dataset(tuple(photos)), "flag", SMALL)).rounds())
    assert mined == set(photos[:3])
    [note] = Task.of(Dataset(tuple(photos[3:])), "flag", SMALL).notes
    assert "negatives come from all" in note


@pytest.mark.parametrize("turns", range(4))
def test_boxes_turn_with_their_photo(data, turns):
    def inside(image, boxes, _):
        [(x1, y1, x2, y2)] = boxes.astype(int)
        return image[y1:y2, x1:x2]

    upright, turned = (
        negatives.as_mined(Background(data.photos[0], n), "flag") for n in (0, turns)
    )
    np.testing.assert_array_equal(inside(*turned), np.rot90(inside(*upright), turns))


def test_a_positive_needs_enough_overlap(trained, data):
    image, [box] = data.photos[0].read(), data.photos[0].clear_boxes("flag")
    searcher = trained[0].task.searcher(trained[0].weights)

    def boxes_on(box):
        return near.search_boxes(searcher, image, [box], 0.7, lambda _, hits: hits.boxes)[0]

    assert (iou(clip_boxes(boxes_on(box), image.shape), box[None]) >= 0.7).all()
    assert boxes_on(np.array([10.0, 50, 230, 80])) is None


def test_facing_is_made_consistent():
    layout = HierarchyLayout((dpmjax.Geometry((2, 2), depth=2),), "latent", HOG)
    random = np.random.default_rng(0)
    examples = random.random(layout.width) + random.normal(0, 0.2, (20, layout.width))
    mixed = np.where(random.random((20, 1)) < 0.5, examples, layout.mirrored(0, examples))
    aligned = initialise.face_one_way(layout, 0, mixed)
    assert (aligned == examples).all() or (aligned == layout.mirrored(0, examples)).all()


def test_components_get_equal_shares_by_aspect_ratio():
    widths = np.random.default_rng(0).permutation(np.linspace(100, 900, 30))
    boxes = np.column_stack([0 * widths, 0 * widths, widths, 300 + 0 * widths])
    design = initialise.design(boxes, TrainConfig(components=3))
    assert np.bincount(design.groups).tolist() == [10, 10, 10]
    assert (np.diff(design.groups[np.argsort(-widths)]) >= 0).all()
    assert design.min_size is None


def test_calibration_keeps_nearly_all_detections_at_every_threshold_with_less_work(trained, unseen):
    model = dpmjax.calibrate(trained[2], unseen)
    assert model.method != "exact"
    for threshold in (-2, -1.12, -0.5):
        cf, cascade = (
            dpmjax.evaluate(model, unseen, method=m, threshold=threshold).classes[0]
            for m in ("cf", "cf-cascade")
        )
        assert len(cf.curve.scores)
        assert np.isin(cf.curve.scores, cascade.curve.scores).mean() >= 0.98
        assert cascade.work == cf.work if threshold == -2 else cascade.work < cf.work


@pytest.mark.parametrize(
    ("cascade", "cf", "rescored", "chosen"),
    [
        (0.795, 0.8, 0.8, "cf-cascade"),
        (0.7, 0.795, 0.8, "cf"),
        (0.7, 0.78, 0.8, "cf-exact"),
        (0.7, 0.7, 0.78, "exact"),
    ],
)
def test_the_default_method_is_the_fastest_within_a_hundredth(
    monkeypatch, person, cascade, cf, rescored, chosen
):
    aps = {"exact": 0.8, "cf-cascade": cascade, "cf": cf, "cf-exact": rescored}
    monkeypatch.setattr(calibration, "_average_precision", lambda *given: aps[given[-1]])
    assert calibration.with_fastest_method(person, None, "person").method == chosen


def test_photos_are_set_aside_only_where_there_are_enough(data):
    assert not holdout.set_aside(data, "flag", TrainConfig())[1].photos
    many = Dataset(
        tuple(dataclasses.replace(p, path=Path(f"{n}.jpg")) for n, p in enumerate(data.photos * 10))
    )
    learning, held_out = holdout.set_aside(many, "flag", TrainConfig())
    assert (len(learning), len(held_out)) == (216, 24)
    assert {*learning.photos, *held_out.photos} == set(many.photos)


@pytest.mark.parametrize(
    ("box", "cause"), [((300, 10, 360, 70), "mostly outside it"), ((5, 5, 7, 7), "too small")]
)
def test_unusable_boxes_are_explained(data, box, cause):
    photo = dataclasses.replace(data.photos[0], objects=(Labelled(box),))
    with pytest.raises(InputError, match=cause):
        dpmjax.train(Dataset((photo,)), "flag", SMALL, quiet=True)


@pytest.mark.parametrize(
    "change",
    [
        {"c": 0},
        {"c": float("nan")},
        {"window": 4},
        {"links": "chain"},
        {"rounds": "3"},
        {"rounds": 2.5},
        {"seed": None},
        {"window": True},
        {"c": "0.1"},
        {"box_regression": "no"},
        {"family": "tree"},
        {"mirror": "yes"},
        {"root_rows": 4},
        {"features": "sift"},
        {"map_cells": 500},
        {"inference": "dtbb"},
        {"inference": METHODS["star"]["dtbb"], "family": "hierarchy"},
        {"inference": METHODS["hierarchy"]["cf-cascade"]},
        {"cache_size": 10, "mining_batch": 11},
    ],
)
def test_a_bad_setting_is_named(change):
    with pytest.raises(InputError, match=next(iter(change))):
        TrainConfig(**change).check()


def test_the_committed_configs_are_valid():
    paths = sorted(CONFIGS.glob("*.py"))
    assert len(paths) >= 4
    for config in map(load_config, paths):
        config.check()
