"""Training a star with the hierarchy's trainer."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpmjax
from dpmjax import InputError, TrainConfig
from dpmjax.learning import near, negatives
from dpmjax.learning.cache import ExampleCache, NegativeKey
from dpmjax.learning.ensemble import member_configs
from dpmjax.learning.folds import weights_without_each_fold
from dpmjax.learning.run import Run
from dpmjax.learning.solver import solve
from dpmjax.learning.star_parts import place_anchors
from dpmjax.learning.task import Background
from dpmjax.learning.trainer import Trainer
from dpmjax.learning.vectors import Example
from dpmjax.learning.workdir import train_in
from dpmjax.search import METHODS

STAR = TrainConfig(
    family="star",
    features="hog",
    components=2,
    max_root_cells=30,
    parts=4,
    levels_per_octave=4,
    root_rounds=1,
    rounds=2,
    mining_batch=300,
    cache_size=900,
    latent_folds=2,
)


@pytest.fixture(scope="module")
def trained(data):
    run = Run(data, "flag", STAR, quiet=True)
    rounds = list(run.rounds())
    return run.trainer, rounds, run.finish().model


def test_roots_come_first_and_then_mirrored_pairs_with_parts(trained):
    trainer, rounds, model = trained
    assert [each.model.geometries[0].depth for each in rounds] == [1, 1, 2, 2]
    assert rounds[-1].positives > 0.8 * trainer.task.boxes and len(model.components) == 4
    for left, right in zip(model.components[::2], model.components[1::2], strict=True):
        jax.tree.map(np.testing.assert_array_equal, left.mirrored(), right)
        assert left.filters.shape == (4, 6, 6, 32) and left.springs.min() >= STAR.min_spring


@pytest.mark.parametrize("method", METHODS["star"])
def test_every_method_runs_on_it_at_once(trained, unseen, method):
    assert dpmjax.evaluate(trained[2], unseen, method=method, threshold=-0.7).ap > 0.85


def test_examples_score_in_the_solver_as_they_do_in_the_search(trained, unseen):
    trainer, search = trained[0], trained[0].task.searcher(trained[0].weights)
    views = set()

    def compare(pyramid, hits):
        views.update(hits.views.tolist())
        scores = [trainer.weights[n] @ x for n, x in trainer.task.layout.examples(pyramid, hits)]
        np.testing.assert_allclose(scores, hits.scores, atol=3e-3)
        return hits

    for photo in unseen.photos[:2]:
        [box] = photo.clear_boxes("flag")
        # Three times as large, it is sought in a shrunken crop and takes the other bias.
        for zoom in (1, 3):
            image = photo.read().repeat(zoom, axis=0).repeat(zoom, axis=1)
            best = near.search_boxes(search, image, [zoom * box], 0.5, compare)[0].scores[0]
            assert best == pytest.approx(dpmjax.detect(search.model, image).scores[0], abs=0.25)
    assert views == {0, 1, 2, 3}


def test_a_component_that_scores_lower_still_gets_its_share_of_negatives(trained, unseen):
    task, weights = trained[0].task, trained[0].weights.copy()
    weights[:, 4 * STAR.parts + np.arange(2)] += [[0.5], [0.2]]
    mined = negatives.mine(task, task.searcher(weights), Background(unseen.photos[0]), {0}, 8, ())
    assert np.bincount([example.component for _, example in mined]).tolist() == [4, 4]


def test_a_run_resumes_before_and_after_it_has_parts_to_the_same_model(
    trained, data, tmp_path, monkeypatch
):
    go_on = Trainer._mine_and_solve
    for stop in (2, 3):

        def interrupt(trainer, stop=stop):
            if len(trainer.history) == stop:
                raise KeyboardInterrupt
            return go_on(trainer)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Trainer, "_mine_and_solve", interrupt)
            train_in(tmp_path, data, "flag", STAR)
    train_in(tmp_path, data, "flag", STAR)
    resumed = dpmjax.load_model(tmp_path / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, resumed, trained[2])


@pytest.fixture(scope="module")
def pool(data, tmp_path_factory):
    """A pooled model, and its two members."""
    config = dataclasses.replace(STAR, members=2, components=1, rounds=1, root_rounds=0)
    model = train_in(folder := tmp_path_factory.mktemp("pool"), data, "flag", config)
    return model, [dpmjax.load_model(folder / f"member-{n}/model.safetensors") for n in (1, 2)]


def test_pooled_members_score_as_the_best_of_them(pool, unseen):
    model, members = pool
    assert [len(each.components) for each in (model, *members)] == [4, 2, 2]
    for photo in unseen.photos[:3]:
        both, *each = (dpmjax.detect(m, photo.read(), threshold=-1) for m in (model, *members))
        assert both.scores[0] == pytest.approx(
            max(e.scores.max(initial=-1) for e in each), abs=1e-4
        )
    assert model.cascade.order.shape == (4, 4) and model.regression.shape == (4, 4, 11)


@pytest.mark.parametrize("change", [{"mirror": "none"}, {"parts": 3}])
def test_no_member_is_symmetric_where_the_config_rules_that_out(change):
    members = member_configs(dataclasses.replace(STAR, members=4, **change))
    assert len(members) == 4 and len({each.seed for each in members}) == 4
    assert {each.mirror for each in members} == {change.get("mirror", "latent")}


def test_too_large_a_pool_is_refused_before_any_work(data, tmp_path):
    config = dataclasses.replace(STAR, members=4, components=5)
    with pytest.raises(InputError, match="too large a model"):
        train_in(tmp_path, data, "flag", config)
    assert not list(tmp_path.iterdir())


def test_a_fold_is_placed_by_weights_that_owe_nothing_to_its_boxes():
    # Each positive alone has one feature, so any weight on that was learned from it.
    cache, folds = ExampleCache(6, 1, 16), np.arange(6) % 3
    for slot, own in enumerate(np.eye(16)[2:8]):
        cache.set_positive(slot, Example(0, own + np.eye(16)[1]))
    cache.add_negative(NegativeKey((0,), 0), Example(0, np.eye(16)[15]))
    problem = cache.problem(0.1, 0.1, np.zeros((1, 1), np.float32), 0.05)
    weights = solve(problem, np.zeros((1, 16), np.float32)).weights
    judges = weights_without_each_fold(problem, weights, folds)
    assert len(judges) == 3 and cache.signs[:6].all()
    for fold, [judge] in enumerate(judges):
        np.testing.assert_allclose(judge[2:8], np.where(folds == fold, 0, 0.1), atol=2e-3)
    assert weights_without_each_fold(problem, weights, 0 * folds)[0] is weights


def test_a_symmetric_star_equals_its_mirror_image(pool):
    _, (_, symmetric) = pool
    component = symmetric.components[0]
    mirrored = component.mirrored()
    twins = [mirrored.geometry.anchors.index(each) for each in component.geometry.anchors]
    assert sorted(twins) == [0, 1, 2, 3] != twins and abs(component.slopes[:, 1]).max() > 0
    for name in ("filters", "springs", "slopes"):
        np.testing.assert_allclose(
            getattr(mirrored, name)[twins], getattr(component, name), atol=1e-3
        )


@given(st.integers(3, 12), st.integers(3, 12), st.integers(1, 8), st.booleans(), st.integers(0, 99))
def test_parts_rest_inside_the_root_and_one_covers_its_peak(rows, columns, pairs, symmetric, seed):
    random = np.random.default_rng(seed)
    energy = random.random((2 * rows, 2 * columns))
    y, x = random.integers(0, energy.shape)
    energy[y, x] = 1e4
    if symmetric:
        energy += energy[:, ::-1]
    anchors = np.array(place_anchors(energy, 2 * pairs, symmetric))
    assert anchors.shape == (2 * pairs, 2)
    assert (anchors >= 0).all() and (anchors + 6 <= energy.shape).all()
    assert ((anchors <= (y, x)) & ((y, x) < anchors + 6)).all(axis=1).any()
    if symmetric:
        np.testing.assert_array_equal(anchors[::2] * (1, -1) + (0, 2 * columns - 6), anchors[1::2])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"family": "tree"}, "family"),
        ({"method": "cf"}, "method"),
        ({"rounds": 0}, "rounds"),
        ({"latent_folds": 0}, "latent_folds"),
        ({"members": 2, "family": "hierarchy"}, "for stars alone"),
        ({"parts": 17}, "parts"),
        ({"parts": 3, "mirror": "symmetric"}, "parts must be even"),
        ({"root_rows": 2, "root_columns": 9}, "at least 3"),
    ],
)
def test_a_bad_setting_is_named(change, cause):
    with pytest.raises(InputError, match=cause):
        dataclasses.replace(STAR, **change).check()
