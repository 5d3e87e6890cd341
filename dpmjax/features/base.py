"""What every kind of feature says about itself."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import jax
import numpy as np

from dpmjax._kernels.arrays import Array
from dpmjax._kernels.strips import Ribbon
from dpmjax.errors import InputError

MAX_REACH = 32


class Features:
    """How pixels become cells. A subclass sets these attributes, and defines `cells`.

    It is a pytree whose only leaves are its `weights`. Its other attributes must be hashable.

    Attributes:
        name: What a model file calls it.
        channels: The numbers in a cell.
        reach: How many cells away, up to 32, a pixel can still change a cell. None stands for any
            distance: then each size of photo compiles its own program, and none is cut into crops.
        mirror_order: The channel that each becomes when the image is flipped left to right. None
            if there is no such order, and then models are not mirrored.
        weights: Arrays by name that `cells` needs, if any. A model file holds them.
    """

    name: str
    channels: int
    reach: int | None = 1
    mirror_order: Sequence[int] | None = None
    weights: dict[str, Array] | None = None

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)
        if "cells" in vars(cls) and "of_ribbon" not in vars(cls):  # A parent's would not call it.
            cls.of_ribbon, cls.halo = Features.of_ribbon, Features.halo  # type: ignore[method-assign]

    def cells(self, image: jax.Array, cell_size: int) -> jax.Array:
        """Returns [height / cell_size, width / cell_size, channels]. It must be pure JAX.

        Args:
            image: [height, width, 3] float32 RGB from 0 to 255. Its sides are whole cells. Unless
                `reach` is None it is a piece of a level, with the level's edge pixels repeated.
            cell_size: The side of a cell in pixels: 4 or 8, or 2 in a star's extra octave.
        """
        raise NotImplementedError

    @property
    def outside(self) -> np.ndarray:
        """[channels] the cell that lies beyond the image."""
        return np.zeros(self.channels, np.float32)

    @property
    def codebook(self) -> np.ndarray | None:
        """[K, channels] codewords that suit any photos, if there are such."""
        return None

    def picture(self, weights: np.ndarray) -> np.ndarray:
        """Draws what a filter [rows, columns, channels] rewards, as a grey or an RGB image."""
        return np.linalg.norm(weights.clip(0), axis=-1)

    def mirrored(self, cells: Array) -> Array:
        """Flips cells or filters [..., rows, columns, channels] left to right."""
        if self.mirror_order is None:
            raise InputError(f"{self.name} features have no mirror_order, so cannot be mirrored")
        return cells[..., ::-1, :][..., np.asarray(self.mirror_order)]

    @property
    def halo(self) -> int:
        """How many more rows of cells `of_ribbon` takes than it returns."""
        return 2 * (self.reach or 0)

    def of_ribbon(self, ribbon: Ribbon) -> jax.Array:
        """Is `cells` for stacked strips of levels. It leaves out those that only give context."""
        reach = self.halo // 2
        cells = self.checked_cells(ribbon.image(reach), ribbon.cell_size)
        return cells[reach : -reach or None, reach : -reach or None]

    def checked_cells(self, image: jax.Array, cell_size: int) -> jax.Array:
        """Is `cells`, and refuses a result of the wrong shape."""
        cells = self.cells(image, cell_size)
        wanted = image.shape[0] // cell_size, image.shape[1] // cell_size, self.channels
        if cells.shape != wanted:
            raise InputError(
                f"{self.name} features must have the shape {wanted} for an image of {image.shape} "
                f"and cells of {cell_size} pixels, not {cells.shape}"
            )
        return cells

    def tree_flatten(self) -> tuple[tuple, Hashable]:
        """Returns the weights, and all else."""
        return (self.weights,), tuple(item for item in vars(self).items() if item[0] != "weights")

    @classmethod
    def tree_unflatten(cls, attributes: Any, children: tuple) -> Self:
        """Is the inverse of `tree_flatten`."""
        features = object.__new__(cls)
        vars(features).update(attributes, weights=children[0])
        return features

    def __repr__(self) -> str:
        return f"<{self.name} features of {self.channels} channels>"


class Given(Features):
    """Stands for cells that the caller computes, and hands to `pyramid_from_levels`."""

    name = "given"

    def __init__(self, channels: int) -> None:
        self.channels = channels

    def cells(self, image: jax.Array, cell_size: int) -> jax.Array:
        """Refuses."""
        raise InputError(
            f"the model takes {self.channels} channels of your own: give it their `Features`, "
            "or call detect_in_pyramid"
        )
