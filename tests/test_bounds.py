import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpmjax
from dpmjax import scoring
from dpmjax.features.hog import HOG
from dpmjax.scoring.bounds import error_variance
from tests import twins

quantise, lookup_table, holder_bounds = map(
    jax.jit, (scoring.quantise, scoring.lookup_table, scoring.holder_bounds)
)


@given(st.integers(0, 10**6), st.sampled_from([1, 21, 256]))
def test_quantise_finds_the_nearest_codeword(seed, words):
    random = np.random.default_rng(seed)
    codebook, cells = random.random((words, 32), "f4"), random.random((5, 7, 32), "f4")
    cells[0, 0] = codebook[-1]
    codes, errors = quantise(codebook, cells)
    distances = np.sum((cells[:, :, None] - codebook) ** 2, axis=-1)
    np.testing.assert_allclose(errors, distances.min(axis=-1), rtol=1e-4)
    np.testing.assert_allclose(
        errors, np.take_along_axis(distances, np.array(codes)[..., None], -1)[..., 0], rtol=1e-5
    )
    assert codes[0, 0] == words - 1 and errors[0, 0] == 0


@given(st.integers(0, 10**6))
def test_bounds_follow_the_equations_and_holders_always_holds(seed):
    random = np.random.default_rng(seed)
    codebook, cells = random.random((9, 32), "f4"), random.random((6, 7, 32), "f4")
    filters = random.normal(size=(2, 3, 4, 32)).astype("f4")
    table, quantised = lookup_table(codebook, filters), quantise(codebook, cells)
    nearest = codebook[quantised.codes]
    lengths = np.linalg.norm(cells - nearest, axis=-1, keepdims=True)
    holder, chebyshev = (
        holder_bounds(table, quantised),
        scoring.chebyshev_bounds(table, quantised, 0.2),
    )
    for index, weights in enumerate(filters):
        norms = np.linalg.norm(weights, axis=-1, keepdims=True)
        estimate, score = twins.correlate(nearest, weights), twins.correlate(cells, weights)
        radii = (
            twins.correlate(lengths, norms),
            np.sqrt(twins.correlate(lengths**2, norms**2) / 32 / 0.2),
        )
        for bounds, radius in zip((holder, chebyshev), radii, strict=True):
            expected = [estimate - radius, estimate, estimate + radius]
            np.testing.assert_allclose(np.array(bounds)[..., index], expected, atol=1e-3)
        assert (holder.lower[..., index] <= score).all() and (
            score <= holder.upper[..., index]
        ).all()


def test_on_a_real_photo_each_bound_fails_no_more_than_it_may(shared, release5):
    cells = np.load(shared / "release5/reference/000084_features.npz")["features8"]
    filters = dpmjax.load_model(release5("person")).components[0].filters
    codebook = dpmjax.bundled_codebook()
    table, quantised = lookup_table(codebook, filters), quantise(codebook, cells)
    scores = np.stack([twins.correlate(cells, each) for each in filters], axis=-1)
    _, estimate, upper = holder_bounds(table, quantised)
    errors = abs(scores - estimate)
    assert (errors <= upper - estimate + 1e-6).all()
    variance = error_variance(table, quantised.errors)
    rates = {chance: np.mean(errors > np.sqrt(variance / chance)) for chance in (0.01, 0.05, 0.5)}
    assert all(rate <= chance for chance, rate in rates.items()) and rates[0.5] > 0.05


def test_padding_and_blank_cells_have_no_error():
    cells = np.stack([HOG.outside, np.zeros(32, "f4")])
    assert dpmjax.bundled_codebook().shape == (256, 32)
    assert not quantise(dpmjax.bundled_codebook(), cells).errors.any()


def test_a_quantised_pyramid_is_its_quantised_levels(camera):
    pyramid = dpmjax.hog_pyramid(camera[:130, :270], levels_per_octave=2)
    codes = np.asarray(jax.jit(scoring.quantise_pyramid)(dpmjax.bundled_codebook(), pyramid).codes)
    for entry in (0, len(pyramid.scales) - 1):
        level = pyramid.level(entry)
        addresses = jax.device_get(pyramid).storage.addresses(
            np.array(entry), np.zeros(2, int), level.shape[:2]
        )
        assert np.mean(codes[addresses] == quantise(dpmjax.bundled_codebook(), level).codes) > 0.999


def test_a_learned_codebook_fits_its_photos_better_as_it_grows(devkit):
    data = dpmjax.load_dataset(devkit).spread(3)
    cells = dpmjax.hog(data.photos[0].read())
    small, large = (dpmjax.learn_codebook(data, size) for size in (4, 32))
    assert quantise(large, cells).errors.mean() < 0.7 * quantise(small, cells).errors.mean()
    with pytest.raises(dpmjax.InputError, match="3 to 4096 codewords, not 0"):
        dpmjax.learn_codebook(data, 0)
