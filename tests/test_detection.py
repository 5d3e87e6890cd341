import dataclasses
import logging

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dpmjax
from dpmjax import Geometry, Hierarchy, InputError
from dpmjax.detection import scan
from dpmjax.detection.boxes import iou
from dpmjax.search import METHODS
from tests.synthetic import noise, random_component

suppress = jax.jit(dpmjax.detection.suppress, static_argnames="overlap")


@pytest.fixture(scope="module")
def face():
    return dpmjax.load_model("face")


@pytest.fixture(scope="module")
def astronaut():
    return dpmjax.sample_image("astronaut")


def assert_same(found, expected):
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-3)


def resized(image, scale):
    picture = Image.fromarray(image)
    return np.asarray(
        picture.resize([round(side * scale) for side in picture.size], Image.Resampling.LANCZOS)
    )


FACE = np.array([[177.0, 80, 272, 175]])


@pytest.mark.parametrize("method", METHODS["hierarchy"])
def test_every_method_finds_the_face(face, astronaut, method):
    found = dpmjax.detect(face, astronaut[:256, 100:356], method=method)
    assert found.labels.tolist() == ["face"]
    assert iou(found.boxes + np.array([100, 0, 100, 0]), FACE).item() > 0.6
    assert found.parts.shape == (1, 20, 4) and found.work > 0


def test_small_objects_are_found_by_enlarging_and_size_limits_save_work(face, astronaut):
    small = resized(astronaut, 0.25)
    assert not (iou(dpmjax.detect(face, small, min_size=64).boxes, FACE / 4) > 0.5).any()
    found = dpmjax.detect(face, small, min_size=18)
    assert iou(found.boxes[:1], FACE / 4).item() > 0.5
    limited = dpmjax.detect(face, astronaut, min_size=80, max_size=120)
    everything = dpmjax.detect(face, astronaut)
    assert_same(limited[:1], everything[:1])
    assert limited.work < everything.work / 3


def test_an_object_cut_by_the_border_is_found_and_clipped(face, astronaut):
    found = dpmjax.detect(face, astronaut[:256, 192:448], threshold=-1)
    assert found.boxes[0, 0] == 0 > found.parts[0, :, 0].min()
    assert iou(found.boxes[:1], np.array([[0.0, 80, 80, 175]])).item() > 0.5


def test_results_are_sorted_inside_the_image_and_above_the_threshold(person, camera):
    found = dpmjax.detect(person, camera, method="cf", threshold=-2)
    assert len(found) > 4 and (np.diff(found.scores) <= 0).all() and found.scores[-1] > -2
    assert found.boxes.min() >= 0 and found.boxes.max() <= 512
    cut = float(found.scores[3])
    assert_same(dpmjax.detect(person, camera, method="cf", threshold=cut), found[:3])
    assert_same(dpmjax.detect(person, camera, method="cf", threshold=-2, top_k=2), found[:2])


def test_no_detection_is_lost_in_a_crowd():
    # A model that scores everything alike, on more places than the smallest buffers hold.
    component = dpmjax.Component.zeros(Geometry((1, 1), depth=1, root_block=1))
    model = Hierarchy((component,), levels_per_octave=1)
    assert len(dpmjax.detect(model, noise(160, 200), max_size=4)) == 40 * 50


@pytest.mark.parametrize("shape", [(1, 1), (8, 900), (900, 8), (45, 45)])
@pytest.mark.parametrize("method", ["cf", "cf-exact"])
def test_an_image_too_small_for_the_model_has_no_detections(person, shape, method):
    found = dpmjax.detect(person, noise(*shape), method=method, threshold=-9)
    assert (found.boxes.shape, found.parts.shape, found.work) == ((0, 4), (0, 20, 4), 0)


def test_a_models_results_do_not_depend_on_its_company(person, face, camera):
    shallow = Hierarchy(
        (random_component(Geometry((3, 3), depth=2)),), label="odd", levels_per_octave=3
    )
    models = [person, face, shallow]
    together = dpmjax.detect(models, camera[:300, :300], method="cf", threshold=-2)
    alone = [
        dpmjax.detect(model, camera[:300, :300], method="cf", threshold=-2) for model in models
    ]
    for model, expected in zip(models, alone, strict=True):
        assert len(expected)
        assert_same(together[together.labels == model.label], expected)
    assert together.work == pytest.approx(sum(each.work for each in alone), rel=0.05)
    assert np.isnan(together[together.labels == "odd"].parts[:, 4:]).all()


def test_cf_bounds_keeps_what_cf_finds_with_a_fraction_of_the_products(person, shared):
    photos = dpmjax.load_dataset(shared / "INRIAPerson", "train").photos
    images = [photo.read() for photo in photos if photo.objects and photo.shape == (480, 640)][:8]
    cf, bounded, raw = (
        list(dpmjax.detect_many(person, images, method=method, error_probability=p, threshold=-0.5))
        for method, p in [("cf", None), ("cf-bounds", None), ("cf-bounds", np.inf)]
    )
    scores = [np.concatenate([each.scores for each in found]) for found in (bounded, cf)]
    assert min(np.isin(*scores).mean(), np.isin(*scores[::-1]).mean()) >= 0.85
    work = [sum(each.work for each in found) for found in (raw, bounded, cf)]
    assert sum(map(len, cf)) >= 8 and work[0] < work[1] < work[2] / 2 and bounded[0].lookups


def test_cf_exact_gives_the_same_when_the_pieces_are_too_large_to_hold(person, camera, monkeypatch):
    expected = dpmjax.detect(person, camera, method="cf-exact", threshold=-2)
    monkeypatch.setattr(scan, "_HELD_BYTES", 0)
    assert_same(dpmjax.detect(person, camera, method="cf-exact", threshold=-2), expected)


def test_detect_many_keeps_order_across_sizes(person, camera):
    images = [camera[: 200 + 25 * step, 13 * step :] for step in range(12)]
    results = dpmjax.detect_many(person, iter(images), method="cf", threshold=-2)
    for found, image in zip(results, images, strict=True):
        assert_same(found, dpmjax.detect(person, image, method="cf", threshold=-2))


def test_detect_many_copes_with_a_reader_that_reuses_its_array(person, camera):
    def frames():
        frame = np.empty_like(camera)
        for shift in range(4):
            frame[:] = np.roll(camera, 37 * shift, axis=1)
            yield frame

    options = {"method": "cf", "threshold": -2}
    results = list(dpmjax.detect_many(person, frames(), **options))
    for found, frame in zip(results, frames(), strict=True):
        assert_same(found, dpmjax.detect(person, frame, **options))


def test_a_mirrored_model_finds_the_same_in_a_mirrored_image():
    model = Hierarchy(
        (random_component(Geometry((2, 3), depth=2)),), mirror=True, levels_per_octave=1
    )
    # No two neighbours in a row are equal, so no gradient lies exactly between two bins.
    image = noise(64, 96) // 4 * 4 + (np.arange(96) // 2 % 2).astype(np.uint8)[:, None]
    options = {"method": "exact", "max_size": 16, "top_k": 1}
    found, twin = (dpmjax.detect(model, each, **options) for each in (image, image[:, ::-1]))
    assert twin.scores == pytest.approx(found.scores, abs=1e-4)
    np.testing.assert_allclose(96 - twin.boxes[0, [2, 0]], found.boxes[0, [0, 2]], atol=1e-3)


def test_cf_exact_rescores_k_hypotheses_of_the_whole_image(person, camera):
    cf, few, more = (
        dpmjax.detect(person, camera, method=method, top_k=k, threshold=-9)
        for method, k in [("cf", None), ("cf-exact", 3), ("cf-exact", 30)]
    )
    each = 8 * 3 * (1 + 4 * 3**2 + 16 * 7**2)
    assert (few.work - cf.work, more.work - cf.work) == (3 * each, 30 * each)
    assert cf.scores[0] - 1e-4 <= few.scores[0] <= more.scores[0]
    assert len(few) <= 3


def compilations(caplog, action):
    with caplog.at_level(logging.WARNING), jax.log_compiles():
        # Worker threads do not see the context manager.
        jax.config.update("jax_log_compiles", True)
        try:
            action()
        finally:
            jax.config.update("jax_log_compiles", False)
    return sum(record.getMessage().startswith("Compiling ") for record in caplog.records)


def test_new_weights_thresholds_and_sizes_compile_nothing(person, camera, caplog):
    dpmjax.detect(person, camera, method="cf")
    other = dataclasses.replace(jax.tree.map(lambda w: 0.9 * w, person), label="other")
    assert (
        compilations(
            caplog, lambda: dpmjax.detect(other, camera[:333, 7:], method="cf-cascade", threshold=0)
        )
        == 0
    )


def test_inria_test_needs_few_compilations_and_reaches_the_papers_accuracy(shared, person, caplog):
    data = dpmjax.load_dataset(shared / "INRIAPerson", split="test")
    assert (len(data), data.count("person"), len({p.shape for p in data.photos})) == (235, 489, 78)
    jax.clear_caches()
    reports = []
    count = compilations(caplog, lambda: reports.append(dpmjax.evaluate(person, data, method="cf")))
    assert 3 <= count <= 10
    assert reports[0].ap >= 0.86


@given(st.integers(0, 10**6), st.sampled_from(["smaller", "own"]))
def test_suppression_matches_its_twin(seed, overlap):
    random = np.random.default_rng(seed)
    corners = random.integers(0, 60, (300, 2))
    boxes = np.hstack([corners, corners + random.integers(0, 25, (300, 2))]).astype(np.float32)
    scores = np.where(random.random(300) < 0.2, -np.inf, random.integers(0, 30, 300)).astype("f4")

    def pixels(box):
        x1, y1, x2, y2 = map(int, box)
        return {(x, y) for x in range(x1, x2) for y in range(y1, y2)}

    kept = {}
    for index in np.argsort(-scores, kind="stable"):
        own = pixels(boxes[index])
        clashes = (
            2 * len(own & other) > len(own)
            if overlap == "own"
            else 3 * len(own & other) > 2 * min(len(own), len(other))
            for other in kept.values()
        )
        if own and scores[index] > -np.inf and not any(clashes):
            kept[index] = own
    assert np.flatnonzero(suppress(boxes, scores, overlap=overlap)).tolist() == sorted(kept)


def test_grey_arrays_and_jax_arrays_are_read_as_rgb(person, camera):
    expected = dpmjax.detect(person, camera, method="cf", threshold=-2)
    for image in (camera[..., 0], jax.numpy.asarray(camera)):
        assert_same(dpmjax.detect(person, image, method="cf", threshold=-2), expected)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.zeros((99, 99, 3)), "uint8"),
        (np.zeros((3, 99, 99), np.uint8), "shape"),
        (np.zeros((99, 99, 4), np.uint8), "shape"),
        (np.zeros((0, 99, 3), np.uint8), "shape"),
        ("photo.jpg", "photo.jpg: No such file"),
        (np.broadcast_to(np.uint8(0), (11_000, 11_000, 3)), "120 megapixels"),
    ],
)
def test_an_array_that_is_not_an_image_is_refused(person, image, cause):
    with pytest.raises(InputError, match=cause):
        dpmjax.detect(person, image)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "fast"}, "one of exact, cf"),
        ({"threshold": float("nan")}, "threshold"),
        ({"top_k": 0}, "top_k"),
        ({"top_k": 2.5}, "top_k"),
        ({"levels_per_octave": 0}, "levels_per_octave"),
        ({"levels_per_octave": 5.0}, "levels_per_octave"),
        ({"min_size": 0}, "min_size"),
        ({"min_size": 1, "levels_per_octave": 1}, "give a larger min_size"),
        ({"min_size": 200, "max_size": 150}, "max_size"),
        ({"max_size": 60}, "at least min_size .120"),
    ],
)
def test_a_bad_option_is_refused(person, options, cause):
    with pytest.raises(InputError, match=cause):
        dpmjax.detect(person, noise(900, 900), **options)


def test_a_method_is_told_apart_by_its_attributes(face, astronaut):
    class Picky(dpmjax.Method):
        def __init__(self, least):
            self.least = least

        def search(self, component, pyramid, roots, query):
            descent = dpmjax.search.Descent.with_filters(component, pyramid, roots)
            found = descent.step(0, descent.all_tiles, descent.start())
            return found.replace(scores=jax.numpy.where(found.scores > self.least, 1.0, -np.inf))

    method, image = Picky(-9), astronaut[:256, 100:356]
    assert len(dpmjax.detect(face, image, method=method))
    method.least = 9
    assert not len(dpmjax.detect(face, image, method=method))
    assert len(dpmjax.detect(face, image, method=Picky(-9)))


def test_the_cascade_needs_calibration(person, camera):
    with pytest.raises(InputError, match="dpmjax calibrate"):
        dpmjax.detect(dataclasses.replace(person, cascade=None), camera, method="cf-cascade")
