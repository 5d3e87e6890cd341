"""From many boxes to one for each object: greedy suppression, and then voting."""

from typing import Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.arrays import Array, compact, namespace, take
from dpmjax._kernels.greedy import keep_greedily
from dpmjax._kernels.loops import update_where
from dpmjax._kernels.queues import Queue
from dpmjax._runtime.compilation import compiled
from dpmjax.detection.boxes import area, intersection, iou

# Most of the background scores a little under this, and has nothing to say about a box.
_LOWEST_VOTER = -1.3
# Boxes of one level often overlap by exactly a half or two thirds. Rounding must not decide those.
_ROUNDING = 1e-5
_VOTED_PER_CHUNK = 4
_MOST_VOTED = 1024
_VOTERS_PER_CHUNK = 256


class Overlap(NamedTuple):
    """A box is dropped if it has over this `share` [] of an area in common with a better one.

    The `rule` [] numbers that area among the smaller of the two, its own, and their union.
    """

    share: Array
    rule: Array

    @staticmethod
    def of(rule: Literal["smaller", "own", "union"], share: float = 0.5) -> "Overlap":
        """Returns a rule of `suppress`. "smaller" has a share of its own."""
        shares = {"smaller": 2 / 3, "own": share, "union": share}
        return Overlap(np.array(shares[rule], np.float32), np.array([*shares].index(rule), "i4"))

    def covers(self, better: jax.Array, worse: jax.Array) -> Array:
        """Tells whether boxes [..., 4] are dropped."""
        shared, own, other = intersection(worse, better), area(worse), area(better)
        measure = jnp.where(self.rule == 0, jnp.minimum(own, other), own)
        measure = jnp.where(self.rule == 2, own + other - shared, measure)
        return shared > (self.share + _ROUNDING) * measure


def suppress(
    boxes: Array, scores: Array, *, overlap: Literal["smaller", "own"] = "smaller"
) -> jax.Array:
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
    ranked = jnp.asarray(boxes, jnp.float32)[order]
    kept = _kept(ranked, take(scores, order) > -jnp.inf, Overlap.of(overlap))
    return jnp.zeros_like(kept).at[order].set(kept)


def lowest_voter(scores: Array, margin: Array | None) -> Array:
    """Returns the score [...] that a box must beat to vote on a detection of each of `scores`."""
    xp = namespace(scores, margin)
    return (
        scores if margin is None else xp.minimum(xp.maximum(scores - margin, _LOWEST_VOTER), scores)
    )


def choose(
    boxes: Array, scores: Array, threshold: Array, overlap: Overlap, margin: Array | None, most: int
) -> tuple[Array, Array, Array]:
    """Suppresses among the `boxes` [n, 4] whose `scores` [n] beat a threshold, and lets all vote.

    Returns:
        The indices [up to most] of the kept boxes, best first; their boxes; and how many were kept.
        With NumPy's arrays there are no unused rows.
    """
    # Ties go by position, so that the result does not depend on how the pyramid was split.
    order = namespace(boxes).lexsort((*boxes.T, -scores))
    run = _choose if isinstance(boxes, jax.Array) else _choose_from_host
    ranks, voted, kept = run(boxes[order], scores[order], threshold, overlap, margin, most)
    return order[ranks], voted, kept


def vote(boxes: jax.Array, scores: jax.Array, kept: jax.Array, margin: Array) -> jax.Array:
    """Replaces each of the `kept` [k] boxes by a mean of those with which its IoU is over 0.5.

    A box's weight falls from 1, at the kept one's score, to 0 at `lowest_voter`. So the result does
    not depend on what scores less than that. `boxes` [n, 4] and `scores` [n] are best first.
    """
    own, best = take(boxes, kept), take(scores, kept)[:, None]
    floor = lowest_voter(best, margin)

    def add(voters: tuple[jax.Array, jax.Array], live: jax.Array, sums: jax.Array) -> jax.Array:
        others, their_scores = voters
        counts = live & (iou(own, others) > 0.5 + _ROUNDING) & (their_scores > floor)
        weights = jnp.where(counts, jnp.minimum(their_scores, best) - floor, 0)
        pulls = [weights * (others[:, side] - own[:, side, None]) for side in range(4)]
        return sums + jnp.stack([each.sum(axis=1) for each in (*pulls, weights)], axis=1)

    voters = Queue.of((boxes, scores), jnp.sum(scores > floor.min()))
    sums = voters.fold(add, jnp.zeros((len(kept), 5), jnp.float32), _VOTERS_PER_CHUNK)
    return own + sums[:, :4] / jnp.maximum(sums[:, 4:], 1e-30)


def _kept(boxes: jax.Array, alive: jax.Array, overlap: Overlap) -> jax.Array:
    return keep_greedily(boxes, alive & (boxes[:, 2:] > boxes[:, :2]).all(axis=1), overlap.covers)


def _choose(
    boxes: Array, scores: Array, threshold: Array, overlap: Overlap, margin: Array | None, most: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    boxes, scores = jnp.asarray(boxes), jnp.asarray(scores)
    ranks, count = compact(_kept(boxes, scores > threshold, overlap), most)
    used = jnp.arange(most) < count
    ranks = jnp.where(used, ranks[:most], 0)
    voted = take(boxes, ranks)
    if margin is not None:

        def refine(rows: jax.Array) -> jax.Array:
            return vote(boxes, scores, take(ranks, rows), margin)

        voted, _ = update_where(used, refine, voted, _VOTED_PER_CHUNK, _MOST_VOTED)
    return ranks, voted, count


_compiled = compiled(_choose, static_argnames="most")


def _choose_from_host(
    boxes: Array, scores: Array, threshold: Array, overlap: Overlap, margin: Array | None, most: int
) -> tuple[Array, Array, Array]:
    """Pads the boxes to one of a few lengths, so that few programs are compiled."""
    if not (scores > threshold).any():
        return np.zeros(0, int), boxes[:0], np.zeros((), int)
    slots = 1024
    while slots < len(scores):
        slots *= 16
    rows, padded = np.zeros((slots, 4), np.float32), np.full(slots, -np.inf, np.float32)
    rows[: len(scores)], padded[: len(scores)] = boxes, scores
    ranks, voted, kept = map(np.asarray, _compiled(rows, padded, threshold, overlap, margin, slots))
    return ranks[:most][:kept], voted[:most][:kept].copy(), kept
