"""Detection and gradients on a caller's own pyramid, with any number of channels."""

import dataclasses

import jax
import numpy as np
import pytest

import dpmjax
from dpmjax import Geometry, Hierarchy, InputError
from tests.synthetic import random_component, random_star
from tests.test_detection import assert_same

CHANNELS = 5


def levels_of(seed=0, scale=1.0):
    """Features of both signs, far outside the range of HOG."""
    random = np.random.default_rng(seed)
    return {
        k: random.normal(0, scale, (12 << -k, 16 << -k, CHANNELS)).astype("f4") for k in (-1, 0)
    }


def own(family, **fields):
    if family == "star":
        model = random_star(**fields)
    else:
        model = Hierarchy((random_component(Geometry((2, 3), depth=2)),), **fields)
    narrow = jax.tree.map(lambda a: a[..., :CHANNELS] if a.ndim > 2 else a, model.components)
    return dpmjax.Model(narrow, classes=model.classes)


def pyramid_of(levels):
    return dpmjax.pyramid_from_levels(levels, levels_per_octave=1)


@pytest.mark.parametrize("family", ["hierarchy", "star"])
def test_a_planted_object_is_found_where_it_is_with_its_own_score(family):
    model, levels = own(family), levels_of()
    component = model.components[0]
    root = np.array([2, 3])
    if family == "star":
        filters, moves = [component.root, *component.filters], np.array(component.geometry.anchors)
    else:
        filters, moves = component.filters, component.geometry.anchors[1:]
    places = np.array([root, *(2 * root + moves)], np.int32)
    for index, (weights, (y, x)) in enumerate(zip(filters, places - 1, strict=True)):
        rows, columns, _ = weights.shape
        levels[-1 if index else 0][y : y + rows, x : x + columns] += 100 * weights
    pyramid = pyramid_of(levels)
    expected = dpmjax.placement_score(component, pyramid, np.int32(1), places)
    for method in ("exact", "dtbb") if family == "star" else ("exact", "cf", "cf-exact"):
        found = dpmjax.detect_in_pyramid(model, pyramid, method=method, top_k=1)
        np.testing.assert_array_equal(found.parts[0, :, 1::-1], 4 * places[1:])
        assert found.scores[0] == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("family", ["hierarchy", "star"])
def test_gradients_in_the_weights_and_the_features_match_differences(family):
    component, levels = own(family).components[0], levels_of()
    count = len(component.filters) + (family == "star")
    places = np.random.default_rng(0).integers(-1, 9, (count, 2), np.int32)

    @jax.jit
    def score(component, levels):
        return dpmjax.placement_score(component, pyramid_of(levels), np.int32(1), places)

    gradients = jax.grad(score, (0, 1))(component, levels)
    random = np.random.default_rng(1)
    for index, gradient in enumerate(gradients):
        arguments = [component, levels]
        step = jax.tree.map(lambda a: random.normal(0, 1, a.shape).astype("f4"), gradient)
        arguments[index] = jax.tree.map(np.add, arguments[index], step)
        # The score is linear in each, so even a large step is exact.
        change = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, step)))
        assert abs(change) > 0.1
        assert score(*arguments) - score(component, levels) == pytest.approx(change, abs=2e-3)


def test_an_unbounded_star_reaches_as_far_as_strong_features_pay_for():
    model = own("star", reach=None, spring=1.0)
    pyramid = pyramid_of(levels_of(scale=3000))
    far = dpmjax.detect_in_pyramid(model, pyramid, top_k=1)
    wide = dpmjax.detect_in_pyramid(dataclasses.replace(model, reach=64), pyramid, top_k=1)
    component = model.components[far.components[0]]
    assert far.scores[0] == wide.scores[0]
    # Each part is at its best place in the whole level, or nearly so.
    windows = np.lib.stride_tricks.sliding_window_view(levels_of(scale=3000)[-1], (6, 6), (0, 1))
    best = np.einsum("yxcij,pijc->pyx", windows, component.filters).max(axis=(1, 2))
    assert (np.diff(far.partial_scores[0]) > 0.8 * best).all()


def test_hog_given_as_a_pyramid_gives_what_the_image_does(camera):
    model = dpmjax.load_model("person")
    image = camera[:160, 100:324]
    options = {"method": "exact", "threshold": -3}
    model = dataclasses.replace(model, components=model.components[:2], levels_per_octave=1)
    options["min_size"] = model.native_heights[0]
    expected = dpmjax.detect(model, image, **options)
    pyramid = dpmjax.hog_pyramid(image, levels_per_octave=1)
    assert len(expected)
    assert_same(dpmjax.detect_in_pyramid(model, pyramid, image.shape, **options), expected)


@pytest.mark.parametrize("family", ["hierarchy", "star"])
def test_such_a_model_is_saved_whole(family, tmp_path):
    dpmjax.save_model(own(family), tmp_path / "own")
    jax.tree.map(np.testing.assert_array_equal, dpmjax.load_model(tmp_path / "own"), own(family))


def test_what_cannot_work_is_explained(camera, person):
    model, pyramid = own("hierarchy"), pyramid_of(levels_of())
    broken = dataclasses.replace(pyramid, cells=pyramid.cells * np.nan)
    for arguments, options, cause in [
        ((person, pyramid), {}, "takes 32 channels, but the pyramid has 5"),
        ((own("hierarchy", mirror=True), pyramid), {}, "mirror_order"),
        ((model, pyramid), {"method": "cf-bounds"}, "a codebook of 5 channels"),
        ((model, pyramid), {"levels_per_octave": 2}, "the pyramid's own"),
        ((model, broken), {}, "must be finite"),
        ((model, pyramid_of({0: levels_of()[0]})), {}, "2 levels an octave apart"),
    ]:
        with pytest.raises(InputError, match=cause):
            dpmjax.detect_in_pyramid(*arguments, **options)
    with pytest.raises(InputError, match="takes 5 channels of your own"):
        dpmjax.detect(model, camera)
