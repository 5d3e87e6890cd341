import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import dpmjax
from dpmjax.evaluation.curves import Curve, match
from dpmjax.search.methods import Cf


def square(x):
    return [x, 0, x + 10, 10]


def judge(detections, objects, difficult=()):
    boxes = np.array([square(x) for x, _ in detections], float).reshape(-1, 4)
    scores = np.array([score for _, score in detections], float)
    truth = np.array([square(x) for x in objects], float).reshape(-1, 4)
    return match(boxes, scores, truth, np.isin(objects, difficult))


def test_a_worked_example():
    # Ranked: right, duplicate, (difficult, twice), wrong, right. One of three objects is missed.
    first = judge([(1, 0.8), (0, 0.9), (50, 0.7), (51, 0.65)], [0, 50, 100], difficult=[50])
    second = judge([(30, 0.6), (2, 0.5)], [0])
    curve = Curve.of([first, second])
    assert curve.scores.tolist() == [0.9, 0.8, 0.6, 0.5]
    np.testing.assert_allclose(curve.precision, [1, 1 / 2, 1 / 3, 2 / 4])
    np.testing.assert_allclose(curve.fppi, [0, 0.5, 1, 1])
    assert curve.ap == pytest.approx(1 / 3 + 1 / 2 / 3)
    assert curve.ap_11_point == pytest.approx((4 * 1 + 3 / 2) / 11)
    assert (curve.miss_rate(0.9), curve.miss_rate(1)) == pytest.approx((2 / 3, 1 / 3))
    assert curve.log_average_miss_rate == pytest.approx(((2 / 3) ** 8 / 3) ** (1 / 9))


def test_an_overlap_of_exactly_a_half_counts():
    truth, clear = np.array([[0.0, 0, 10, 10]]), np.zeros(1, bool)
    assert match(np.array([[0.0, 0, 10, 5]]), np.ones(1), truth, clear).correct.all()
    assert not match(np.array([[0.0, 0, 10, 4.9]]), np.ones(1), truth, clear).correct.any()


def test_a_duplicate_does_not_fall_back_to_the_second_best_object():
    assert judge([(0, 0.9), (0.5, 0.8)], [0, 2]).correct.tolist() == [True, False]


def test_no_detections():
    curve = Curve.of([judge([], [0]), judge([], [])])
    assert (curve.ap, curve.ap_11_point, curve.log_average_miss_rate) == (0, 0, 1)


def test_a_report_names_a_users_own_method(photo):
    class Mine(Cf):
        pass

    data = dpmjax.Dataset((dpmjax.Photo(photo, (dpmjax.Labelled((75, 65, 175, 165)),)),))
    report = dpmjax.evaluate("face", data, method=Mine())
    assert "method Mine," in str(report) and report.as_json()["classes"][0]["method"] == "Mine"
    assert "  HOG cells filtered per image           " in str(report) and report.ap == 1


@given(st.integers(0, 10**6))
def test_agrees_with_pycocotools_where_objects_are_apart(seed):
    random = np.random.default_rng(seed)
    photos, objects, results = [], [], []
    for image in range(4):
        places = 40 * np.arange(random.integers(1, 4))
        found = [(40 * random.integers(4) + random.normal(0, 3), random.random()) for _ in range(6)]
        photos.append(judge(found, places))
        common = {"image_id": image, "category_id": 1}
        objects += [{**common, "bbox": [x, 0, 10, 10], "area": 100, "iscrowd": 0} for x in places]
        results += [{**common, "bbox": [x, 0, 10, 10], "score": score} for x, score in found]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(4)],
        "categories": [{"id": 1}],
        "annotations": [{**each, "id": number} for number, each in enumerate(objects, 1)],
    }
    truth.createIndex()
    coco = COCOeval(truth, truth.loadRes(results), "bbox")
    coco.params.iouThrs, coco.params.recThrs = np.array([0.5]), np.arange(11) / 10
    coco.evaluate()
    coco.accumulate()
    assert Curve.of(photos).ap_11_point == pytest.approx(
        coco.eval["precision"][0, :, 0, 0, -1].mean()
    )
