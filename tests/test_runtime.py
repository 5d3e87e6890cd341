import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dpmjax._kernels.loops import put, repeat, scratch
from dpmjax._kernels.tiles import Tiling
from dpmjax._runtime import program_cache, recycling
from dpmjax._runtime.compilation import Bundle, compiled
from dpmjax.features import FEATURES, Features

TRACES = []


def fill(features, jobs):
    """Has a buffer that it returns, and one that it does not."""
    TRACES.append(features.name)
    tiling, gain = jobs.opened()

    def step(row, tables):
        return [put(table, jnp.full((1, features.channels), gain * row), row) for table in tables]

    tables = [scratch((tiling.capacity, features.channels)) for _ in range(2)]
    spent, kept = repeat(tiling.count, step, tables)
    return kept.reshape(-1), spent[1, 0], features, tiling


fill.__module__ = "dpmjax.test"  # Only the package's own programs are kept.


def jobs(capacity):
    return Bundle.of((Tiling.of(np.array([[1, 2]]), capacity), np.array(1.5, np.float32)))


@pytest.fixture(autouse=True)
def no_spares(monkeypatch):
    monkeypatch.setattr(recycling, "_spares", collections.deque())
    TRACES.clear()


@pytest.mark.parametrize("kept", [False, True])
def test_buffers_are_filled_in_place_call_after_call(tmp_path, kept):
    program_cache.keep_programs_in(tmp_path if kept else None)
    run, places = compiled(fill), set()
    for _ in range(4):
        table, value, *_ = run(FEATURES["hog"], jobs(64))
        assert table[32] == value == 1.5
        recycling.give(table)
        places.update(each.unsafe_buffer_pointer() for each in recycling._spares)
    assert len(places) == len(recycling._spares) == 2 and len(TRACES) == 1


def test_a_kept_program_that_is_damaged_is_traced_again(tmp_path):
    program_cache.keep_programs_in(tmp_path)
    for _ in range(2):
        compiled(fill)(FEATURES["hog"], jobs(4))
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert compiled(fill)(FEATURES["hog"], jobs(4))[1] == 1.5 and len(TRACES) == 2


def test_static_fields_tell_kept_programs_apart_and_come_back(tmp_path):
    class Own(Features):
        name, channels = "own", 3

    program_cache.keep_programs_in(tmp_path)
    cases = [(FEATURES["hog"], 4), (FEATURES["hog"], 8), (FEATURES["hog-colour"], 4), (Own(), 4)]
    for features, capacity in 2 * cases:
        table, _, same, tiling = compiled(fill)(features, jobs(capacity))
        assert len(table) == capacity * features.channels
        assert type(same) is type(features) and tiling.capacity == capacity
    # A user's code may have changed since.
    assert TRACES == ["hog", "hog", "hog-colour", "own", "own"]


def test_a_program_inside_a_callers_takes_no_buffers_even_for_constant_arguments():
    run = compiled(fill)
    recycling.give(run(FEATURES["hog"], jobs(4))[0])
    assert jax.jit(lambda: run(FEATURES["hog"], jobs(4))[1])() == 1.5
    assert [each.is_deleted() for each in recycling._spares] == [False, False]
