"""`detect_fixed`, `score_maps` and the dense kernels, each against `detect` on a CPU."""

import dataclasses
import functools
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dpmjax
from dpmjax import InputError, Model
from dpmjax.detection import batches
from dpmjax.detection.searcher import searcher_for
from dpmjax.detection.settings import settings_for
from dpmjax.io.model_file import bundled_models
from dpmjax.search import METHODS
from tests import twins
from tests.synthetic import noise, random_component, random_star

ROOT = Path(__file__).parents[1]
EVERY_METHOD = [(family, name) for family, known in METHODS.items() for name in known]
# Low enough for boxes to be suppressed and to vote, and high enough for the cascades to prune.
OPTIONS = {"threshold": -1.2, "levels_per_octave": 2}


@functools.cache
def model_of(family):
    """Has a cascade, box regression and voting."""
    model = dpmjax.load_model("person" if family == "star" else "face")
    views, filters = len(model.views), model.geometries[0].filter_count
    regression = np.random.default_rng(0).normal(0, 0.02, (views, 4, 2 * filters + 1))
    bias, rise = ("biases", 1.8) if family == "star" else ("bias", 0.5)
    raised = [dataclasses.replace(c, **{bias: getattr(c, bias) + rise}) for c in model.components]
    return dataclasses.replace(
        model, components=raised, regression=regression.astype("f4"), voting=0.5, min_size=None
    )


@functools.cache
def photos_of(family):
    whole = dpmjax.sample_image("camera" if family == "star" else "astronaut")[::2, ::2]
    return np.stack([whole[3 * n : 3 * n + 208, 9 * n : 9 * n + 176] for n in range(4)])


def assert_same(found, expected):
    assert len(found) == len(expected) and not found.overflowed
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-3)
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.05)
    np.testing.assert_allclose(found.parts, expected.parts, atol=0.05)
    np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=1e-3)
    np.testing.assert_array_equal(found.labels, expected.labels)
    np.testing.assert_array_equal(found.components, expected.components)


# These programs are large and run once, on small photos.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@functools.cache
def detected(family, method):
    options = OPTIONS | {"method": method}
    return [dpmjax.detect(model_of(family), image, **options) for image in photos_of(family)]


def check_batch(family, method, transform, expected):
    """Holds `transform(vmap(detect_fixed))` equal to `detect`."""
    model, options = model_of(family), OPTIONS | {"method": method}
    run = transform(jax.vmap(lambda image: dpmjax.detect_fixed(model, image, **options)))
    found = jax.device_get(run(photos_of(family)))
    assert sum(map(len, expected)) >= 4 and found.boxes.shape == (4, 100, 4)
    for number, alone in enumerate(expected):
        assert_same(found.of_photo(number).trimmed(), alone)
        assert np.isneginf(found.scores[number, len(alone) :]).all()


def check_four_devices():
    """Runs in a process that has them, and reads what `detect` finds from standard input."""
    mesh, spec = jax.make_mesh((4,), ("photos",)), jax.P("photos")
    expected = pickle.load(sys.stdin.buffer)

    def sharded(function):
        program = quick_jit(jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec))
        return lambda photos: program(jax.device_put(photos, jax.NamedSharding(mesh, spec)))

    for (family, method), found in expected.items():
        check_batch(family, method, sharded, found)
    with dpmjax.use_kernels("dense"):
        batch = dpmjax.detect_many(model_of("star"), photos_of("star")[:3], **OPTIONS)
        for found, alone in zip(batch, expected["star", "exact"][:3], strict=True):
            assert_same(found, alone)


def test_under_shard_map_on_four_devices_every_method_gives_what_detect_does():
    subprocess.run(
        [sys.executable, "-c", "import tests.test_pure as t; t.check_four_devices()"],
        input=pickle.dumps({each: detected(*each) for each in EVERY_METHOD}),
        cwd=ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"},
        check=True,
        timeout=1500,
    )


@pytest.mark.parametrize(("family", "method"), EVERY_METHOD)
def test_the_dense_kernels_under_jit_and_vmap_give_what_detect_does(family, method):
    expected = detected(family, method)
    with dpmjax.use_kernels("dense"):
        check_batch(family, method, quick_jit, expected)


def test_a_new_threshold_and_new_weights_trace_nothing():
    model, image = model_of("star"), photos_of("star")[0]

    @quick_jit
    @chex.assert_max_traces(n=1)
    def run(model, threshold):
        return dpmjax.detect_fixed(
            model, image, threshold=threshold, method="cascade-pca", levels_per_octave=2
        )

    counts = set()
    for scale, threshold in [(1, -1.2), (1, -0.1), (0.9, -1.0)]:
        scaled = jax.tree.map(lambda weights, scale=scale: np.float32(scale) * weights, model)
        options = OPTIONS | {"threshold": threshold, "method": "cascade-pca"}
        assert_same(
            found := run(scaled, threshold).trimmed(), dpmjax.detect(scaled, image, **options)
        )
        counts.add(len(found))
    assert len(counts) > 1


def test_capacities_that_are_too_small_are_reported():
    model, image = model_of("star"), photos_of("star")[0]
    expected = dpmjax.detect(model, image, **OPTIONS)
    few = dpmjax.detect_fixed(model, image, max_detections=2, **OPTIONS)
    assert few.count == len(expected) > 2 and not few.overflowed
    assert_same(few.trimmed(), expected[:2])
    short = dpmjax.detect_fixed(model, image, max_detections=2, max_candidates=3, **OPTIONS)
    assert short.overflowed and short.scores[0] == pytest.approx(expected.scores[0], abs=1e-3)
    with pytest.raises(InputError, match="whole numbers from 1"):
        dpmjax.detect_fixed(model, image, max_candidates=0)
    with pytest.raises(InputError, match="only threshold may be traced"):
        jax.jit(lambda k: dpmjax.detect_fixed(model, image, top_k=k))(3)


def test_a_model_of_many_classes_gives_each_its_own_detections():
    small = Model([random_component(dpmjax.Geometry((3, 3), depth=2))], label="odd", threshold=3.0)
    model = Model.joined([dataclasses.replace(model_of("star"), threshold=-1.2), small])
    image, options = photos_of("star")[0], {"levels_per_octave": 2, "top_k": 3}
    found = dpmjax.detect_fixed(model, image, **options).trimmed()
    assert_same(found, dpmjax.detect(model, image, **options))
    for number, single in enumerate(model.split()):
        alone = dpmjax.detect(single, image, **options)
        assert len(alone) and model.labels[number] == alone.labels[0]
        np.testing.assert_allclose(found.boxes[found.classes == number], alone.boxes, atol=0.05)


@pytest.mark.parametrize(("family", "method"), [("star", "exact"), ("hierarchy", "cf-exact")])
def test_photos_of_different_sizes_share_a_batch_and_lose_nothing(family, method, monkeypatch):
    model, options = model_of(family), OPTIONS | {"method": method, "threshold": -2}
    images = [each[: 208 - 9 * n, 5 * n :] for n, each in enumerate(photos_of(family)[:3])]
    expected = [dpmjax.detect(model, image, **options) for image in images]
    sizes, find = [], batches._find
    monkeypatch.setattr(batches, "_find", lambda *a: sizes.append(len(a[1])) or find(*a))
    monkeypatch.setattr(batches, "BATCH_SIZES", (1, 4))
    # So little room that the batch must run again.
    monkeypatch.setattr(batches, "_FIRST_ROOM", 8)
    monkeypatch.setattr(batches, "_MORE_ROOM", 128)
    with dpmjax.use_kernels("dense"):
        found = list(dpmjax.detect_many(model, images, **options))
    assert sizes == [3] and max(map(len, expected)) > 1
    for each, alone in zip(found, expected, strict=True):
        assert_same(each, alone)


@pytest.mark.parametrize(("name", "method"), [("person", "exact"), ("person-cf", "cf")])
def test_an_accelerator_gets_products_and_few_loops_and_little_but_pixels(name, method):
    model, images = dpmjax.load_model(name), np.zeros((8, 480, 640, 3), np.uint8)
    run = jax.jit(jax.vmap(lambda image: dpmjax.detect_fixed(model, image, method=method)))
    for platform in ("cuda", "tpu"):
        text = jax.export.export(run, platforms=[platform])(images).mlir_module()
        assert re.search(r"stablehlo\.(convolution|dot_general)", text) and "callback" not in text
        assert 1 <= text.count("stablehlo.while") <= 10
    searcher = searcher_for(model, settings_for(model, {"method": method}))
    for shape in [(480, 640), (375, 500), (500, 333), (1080, 1440)]:
        room = batches.padded(shape, (searcher.target,), searcher.sampling)
        sent = batches.upload([(image := noise(*shape), room)] * 8)
        assert sum(each.nbytes for each in jax.tree.leaves(sent)) <= 2 * 8 * image.nbytes


def small_pyramid(levels=None):
    random = np.random.default_rng(0)
    levels = levels or {k: random.random((7 << -k, 9 << -k, 32), "f4") for k in (-1, 0)}
    return levels, dpmjax.pyramid_from_levels(levels, levels_per_octave=1)


def total(maps):
    return sum(each.scores.sum() for view in maps for each in view.values())


@pytest.mark.parametrize("reach", [4, None])
def test_a_stars_score_maps_match_brute_force(reach):
    model, (_, pyramid) = random_star(1, reach=reach), small_pyramid()
    maps, expected = (
        jax.device_get(dpmjax.score_maps(model, pyramid)),
        twins.star_scores(model, pyramid, 1),
    )
    assert sum(np.isfinite(view[0].scores).sum() for view in maps) == len(expected)
    fine = pyramid.level(0, (20, 20))
    for (component, *root), (score, places) in list(expected.items())[::7]:
        own = maps[component][0]
        at = tuple(np.subtract(root, own.origin))
        assert own.scores[at] == pytest.approx(score, abs=1e-4)
        y, x = places[0] + 20
        response = np.vdot(fine[y : y + 6, x : x + 6], model.components[component].filters[0])
        assert own.parts[1][at] == pytest.approx(response, abs=1e-4)


def test_a_hierarchys_score_maps_match_brute_force():
    component = random_component(dpmjax.Geometry((2, 3), depth=2, overhang=(1, 1)))
    _, pyramid = small_pyramid()
    [view] = jax.device_get(dpmjax.score_maps(Model([component]), pyramid))
    twin = twins.BruteForce(component, [pyramid.level(e, (24, 24)) for e in (1, 0)], 24)
    assert view[0].parts.shape == (5, 10, 11) and view[0].origin == (-1, -1)
    for y, x in [(0, 0), (3, 7), (9, 10)]:
        assert view[0].scores[y, x] == pytest.approx(twin.exact((y - 1, x - 1)), abs=1e-4)
        assert view[0].parts[0, y, x] == pytest.approx(
            twin.response(0, 0, (y - 1, x - 1)), abs=1e-4
        )


@pytest.mark.parametrize("family", ["hierarchy", "star"])
def test_score_maps_have_gradients_in_weights_and_cells_and_map_over_models(family):
    shallow = Model([random_component(dpmjax.Geometry((2, 3), depth=2))])
    model, (levels, _) = random_star(2) if family == "star" else shallow, small_pyramid()

    def best(model, levels):
        return dpmjax.score_maps(model, small_pyramid(levels)[1])[0][0].scores.max()

    score, (by_weights, by_cells) = jax.jit(jax.value_and_grad(best, (0, 1)))(model, levels)
    # The score is linear in the weights, and the filters' share of it is linear in the cells.
    products = jax.tree.leaves(jax.tree.map(np.vdot, by_weights, model))
    assert sum(products) == pytest.approx(float(score), abs=1e-3)
    pairs = zip(jax.tree.leaves(by_weights), jax.tree.leaves(model), strict=True)
    inside = sum(np.vdot(a[..., :31], b[..., :31]) for a, b in pairs if a.ndim > 2)
    by_maps = sum(np.vdot(by_cells[k][..., :31], levels[k][..., :31]) for k in levels)
    assert abs(inside) > 0.1 and by_maps == pytest.approx(inside, abs=1e-3)

    stack = jax.tree.map(lambda weights: np.stack([weights, 2 * weights]), model)
    both = jax.jit(jax.vmap(best, (0, None)))(stack, levels)
    np.testing.assert_allclose(both, [score, 2 * score], atol=1e-3)


def test_score_maps_hold_detects_best_score_and_a_step_along_the_pixels_gradient_raises_it():
    model, image = model_of("star"), photos_of("star")[0].astype("f4")

    def best(image):
        maps = dpmjax.score_maps(model, image, levels_per_octave=2)
        return jnp.stack([each.scores.max() for view in maps for each in view.values()]).max()

    step = quick_jit(jax.value_and_grad(best))
    score, gradient = step(image)
    expected = dpmjax.detect(model, image.astype(np.uint8), **OPTIONS)
    assert score == pytest.approx(expected.scores[0], abs=1e-3)
    assert step(image + gradient / abs(gradient).max())[0] > score + 0.01


@pytest.mark.parametrize("name", bundled_models())
def test_grad_takes_every_bundled_model(name):
    model = dpmjax.load_model(name)
    assert {each.dtype for each in jax.tree.leaves(model)} == {np.dtype("f4")}
    levels = {-k: np.ones((9 << k, 9 << k, model.channels), "f4") for k in range(3)}
    pyramid = dpmjax.pyramid_from_levels(levels, levels_per_octave=1)
    gradient = jax.eval_shape(jax.grad(lambda m: total(dpmjax.score_maps(m, pyramid))), model)
    chex.assert_trees_all_equal_shapes(gradient, model)


def test_all_the_tuning_is_in_the_kernels_and_the_runtime():
    tuned = {
        path.relative_to(ROOT / "dpmjax").parts[0]
        for path in (ROOT / "dpmjax").rglob("*.py")
        if re.search(r"optimization_barrier|\bsettled\(", path.read_text())
    }
    assert tuned == {"_kernels", "_runtime"} and len(dpmjax.__all__) <= 45
