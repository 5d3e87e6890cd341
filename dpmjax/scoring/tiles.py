"""A rectangle of places in each level of a pyramid, cut into numbered square tiles."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax.chunks import Array, Tiling, ceil_div


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """The places of a filter in all levels.

    Attributes:
        tiling: The tiles of each level.
        origin: [entries, 2] the first place in each level.
        extent: [entries, 2] the rows and columns of places in each level.
        count: [] the number of tiles.
        side: The places along a tile's side.
        capacity: The tiles that a search has room for, at least `count`.
    """

    tiling: Tiling
    origin: Array
    extent: Array
    count: Array
    side: int = dataclasses.field(metadata={"static": True})
    capacity: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def covering(
        cls, origin: np.ndarray, extent: np.ndarray, side: int, min_capacity: int = 1
    ) -> "Tiles":
        """Tiles rectangles on the host. The capacity is `min_capacity` times a power of two."""
        extent = extent.astype(np.int32)
        shape = ceil_div(extent, side)
        ends = np.cumsum(shape.prod(axis=1), dtype=np.int32)
        capacity = min_capacity
        while capacity < ends[-1]:
            capacity *= 2
        tiling = Tiling(np.insert(ends[:-1], 0, 0), shape)
        origin = np.broadcast_to(origin, extent.shape).astype(np.int32)
        return cls(tiling, origin, extent, np.asarray(ends[-1]), side, capacity)

    def locate(self, tiles: jax.Array) -> tuple[jax.Array, ...]:
        """Returns the level [n], first place [n, 2] and valid places [side, side, n] of tiles."""
        level, tile, exists = self.tiling.locate(tiles)
        room = jnp.asarray(self.extent)[level] - tile * self.side
        steps = jnp.arange(self.side)[:, None]
        valid = (steps < room[:, 0])[:, None] & (steps < room[:, 1]) & exists
        return level, jnp.asarray(self.origin)[level] + tile * self.side, valid
