import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpmjax
from dpmjax._runtime.compilation import compiled
from dpmjax.features.hog import MIRRORED_CHANNELS, OUTSIDE_CELL
from dpmjax.features.plan import plan_pyramid, reference_levels
from dpmjax.features.pyramid import Buffers, buffer_shapes, build_pyramid, fill_buffers, pack_photo
from tests import twins
from tests.synthetic import noise

PHOTOS = ["000034", "000061", "000084"]
build = compiled(build_pyramid)


def levels_of(image, numbers, per_octave=10, **options):
    plan = plan_pyramid(image.shape[:2], numbers, per_octave, **options)
    pyramid = build(pack_photo(image, plan.bucket), plan)
    return [pyramid.level(entry)[1:-1, 1:-1] for entry in range(len(numbers))]


@pytest.mark.parametrize("name", PHOTOS)
@pytest.mark.parametrize("cell", [4, 8])
def test_hog_matches_the_reference(shared, name, cell):
    folder = shared / "release5/reference"
    expected = np.load(folder / f"{name}_features.npz")[f"features{cell}"]
    features = dpmjax.hog(dpmjax.read_image(folder / f"{name}.png"), cell_size=cell)
    np.testing.assert_allclose(features, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", PHOTOS)
@pytest.mark.parametrize("model", ["car", "inriaperson"])
def test_pyramid_matches_the_reference(shared, name, model):
    folder = shared / "release5/reference"
    reference = np.load(folder / f"{name}_{model}.npz")
    image = dpmjax.read_image(folder / f"{name}.png")
    pyramid = dpmjax.hog_pyramid(image, extra_octave=model == "inriaperson")
    padding = int(reference["pady"]), int(reference["padx"])

    np.testing.assert_allclose(pyramid.scales, reference["scales"], rtol=1e-6)
    levels = [pyramid.level(entry, padding) for entry in range(len(pyramid.scales))]
    assert [list(level.shape) for level in levels] == reference["shapes"].tolist()
    for level, total in zip(levels, reference["sums"], strict=True):
        assert abs(level.sum(dtype=float) - total) / level.size < 3e-3
    for entry in (int(key[5:]) for key in reference if key.startswith("level")):
        assert np.abs(levels[entry] - reference[f"level{entry}"]).mean() < 3e-3


@pytest.mark.parametrize(
    ("height", "width", "cell"), [(29, 36, 8), (18, 23, 4), (22, 18, 5), (9, 8, 2), (19, 40, 8)]
)
def test_hog_matches_its_twin(height, width, cell):
    # Few grey levels make many ties, between colours and between orientations.
    image = noise(height, width) // 100 * 100
    np.testing.assert_allclose(dpmjax.hog(image, cell), twins.hog(image, cell), rtol=0, atol=1e-5)


def test_hog_under_vmap_and_grad():
    images = np.stack([noise(32, 40, seed) for seed in range(2)])
    batched = jax.jit(jax.vmap(dpmjax.hog))(images)
    np.testing.assert_allclose(batched, [dpmjax.hog(image) for image in images], atol=1e-6)

    # Features all but ignore contrast, so the slope along the image itself must vanish.
    image = images[0].astype(np.float32)
    slope = jax.grad(lambda pixels: dpmjax.hog(pixels).sum())(image)
    assert abs(np.sum(slope * image)) < 1e-3 * np.abs(slope * image).sum()


def test_mirrored_image_gives_mirrored_features():
    image = np.random.default_rng(0).uniform(0, 255, (32, 40, 3))
    mirrored = dpmjax.hog(image)[:, ::-1, MIRRORED_CHANNELS]
    np.testing.assert_allclose(dpmjax.hog(image[:, ::-1]), mirrored, atol=1e-5)


@given(st.integers(20, 70), st.integers(20, 150), st.booleans(), st.integers(0, 9))
def test_levels_match_their_twins_at_any_size(short, long, tall, step):
    image = noise(*((long, short) if tall else (short, long)))
    shrunk = twins.resize(image, 2 ** (-step / 10))
    expected = [twins.hog(shrunk, 4), twins.hog(shrunk, 8), twins.hog(twins.resize(shrunk, 0.5), 8)]
    for level, twin in zip(levels_of(image, (step - 10, step, step + 10)), expected, strict=True):
        assert level.shape == twin.shape
        # Rounding may put a rare pixel in the next bin.
        assert np.sum(np.abs(level - twin) > 1e-4) <= 0.02 * twin.size


def test_finer_levels_come_from_an_enlarged_image():
    image = noise(30, 41)
    [level] = levels_of(image, (-17,))
    assert np.abs(level - twins.hog(twins.resize(image, 2**0.7), 4)).mean() < 1e-4


def test_a_flat_image_has_no_features_at_any_scale():
    for level in levels_of(np.full((97, 131, 3), 251, np.uint8), range(-12, 12)):
        assert level.max() < 1e-6


def test_a_level_does_not_depend_on_its_bucket_its_company_or_the_chunk_size():
    image = noise(150, 290)
    together = levels_of(image, range(-10, 15))
    for number in (-7, 0, 13):
        [alone] = levels_of(image, (number,), min_bucket=2**20, lanes=4)
        np.testing.assert_allclose(alone, together[number + 10], atol=1e-5)


def test_used_buffers_leave_no_trace():
    image = noise(75, 133)
    plan = plan_pyramid(image.shape[:2], (-7, 3, 13))
    dirty = Buffers(*(np.full(shape, 99, np.float32) for shape in buffer_shapes(plan.bucket)))
    cells = compiled(fill_buffers)(pack_photo(image, plan.bucket), plan, dirty).cells
    for entry, expected in enumerate(levels_of(image, (-7, 3, 13))):
        level = dpmjax.Pyramid(cells, plan.levels, 1).level(entry)
        np.testing.assert_array_equal(level[1:-1, 1:-1], expected)
        assert (level[0] == OUTSIDE_CELL).all()


def test_an_image_too_small_for_the_reference_has_an_empty_pyramid():
    assert not reference_levels((10, 300))
    assert len(dpmjax.hog_pyramid(noise(10, 300)).scales) == 0
