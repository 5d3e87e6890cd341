"""The cost of moving a star's part along one axis, and its extremes over ranges of moves."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpmjax.chunks import Array


class Springs(NamedTuple):
    """Convex costs spring * d² + slope * d, infinite where |d| > reach. All fields broadcast."""

    spring: Array
    slope: Array
    reach: Array

    def along(self, axis: int) -> "Springs":
        """Selects y or x from fields [..., 2]."""
        return Springs(*(field[..., axis] for field in self))

    def cost(self, move: Array) -> jax.Array:
        """Returns the cost of whole moves."""
        cells = jnp.asarray(move, jnp.float32)
        return jnp.where(
            jnp.abs(move) <= self.reach, (self.spring * cells + self.slope) * cells, jnp.inf
        )

    def least_cost(self, low: Array, high: Array) -> jax.Array:
        """Returns the least cost of the moves from `low` to `high`, or infinity for none."""
        cheapest = jnp.clip(jnp.round(self._rest), -self.reach, self.reach).astype(low.dtype)
        return jnp.where(low <= high, self.cost(jnp.clip(cheapest, low, high)), jnp.inf)

    def affordable(self, budget: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the first and last move that cost at most `budget`. With none, first > last."""
        squared = self._rest**2 + budget / self.spring
        radius = jnp.where(squared >= 0, jnp.sqrt(jnp.abs(squared)) + 1e-3, -1)
        low = jnp.clip(jnp.ceil(self._rest - radius), -self.reach, self.reach + 1)
        high = jnp.clip(jnp.floor(self._rest + radius), -self.reach - 1, self.reach)
        return low.astype(int), high.astype(int)

    @property
    def _rest(self) -> Array:
        return -self.slope / (2 * self.spring)
