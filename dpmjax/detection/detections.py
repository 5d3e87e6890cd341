"""The result of detection."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from dpmjax._kernels.arrays import namespace
from dpmjax._runtime.packing import packable

_ROWS = ("boxes", "scores", "probabilities", "classes", "parts", "components", "partial_scores")
_SUMS = ("count", "work", "lookups", "pca_products")


@packable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Detections:
    """The objects found in one image, best first. It is a pytree.

    `detect` returns NumPy arrays with a row for each object. `detect_fixed` returns JAX arrays with
    a fixed number of rows, of which those past `count` score minus infinity.

    Attributes:
        boxes: [n, 4] x1, y1, x2, y2 in pixels, half-open, clipped to the image.
        scores: [n] raw, as the filters and springs give them.
        probabilities: [n] the chance that each is right. NaN where its model is not calibrated.
        classes: [n] the class of each, as an index into `names`.
        parts: [n, parts, 4] the unclipped boxes of the parts below the root, coarse to fine.
            Where models with different numbers of parts ran together, the rest is NaN.
        components: [n] the component of its class that found each.
        partial_scores: [n, steps] the score after each depth of a coarse-to-fine search, or after
            a star's root and each of its parts.
        count: How many objects were found. With fixed rows it may exceed their number.
        overflowed: Whether a capacity of `detect_fixed` was too small. Then weaker objects may be
            missing, and voting lacked its weakest voters.
        work: The cells that entered a product with a full filter, padding included.
        lookups: The cells whose product with a filter was looked up instead.
        pca_products: The cells that entered a product with a filter in the PCA's subspace.
        names: The label of each class that was sought.
    """

    boxes: Any
    scores: Any
    probabilities: Any
    classes: Any
    parts: Any
    components: Any
    partial_scores: Any
    count: Any
    overflowed: Any = False
    work: Any = 0
    lookups: Any = 0
    pca_products: Any = 0
    names: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def labels(self) -> np.ndarray:
        """[n] the name of each one's class."""
        return np.array(self.names, str)[np.asarray(self.classes)]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> "Detections":
        """Selects detections by a slice, a mask or an array of indices."""
        columns = {name: getattr(self, name)[rows] for name in _ROWS}
        count = (columns["scores"] > -np.inf).sum()
        return Detections(**vars(self) | columns | {"count": count})

    def of_photo(self, number: int) -> "Detections":
        """Selects one image of a batch."""
        return Detections(**{n: v if n == "names" else v[number] for n, v in vars(self).items()})

    def after(self, earlier: "Detections | None") -> "Detections":
        """Adds the work of an earlier attempt, if there was one."""
        names = _SUMS[1:] if earlier is not None else ()
        return dataclasses.replace(
            self, **{n: getattr(self, n) + getattr(earlier, n) for n in names}
        )

    def trimmed(self) -> "Detections":
        """Returns one image's detections as `detect` does: on the host, with no unused row."""
        rows = {name: np.asarray(getattr(self, name))[: int(self.count)] for name in _ROWS}
        sums = {name: int(getattr(self, name)) for name in _SUMS}
        return Detections(**rows, **sums, overflowed=bool(self.overflowed), names=self.names)


def no_detections() -> Detections:
    """Returns the result for a photo that was not searched."""
    shapes = (0, 4), 0, 0, (0, 0, 4), (0, 0)
    boxes, scores, chances, parts, partial = (np.zeros(shape, np.float32) for shape in shapes)
    return Detections(boxes, scores, chances, np.zeros(0, int), parts, np.zeros(0, int), partial, 0)


def merge(each: Sequence[Detections], most: int | None = None) -> Detections:
    """Joins the results of different classes, best first, in up to `most` rows."""
    if len(each) == 1:
        return each[0]
    xp = namespace([found.scores for found in each])
    firsts = itertools.accumulate((len(found.names) for found in each), initial=0)
    each = [
        dataclasses.replace(f, classes=f.classes + n) for f, n in zip(each, firsts, strict=False)
    ]
    order = xp.argsort(-xp.concat([found.scores for found in each]), stable=True)[:most]

    def joined(name: str) -> Any:
        arrays = [getattr(found, name) for found in each]
        width = max(array.shape[1:] for array in arrays)
        pads = [
            [(0, 0), *((0, w - n) for w, n in zip(width, a.shape[1:], strict=True))] for a in arrays
        ]
        return xp.concat([
            array if array.shape[1:] == width else xp.pad(array, pad, constant_values=np.nan)
            for array, pad in zip(arrays, pads, strict=True)
        ])[order]  # fmt: skip

    return Detections(
        **{name: joined(name) for name in _ROWS},
        **{name: sum(getattr(found, name) for found in each) for name in _SUMS},
        overflowed=sum(found.overflowed for found in each) > 0,
        names=sum((found.names for found in each), ()),
    )
