"""Training with no tuning on awkward data, and losing nothing when it is interrupted."""

import dataclasses
import itertools
import json
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

import dpmjax
from dpmjax import Dataset, InputError, Labelled, Photo, TrainConfig
from dpmjax.cli.main import main
from dpmjax.learning import negatives, task, trainer
from dpmjax.learning.checkpoint import load_checkpoint
from dpmjax.learning.run import Run
from dpmjax.learning.workdir import train_in
from tests.synthetic import scene
from tests.test_cli import SMALL as SMALL_FLAGS
from tests.test_training import SMALL

QUICK = TrainConfig(
    rounds=1, mining_steps=2, levels_per_octave=4, mining_batch=500, cache_size=1000
)
KILLED_IN_ROUND_2 = """
import os, signal, sys
from dpmjax.cli.main import main
from dpmjax.learning.trainer import Trainer
mine_and_solve = Trainer._mine_and_solve
def fatal(self):
    objective = mine_and_solve(self)
    if len(self.history) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return objective
Trainer._mine_and_solve = fatal
main(sys.argv[1:])
"""


def drawn(folder, size, object_size, count=26, scale=1):
    """Returns 20 photos to train on and 6 others, each with one object and no spare negatives."""
    photos = []
    for seed in range(count):
        corner = np.random.default_rng(seed).integers(0, np.subtract(size, object_size) + 1)
        box = np.array([*corner, *(corner + object_size)])
        image = scene(seed, [(box.tolist(), False)], size)
        image.resize([round(side * scale) for side in size], Image.Resampling.BOX).save(
            folder / f"{seed}.jpg"
        )
        photos.append(
            Photo(
                folder / f"{seed}.jpg", (Labelled(tuple((box * scale).tolist())),), exhaustive=False
            )
        )
    return Dataset(tuple(photos[:-6])), Dataset(tuple(photos[-6:]))


@pytest.mark.parametrize(
    ("size", "object_size", "scale"),
    [((400, 130), (270, 48), 1), ((240, 176), (56, 56), 0.25), ((150, 150), (126, 126), 1)],
    ids=["very wide", "14 pixels", "nearly fills the frame"],
)
def test_twenty_awkward_boxes_give_a_working_detector(tmp_path, size, object_size, scale):
    data, unseen = drawn(tmp_path, size, object_size, scale=scale)
    model = dpmjax.train(data, "flag", QUICK, quiet=True)
    assert dpmjax.evaluate(model, unseen, threshold=model.threshold).ap > 0.8
    assert sum(len(dpmjax.detect(model, photo.read())) for photo in unseen.photos) <= 9


def test_large_photos_are_mined_shrunken_but_never_past_their_objects(tmp_path):
    Image.new("RGB", (4000, 3000)).save(tmp_path / "a.jpg")
    data = Dataset((Photo(tmp_path / "a.jpg", (Labelled((0, 0, 800, 400)),), (3000, 4000)),))
    assert [task.backgrounds_of(data, most)[0].shrink for most in (0.5, 2.5, 99)] == [1, 2, 5]
    image, boxes, _ = negatives.as_mined(task.backgrounds_of(data, 4)[0], "x")
    assert image.shape == (750, 1000, 3) and boxes.tolist() == [[0, 0, 200, 100]]


def test_unusable_boxes_are_counted_before_training_and_not_learned_from(devkit, capsys):
    photos = list(dpmjax.load_dataset(devkit).photos)
    odd = [
        Labelled((5, 5, 5, 40)),
        Labelled((5, 5, 8, 8)),
        Labelled((5, 5, 70, 70), difficult=True),
    ]
    photos[0] = dataclasses.replace(photos[0], shape=(240, 176))
    photos[1] = dataclasses.replace(photos[1], shape=None, objects=(Labelled((300, 9, 400, 90)),))
    photos[2] = dataclasses.replace(photos[2], objects=(*photos[2].objects, *odd))
    run = Run(Dataset(tuple(photos)), "flag", SMALL)
    said = capsys.readouterr().err
    assert run.trainer.task.boxes == 22 and not run.trainer.history
    for part in (
        "1 photo is left out, since a box is mostly outside",
        "240x176 as shown, but its boxes were drawn on 176x240",
        "2 boxes are too small",
        "1 box is marked",
    ):
        assert part in said


def test_the_cache_fits_the_memory_cap_at_any_number_of_boxes():
    for boxes, gigabytes in [(20, 8), (20_000, 8), (10**6, 8), (20_000, 3)]:
        config, positives = task.budgeted(TrainConfig(memory_gb=gigabytes), boxes, 20_480)
        assert (positives + config.cache_size) * 20_480 * 2 < gigabytes * 2**30 / 2
        assert config.cache_size >= 2 * positives and config.mining_batch < config.cache_size
        assert positives == boxes or (boxes, gigabytes) not in [(20, 8), (20_000, 8)]
    with pytest.raises(InputError, match="memory_gb = 8 holds"):
        task.budgeted(TrainConfig(cache_size=10**6), 20, 20_480)


def test_a_run_killed_in_mid_round_resumes_to_the_same_model(devkit, tmp_path, capsys):
    command = ["train", f"--data={devkit}", "--label=flag", *SMALL_FLAGS, "--config.rounds=2"]
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    process = subprocess.run(
        [sys.executable, "-c", KILLED_IN_ROUND_2, *command, f"--workdir={killed}"]
    )
    assert process.returncode == -signal.SIGKILL and not (killed / "model.safetensors").exists()
    (killed / ".dpmjax-half-written").write_text("...")
    assert main([*command, f"--workdir={killed}", "--config.seed=1"]) == 1
    assert main([*command, f"--workdir={killed}"]) == 0
    said = capsys.readouterr().err
    assert "different seed" in said and "resuming after round 1" in said and "round 1/2" not in said
    assert main([*command, f"--workdir={whole}"]) == 0
    models = (dpmjax.load_model(folder / "model.safetensors") for folder in (killed, whole))
    jax.tree.map(np.testing.assert_array_equal, *models)
    kept = {
        ".lock",
        "settings.json",
        "rounds.json",
        "metrics.json",
        "curves.png",
        "model.png",
        "model.safetensors",
    }
    assert {path.name for path in killed.iterdir()} == kept
    assert len(json.loads((killed / "rounds.json").read_text())) == 3


@pytest.fixture
def interrupted(devkit, tmp_path, monkeypatch):
    """A work folder whose run was stopped by Ctrl-C in round 1, and the call that goes on."""

    def stop(*_):
        raise KeyboardInterrupt

    arguments = tmp_path, dpmjax.load_dataset(devkit), "flag", dataclasses.replace(SMALL, rounds=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "update_positives", stop)
        train_in(*arguments)
    return lambda: train_in(*arguments)


def test_a_checkpoint_keeps_its_format_and_a_bad_one_is_refused(interrupted, tmp_path):
    path = tmp_path / "checkpoint.npz"
    state, content = load_checkpoint(path), path.read_bytes()
    assert state.keys() == {
        "features",
        "components",
        "signs",
        "keys",
        "weights",
        "visits",
        "history",
    }
    assert state["keys"].shape[1] == 7 and state["features"].dtype == np.float16
    for damaged in (
        content[:-50],
        content[:5000] + bytes([content[5000] ^ 1]) + content[5001:],
        b"",
    ):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"checkpoint\.npz: the checkpoint is damaged"):
            interrupted()
    np.savez(path, version=2)
    with pytest.raises(InputError, match="a newer dpmjax"):
        interrupted()


@pytest.mark.parametrize("version", ["0.1", "0.2"])
def test_a_work_folder_of_an_earlier_version_is_still_the_same_run(interrupted, tmp_path, version):
    settings = json.loads((tmp_path / "settings.json").read_text())
    settings = dict(itertools.takewhile(lambda item: item[0] != "family", settings.items()))
    del settings["pixels"], settings["validation"]
    settings |= {"mirror": "symmetric", "max_root_cells": 30}
    if version == "0.1":
        del settings["memory_gb"]
        settings |= {"depth": 3, "max_enlargement": 2.0, "c": 0.002}
        (tmp_path / "checkpoint.npz").unlink()
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    assert interrupted().label == "flag"
