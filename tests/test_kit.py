"""The functions that `train` is made of, as a researcher calls them."""

import dataclasses
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import dpmjax
from dpmjax import InputError, learning
from tests.test_training import SMALL

MANUAL = (Path(__file__).parents[1] / "docs/training.md").read_text()


@pytest.fixture(scope="module")
def task(data):
    return learning.Task.of(data, "flag", dataclasses.replace(SMALL, mining_batch=60))


def test_the_manuals_own_loop_learns_to_find_faces(shared, monkeypatch):
    monkeypatch.chdir(shared)
    [code], names = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL), {}
    exec(code, names)
    assert len(code.splitlines()) <= 35
    assert dpmjax.evaluate(names["model"], "faces/testing.xml").ap > 0.9
    assert [name for name in learning.__all__ if f"`{name}" not in MANUAL] == []


def test_the_key_alone_decides_what_is_mined(task):
    weights = task.first_weights(jax.random.key(0))

    def mined(seed, start=0):
        cache = task.new_cache()
        following, full = learning.mine_negatives(jax.random.key(seed), task, cache, weights, start)
        assert full and cache.negatives >= 60
        return following, {key.neighbourhood[0] for key in cache.keys()}  # noqa: SIM118

    following, photos = mined(1)
    assert mined(1) == (following, photos) and mined(2)[1] != photos
    assert following == len(photos) and not mined(1, following)[1] & photos


def test_a_latent_update_replaces_warped_crops_and_then_only_what_it_beats(task):
    cache, key = task.new_cache(), jax.random.key(0)
    weights = task.with_springs(task.first_weights(key), 0.02)
    assert learning.warp_positives(task, cache) == task.boxes == 24
    learning.mine_negatives(key, task, cache, weights)
    weights = learning.solve(task.problem(cache), weights).weights
    assert learning.update_positives(task, cache, weights) == np.sum(cache.signs > 0) > 20
    assert learning.update_positives(task, cache, weights) == 0


def test_misuse_is_explained(task):
    weights = task.first_weights(jax.random.key(0))
    with pytest.raises(InputError, match="expected a key"):
        learning.mine_negatives(0, task, task.new_cache(), weights)
    with pytest.raises(InputError, match="weights of shape"):
        task.model(weights[:, :-1])
    with pytest.raises(InputError, match="only a star"):
        task.with_parts(weights)
