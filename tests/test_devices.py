"""Several devices and several hosts, each against the plain result."""

import gc
import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from dpmjax._runtime import compilation

JOB = """
import json, sys
from pathlib import Path
import jax
import dpmjax
from dpmjax._runtime import recycling
from tests.synthetic import random_star

devkit, *hosts = sys.argv[1:]
if hosts:
    dpmjax.join_hosts(hosts[0], 2, int(hosts[1]))
read, reads = dpmjax.Photo.read, []
dpmjax.Photo.read = lambda photo: reads.append(photo) or read(photo)
config = dpmjax.TrainConfig(
    root_rows=6, root_columns=6, depth=1, root_block=1, levels_per_octave=4,
    rounds=1, mining_batch=200,
    cache_size=400, holdout=0, features="hog",
)
model = dpmjax.train(dpmjax.load_dataset(devkit), "flag", config, quiet=True)
val = dpmjax.load_dataset(devkit, "val")
star = random_star(levels_per_octave=1)
found = list(dpmjax.detect_many(star, map(read, val.photos), top_k=3))
broken = dpmjax.Dataset((*val.photos[:3], dpmjax.Photo(Path(val.name))))
[complaint] = dpmjax.evaluate(model, broken).notes
print(json.dumps({
    "weights": model.components[0].filters.ravel().tolist(),
    "ap": dpmjax.evaluate(model, val).ap,
    "scores": [each.scores.tolist() for each in found],
    "complaint": complaint,
    "reads": len(reads),
    "devices": len({each.device for each in recycling._spares}),
}))
"""


def start(*arguments, **environment):
    command = [sys.executable, "-c", JOB, *map(str, arguments)]
    root = os.path.dirname(os.path.dirname(__file__))
    return subprocess.Popen(command, stdout=subprocess.PIPE, cwd=root, env=os.environ | environment)


def outcome(process):
    try:
        return json.loads(process.communicate(timeout=400)[0])
    finally:
        process.kill()


@pytest.fixture(scope="module")
def alone(devkit):
    return outcome(start(devkit))


def assert_same(result, alone, share=1e-5, ap_gap=0):
    gap = np.linalg.norm(np.subtract(result["weights"], alone["weights"]))
    assert gap <= share * np.linalg.norm(alone["weights"])
    np.testing.assert_allclose(result["scores"], alone["scores"], atol=1e-5)
    assert abs(result["ap"] - alone["ap"]) <= ap_gap and alone["ap"] > 0.5
    assert (
        result["complaint"] == alone["complaint"] and "val.txt: not an image" in alone["complaint"]
    )


def test_four_devices_detect_as_one_does_and_train_nearly_so(devkit, alone):
    result = outcome(start(devkit, JAX_NUM_CPU_DEVICES="4"))
    # A sharded solve adds in another order, and mining then finds slightly different negatives.
    assert_same(result, alone, share=0.15, ap_gap=0.1)
    assert (alone["devices"], result["devices"]) == (1, 4)


def test_two_processes_share_the_photos_and_give_the_result_of_one(devkit, alone):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [start(devkit, address, index) for index in (0, 1)]
    try:
        for result in map(outcome, processes):
            assert_same(result, alone)
            assert result["reads"] < 0.8 * alone["reads"]
    finally:
        processes[1].kill()


@pytest.mark.parametrize(("limit", "value"), [("_MOST_PROGRAMS", 4), ("_MOST_MAPS", 300)])
def test_compiled_programs_are_let_go_once_they_are_too_many(monkeypatch, limit, value):
    def alive():
        return len(jax.devices()[0].client.live_executables())

    gc.collect()
    monkeypatch.setattr(compilation, "_programs", programs := compilation._Programs())
    monkeypatch.setattr(programs, "_maps", lambda: 100 * alive())
    double, counts = compilation.compiled(lambda values: 2 * values), []
    for size in range(1, 21):
        if size == 11:
            monkeypatch.setattr(compilation, limit, value)
        assert np.asarray(double(np.ones(size))).sum() == 2 * size
        counts.append(alive())
    assert counts[9] == counts[0] + 9 and max(counts[12:]) <= counts[0] + 5
