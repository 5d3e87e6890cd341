"""Several hosts, as processes on this one: they meet safely, or say why not."""

import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpmjax
from dpmjax import InputError
from dpmjax._runtime.meeting import Meeting
from dpmjax._runtime.packing import pack, unpack
from tests.test_cli import SMALL


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture
def start(port, tmp_path):
    """Starts a command as one of two hosts."""
    with contextlib.ExitStack() as stack:

        def start(index, *arguments, flags=None, **environment):
            flags = flags or [
                f"--coordinator=127.0.0.1:{port}",
                "--num_processes=2",
                f"--process_id={index}",
            ]
            process = subprocess.Popen(
                [sys.executable, "-m", "dpmjax", *map(str, arguments), *flags],
                cwd=tmp_path,
                env=os.environ | environment,
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def ended(process):
    out, err = process.communicate(timeout=300)
    assert "Traceback" not in err
    return process.returncode, out, err


def meet(port, *guests, seconds=10):
    """Takes (processes, index) for each. Returns its meeting, or its error's text."""

    def join(guest):
        try:
            return Meeting(f"127.0.0.1:{port}", *guest, seconds)
        except InputError as error:
            return str(error)

    with ThreadPoolExecutor(len(guests)) as pool:
        return list(pool.map(join, guests))


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.recursive(PLAIN, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(st.text(), x)))
def test_plain_values_make_the_round_trip(value):
    assert repr(unpack(pack(value))) == repr(value)


def test_arrays_and_records_make_the_round_trip_and_pickles_do_not(photo):
    found = dpmjax.detect("face", photo, threshold=-1)
    again, error = unpack(pack((found, InputError("why"))))
    np.testing.assert_equal(vars(again), vars(found))
    assert isinstance(error, InputError) and str(error) == "why"
    with pytest.raises(ValueError, match="allow_pickle"):
        pack(np.array([object()]))
    for content in (pickle.dumps(found), pack(found)[:-9], b'["Path", []]\n'):
        with pytest.raises(InputError, match="not results"):
            unpack(content)


def test_three_processes_exchange_until_one_leaves(port):
    meetings = meet(port, (3, 2), (3, 0), (3, 1))
    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(lambda each: each.exchange(bytes([each.index]) * 10**6), meetings))
        assert got == [[bytes([index]) * 10**6 for index in range(3)]] * 3
        meetings[0].close()
        for future in [pool.submit(each.exchange, b"") for each in meetings[1:]]:
            with pytest.raises(InputError, match="has left the job"):
                future.result()


@pytest.mark.parametrize(
    ("guests", "cause"),
    [
        ([(2, 0)], "process 1 did not come"),
        ([(2, 1)], "process 0 did not answer"),
        ([(3, 0), (3, 1)], "process 2 did not come"),
        ([(2, 0), (3, 1)], "expects 3 processes"),
        ([(3, 0), (3, 1), (3, 1)], "two processes have the number 1"),
        ([(2, 2)], "numbers end at 1"),
    ],
)
def test_a_job_that_cannot_start_says_why_in_every_process(port, guests, cause):
    assert all(cause in each for each in meet(port, *guests, seconds=2))


def test_a_port_in_use_is_named(port):
    with socket.create_server(("127.0.0.1", port)):
        assert "a free port" in meet(port, (2, 0))[0]


def test_the_coordinator_listens_at_its_address_alone_and_obeys_kill(start, photo, port):
    process = start(0, "detect", photo)
    assert "waiting at 127.0.0.1" in process.stderr.readline()
    # Had it taken every interface, the port would be in use at this address too.
    socket.create_server(("127.0.0.2", port)).close()
    socket.create_connection(("127.0.0.1", port)).close()  # A stray visitor changes nothing.
    process.terminate()
    assert ended(process)[0] == 128 + signal.SIGTERM


def test_hosts_under_slurm_print_the_json_of_one(start, cli, photo, port):
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2"}
    slurm |= {"SLURM_LOCALID": "0", "JAX_COORDINATOR_PORT": str(port - 1)}
    command = "detect", "photos", "--model=face"
    hosts = [
        start(n, *command, flags=["--coordinator=auto"], SLURM_PROCID=n, **slurm) for n in "01"
    ]
    alone = cli(*command)[1]
    assert [ended(each)[:2] for each in hosts] == [(0, alone)] * 2 and json.loads(alone)


@pytest.mark.parametrize(
    ("other", "cause"),
    [(["b.png", "--model=face"], "their photos"), (["photos", "--model=person"], "their models")],
)
def test_hosts_that_differ_give_no_result(start, photo, tmp_path, other, cause):
    (tmp_path / "b.png").write_bytes(photo.read_bytes() + b"\0")
    hosts = start(0, "detect", "photos", "--model=face"), start(1, "detect", *other)
    for status, out, err in map(ended, hosts):
        assert (status, out) == (1, "") and cause in err


def test_hosts_must_agree_to_share_devices(start, photo):
    hosts = start(0, "detect", photo, "--share_devices"), start(1, "detect", photo)
    for status, out, err in map(ended, hosts):
        assert (status, out) == (1, "") and "choice of share_devices" in err


def test_hosts_may_share_a_work_folder(start, devkit, tmp_path):
    command = "train", f"--data={devkit}", "--label=flag", "--workdir=run", *SMALL
    hosts = [start(index, *command) for index in (0, 1)]
    assert [ended(each)[:2] for each in hosts] == [(0, "run/model.safetensors\n")] * 2
    assert dpmjax.evaluate(tmp_path / "run/model.safetensors", devkit).ap > 0.8
