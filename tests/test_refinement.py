"""Box regression, voting and probabilities."""

import dataclasses

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import dpmjax
from dpmjax.detection.boxes import iou
from dpmjax.detection.suppression import _ROUNDING, vote
from dpmjax.learning.calibration import unpruned, with_probabilities
from dpmjax.learning.logistic import fit_logistic
from dpmjax.learning.regression import ridge
from tests.test_detection import assert_same
from tests.test_training import SMALL

VOTE = jax.jit(vote)


def test_regression_brings_a_hierarchys_boxes_nearer_to_unseen_objects(devkit):
    config = dataclasses.replace(SMALL, mirror="latent", rounds=1)
    model = dpmjax.train(dpmjax.load_dataset(devkit), "flag", config, quiet=True)
    assert model.regression.shape == (2, 4, 43)
    model = dataclasses.replace(model, voting=0)

    def overlap(photo, regress):
        found = dpmjax.detect(model, photo.read(), threshold=-2, box_regression=regress)
        return iou(found.boxes[:1], photo.clear_boxes("flag")).item()

    photos = dpmjax.load_dataset(devkit, "val").photos
    plain, regressed = (np.mean([overlap(p, regress) for p in photos]) for regress in (False, True))
    assert regressed > plain + 0.03


def test_ridge_recovers_a_linear_rule_and_moves_nothing_without_examples():
    random = np.random.default_rng(0)
    inputs = np.column_stack([random.normal(0.3, 0.1, (4000, 6)), np.ones(4000)])
    weights = random.normal(0, 0.3, (4, 7))
    np.testing.assert_allclose(ridge(inputs, inputs @ weights.T), weights, atol=5e-3)
    assert not ridge(inputs[:0], np.zeros((0, 4))).any()


@given(st.integers(0, 999), st.sampled_from([0.1, 0.3, 5]))
def test_voting_equals_the_obvious_loop(seed, margin):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 25, (80, 2))
    boxes = np.hstack([corners, corners + random.uniform(15, 50, (80, 2))])
    scores, kept = -np.sort(random.uniform(0, 1.6, 80)), np.arange(0, 80, 7)
    expected = boxes[kept]
    for box, score in zip(expected, scores[kept], strict=True):
        floor = max(score - margin, -1.3)
        near = iou(boxes, box[None])[:, 0] > 0.5 + _ROUNDING
        weights = (np.minimum(scores, score) - floor).clip(0) * near
        if weights.any():
            box[:] = weights @ boxes / weights.sum()
    np.testing.assert_allclose(VOTE(boxes, scores, kept, np.float32(margin)), expected, atol=1e-4)


def test_a_voted_box_does_not_depend_on_the_threshold_or_on_top_k(camera):
    # The photo has no clear person, and boxes that score as background do not vote.
    model = dpmjax.load_model("person")
    raised = (dataclasses.replace(each, biases=each.biases + 0.5) for each in model.components)
    model = dataclasses.replace(model, components=tuple(raised))
    all_found = dpmjax.detect(model, camera, method="exact", threshold=-1.2)
    unvoted = dpmjax.detect(dataclasses.replace(model, voting=0), camera, threshold=-1.2)
    assert len(all_found) > 3 and abs(all_found.boxes - unvoted.boxes).max() > 0.5
    just_under = float(all_found.scores[2]) - 1e-3
    assert_same(dpmjax.detect(model, camera, method="exact", threshold=just_under), all_found[:3])
    assert_same(dpmjax.detect(model, camera, method="dtbb", threshold=-1.2, top_k=3), all_found[:3])


def test_the_logistic_recovers_the_true_chances():
    random = np.random.default_rng(0)
    scores = random.uniform(-1.3, 1, 20_000)
    right = random.random(len(scores)) < expit(3 * scores - 0.5)
    np.testing.assert_allclose(fit_logistic(scores, right), [3, -0.5], atol=0.1)


@given(st.lists(st.tuples(st.floats(-1.25, 3), st.booleans()), max_size=12))
def test_few_detections_never_give_certainty_or_a_falling_curve(rows):
    scores, right = np.array(rows).reshape(-1, 2).T
    slope, offset = fit_logistic(scores, right)
    assert 0 < slope < 15 and abs(offset) < 10


def test_unlabelled_objects_do_not_count_against_a_detection(shared):
    photos = dpmjax.load_dataset(shared / "faces", "test").photos
    # Half of the faces lose their labels, but in photos that say so.
    halved = [dataclasses.replace(p, objects=p.objects[::2], exhaustive=False) for p in photos[1:]]
    chances, face = [], dpmjax.load_model("face")
    for others in (halved, [dataclasses.replace(p, exhaustive=True) for p in halved]):
        data = dpmjax.Dataset((photos[0], *others))
        model, _ = with_probabilities(face, unpruned(face, data), "face")
        chances.append(expit(model.logistic @ [0.3, 1]))
    assert chances[0] > 0.9 and chances[1] < chances[0] - 0.2


def test_probabilities_follow_each_models_own_scores(camera, person):
    models = [
        dataclasses.replace(person, label=label, logistic=logistic)
        for label, logistic in [("sure", np.float32([2, 1])), ("plain", None)]
    ]
    found = dpmjax.detect(models, camera, method="cf", threshold=-1.5)
    sure, plain = (found[found.labels == model.label] for model in models)
    np.testing.assert_array_equal(sure.scores, plain.scores)
    np.testing.assert_allclose(sure.probabilities, expit(2 * sure.scores + 1), rtol=1e-5)
    assert len(plain) and np.isnan(plain.probabilities).all()
