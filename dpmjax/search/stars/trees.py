"""Dual-tree branch and bound (Kokkinos, NIPS 2011): from squares of roots to a shortlist.

One quadtree holds the roots of a tile, and others the places of each part. A node of roots keeps,
for each part, the rectangle of part nodes that can still hold its best place. A whole frontier of
nodes is bounded, and those that survive are split, until they are single roots.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.arrays import Array, ceil_div, take, unravel
from dpmjax._kernels.loops import only_if
from dpmjax._kernels.maps import TILE, TILE_DEPTH, Map
from dpmjax._kernels.pooling import NARROW_REACH, enclosing, maximum, over_blocks, transposed
from dpmjax._kernels.queues import Queue
from dpmjax.scoring.springs import Window, lower_gain, upper_gain
from dpmjax.search.stars.parts import all_windows, part_window
from dpmjax.search.stars.scene import ROUNDING, Batch, Candidates, Scene

_QUADRANTS = np.indices((2, 2), np.int32).reshape(2, -1).T


class PartTrees(NamedTuple):
    """For each depth from the leaves up, a map of the parts' nodes.

    Attributes:
        upper: At least the score of any place in a node.
        lower: At most the score of any. Without it, Eq. 17 prunes nothing.
    """

    upper: list[Map]
    lower: list[Map]

    @staticmethod
    def of(upper: Map, lower: Map | None = None) -> "PartTrees":
        """Builds the trees from bounds on each place."""
        trees = PartTrees([upper], [lower] if lower else [])
        for tree, combine in zip(trees, (jnp.maximum, jnp.minimum), strict=True):
            while 0 < len(tree) <= TILE_DEPTH:
                tree.append(tree[-1].pooled(combine))
        return trees


def bound_windows(
    trees: PartTrees, depth: int, window: Window, slack: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Bounds what parts gain for squares of 2^depth roots a side, by nodes of as many places.

    A node is dropped when its μ is under the largest λ, or further under the largest μ than the
    `slack(largest μ)` that its square has to spare.

    Returns:
        The largest μ [n], and the first and last places [n, 2] of the nodes that are left.
    """
    side, origin = 2**depth, trees.upper[0].tiles.origin[0]
    count = ceil_div(2 * (side - 1 + NARROW_REACH), side) + 1
    start = window.low - (window.low - origin) % side
    extents, wide = window.high - start + 1, window.springs.wide
    springs, near, low, high, start = jax.tree.map(
        lambda array: transposed(array)[:, None],
        (window.springs, window.anchor, window.low, window.high, start),
    )

    def block(shift: jax.Array) -> tuple[list[jax.Array], tuple[jax.Array, jax.Array]]:
        """Returns μ and λ [count, count, n], and the nodes' ends [2, count, n]."""
        corner = start + shift[:, None, None] + side * jnp.arange(count)[:, None]
        places = jnp.maximum(corner, low), jnp.minimum(corner + side - 1, high)
        gains = [
            gain(scores, springs, places, (near, near + 2 * (side - 1)))
            for gain, tree in zip((upper_gain, lower_gain), trees, strict=True)
            if tree
            for scores in [tree[depth].read(window.level, corner[0], corner[1], window.filter)]
        ]
        return gains, places

    only = None if wide else block(jnp.zeros(2, int))

    def largest(shift: jax.Array, best: list[jax.Array]) -> list[jax.Array]:
        tops = [maximum(maximum(gains)) for gains in (only or block(shift))[0]]
        return [*map(jnp.maximum, best, tops), *best[len(tops) :]]

    nothing = jnp.full(len(window.level), -jnp.inf, jnp.float32)
    best_mu, best_lambda = over_blocks(extents, count * side, wide, largest, [nothing, nothing])
    needed = jnp.maximum(jnp.minimum(best_lambda, best_mu), best_mu - slack(best_mu)) - ROUNDING

    def enclose(shift: jax.Array, box: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (mu, *_), places = only or block(shift)
        return enclosing(mu, needed, places, box)

    first, last = over_blocks(extents, count * side, wide, enclose, (high[:, 0], low[:, 0]))
    return best_mu, first.T, last.T


def bound_nodes(
    scene: Scene, trees: PartTrees, depth: int, threshold: Array, rows: Candidates, live: jax.Array
) -> tuple[Candidates, jax.Array]:
    """Applies `bound_windows` to all parts, and tells which squares can reach `threshold`."""
    parts, needed = scene.bank.parts, _of_component(scene, threshold, rows) - ROUNDING

    def with_gains(mu: jax.Array) -> Candidates:
        return rows._replace(gains=jnp.concatenate([rows.gains[:, :1], mu.reshape(-1, parts)], 1))

    def slack(mu: jax.Array) -> jax.Array:
        return (with_gains(mu).scores - needed).repeat(parts)

    window = all_windows(scene, _unless(live, rows))
    mu, low, high = bound_windows(trees, depth, window, slack)
    rows = with_gains(mu)._replace(low=low.reshape(-1, parts, 2), high=high.reshape(-1, parts, 2))
    return rows, rows.scores >= needed


def narrow_part(
    scene: Scene,
    trees: PartTrees,
    threshold: Array,
    part: jax.Array,
    rows: Candidates,
    live: jax.Array,
) -> tuple[Candidates, jax.Array]:
    """Is `bound_nodes` for one part [n] of each single root. All gains stay as they are."""
    row = jnp.arange(len(part))
    others = rows.scores - rows.gains[row, 1 + part] - threshold + ROUNDING
    window = part_window(scene, _unless(live, rows), row, part)
    mu, low, high = bound_windows(trees, 0, window, lambda mu: others + mu)
    chosen = (jnp.arange(scene.bank.parts) == part[:, None])[..., None]
    low, high = (
        jnp.where(chosen, low[:, None], rows.low),
        jnp.where(chosen, high[:, None], rows.high),
    )
    return rows._replace(low=low, high=high), others + mu >= 0


def branch(
    scene: Scene,
    trees: PartTrees,
    batch: Batch,
    roots: jax.Array,
    threshold: Array,
    leaves: Queue[Candidates],
    admits: Callable[[Candidates], jax.Array] | None = None,
) -> Queue[Candidates]:
    """Returns the single roots of a batch that no bound on a larger square rules out.

    Args:
        scene: The model and the pyramid.
        trees: The parts' scores.
        batch: The tiles of roots.
        roots: [8, 8, components, tiles] their scores, or upper bounds on them.
        threshold: [] or [components] the score to reach.
        leaves: Memory for the result.
        admits: A further test of nodes, whose gains are upper bounds.
    """
    root_tree = [roots]
    for _ in range(TILE_DEPTH):
        root_tree.append(maximum(jnp.stack([root_tree[-1][y::2, x::2] for y, x in _QUADRANTS])))

    def with_root_gain(rows: Candidates, depth: int) -> Candidates:
        tile, within = unravel(rows.slot, TILE**2).T
        y, x = unravel(within, TILE).T // 2**depth
        return rows.with_root_gain(root_tree[depth][y, x, rows.component, tile])

    def split(depth: int, rows: Candidates, live: jax.Array, children: Queue) -> Queue:
        rows = jax.tree.map(lambda column: column.repeat(4, axis=0), rows)
        shift = np.tile(_QUADRANTS, (len(live), 1)) * 2**depth
        slot, root = rows.slot + shift[:, 0] * TILE + shift[:, 1], rows.root + shift
        own = scene.candidates(slot, rows.component, rows.level, root, 2**depth)
        low, high = jnp.maximum(rows.low, own.low), jnp.minimum(rows.high, own.high)
        rows = with_root_gain(own._replace(gains=rows.gains, low=low, high=high), depth)
        reaches = rows.scores >= _of_component(scene, threshold, rows) - ROUNDING
        hopeful = reaches & (rows.gains[:, 0] > -jnp.inf) & (admits(rows) if admits else True)
        return children.extended(rows, live.repeat(4) & hopeful)

    def descend(depth: int, frontier: Queue, leaves: Queue) -> Queue:
        frontier = frontier.sift(partial(bound_nodes, scene, trees, depth, threshold))
        if depth == 1:
            return frontier.fold(partial(split, 0), leaves)

        def deeper(leaves: Queue) -> Queue:
            children = frontier.fold(partial(split, depth - 1), scene.no_candidates(depth - 1))
            return descend(depth - 1, children, leaves)

        return only_if(frontier.count > 0, deeper, leaves)

    component, tile = jnp.indices(roots.shape[2:]).reshape(2, -1)
    tops = with_root_gain(scene.in_slots(*batch[:2], tile * TILE**2, component, TILE), TILE_DEPTH)
    frontier = scene.no_candidates(TILE_DEPTH).extended(tops, tops.gains[:, 0] > -jnp.inf)
    return descend(TILE_DEPTH, frontier, leaves.cleared())


def _of_component(scene: Scene, threshold: Array, rows: Candidates) -> jax.Array:
    return take(jnp.broadcast_to(threshold, (scene.bank.components,)), rows.component)


def _unless(live: jax.Array, rows: Candidates) -> Candidates:
    """Leaves no place to the parts of rows that are not `live`."""
    return rows._replace(high=jnp.where(live[:, None, None], rows.high, rows.low - 1))
