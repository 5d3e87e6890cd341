"""A star model packed into arrays, so that one compiled search serves many models.

Roots differ in shape, so each is cut into blocks of a part's size. Shapes and anchors are data.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from dpmjax._kernels.arrays import Array, ceil_div, namespace
from dpmjax._kernels.correlate import FilterSet
from dpmjax._kernels.pooling import NARROW_REACH
from dpmjax.features.plan import MAX_SIDE
from dpmjax.models.model import Model
from dpmjax.models.star import PART_SIDE
from dpmjax.scoring.springs import Springs

# Numbers of blocks are rounded up to these, so that models share their programs.
_ALL_BLOCKS = 16
_BLOCKS_OF_A_ROOT = 4


class Filters[Form](NamedTuple):
    """The blocks of all roots and all the parts, as weights or in a form made from them."""

    blocks: Form
    parts: Form


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bank:
    """The weights of all components.

    Attributes:
        filters: Blocks [blocks, 6, 6, channels] and parts [components * parts, 6, 6, channels].
        block_offsets: [blocks, 2] where each block lies in its root.
        first_blocks: [components + 1] the bounds of each component's blocks. The rest are zero.
        anchors: [components, parts, 2].
        springs: [components * parts, 2] each.
        biases: [components, 2].
        finest_octave: [] the last octave of roots that takes the first bias.
        most_blocks: No root has more.
    """

    filters: Filters[FilterSet]
    block_offsets: Array
    first_blocks: Array
    anchors: Array
    springs: Springs
    biases: Array
    finest_octave: Array
    most_blocks: int = dataclasses.field(metadata={"static": True})

    @property
    def components(self) -> int:
        """The number of components."""
        return self.anchors.shape[0]

    @property
    def parts(self) -> int:
        """The number of parts in each."""
        return self.anchors.shape[1]

    def projected(self, axes: Array) -> "Bank":
        """Returns the model that runs on cells multiplied by `axes` [channels, k]."""
        with jax.default_matmul_precision("highest"):
            filters = Filters(*(FilterSet.of(each.weights @ axes) for each in self.filters))
        return dataclasses.replace(self, filters=filters)


def pack_star(model: Model) -> Bank:
    """Packs a model of one class for the searches. Its weights may be traced."""
    xp, blocks, offsets = namespace(model.components), [], []
    for component in model.components:
        rows, columns = ceil_div(np.array(component.geometry.shape), PART_SIDE)
        spare = [(0, -side % PART_SIDE) for side in component.geometry.shape]
        root = xp.pad(component.root, [*spare, (0, 0)])
        cut = root.reshape(rows, PART_SIDE, columns, PART_SIDE, -1).swapaxes(1, 2)
        blocks.append(cut.reshape(rows * columns, PART_SIDE, PART_SIDE, -1))
        offsets.append(PART_SIDE * np.indices((rows, columns)).reshape(2, -1).T)
    first_blocks = np.cumsum([0, *map(len, blocks)], dtype=np.int32)
    unused = (0, int(-first_blocks[-1] % _ALL_BLOCKS))
    roots = xp.pad(xp.concat(blocks), [unused, (0, 0), (0, 0), (0, 0)]).astype(np.float32)
    parts, springs, slopes, biases = (
        xp.concat([getattr(each, name) for each in model.components]).astype(np.float32)
        for name in ("filters", "springs", "slopes", "biases")
    )
    reach = MAX_SIDE if model.reach is None else model.reach
    return Bank(
        filters=Filters(FilterSet.of(roots), FilterSet.of(parts)),
        block_offsets=np.pad(np.concatenate(offsets), [unused, (0, 0)]).astype(np.int32),
        first_blocks=first_blocks,
        anchors=np.array([each.anchors for each in model.geometries], np.int32),
        springs=Springs(springs, slopes, np.full(springs.shape, reach, "i4"), reach > NARROW_REACH),
        biases=biases.reshape(-1, 2),
        finest_octave=np.array(-model.extra_octave, np.int32),
        most_blocks=ceil_div(max(map(len, blocks)), _BLOCKS_OF_A_ROOT) * _BLOCKS_OF_A_ROOT,
    )
