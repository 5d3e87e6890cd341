"""Applies the filters of candidates one at a time, and drops those that fall behind.

With learned thresholds this is the cascade of parts (Felzenszwalb, Girshick and McAllester, CVPR
2010). It is also the last step of branch and bound.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from dpmjax._kernels.arrays import Array, take
from dpmjax._kernels.lookup import gathered
from dpmjax._kernels.loops import while_loop
from dpmjax._kernels.queues import Queue
from dpmjax.models.cascades import Stages
from dpmjax.models.star import PART_SIDE
from dpmjax.scoring.filters import responses
from dpmjax.scoring.springs import Window, best_place
from dpmjax.search.stars.scene import ROUNDING, Candidates, Scene

_ROOTS_PER_CHUNK = 16

# A map of the parts, whole or computed on demand, and how many times a 6 x 6 filter has run.
Known = tuple[Any, jax.Array]
Narrow = Callable[[jax.Array, Candidates, jax.Array], tuple[Candidates, jax.Array]]


def constant_stages(scene: Scene, needed: Array | float) -> Stages:
    """Returns thresholds that try every move, and ask the same score after every stage."""
    components, parts = scene.bank.components, scene.bank.parts
    scores = jnp.full((components, 1 + parts), needed, jnp.float32)
    return Stages(scores, jnp.full((components, parts), -jnp.inf, jnp.float32))


def cells_met(known: Known) -> jax.Array:
    """Returns the work that has been done for it."""
    return known[1] * float(PART_SIDE**2)


def filter_roots(
    scene: Scene, queue: Queue[Candidates], known: Known, stages: Stages
) -> tuple[Queue[Candidates], Known]:
    """Applies the full root filter to each candidate, and keeps those that pass the first stage."""
    bank = scene.bank

    def step(rows: Candidates, live: jax.Array, applied: jax.Array) -> tuple:
        def term(block: jax.Array) -> jax.Array:
            corner = rows.root + take(bank.block_offsets, block)
            weights = take(bank.filters.blocks.weights, block)
            return responses(
                weights, scene.pyramid, rows.level[:, None], corner[:, None], 1
            ).ravel()

        gain, blocks = scene.sum_blocks(
            rows.component, term, scene.bias(rows.component, rows.level)
        )
        rows = rows.with_root_gain(gain)
        passes = rows.scores >= take(stages.scores[:, 0], rows.component) - ROUNDING
        return rows, passes, applied + blocks * len(live)

    queue, applied = queue.sift_with(step, known[1], _ROOTS_PER_CHUNK)
    return queue, (known[0], applied)


def part_window(scene: Scene, rows: Candidates, row: jax.Array, part: jax.Array) -> Window:
    """Returns the places that are left for one `part` [n] of each of some rows [n]."""
    bank, own = scene.bank, row * scene.bank.parts + part
    number = take(rows.component, row) * bank.parts + part
    return Window(
        filter=number,
        level=gathered(scene.part_level(rows.level), row),
        anchor=2 * take(rows.root, row) + take(bank.anchors.reshape(-1, 2), number),
        low=gathered(rows.low.reshape(-1, 2), own),
        high=gathered(rows.high.reshape(-1, 2), own),
        springs=bank.springs.each(lambda table: gathered(table, number)),
    )


def all_windows(scene: Scene, rows: Candidates) -> Window:
    """Is `part_window` for every part of every row: [n * parts]."""
    row, part = jnp.indices((len(rows.slot), scene.bank.parts), jnp.int32).reshape(2, -1)
    return part_window(scene, rows, row, part)


def place_parts(
    scene: Scene,
    queue: Queue[Candidates],
    known: Known,
    stages: Stages,
    order: Array | None = None,
    narrow: Narrow | None = None,
) -> tuple[Queue[Candidates], Known]:
    """Puts each part at its best allowed place, and replaces its gain by what it adds there.

    Args:
        scene: The model and the pyramid.
        queue: The candidates.
        known: The parts' scores.
        stages: A candidate goes on only while the sum of its gains reaches these.
        order: [components, parts] the order of the parts. By default, that of their numbers.
        narrow: Given each row's next part [n], shrinks its rectangle before it is sought.

    Returns:
        The survivors, and `known` with all that has been computed for them.
    """
    parts = scene.bank.parts
    order = jnp.indices((scene.bank.components, parts))[1] if order is None else jnp.asarray(order)

    def windows(stage: jax.Array, rows: Candidates, live: jax.Array) -> Window:
        part = gathered(order[:, stage], rows.component)
        window = part_window(scene, rows, jnp.arange(len(live)), part)
        budget = rows.scores + ROUNDING - take(stages.moves[:, stage], rows.component)
        cheapest = window.springs.least_cost(-window.springs.reach, window.springs.reach)
        least, most = window.springs.affordable(budget[:, None] - cheapest[:, ::-1])
        low = jnp.maximum(window.low, window.anchor + least)
        high = jnp.minimum(window.high, window.anchor + most)
        return window._replace(low=low, high=jnp.where(live[:, None], high, low - 1))

    def place(stage: jax.Array, scores: Any, rows: Candidates, live: jax.Array) -> tuple:
        gain, place = best_place(scores, windows(stage, rows, live))
        placed = jnp.arange(-1, parts) == gathered(order[:, stage], rows.component)[:, None]
        rows = rows._replace(
            gains=jnp.where(placed, gain[:, None], rows.gains),
            low=jnp.where(placed[:, 1:, None], place[:, None], rows.low),
            high=jnp.where(placed[:, 1:, None], place[:, None], rows.high),
        )
        needed = take(stages.scores[:, stage + 1], rows.component)
        return rows, (gain > -jnp.inf) & (rows.scores >= needed - ROUNDING)

    def run_stage(state: tuple) -> tuple:
        stage, queue, known = state
        if narrow:
            queue = queue.sift(lambda rows, live: narrow(order[rows.component, stage], rows, live))
        known = scene.exact_parts.cover(known, queue, partial(windows, stage))
        return stage + 1, queue.sift(partial(place, stage, known[0])), known

    def unfinished(state: tuple) -> jax.Array:
        return (state[0] < parts) & (state[1].count > 0)

    return while_loop(unfinished, run_stage, (jnp.zeros((), int), queue, known))[1:]
