"""voc-release5's models, against what its own code gives."""

import dataclasses

import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

import dpmjax
from dpmjax import InputError, search
from dpmjax._runtime.compilation import compiled

PHOTOS = ["000034", "000061", "000084"]
exact = compiled(search.search_star_exact)


def half_open(boxes):
    return boxes - np.array([1, 1, 0, 0])


@pytest.mark.parametrize("photo", PHOTOS)
def test_the_saved_levels_give_the_saved_score_map(shared, release5, photo):
    saved, model = (
        np.load(shared / f"release5/reference/{photo}_car.npz"),
        dpmjax.load_model(release5("car")),
    )
    y, x = int(saved["pady"]), int(saved["padx"])
    levels = {k - 10: saved[f"level{k}"][y + 1 : -y - 1, x + 1 : -x - 1] for k in (13, 23)}
    pyramid = dpmjax.pyramid_from_levels(levels)
    sites = search.plan_sites(model.geometries, pyramid.levels)
    found = exact(search.pack_star(model), pyramid, sites, search.Query()).on_host(-np.inf)
    scores = np.full(saved["score23"].shape, -np.inf)
    roots = found.places[:, 0] + np.array([y, x])
    scores[tuple(roots.T)] = found.scores
    np.testing.assert_allclose(scores, saved["score23"], atol=1e-4)


@pytest.mark.parametrize("name", ["inriaperson", "person", "car", "bicycle", "horse"])
def test_the_photos_give_the_reference_detections(shared, release5, name):
    model, errors, same_parts = dpmjax.load_model(release5(name)), [], []
    for photo in PHOTOS:
        saved = np.load(shared / f"release5/reference/{photo}_{name}.npz")
        image = dpmjax.read_image(shared / f"release5/reference/{photo}.png")
        found, expected = (
            dpmjax.detect(model, image, threshold=-1, box_regression=False),
            saved["t10_nms_bs"],
        )
        nearest = abs(half_open(saved["t10_nms_ds"][:, None, :4]) - found.boxes).sum(axis=-1)
        assert len(found) == len(expected)
        if not len(found):
            continue
        found = found[nearest.argmin(axis=1)]
        assert nearest.min(axis=1).max() < 0.01
        np.testing.assert_array_equal(found.components + 1, expected[:, -2])
        errors += abs(found.scores - expected[:, -1]).tolist()
        parts = half_open(expected[:, 4:-2].reshape(-1, 8, 4))
        same_parts += (abs(found.parts - parts) < 0.01).all(axis=-1).ravel().tolist()

        regressed, expected = dpmjax.detect(model, image, threshold=-1), saved["t10_bboxpred_nms"]
        gaps = abs(half_open(expected[:, None, :4]) - regressed.boxes).max(axis=-1).min(axis=1)
        assert len(regressed) == len(expected) and gaps.max() < 1 and np.median(gaps) < 0.01
    assert max(errors) < 0.1 and np.median(errors) < 0.03 and np.mean(same_parts) > 0.95


def test_all_twenty_classes_load_and_run_together(shared):
    files = sorted((shared / "release5/models/VOC2007").glob("*.mat"))
    models = [dpmjax.load_model(file) for file in files if "grammar" not in file.name]
    image = dpmjax.read_image(shared / "release5/reference/000084.png")[::2, ::2]
    found = dpmjax.detect(models, image, threshold=-2.5, top_k=1)
    assert len(models) == len(set(found.labels)) == 20
    for model in models:
        for left, right in zip(model.components[::2], model.components[1::2], strict=True):
            assert left.mirrored().geometry == right.geometry
            np.testing.assert_array_equal(left.mirrored().slopes, right.slopes)


def test_the_inria_model_is_a_person_with_an_extra_octave(release5):
    model = dpmjax.load_model(release5("inriaperson"))
    assert (model.label, model.native_heights, model.threshold) == ("person", [60, 60], -0.5)


def test_the_grammar_model_is_refused(release5):
    with pytest.raises(InputError, match=r"person_grammar_final\.mat: this is a grammar model"):
        dpmjax.load_model(release5("person_grammar"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"other": 1}, "no variable named `model`"),
        ({"model": 1}, "not a voc-release5 model"),
        ({"model": {"type": "M"}}, "voc-release4 or earlier"),
        (b"", "not a MATLAB file"),
        (b"# Created by Octave\n" * 20, "not a MATLAB file"),
        (b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM", "save it again with -v7"),
    ],
)
def test_other_mat_files_are_refused(tmp_path, content, cause):
    path = tmp_path / "other.MAT"
    path.write_bytes(content) if isinstance(content, bytes) else scipy.io.savemat(path, content)
    with pytest.raises(InputError, match=f"other.MAT: .*{cause}"):
        dpmjax.load_model(path)


@given(share=st.floats(0.01, 0.99), cut=st.booleans())
def test_a_damaged_mat_file_is_refused(release5, tmp_path_factory, share, cut):
    content = bytearray(release5("inriaperson").read_bytes())
    position = int(share * len(content))
    content[position:] = b"" if cut else bytes([content[position] ^ 1]) + content[position + 1 :]
    (path := tmp_path_factory.mktemp("mat") / "m.mat").write_bytes(content)
    with pytest.raises(InputError, match=r"m\.mat: "):
        dpmjax.load_model(path)


def test_a_model_saved_again_without_regression_keeps_its_boxes(release5, tmp_path):
    saved = scipy.io.loadmat(release5("inriaperson"))["model"]
    saved["bboxpred"][0, 0] = np.zeros((0, 0))
    scipy.io.savemat(tmp_path / "plain.mat", {"model": saved})
    model, original = (
        dpmjax.load_model(each) for each in (tmp_path / "plain.mat", release5("inriaperson"))
    )
    assert model.regression is None and original.regression.shape == (2, 4, 19)
    assert dataclasses.replace(original, regression=None).geometries == model.geometries
