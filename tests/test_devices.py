"""Several devices, several hosts and other platforms, each against the plain result."""

import gc
import json
import os
import socket
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import dpmjax
from dpmjax._runtime import compilation
from dpmjax._runtime.compilation import compiled
from dpmjax._runtime.program_cache import keep_programs_in
from dpmjax._runtime.threads import Budget, thread_count
from dpmjax.detection import scan
from dpmjax.features.plan import plan_pyramid
from dpmjax.features.pyramid import build_pyramid, pack_photo
from dpmjax.models.star import Stages
from dpmjax.search.stars.bank import Filters
from tests.synthetic import noise, random_star

JOB = """
import json, sys
from pathlib import Path
import jax
import dpmjax
from dpmjax.detection import spares
from tests.synthetic import random_star

devkit, *hosts = sys.argv[1:]
if hosts:
    dpmjax.join_hosts(hosts[0], 2, int(hosts[1]))
read, reads = dpmjax.Photo.read, []
dpmjax.Photo.read = lambda photo: reads.append(photo) or read(photo)
config = dpmjax.TrainConfig(
    root_rows=6, root_columns=6, depth=1, root_block=1, levels_per_octave=4,
    rounds=1, mining_batch=200,
    cache_size=400, holdout=0,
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
    "devices": len({device for (_, device), _ in spares._spares}),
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


def assert_same(result, alone):
    np.testing.assert_allclose(result["weights"], alone["weights"], atol=1e-6)
    np.testing.assert_allclose(result["scores"], alone["scores"], atol=1e-5)
    assert result["ap"] == alone["ap"] > 0
    assert (
        result["complaint"] == alone["complaint"] and "val.txt: not an image" in alone["complaint"]
    )


def test_four_devices_give_the_result_of_one(devkit, alone):
    result = outcome(start(devkit, JAX_NUM_CPU_DEVICES="4"))
    assert_same(result, alone)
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


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_pixels_to_suppressed_boxes_lower_for_accelerators(person, platform):
    plan = plan_pyramid((96, 128), (-1, 0, 1), 1, lanes=32)
    [component], star = person.components, random_star()
    roots = dpmjax.plan_roots(component.geometry, plan.levels, 3)
    sites, codebook = dpmjax.plan_sites(star.geometries, plan.levels), dpmjax.bundled_codebook()
    order, stages = np.tile(np.arange(3), (2, 1)), Stages(np.zeros((2, 4)), np.zeros((2, 3)))

    def pipeline(photo):
        pyramid = build_pyramid(photo, plan)
        cf = dpmjax.search_cf(component, pyramid, roots)
        cf = dpmjax.rescore_exact(component, pyramid, cf, cf.scores > 0)
        parts = dpmjax.part_boxes(component.geometry, cf.scores, cf.places)
        kept = dpmjax.suppress(dpmjax.object_boxes(component.geometry, parts), cf.scores)
        bank = dpmjax.pack_star(star)
        tables = Filters(*(dpmjax.lookup_table(codebook, each).rounded() for each in bank.filters))
        bounds = bank, pyramid, sites, tables, dpmjax.quantise_pyramid(codebook, pyramid), 0.1
        stars = (
            dpmjax.search_star_exact(bank, pyramid, sites, 0.0),
            dpmjax.search_dtbb_bounds(*bounds, 0.0),
            dpmjax.search_cascade_bounds(*bounds, order, stages, 0.0),
        )
        return (
            kept,
            dpmjax.search_exact(component, pyramid, roots),
            [each.placements for each in stars],
        )

    exported = jax.export.export(jax.jit(pipeline), platforms=[platform])(
        pack_photo(noise(96, 128), plan.bucket)
    )
    assert exported.platforms == (platform,) and "custom_call" not in exported.mlir_module()


def test_a_kept_program_is_not_traced_again_unless_damaged_or_different(tmp_path, monkeypatch):
    monkeypatch.setattr("dpmjax._runtime.program_cache._folder", None)
    keep_programs_in(tmp_path)
    traces = []

    def scaled(values, factor):
        traces.append(factor)
        return {"result": values * factor}

    scaled.__module__ = "dpmjax.test"

    def run(values, factor):
        return compiled(scaled, static_argnames="factor")(values, factor=factor)["result"].tolist()

    assert [run(np.ones(2), 3), run(np.ones(2), 3), run(np.ones(2), 4)] == [[3, 3], [3, 3], [4, 4]]
    assert run(np.ones(1), 3) == [3] and traces == [3, 4, 3]
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert run(np.ones(2), 3) == [3, 3] and len(traces) == 4


@pytest.mark.parametrize(("limit", "value"), [("_MOST_PROGRAMS", 4), ("_MOST_MAPS", 300)])
def test_compiled_programs_are_let_go_once_they_are_too_many(monkeypatch, limit, value):
    def alive():
        return len(jax.devices()[0].client.live_executables())

    gc.collect()
    monkeypatch.setattr(compilation, "_programs", programs := compilation._Programs())
    monkeypatch.setattr(programs, "_maps", lambda: 100 * alive())
    double, counts = compiled(lambda values: 2 * values), []
    for size in range(1, 21):
        if size == 11:
            monkeypatch.setattr(compilation, limit, value)
        assert np.asarray(double(np.ones(size))).sum() == 2 * size
        counts.append(alive())
    assert counts[9] == counts[0] + 9 and max(counts[12:]) <= counts[0] + 5


@pytest.mark.skipif(thread_count() < 2, reason="needs two cores")
@pytest.mark.parametrize(("share", "together"), [(2**30, True), (2**20, False)])
def test_pieces_run_together_only_if_their_memory_allows(monkeypatch, share, together):
    monkeypatch.setattr(scan, "_memory", Budget(share))
    meeting = threading.Barrier(2, timeout=60 if together else 0.5)

    def meets_another(pyramid, _):
        jax.block_until_ready(pyramid.cells)
        try:
            meeting.wait()
        except threading.BrokenBarrierError:
            return False
        return True

    plans = scan.plan_pieces((60, 80), [0, 1], 2, split="chains")
    assert scan.scan(np.zeros((60, 80, 3), np.uint8), plans, meets_another) == [together] * 2
