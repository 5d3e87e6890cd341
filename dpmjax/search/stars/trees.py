"""Dual-tree branch and bound (Kokkinos, NIPS 2011): from squares of roots to a shortlist.

One quadtree holds the roots of a tile, and others the places of each part. A node of roots keeps,
for each part, the rectangle of part nodes that can still hold its best place. A whole frontier of
nodes is bounded, and those that survive are split, until they are single roots.
"""

import dataclasses
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax.chunks import Array, ceil_div, only_if, take
from dpmjax.queues import Queue, empty_queue
from dpmjax.scoring.maps import DEPTH, TILE, Z_ORDER, slot_terms
from dpmjax.scoring.springs import Springs
from dpmjax.search.stars.bank import NARROW_REACH
from dpmjax.search.stars.records import Candidates, blank_candidates
from dpmjax.search.stars.responses import WholeMap
from dpmjax.search.stars.scene import ROUNDING, Batch, Scene

Admits = Callable[[Candidates], jax.Array]


class PartTrees(NamedTuple):
    """For each depth from the leaves up, maps [slots / 4^depth, filters] of part nodes.

    Attributes:
        upper: At least the score of any place in a node.
        lower: At most the score of any. Without it, Eq. 17 prunes nothing.
        unit: What a value of 1 stands for.
    """

    upper: list[jax.Array]
    lower: list[jax.Array] | None
    unit: Array | float

    @staticmethod
    def of(upper: jax.Array, lower: jax.Array | None, unit: Array | float = 1.0) -> "PartTrees":
        """Builds the trees from bounds [slots, filters] on each place."""
        return PartTrees(
            _tree(upper, jnp.maximum, 0),
            None if lower is None else _tree(lower, jnp.minimum, 0),
            unit,
        )


def bound_nodes(
    scene: Scene,
    trees: PartTrees,
    depth: int,
    threshold: Array | float,
    rows: Candidates,
    live: jax.Array,
) -> tuple[Candidates, jax.Array]:
    """Bounds squares of 2^depth roots a side against part nodes of as many places a side.

    Each part's gain becomes the largest μ (Eq. 16) of its nodes. A part node is dropped when its μ
    is under the largest λ (Eq. 17), or too low for the square to reach the threshold.

    Returns:
        The nodes with those gains and smaller rectangles, and whether each can reach the threshold.
    """
    bank, side = scene.bank, 2**depth
    count = ceil_div(2 * (side - 1 + NARROW_REACH), side) + 1
    rows = lax.optimization_barrier(rows)

    def by_axis(array: jax.Array) -> jax.Array:
        return array.reshape(-1, 2).T

    # From here the last axis is all the parts of all the rows.
    anchor, *springs = (by_axis(take(a, rows.component)) for a in (bank.anchors, *bank.springs))
    anchor += by_axis(2 * rows.root.repeat(bank.parts, axis=0))
    low, high = by_axis(rows.low), by_axis(jnp.where(live[:, None, None], rows.high, rows.low - 1))
    level = scene.part_level(rows).repeat(bank.parts)
    filters = (rows.component[:, None] * bank.parts + jnp.arange(bank.parts)).reshape(-1)
    origin = scene.sites.parts.origin[0, :, None]
    start = ((low - origin) & -side) + origin
    anchor, springs, low, high, level, filters, start = lax.optimization_barrier(
        (anchor, springs, low, high, level, filters, start)
    )

    def block(shift: jax.Array) -> tuple[jax.Array, ...]:
        """Returns μ and λ [count, count, parts], and the nodes' ends [2, count, parts]."""
        corner = (start + shift[:, None])[:, None] + side * jnp.arange(count)[:, None]
        first, last = (
            jnp.maximum(corner, low[:, None]),
            jnp.minimum(corner + side - 1, high[:, None]),
        )
        costs = Springs(*(field[:, None] for field in springs))
        near, far = anchor[:, None], anchor[:, None] + 2 * (side - 1)
        least = jnp.where(first <= last, costs.least_cost(first - far, last - near), jnp.inf)
        # The cost of the best move is convex in the anchor, so it is worst at one end.
        most = jnp.maximum(*(costs.least_cost(first - end, last - end) for end in (near, far)))
        least, most = lax.optimization_barrier((least, most))
        down, across = (term >> 2 * depth for term in slot_terms(scene.sites.parts, level, *corner))
        mu, lam = (
            WholeMap(tree[depth], trees.unit).read(down, across, filters)
            - cost[1]
            - cost[0][:, None]
            if tree
            else jnp.full((1, 1, len(level)), -jnp.inf, jnp.float32)
            for tree, cost in ((trees.upper, least), (trees.lower, most))
        )
        return *lax.optimization_barrier((mu, lam)), first, last

    only = None if bank.wide else block(jnp.zeros(2, int))
    extents = (high - start + 1).T

    def largest(shift: jax.Array, best: tuple) -> tuple:
        return tuple(
            reduce(jnp.maximum, lax.optimization_barrier(reduce(jnp.maximum, values)), so_far)
            for values, so_far in zip(only or block(shift), best, strict=False)
        )

    nothing = jnp.full(len(level), -jnp.inf, jnp.float32)
    best_mu, best_lambda = scene.fold_blocks(extents, count * side, largest, (nothing, nothing))
    gains = jnp.concatenate([rows.gains[:, :1], best_mu.reshape(-1, bank.parts)], axis=1)
    rows = rows._replace(gains=lax.optimization_barrier(gains))
    spare = lax.optimization_barrier(rows.scores - _of_component(scene, threshold, rows) + ROUNDING)
    needed = jnp.maximum(jnp.minimum(best_lambda, best_mu), best_mu - spare.repeat(bank.parts))
    needed = lax.optimization_barrier(needed - ROUNDING)

    def enclose(shift: jax.Array, box: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        mu, _, first, last = only or block(shift)
        tops = jnp.stack([reduce(jnp.maximum, each) for each in (mu.swapaxes(0, 1), mu)])
        kept = (lax.optimization_barrier(tops) >= needed).swapaxes(0, 1)
        first, last = first.swapaxes(0, 1), last.swapaxes(0, 1)
        return (
            reduce(jnp.minimum, jnp.where(kept, first, box[0]), box[0]),
            reduce(jnp.maximum, jnp.where(kept, last, box[1]), box[1]),
        )

    box = scene.fold_blocks(extents, count * side, enclose, (high, low))
    low, high = (end.T.reshape(rows.low.shape) for end in lax.optimization_barrier(box))
    return rows._replace(low=low, high=high), spare >= 0


def narrow_part(
    scene: Scene,
    trees: PartTrees,
    threshold: Array,
    part: jax.Array,
    rows: Candidates,
    live: jax.Array,
) -> tuple[Candidates, jax.Array]:
    """Is `bound_nodes` for one part [n] of each single root. All other gains stay as they are."""
    anchors, springs = jax.tree.map(
        lambda a: a.reshape(-1, 1, 2), (scene.bank.anchors, scene.bank.springs)
    )
    lone_parts = scene._replace(
        bank=dataclasses.replace(scene.bank, anchors=anchors, springs=springs)
    )
    own = jnp.arange(len(part)), part
    gain = rows.gains[:, 1:][own]
    lone = rows._replace(
        component=rows.component * scene.bank.parts + part,
        gains=jnp.stack([rows.scores - gain, gain], axis=1),
        low=rows.low[own][:, None],
        high=rows.high[own][:, None],
    )
    lone, keep = bound_nodes(lone_parts, trees, 0, threshold, lone, live)
    chosen = (jnp.arange(scene.bank.parts) == part[:, None])[..., None]
    low, high = jnp.where(chosen, lone.low, rows.low), jnp.where(chosen, lone.high, rows.high)
    return rows._replace(low=low, high=high), keep


def branch(
    scene: Scene,
    trees: PartTrees,
    batch: Batch,
    roots: jax.Array,
    threshold: Array,
    leaves: Queue[Candidates],
    admits: Admits | None = None,
) -> Queue[Candidates]:
    """Returns the single roots of a batch that no bound on a larger square rules out.

    Args:
        scene: The model and the pyramid.
        trees: The parts' scores.
        batch: The tiles of roots.
        roots: [components, slots] their scores, or upper bounds on them.
        threshold: [] or [components] the score to reach.
        leaves: Memory for the result.
        admits: A further test of nodes, whose gains are upper bounds.
    """
    root_tree = _tree(roots, jnp.maximum, 1)

    def empty(depth: int) -> Queue[Candidates]:
        return empty_queue(blank_candidates(scene.bank, scene.pyramid.lanes, depth))

    def with_root_gain(rows: Candidates, depth: int) -> Candidates:
        gain = root_tree[depth][rows.component, rows.slot >> 2 * depth]
        return rows._replace(gains=rows.gains.at[:, 0].set(gain))

    def hopeful(rows: Candidates) -> jax.Array:
        reaches = rows.scores >= _of_component(scene, threshold, rows) - ROUNDING
        return reaches & (rows.gains[:, 0] > -jnp.inf) & (admits(rows) if admits else True)

    def split(depth: int, rows: Candidates, live: jax.Array, children: Queue) -> Queue:
        rows = jax.tree.map(lambda column: column.repeat(4, axis=0), rows)
        quadrant = np.tile(np.arange(4, dtype=np.int32), len(live))
        rows = rows._replace(
            slot=rows.slot + (quadrant << 2 * depth), root=rows.root + (Z_ORDER[quadrant] << depth)
        )
        rows = lax.optimization_barrier(with_root_gain(rows, depth))
        moves = scene.with_all_moves(rows, 2**depth)
        low, high = jnp.maximum(rows.low, moves.low), jnp.minimum(rows.high, moves.high)
        return children.extended(rows._replace(low=low, high=high), live.repeat(4) & hopeful(rows))

    def descend(depth: int, frontier: Queue, leaves: Queue) -> Queue:
        frontier = frontier.sift(scene.chunk, partial(bound_nodes, scene, trees, depth, threshold))
        if depth == 1:
            return frontier.fold(scene.chunk, partial(split, 0), leaves)

        def deeper(leaves: Queue) -> Queue:
            children = frontier.fold(scene.chunk, partial(split, depth - 1), empty(depth - 1))
            return descend(depth - 1, children, leaves)

        return only_if(frontier.count > 0, deeper, leaves)

    component, tile = jnp.indices((scene.bank.components, scene.batch_tiles)).reshape(2, -1)
    tops = with_root_gain(scene.candidates(batch, component, tile * TILE**2, TILE), DEPTH)
    frontier = empty(DEPTH).extended(tops, tops.gains[:, 0] > -jnp.inf)
    return descend(DEPTH, frontier, leaves.cleared())


def _of_component(scene: Scene, threshold: Array | float, rows: Candidates) -> jax.Array:
    return take(jnp.broadcast_to(threshold, (scene.bank.components,)), rows.component)


def _tree(leaves: jax.Array, combine: Callable, axis: int) -> list[jax.Array]:
    """Combines each four slots along an axis, again and again, up to whole tiles."""
    tree = [leaves]
    for _ in range(DEPTH):
        children = (lax.slice_in_dim(tree[-1], child, None, 4, axis) for child in range(4))
        tree.append(lax.optimization_barrier(reduce(combine, children)))
    return tree
