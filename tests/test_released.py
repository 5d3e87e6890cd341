"""What released versions saved opens whole."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import dpmjax
from dpmjax.io.model_codecs import encode

FLAGS = "--config.cache_size=200", "--config.mining_batch=100", "--config.depth=2"


@pytest.fixture(scope="module")
def released(shared):
    return shared.parent / "released"


def test_every_model_keeps_all_its_arrays(released):
    paths = list(released.rglob("*.safetensors"))
    for path in paths:
        np.testing.assert_equal(
            encode(dpmjax.load_model(path))[1], safetensors.numpy.load_file(path)
        )
    assert len(paths) >= 5


def test_every_model_finds_what_it_did(released, shared):
    records = [
        (path.with_name(f"{name}.safetensors"), record)
        for path in released.glob("*/detections.json")
        for name, record in json.loads(path.read_text()).items()
    ]
    for model, record in records:
        found = dpmjax.detect(model, shared / record["photo"], method=record["method"])
        np.testing.assert_allclose(found.boxes, record["boxes"], atol=1)
        np.testing.assert_allclose(found.scores, record["scores"], atol=0.002)
    assert len(records) >= 4


@pytest.mark.parametrize("mended", [False, True], ids=["as it was read", "read otherwise now"])
def test_an_interrupted_run_goes_on(released, shared, cli, tmp_path, mended):
    shutil.copytree(released / "0.3.0/interrupted", "run", copy_function=shutil.copyfile)
    (tmp_path / "run").chmod(0o700)
    labels = shared / "faces/training.xml"
    if mended:
        box = "<box top='40' left='40' width='-30' height='-30' ignore='1'/></image>"
        (tmp_path / "l.xml").write_text(labels.read_text().replace("</image>", box, 1))
        labels = tmp_path / "l.xml"
    data = f"--data={labels}", f"--images={shared}/faces"
    status, _, err = cli("train", *data, "--label=face", "--workdir=run", *FLAGS)
    assert status == 0 and "resuming after round 1" in err and "round 1/5" not in err
    assert ("only weights are kept" in err) == mended
    report = dpmjax.evaluate("run/model.safetensors", shared / "faces")
    assert report.ap > 0.9 and len(json.loads((tmp_path / "run/rounds.json").read_text())) == 6
