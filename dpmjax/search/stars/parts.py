"""Places the parts of candidates one at a time, and drops those that fall behind.

With learned thresholds this is the cascade of parts (Felzenszwalb, Girshick and McAllester, CVPR
2010). It is also the last step of every other search of a star.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from dpmjax.chunks import Array, take
from dpmjax.models.star import Stages
from dpmjax.queues import Queue
from dpmjax.scoring.filters import responses
from dpmjax.scoring.maps import slot_terms
from dpmjax.scoring.siblings import first_maximum
from dpmjax.scoring.springs import Springs
from dpmjax.search.stars.records import Candidates
from dpmjax.search.stars.responses import WINDOW_SIDE, LazyProducts, WholeMap, Window
from dpmjax.search.stars.scene import ROUNDING, Scene

_ROOTS_PER_CHUNK = 16


def constant_stages(scene: Scene, needed: Array | float) -> Stages:
    """Returns thresholds that try every move, and ask the same score after every stage."""
    components, parts = scene.bank.components, scene.bank.parts
    scores = jnp.full((components, 1 + parts), needed, jnp.float32)
    return Stages(scores, jnp.full((components, parts), -jnp.inf, jnp.float32))


def filter_roots(
    scene: Scene, queue: Queue[Candidates], stages: Stages
) -> tuple[Queue[Candidates], jax.Array]:
    """Applies the full root filter to each candidate, and keeps those that pass the first stage.

    Returns:
        The survivors, and how many times a block was applied.
    """
    bank, chunk = scene.bank, _ROOTS_PER_CHUNK * scene.pyramid.lanes
    first_blocks = jnp.asarray(bank.first_blocks)

    def most_blocks(rows: Candidates, live: jax.Array) -> jax.Array:
        return jnp.max(take(jnp.diff(first_blocks), rows.component) * live)

    def step(rows: Candidates, live: jax.Array) -> tuple[Candidates, jax.Array]:
        first, end = (take(first_blocks, rows.component + shift) for shift in (0, 1))

        def add(number: jax.Array, total: jax.Array) -> jax.Array:
            block = jnp.minimum(first + number, end - 1)
            corner = rows.root + take(bank.block_offsets, block)
            weights = take(bank.filters.blocks, lax.optimization_barrier(block))
            scores = responses(weights, scene.pyramid, rows.level[:, None], corner[:, None], 1)
            return total + jnp.where(first + number < end, scores.reshape(-1), 0)

        total = lax.fori_loop(
            0, most_blocks(rows, live), add, scene.bias(rows.component, rows.level)
        )
        rows = rows._replace(gains=rows.gains.at[:, 0].set(total))
        return rows, rows.scores >= take(stages.scores[:, 0], rows.component) - ROUNDING

    applied = queue.fold(
        chunk, lambda rows, live, n: n + chunk * most_blocks(rows, live), jnp.zeros((), int)
    )
    return queue.sift(chunk, step), applied


def place_parts[Source: (WholeMap, LazyProducts)](
    scene: Scene,
    queue: Queue[Candidates],
    source: Source,
    stages: Stages,
    order: Array | None = None,
    narrow: Callable[[jax.Array, Candidates, jax.Array], tuple[Candidates, jax.Array]]
    | None = None,
) -> tuple[Queue[Candidates], Source]:
    """Puts each part at its best allowed place, and replaces its gain by what it adds there.

    Args:
        scene: The model and the pyramid.
        queue: The candidates.
        source: The parts' scores.
        stages: A candidate goes on only while the sum of its gains reaches these.
        order: [components, parts] the order of the parts. By default, that of their numbers.
        narrow: Given each row's next part [n], shrinks its rectangle before it is sought.

    Returns:
        The survivors, and `source` with all that it has computed.
    """
    bank = scene.bank
    order = jnp.indices((bank.components, bank.parts))[1] if order is None else jnp.asarray(order)

    def windows(stage: jax.Array, rows: Candidates, live: jax.Array) -> Window:
        part = order[rows.component, stage]
        number = lax.optimization_barrier(rows.component * bank.parts + part)
        anchor = 2 * rows.root + take(bank.anchors.reshape(-1, 2), number)
        springs = Springs(*(take(field.reshape(-1, 2), number) for field in bank.springs))
        budget = lax.optimization_barrier(
            rows.scores + ROUNDING - stages.moves[rows.component, stage]
        )
        cheapest = springs.least_cost(-springs.reach, springs.reach)
        least, most = springs.affordable(budget[:, None] - cheapest[:, ::-1])
        own = jnp.arange(len(live)) * bank.parts + part
        low = jnp.maximum(take(rows.low.reshape(-1, 2), own), anchor + least)
        high = jnp.minimum(take(rows.high.reshape(-1, 2), own), anchor + most)
        high = jnp.where(live[:, None], high, low - 1)
        return lax.optimization_barrier(
            Window(number, scene.part_level(rows), anchor, low, high, springs)
        )

    def place(
        stage: jax.Array, source: Source, rows: Candidates, live: jax.Array
    ) -> tuple[Candidates, jax.Array]:
        window = windows(stage, rows, live)
        gain, place = _best_place(scene, source, window)
        placed = jnp.arange(-1, bank.parts) == (window.filter % bank.parts)[:, None]
        gain, place, placed = lax.optimization_barrier((gain, place, placed))
        rows = rows._replace(
            gains=jnp.where(placed, gain[:, None], rows.gains),
            low=jnp.where(placed[:, 1:, None], place[:, None], rows.low),
            high=jnp.where(placed[:, 1:, None], place[:, None], rows.high),
        )
        rows = lax.optimization_barrier(rows)
        needed = stages.scores[rows.component, stage + 1]
        return rows, (gain > -jnp.inf) & (rows.scores >= needed - ROUNDING)

    def run_stage(state: tuple) -> tuple:
        stage, queue, source = state
        if narrow:
            queue = queue.sift(
                scene.chunk, lambda rows, live: narrow(order[rows.component, stage], rows, live)
            )
        source = source.prepared(scene, queue, partial(windows, stage))
        return stage + 1, queue.sift(scene.chunk, partial(place, stage, source)), source

    def unfinished(state: tuple) -> jax.Array:
        return (state[0] < bank.parts) & (state[1].count > 0)

    return lax.while_loop(unfinished, run_stage, (jnp.zeros((), int), queue, source))[1:]


def _best_place(
    scene: Scene, source: WholeMap | LazyProducts, window: Window
) -> tuple[jax.Array, jax.Array]:
    """Returns the best gain [n] in each window and its place [n, 2]: of equals, the top left."""
    steps = jnp.arange(WINDOW_SIDE)[:, None]

    def block(shift: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first = window.low + shift
        y, x = (first[:, axis] + steps for axis in (0, 1))
        row_costs, column_costs = lax.optimization_barrier([
            jnp.where(
                place <= window.high[:, axis],
                window.springs.along(axis).cost(place - window.anchor[:, axis]),
                jnp.inf,
            )
            for axis, place in enumerate((y, x))
        ])  # fmt: skip
        down, across = slot_terms(scene.sites.parts, window.level, y, x)
        scores = source.read(down, across, window.filter)
        by_row, columns = first_maximum((scores - column_costs).swapaxes(0, 1))
        gain, row = first_maximum(by_row - row_costs)
        place = first + jnp.stack([row, jnp.take_along_axis(columns, row[None], 0)[0]], axis=1)
        # Blocks come row by row, so a later one is further up or left only if it is further up.
        better = (gain > best[0]) | ((gain == best[0]) & (place[:, 0] < best[1][:, 0]))
        return jnp.where(better, gain, best[0]), jnp.where(better[:, None], place, best[1])

    start = jnp.full(len(window.low), -jnp.inf, jnp.float32), window.low
    return scene.fold_blocks(window.high - window.low + 1, WINDOW_SIDE, block, start)
