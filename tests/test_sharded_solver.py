"""The solver on several devices and hosts, as processes on this one."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dpmjax.learning.folds import weights_without_each_fold
from dpmjax.learning.solver import solve
from tests.test_solver import FLOOR, WIDTH, small_cache

JOB = """
import json, sys
from pathlib import Path
import numpy as np
import dpmjax
from dpmjax._runtime.program_cache import keep_programs_in
from dpmjax.learning.folds import weights_without_each_fold
from dpmjax.learning.solver import on_devices, solve
from tests.test_solver import FLOOR, WIDTH, small_cache

folder, negatives, cost, *host = sys.argv[1:]
if host:
    dpmjax.join_hosts(host[0], 2, int(host[1]), share_devices=host[2] == "True")
keep_programs_in(Path(folder))
problem = small_cache(0, int(negatives)).problem(float(cost), 0.1, FLOOR, 0.05)
solution = solve(problem, np.zeros((2, WIDTH), np.float32))
features = on_devices(problem).features
print(json.dumps({
    "weights": solution.weights.tolist(),
    "scores": solution.scores.tolist(),
    "objective": solution.objective,
    "folds": np.array(
        weights_without_each_fold(problem, solution.weights, np.arange(21) % 2)
    ).tolist(),
    "devices": features.sharding.num_devices,
    "in_place": [
        each.data.unsafe_buffer_pointer() == problem.features[each.index].ctypes.data
        for each in features.addressable_shards
    ],
}), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def start(tmp_path):
    """Starts a job with some devices. It prints its results, and then waits."""
    # A proxy would come between the processes.
    direct = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    with contextlib.ExitStack() as stack:

        def start(devices, *arguments, kernels="cpu"):
            process = subprocess.Popen(
                [sys.executable, "-c", JOB, tmp_path, *map(str, arguments)],
                cwd=Path(__file__).parents[1],
                env=direct | {"JAX_NUM_CPU_DEVICES": str(devices), "DPMJAX_KERNELS": kernels},
                text=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def result_of(process):
    # Gloo's threads print lines of their own, in pieces.
    line = next(line for line in process.stdout if "{" in line)
    return json.loads(line[line.index("{") : line.rindex("}") + 1])


def assert_near_one_device(result):
    problem = small_cache(0).problem(0.2, 0.1, FLOOR, 0.05)
    alone = solve(problem, np.zeros((2, WIDTH), np.float32))
    folds = weights_without_each_fold(problem, alone.weights, np.arange(21) % 2)
    assert result["objective"] == pytest.approx(alone.objective, rel=1e-5)
    np.testing.assert_allclose(result["weights"], alone.weights, atol=1e-3)
    np.testing.assert_allclose(result["scores"][:64], alone.scores[:64], atol=5e-3)
    np.testing.assert_allclose(result["folds"], folds, atol=1e-3)


def test_four_devices_share_slots_that_do_not_divide(start):
    result = result_of(start(4, 50, 0.2))
    assert_near_one_device(result)
    # 71 slots are two whole shards of 24, one that is padded, and one of padding alone.
    assert result["in_place"] == [True, True, False, False]


def test_hosts_that_would_drift_apart_take_the_solution_of_the_first(start, address):
    hosts = [start(1, 50, cost, address, index, False) for index, cost in enumerate((0.2, 0.3))]
    first, second = map(result_of, hosts)
    assert first == second and first["devices"] == 1
    assert_near_one_device(first)


def test_hosts_that_share_devices_hold_the_same_weights_and_obey_kill(start, address):
    # These 64 slots divide, so XLA is free to shard whatever has one entry for each.
    hosts = [start(2, 43, 0.2, address, index, True, kernels="dense") for index in (0, 1)]
    first, second = (result_of(each) | {"in_place": None} for each in hosts)
    assert first == second and first["devices"] == 4
    assert_near_one_device(first)
    hosts[1].terminate()
    assert hosts[1].wait(10) == -signal.SIGTERM
