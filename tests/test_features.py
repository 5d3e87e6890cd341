import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpmjax
from dpmjax._kernels.resample import image_in, pack_photo
from dpmjax._runtime import recycling
from dpmjax._runtime.compilation import compiled
from dpmjax.features import FEATURES, Features
from dpmjax.features.hog import HOG
from dpmjax.features.plan import Crop, Scales, plan_pyramid
from dpmjax.features.pyramid import build_pyramid, resample_photo
from tests import twins
from tests.synthetic import noise

PHOTOS = ["000034", "000061", "000084"]
BUCKET = 640 * 512
COLOUR = FEATURES["hog-colour"]
build, resample = compiled(build_pyramid), compiled(resample_photo)


class Means(Features):
    """Each cell's mean colour, less that of the cells at the corners of its reach."""

    name, channels = "means", 3

    def __init__(self, reach, weights=None):
        self.reach, self.weights = reach, weights

    def cells(self, image, cell_size):
        rows, columns = (side // cell_size for side in image.shape[:2])
        means = image.reshape(rows, cell_size, columns, cell_size, 3).mean(axis=(1, 3)) / 255
        if self.reach is None:
            return means - means.mean(axis=(0, 1))
        far = jnp.roll(means, self.reach, (0, 1)) + jnp.roll(means, -self.reach, (0, 1))
        return (means - far / 3) * (self.weights["gain"] if self.weights else 1)


def planned(shape, numbers, features=HOG, crop=None, extra_octave=False):
    plan = plan_pyramid(shape[:2], numbers, Scales(10, extra_octave), features, crop)
    assert plan.smallest_bucket() == BUCKET
    return plan.in_bucket(BUCKET)


def packed(image, plan):
    (top, left), (bottom, right) = plan.window
    return pack_photo(image[top:bottom, left:right], BUCKET)


def stored(pyramid):
    return [pyramid.level(entry)[1:-1, 1:-1] for entry in range(len(pyramid.scales))]


def levels_of(image, numbers, features=HOG, **options):
    plan = planned(image.shape, numbers, features, **options)
    return stored(build(features, packed(image, plan), plan))


def image_of(image, plan, entry):
    """Returns the resampled image of one level."""
    pixels, own = np.asarray(resample(packed(image, plan), plan)), plan.level_images[entry]
    return image_in(pixels, plan.images.offset[own], plan.images.shape[own])


def assert_alike(level, expected):
    assert level.shape == expected.shape
    # Rounding may put a rare pixel in the next bin.
    assert np.sum(~(np.abs(level - expected) <= 1e-4)) <= 0.02 * expected.size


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


@pytest.mark.parametrize("features", [HOG, COLOUR], ids=["hog", "hog-colour"])
def test_mirrored_image_gives_mirrored_features(features):
    image = np.random.default_rng(0).uniform(0, 255, (32, 40, 3)).astype(np.float32)
    cells = jax.jit(features.cells, static_argnums=1)
    mirrored = features.mirrored(np.asarray(cells(image, 8)))
    np.testing.assert_allclose(cells(image[:, ::-1], 8), mirrored, atol=1e-5)


@given(st.integers(20, 70), st.integers(20, 150), st.booleans(), st.integers(0, 9))
def test_levels_match_their_twins_at_any_size(short, long, tall, step):
    image = noise(*((long, short) if tall else (short, long)))
    shrunk = twins.resize(image, 2 ** (-step / 10))
    expected = [twins.hog(shrunk, 4), twins.hog(shrunk, 8), twins.hog(twins.resize(shrunk, 0.5), 8)]
    for level, twin in zip(levels_of(image, (step - 10, step, step + 10)), expected, strict=True):
        assert_alike(level, twin)


def test_finer_levels_come_from_an_enlarged_image():
    image = noise(30, 41)
    [level] = levels_of(image, (-17,))
    assert np.abs(level - twins.hog(twins.resize(image, 2**0.7), 4)).mean() < 1e-4


def test_a_flat_image_has_no_features_at_any_scale():
    for level in levels_of(np.full((97, 131, 3), 251, np.uint8), range(-12, 12)):
        assert level.max() < 1e-6


def test_a_level_does_not_depend_on_its_bucket_or_its_company():
    image = noise(150, 290)
    together = plan_pyramid(image.shape[:2], range(-10, 15), Scales(), HOG)
    together = stored(build(HOG, pack_photo(image, 150 * 290), together))
    for number in (-7, 0, 13):
        [alone] = levels_of(image, (number,))
        np.testing.assert_allclose(alone, together[number + 10], atol=1e-5)


def test_used_buffers_are_filled_in_place_and_leave_no_trace(monkeypatch):
    image, given_out = noise(75, 133), []
    plan, expected = planned(image.shape, (-7, 3, 13)), levels_of(image, (-7, 3, 13))

    def dirty(like):
        buffer = jax.device_put(jnp.full(like.shape, np.nan, like.dtype), jax.devices()[0])
        given_out.append(buffer.unsafe_buffer_pointer())
        return buffer

    monkeypatch.setattr(recycling, "take", dirty)
    pyramid = build(HOG, packed(image, plan), plan)
    assert len(given_out) == 2 and pyramid.cells.unsafe_buffer_pointer() in given_out
    assert np.isfinite(pyramid.cells[: pyramid.used_cells]).all()
    for entry, level in enumerate(expected):
        np.testing.assert_array_equal(pyramid.level(entry)[1:-1, 1:-1], level)
        assert (pyramid.level(entry)[0] == HOG.outside).all()


@pytest.mark.parametrize("kernels", ["cpu", "dense"])
def test_an_image_too_small_for_the_reference_has_an_empty_pyramid(kernels):
    assert not Scales().reference_levels((10, 300))
    with dpmjax.use_kernels(kernels):
        assert len(dpmjax.hog_pyramid(noise(10, 300)).scales) == 0


def dense_pyramid(features, image):
    """Returns five levels, with every size of cell, enlarged and halved."""
    plan = plan_pyramid(image.shape[:2], range(-27, 20, 10), Scales(10, True), features)
    with dpmjax.use_kernels("dense"):
        return build_pyramid(features, pack_photo(image, math.prod(image.shape[:2])), plan)


def test_dense_kernels_equal_the_cpus_in_a_sharded_batch_without_a_loop():
    images = np.stack([noise(61, 83, seed) for seed in range(2)])
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], "photos"), jax.P("photos")
    each = jax.vmap(lambda image: dense_pyramid(COLOUR, image))
    program = jax.jit(jax.shard_map(each, mesh=mesh, in_specs=spec, out_specs=spec)).lower(images)
    assert "while" not in program.as_text()
    batch = jax.device_get(program.compile()(images))
    for number, image in enumerate(images):
        levels = stored(jax.tree.map(lambda leaf, number=number: leaf[number], batch))
        expected = levels_of(image, range(-27, 20, 10), COLOUR, extra_octave=True)
        for pair in zip(levels, expected, strict=True):
            assert_alike(*pair)


def test_dense_kernels_are_differentiable_in_the_pixels():
    image = noise(40, 50).astype(np.float32)
    image[:20, :25] = 7  # Where a gradient has no direction.
    plan = plan_pyramid((40, 50), (-5,), Scales(), HOG)

    def score(image):
        return build_pyramid(HOG, pack_photo(image, 40 * 50), plan).cells.sum()

    with dpmjax.use_kernels("dense"):
        slope = np.asarray(compiled(jax.grad(score))(image))
    assert np.isfinite(slope).all() and slope[20:, 25:].any(axis=-1).mean() > 0.9
    # HOG all but ignores contrast.
    assert abs(np.sum(slope * image)) < 1e-3 * np.abs(slope * image).sum()


@pytest.mark.parametrize("features", [HOG, Means(1)], ids=["hog", "means"])
@pytest.mark.parametrize(
    ("numbers", "crop"),
    [
        ((-7, 3, 13), Crop((2, 3), (12, 13))),
        ((-7, 3, 13), Crop((0, 6), (9, 16))),  # The level has 12x16 cells, and some pixels more.
        ((-28, -18, -8), Crop((20, 31), (41, 49))),
        ((10, 20), Crop((1, 1), (8, 10), halvings=1)),
    ],
)
def test_a_crop_has_the_cells_of_the_whole_level(features, numbers, crop):
    image = source = noise(243, 321)
    if crop.halvings:
        source = image_of(image, planned(image.shape, numbers), 0)
    plan = planned(image.shape, numbers, features, crop)
    assert np.diff(plan.window, axis=0).prod() < 0.9 * source[..., 0].size
    part = build(features, packed(source, plan), plan)
    coarsest = plan_pyramid(image.shape[:2], numbers[-1:], Scales(), features).levels.grid[0]
    before = (features.reach + 1) * (np.array(crop.low) > 0)
    after = (features.reach + 1) * (crop.high < coarsest)
    for entry, number in enumerate(numbers):
        if number < -20:  # Too large for the bucket.
            whole = features.cells(twins.resize(image, 2**1.8)[:844, :1116].astype("f4"), 4)
        else:
            whole = np.pad(levels_of(image, (number,), features)[0], [(1, 1), (1, 1), (0, 0)])
        low, high = before.clip(1), plan.levels.grid[entry] - after.clip(1)
        (y, x), (rows, columns) = plan.levels.origin[entry] + low, high - low
        level = part.level(entry)[low[0] : high[0], low[1] : high[1]]
        assert level.size
        if number < -20:
            assert_alike(level, whole[y : y + rows, x : x + columns])
        else:
            np.testing.assert_allclose(level, whole[y : y + rows, x : x + columns], atol=1e-5)


@pytest.mark.parametrize("shape", [(4000, 30_000), (10_953, 10_954)])
@pytest.mark.parametrize("number", [-47, 3, 23])
def test_a_crop_of_the_largest_photo_is_resampled_at_the_right_places(shape, number):
    halvings, step, cell = Scales().source(number)
    whole = np.array(Scales().image_shape(shape, halvings, step))
    low = whole // cell - 9
    plan = planned(shape, (number,), crop=Crop(tuple(low), tuple(low + 7)))
    (top, left), (bottom, right) = plan.window
    # Two colours are ramps, whose values say where a pixel came from.
    window = np.stack(np.mgrid[: bottom - top, : right - left, :1], axis=-1)[:, :, 0]
    pixels = np.asarray(resample(pack_photo(window.astype(np.float32), BUCKET), plan))
    own = plan.level_images[0]
    image = image_in(pixels, plan.images.offset[own], plan.images.shape[own])
    places = low * cell + np.stack(np.mgrid[: 7 * cell, : 7 * cell], axis=-1)
    expected = (places + 0.5) * shape / whole - 0.5 - (top, left)
    np.testing.assert_allclose(
        image[1:, 1:, :2], expected[1:, 1:], atol=0.5 if halvings > 0 else 0.1
    )


@pytest.mark.parametrize(
    ("features", "numbers", "halvings"), [(Means(None), (0,), 0), (HOG, (0, 1), 0), (HOG, (0,), 1)]
)
def test_a_crop_that_cannot_equal_the_whole_is_refused(features, numbers, halvings):
    with pytest.raises(dpmjax.InputError):
        plan_pyramid((99, 99), numbers, Scales(), features, Crop((0, 0), (5, 5), halvings))


@pytest.mark.parametrize(
    "features",
    [Means(0), Means(1), Means(3, {"gain": np.float32([1, 2, 3])}), Means(None)],
    ids=lambda features: f"reach {features.reach}",
)
def test_own_features_are_those_of_each_resampled_level(features):
    image, numbers, context = noise(83, 171), (-7, 3, 13), features.reach or 0
    plan = planned(image.shape, numbers, features)
    for entry, level in enumerate(levels_of(image, numbers, features)):
        resampled, cell = image_of(image, plan, entry), Scales().source(numbers[entry])[2]
        y, x = (
            np.arange(-context * cell, (cells + context) * cell).clip(0, side - 1)
            for cells, side in zip(plan.levels.grid[entry], resampled.shape, strict=False)
        )
        inner = slice(1 + context, -1 - context)
        expected = features.cells(resampled[y][:, x], cell)[inner, inner]
        np.testing.assert_allclose(level, expected, atol=1e-5)


def test_hog_colour_is_the_same_in_a_pyramid_as_on_its_own():
    image = noise(32, 40)
    [level] = levels_of(image, (0,), COLOUR, extra_octave=True)
    expected = jax.jit(COLOUR.cells, static_argnums=1)(image.astype(np.float32), 8)
    np.testing.assert_allclose(level, expected[1:-1, 1:-1], atol=1e-5)


@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ({"reach": 33}, "reach"),
        ({"name": "hog"}, "name"),
        ({"mirror_order": (0, 0, 1)}, "mirror_order"),
        ({"mirror_order": [0, 1, 2]}, "hashable"),
        ({"channels": 4}, "shape"),
    ],
)
def test_faulty_features_are_refused(attributes, complaint):
    vars(features := Means(1)).update(attributes)
    with pytest.raises(dpmjax.InputError, match=complaint):
        dpmjax.feature_pyramid(noise(48, 48), features)
