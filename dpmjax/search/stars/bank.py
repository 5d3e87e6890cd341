"""A star model packed into arrays, so that one compiled search serves many models.

Roots differ in shape, so each is cut into blocks of a part's size. Shapes and anchors are data.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from dpmjax.chunks import Array, ceil_div
from dpmjax.features.hog import CHANNEL_MAXIMA
from dpmjax.features.plan import MAX_SIDE
from dpmjax.models.star import PART_SIDE, Star
from dpmjax.scoring.maps import MOST_UNITS
from dpmjax.scoring.products import transform_filters
from dpmjax.scoring.springs import Springs

NARROW_REACH = 4
_BLOCK_MULTIPLE = 16


class Filters[Form](NamedTuple):
    """The blocks of all roots and all the parts, as weights or in a form made from them."""

    blocks: Form
    parts: Form


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bank:
    """The weights of all components.

    Attributes:
        filters: Blocks [blocks, 6, 6, 32] and parts [components * parts, 6, 6, 32].
        transformed: The same, as `product_kernel` takes them.
        block_offsets: [blocks, 2] where each block lies in its root.
        first_blocks: [components + 1] the bounds of each component's blocks. The rest are zero.
        anchors: [components, parts, 2].
        springs: [components, parts, 2] each. No best placement lies beyond their reach.
        biases: [components, 2].
        finest_octave: [] the last octave of roots that takes the first bias.
        unit: [] the step of 16-bit maps. No part's score is beyond their range.
        wide: Whether a part can move further than `NARROW_REACH`, so that windows need a loop.
    """

    filters: Filters[Array]
    transformed: Filters[Array]
    block_offsets: Array
    first_blocks: Array
    anchors: Array
    springs: Springs
    biases: Array
    finest_octave: Array
    unit: Array
    wide: bool = dataclasses.field(metadata={"static": True})

    @property
    def components(self) -> int:
        """The number of components."""
        return self.anchors.shape[0]

    @property
    def parts(self) -> int:
        """The number of parts in each."""
        return self.anchors.shape[1]

    def projected(self, axes: Array) -> "Bank":
        """Returns the model that runs on cells multiplied by `axes` [32, k]."""
        filters = Filters(*(each @ axes for each in self.filters))
        transformed = Filters(*map(transform_filters, filters))
        return dataclasses.replace(self, filters=filters, transformed=transformed)


def pack_star(model: Star, cell_range: Array | float = CHANNEL_MAXIMA) -> Bank:
    """Packs a model for the searches. It works on the host, and on traced weights too.

    Args:
        model: The model.
        cell_range: For features other than HOG, the length [] or [channels] of an interval that
            holds zero and all their values.
    """
    xp = model.components[0].root.__array_namespace__()
    blocks, offsets = [], []
    for component in model.components:
        rows, columns = ceil_div(np.array(component.geometry.shape), PART_SIDE)
        spare = [(0, -side % PART_SIDE) for side in component.geometry.shape]
        root = xp.pad(component.root, [*spare, (0, 0)])
        cut = root.reshape(rows, PART_SIDE, columns, PART_SIDE, -1).swapaxes(1, 2)
        blocks.append(cut.reshape(rows * columns, PART_SIDE, PART_SIDE, -1))
        offsets.append(PART_SIDE * np.indices((rows, columns)).reshape(2, -1).T)
    first_blocks = np.cumsum([0, *map(len, blocks)], dtype=np.int32)
    unused = (0, int(-first_blocks[-1] % _BLOCK_MULTIPLE))

    parts, springs, slopes, biases = (
        xp.stack([getattr(each, name) for each in model.components]).astype(np.float32)
        for name in ("filters", "springs", "slopes", "biases")
    )
    spread = xp.sum(abs(parts) * cell_range, axis=(2, 3, 4))
    reach = xp.minimum(_useful_reach(spread[..., None], springs, slopes), MAX_SIDE)
    if model.reach is not None:
        reach = xp.minimum(reach, model.reach)
    filters = Filters(
        xp.pad(xp.concat(blocks), [unused, (0, 0), (0, 0), (0, 0)]).astype(np.float32),
        parts.reshape(-1, *parts.shape[2:]),
    )
    return Bank(
        filters=filters,
        transformed=Filters(*map(transform_filters, filters)),
        block_offsets=np.pad(np.concatenate(offsets), [unused, (0, 0)]).astype(np.int32),
        first_blocks=first_blocks,
        anchors=np.array([each.geometry.anchors for each in model.components], np.int32),
        springs=Springs(springs, slopes, reach.astype(np.int32)),
        biases=biases,
        finest_octave=np.array(-model.extra_octave, np.int32),
        unit=xp.asarray(spread.max() / MOST_UNITS + 1e-20, np.float32),
        wide=model.reach is None or model.reach > NARROW_REACH,
    )


def _useful_reach(spread: Array, springs: Array, slopes: Array) -> Array:
    """Returns the distance [components, parts, 2] beyond which no gain can pay for the move.

    A filter's responses differ by at most `spread`, and there is always a valid place within a
    part's side of the anchor. Stopping here leaves an unbounded distance transform exact.
    """
    xp = spread.__array_namespace__()
    rest = xp.abs(slopes) / (2 * springs)
    return xp.ceil(rest + xp.sqrt(spread / springs + (PART_SIDE + rest) ** 2))
