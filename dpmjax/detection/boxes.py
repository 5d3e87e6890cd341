"""Boxes: x1, y1, x2, y2 in pixels, from 0 and half-open."""

from functools import reduce
from typing import Literal

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax.chunks import Array, for_each_chunk
from dpmjax.queues import Queue, empty_queue

Overlap = Literal["smaller", "own"]

_BOXES_PER_CHUNK = 128


def area(boxes: Array) -> Array:
    """Returns the area [...] of boxes [..., 4]."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(first: Array, second: Array) -> Array:
    """Returns the area [...] that boxes [..., 4] share, with broadcasting."""
    xp = first.__array_namespace__()
    width, height = (
        xp.minimum(first[..., end], second[..., end])
        - xp.maximum(first[..., start], second[..., start])
        for start, end in ((0, 2), (1, 3))
    )
    return xp.maximum(width, 0) * xp.maximum(height, 0)


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the intersection over union [n, m] of all pairs of boxes [n, 4] and [m, 4]."""
    shared = intersection(first[:, None], second)
    union = np.add.outer(area(first), area(second)) - shared
    return np.asarray(shared / union.clip(min=1e-9))


def cover(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Returns the largest share [n] of each box [n, 4] that one of `regions` [m, 4] covers."""
    shared = np.asarray(intersection(boxes[:, None], regions)).max(axis=1, initial=0)
    return shared / np.maximum(area(boxes), 1e-9)


def clip_boxes(boxes: Array, image_shape: tuple[int, ...]) -> Array:
    """Clips boxes [..., 4] to an image whose shape starts with its height and width."""
    height, width = image_shape[:2]
    return boxes.clip(0, np.array([width, height, width, height], boxes.dtype))


def suppress(boxes: Array, scores: Array, *, overlap: Overlap = "smaller") -> jax.Array:
    """Greedy suppression: going best first, a box is dropped if it overlaps a kept one.

    Args:
        boxes: [n, 4].
        scores: [n], minus infinity in unused slots. Of equal scores the first is better.
        overlap: "smaller", the hierarchy's rule, drops a box that shares over 2/3 of the smaller
            area. Unlike IoU, that removes a weaker box inside a stronger one, or around it. "own",
            voc-release5's rule, drops one of which over half is covered.

    Returns:
        [n] whether each box is kept.
    """
    chex.assert_shape(boxes, (len(scores), 4))
    order = jnp.argsort(-jnp.asarray(scores))
    kept = suppress_sorted(jnp.asarray(boxes)[order], jnp.sum(scores > -np.inf), overlap=overlap)
    return jnp.zeros_like(kept).at[order].set(kept)


def suppress_sorted(
    boxes: Array, count: Array | int, *, overlap: Overlap, covered: float = 0.5
) -> jax.Array:
    """Is `suppress` for the first `count` of boxes [n, 4] that are already best first.

    The rule "own" drops a box of which over the share `covered` is covered.
    """
    size, chunk = len(boxes), _BOXES_PER_CHUNK
    waiting = Queue(
        jnp.pad(jnp.asarray(boxes, jnp.float32), [(0, chunk), (0, 0)]), jnp.asarray(count)
    )

    def covers(better: jax.Array, worse: jax.Array) -> jax.Array:
        shared = intersection(worse, better)
        if overlap == "own":
            # Boxes of one level are often covered by exactly half. Rounding must not decide those.
            return jnp.asarray(shared > (covered + 1e-5) * area(worse))
        return jnp.asarray(3 * shared > 2 * jnp.minimum(area(worse), area(better)))

    def step(first: jax.Array, state: tuple[Queue, jax.Array]) -> tuple[Queue, jax.Array]:
        kept, verdicts = state
        rows, alive = waiting.chunk(first, chunk)
        # With the coordinates as the first axis in memory, each comparison fills vector registers.
        rows = lax.optimization_barrier(rows.T).T
        alive &= (rows[:, 2] > rows[:, 0]) & (rows[:, 3] > rows[:, 1])

        def against_kept(earlier: jax.Array, live: jax.Array, alive: jax.Array) -> jax.Array:
            hits = (covers(earlier[k], rows) & live[k] for k in range(len(live)))
            return alive & ~reduce(jnp.logical_or, hits)

        def keep_first(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            alive, chosen = state
            best = jnp.arange(chunk) == jnp.argmax(alive)
            return alive & ~best & ~covers(rows[jnp.argmax(alive)], rows), chosen | best

        start = kept.fold(8, against_kept, alive), jnp.zeros(chunk, bool)
        _, chosen = lax.while_loop(lambda state: state[0].any(), keep_first, start)
        verdicts = lax.dynamic_update_slice_in_dim(verdicts, chosen, first, 0)
        return kept.extended(rows, chosen), verdicts

    start = empty_queue(jnp.zeros_like(waiting.rows)), jnp.zeros(size + chunk, bool)
    return for_each_chunk(0, waiting.count, chunk, step, start)[1][:size]
