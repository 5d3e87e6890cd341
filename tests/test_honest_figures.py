"""Figures come from photos that the model has not seen, or say that they do not."""

import dataclasses
import json
import shutil

import filelock
import numpy as np
import pytest

import dpmjax
from dpmjax import Dataset, InputError, Labelled
from dpmjax.io.provenance import record_of, recorded
from dpmjax.learning import holdout
from dpmjax.learning.run import Run
from dpmjax.learning.workdir import train_in
from tests import synthetic
from tests.test_training import SMALL

QUICK = dataclasses.replace(SMALL, rounds=1)


@pytest.fixture(scope="module")
def three_splits(tmp_path_factory):
    counts = ("train", 24), ("val", 6), ("test", 4)
    return synthetic.write_devkit(tmp_path_factory.mktemp("VOC2098"), counts)


@pytest.fixture(scope="module")
def model(three_splits, tmp_path_factory):
    """The path of a model that was trained on the first split, and calibrated on the second."""
    folder = tmp_path_factory.mktemp("run")
    train_in(folder, dpmjax.load_dataset(three_splits), "flag", QUICK)
    return folder / "model.safetensors"


def finished(data, config=QUICK):
    run = Run(data, "flag", config, holdout.validation_for(data, "flag"), quiet=True)
    list(run.rounds())
    return run.finish()


def test_the_validation_split_gives_the_figure_where_there_is_a_test_split(model, three_splits):
    metrics = json.loads(model.with_name("metrics.json").read_text())
    assert metrics["measured_on"] == f"6 photos of the split val of {three_splits}"
    with pytest.warns(match="6 of the photos calibrated"):
        report = dpmjax.evaluate(model, dpmjax.load_dataset(three_splits, "val"))
    assert metrics["ap"] == pytest.approx(report.ap)


def test_without_a_test_split_training_cross_validates(data):
    outcome = finished(data)
    assert "24 photos of the split train" in outcome.measured_on
    assert "cross-validation" in outcome.measured_on and outcome.curve.ap > 0.7
    assert not any("warning" in line for line in outcome.summary)
    assert "pixels high" in outcome.summary[-1]


def test_a_validation_split_that_repeats_the_training_photos_is_not_used(three_splits, tmp_path):
    shutil.copytree(three_splits, tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / "ImageSets/Main/train.txt", tmp_path / "ImageSets/Main/val.txt")
    photos, [note] = holdout.validation_for(dpmjax.load_dataset(tmp_path), "flag")
    assert photos is None and "24 photos are in the training split too" in note


def test_boxes_at_random_places_are_said_to_teach_nothing(data):
    corners = np.random.default_rng(0).uniform(0, (190, 126), (len(data), 2))
    boxes = (Labelled((x, y, x + 50, y + 50)) for x, y in corners.tolist())
    photos = [dataclasses.replace(p, objects=(b,)) for p, b in zip(data.photos, boxes, strict=True)]
    with pytest.warns(match="learned nothing"):
        outcome = finished(data.with_photos(photos), dataclasses.replace(QUICK, c=0.05))
    assert outcome.curve.ap < 0.1 and "has learned nothing" in " ".join(outcome.summary)
    with pytest.warns(match="24 of the photos trained"):
        # On the photos that it has learned by heart, it looks far better.
        assert dpmjax.evaluate(outcome.model, Dataset(tuple(photos))).ap > 3 * outcome.curve.ap


def test_one_photo_gives_no_figure_and_no_probability(data):
    outcome = finished(Dataset(data.photos[:1]))
    assert outcome.curve is None and outcome.model.logistic is None
    assert "AP was not measured" in outcome.summary[0]


def test_evaluate_knows_the_training_photos_after_they_have_moved(model, three_splits, cli):
    shutil.copytree(three_splits, "moved")
    _, out, err = cli(
        "evaluate", "--data=moved", "--split=train", f"--model={model}", "--output=r.json"
    )
    assert "24 images (24 trained the model) of the split train of moved" in out
    assert "so the figures are too high" in err
    _, out, err = cli("evaluate", "--data=moved", f"--model={model}")
    assert "4 images of the split test of moved" in out and err == ""


def test_a_test_of_crops_is_said_to_have_no_background(model, unseen):
    crops = (dataclasses.replace(p, objects=(Labelled((0, 0, 240, 176)),)) for p in unseen.photos)
    with pytest.warns() as caught:
        dpmjax.evaluate(model, unseen.with_photos(crops))
    assert any("no background" in str(each.message) for each in caught)


def test_calibration_takes_no_probability_from_training_photos(model, three_splits, cli):
    command = "calibrate", f"--data={three_splits}", f"--model={model}", "--output=c.safetensors"
    assert "6 photos of the split val" in cli(*command)[2]
    err = cli(*command, "--split=train")[2]
    assert "24 of them trained the model" in err and "the probabilities and the method stay" in err
    before, after = map(dpmjax.load_model, (model, "c.safetensors"))
    np.testing.assert_array_equal(before.logistic, after.logistic)


def test_calibration_spares_a_lone_validation_split_if_training_has_new_photos(model, devkit, data):
    val, trained = dpmjax.load_dataset(devkit, "val"), dpmjax.load_model(model)
    for seen, split in [(0, "val"), (5, "train"), (20, "val")]:
        own = dataclasses.replace(trained, trained_on=record_of(data.photos[:seen]))
        assert holdout.calibration_split(own, val, "flag").split == split


def test_a_cascade_is_learned_from_a_folder_with_no_labels(model, three_splits):
    bare = dataclasses.replace(dpmjax.load_model(model), cascade=None, method="cf")
    calibrated = dpmjax.calibrate(bare, three_splits / "JPEGImages", quiet=True)
    assert calibrated.cascade and calibrated.calibrated_on == bare.calibrated_on


def test_a_work_folder_takes_one_run_and_notices_other_pixels(model, three_splits, tmp_path):
    shutil.copytree(three_splits, tmp_path, dirs_exist_ok=True)

    def again():
        return train_in(model.parent, dpmjax.load_dataset(tmp_path), "flag", QUICK)

    with (
        filelock.FileLock(model.with_name(".lock")),
        pytest.raises(InputError, match="another run"),
    ):
        again()
    assert len(recorded(dpmjax.load_dataset(tmp_path).photos, again().trained_on)) == 24
    content = bytearray((path := tmp_path / "JPEGImages/train003.jpg").read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="different pixels"):
        again()
