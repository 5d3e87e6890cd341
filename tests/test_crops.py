"""A large photo is searched in crops, which must give what the whole photo does."""

import dataclasses

import numpy as np
import pytest

import dpmjax
from dpmjax.detection import pieces
from dpmjax.detection.searcher import searcher_for
from dpmjax.detection.settings import settings_for


@pytest.fixture
def cut_small(monkeypatch):
    """Returns a function after whose call even a small photo is cut."""

    def cut(pixels):
        monkeypatch.setattr(pieces, "WHOLE_PIXELS", pixels)
        monkeypatch.setattr(pieces, "CROP_PIXELS", pixels)
        pieces.lay_out.cache_clear()
        pieces.is_cropped.cache_clear()

    yield cut
    pieces.lay_out.cache_clear()
    pieces.is_cropped.cache_clear()


def pieces_of(model, shape, **options):
    return searcher_for(model, settings_for(model, options)).lay_out(shape)


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("person", {"method": "exact"}, (611, 1003)),
        ("person", {"method": "cascade-pca", "min_size": 30}, (301, 333)),
        ("face", {"method": "cf-exact", "top_k": 30}, (707, 771)),
    ],
)
def test_crops_give_the_detections_of_the_whole_photo(cut_small, name, options, shape):
    photos = [dpmjax.sample_image(each) for each in ("camera", "astronaut")]
    image = np.block([[[photos[0]], [photos[1]]], [[photos[1][:, ::-1]], [photos[0][:, ::-1]]]])
    model, image = dpmjax.load_model(name), image[: shape[0], : shape[1]]
    options |= {"threshold": -1.6, "levels_per_octave": 2}
    expected, whole = dpmjax.detect(model, image, **options), pieces_of(model, shape, **options)
    cut_small(200_000)
    found, cut = dpmjax.detect(model, image, **options), pieces_of(model, shape, **options)
    assert len(cut) >= len(whole) + 6 and any(e.mosaic for e in cut) == (shape[0] > 400)
    assert len(found) == len(expected) > 8
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)
    np.testing.assert_allclose(found.parts, expected.parts, atol=0.01)


@pytest.mark.parametrize("shape", [(9000, 12_000), (3000, 30_000)])
@pytest.mark.parametrize("name", ["car", "person-cf"])
def test_every_piece_of_the_largest_photos_is_small_however_they_are_enlarged(name, shape):
    planned = pieces_of(dpmjax.load_model(name), shape, levels_per_octave=2, min_size=24)
    assert max(each.bucket for each in planned) <= 4 * pieces.CROP_PIXELS


def test_models_of_different_depths_have_each_root_in_one_piece(cut_small):
    detector = dpmjax.Detector(["person", "person-cf"], method="exact", levels_per_octave=2)
    [(sampling, group)] = detector._groups

    def roots():
        planned = pieces.lay_out((900, 1300), tuple(each.target for each in group), sampling)
        stars, hierarchies = ([each.roots[n][0].opened() for each in planned] for n in (0, 1))
        every = [each.roots for each in stars], hierarchies
        return [sum(np.prod(tiles.extent, axis=1).sum() for tiles in each) for each in every]

    whole = roots()
    cut_small(200_000)
    assert roots() == whole


def test_a_model_of_unbounded_reach_is_not_cut_and_so_has_a_limit_once_enlarged():
    model = dataclasses.replace(dpmjax.load_model("car"), reach=None)
    with pytest.raises(dpmjax.InputError, match="once enlarged"):
        pieces_of(model, (6000, 8000))
