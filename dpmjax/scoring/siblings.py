"""Places the children of a part: the best of all their joint displacements (section 3.4)."""

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.arrays import unravel
from dpmjax._kernels.pooling import first_maximum, max_plus, maximum, transposed
from dpmjax.models.hierarchy import Component, parts_at


def place_children(
    component: Component, depth: int, values: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Maximises the children's values less their deformation costs, for n places of each parent.

    Args:
        component: The weights.
        depth: The children's depth.
        values: [children, window, window, n] what each child gains at each displacement.

    Returns:
        The best total [parents, n], and each child's place in its window [children, n, 2].
    """
    geometry = component.geometry
    children, window, _, n = values.shape
    own = slice(parts_at(depth).start - 1, parts_at(depth).stop - 1)

    def by_sibling(array: jax.Array) -> jax.Array:
        """Turns [children, k, n] into [4, k, parents * n]."""
        array = jnp.broadcast_to(array, (*array.shape[:2], n)).reshape(children // 4, 4, -1, n)
        return transposed(array, 1, 2, 0, 3).reshape(4, array.shape[2], -1)

    springs = jnp.asarray(component.springs[own].T[..., None, None])
    moves, rest = jnp.arange(window**2)[:, None], jnp.array(window**2 // 2)
    values = values.reshape(children, -1, n) - link_cost(springs, moves, rest, window)
    if geometry.links == "rigid":
        values = jnp.broadcast_to(values.mean(axis=0), values.shape)
    if geometry.links == "lateral":
        laterals = by_sibling(jnp.asarray(component.laterals[own, :, None]))
        best, choice = solve_cycles(by_sibling(values), laterals, window)
    else:
        each, choice = first_maximum(by_sibling(values).swapaxes(0, 1))
        best = each.sum(axis=0)
    choice = choice.reshape(4, -1, n).swapaxes(0, 1).reshape(children, n)
    return best.reshape(-1, n), unravel(choice, window)


def link_cost(stiffness: jax.Array, first: jax.Array, second: jax.Array, window: int) -> jax.Array:
    """Returns the cost of dy² and dx² [2, ...] between two moves in a window (section 3.3)."""
    gap = (unravel(first, window) - unravel(second, window)).astype(jnp.float32) ** 2
    return stiffness[0] * gap[..., 0] + stiffness[1] * gap[..., 1]


def solve_cycles(
    values: jax.Array, laterals: jax.Array, window: int
) -> tuple[jax.Array, jax.Array]:
    """Solves n cycles of four siblings exactly. Clamping the first opens a cycle into a chain.

    Args:
        values: [4, moves, n], where the moves are the places of the window, row by row.
        laterals: [4, 2, n] the cost of dy² and dx² between each sibling and the next.
        window: The side of the window.

    Returns:
        The best total [n] and each sibling's move [4, n].
    """
    moves, steps = jnp.arange(window**2)[:, None], np.arange(window, dtype=np.float32)
    gaps = (steps[:, None] - steps)[..., None, None] ** 2

    def from_clamped(link: int) -> jax.Array:
        return link_cost(laterals[link], moves[:, None], moves, window)

    # A message [own move, clamped move, n] is the best total of the chain up to a sibling.
    messages = [values[1][:, None] + values[0] - from_clamped(0)]
    for (down, across), value in zip(laterals[1:3], values[2:], strict=True):
        # The cost is a sum over the two axes, so the best move is found one axis at a time.
        grid = messages[-1].reshape(window, window, window**2, -1)
        grid = max_plus(grid, [down * gap[..., None] for gap in gaps], axis=0)
        grid = max_plus(grid, [across * gap for gap in gaps], axis=1)
        messages.append(grid.reshape(messages[-1].shape) + value[:, None])
    closed = messages.pop() - from_clamped(3)
    best, clamped = first_maximum(maximum(closed))

    def given_clamped(message: jax.Array) -> jax.Array:
        return jnp.take_along_axis(message, clamped[None, None], 1, mode="promise_in_bounds")[:, 0]

    chosen = [first_maximum(given_clamped(closed))[1]]
    for link in (2, 1):
        cost = link_cost(laterals[link], moves, chosen[0], window)
        chosen.insert(0, first_maximum(given_clamped(messages[link - 1]) - cost)[1])
    return best, jnp.stack([clamped, *chosen])
