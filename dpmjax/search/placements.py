"""What every search is asked, and what it returns."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.arrays import namespace
from dpmjax.features.plan import Levels
from dpmjax.scoring.extents import Frames

_ROWS = ("scores", "views", "levels", "places", "partial_scores", "boxes", "filter_boxes")
# The kinds of work, to be multiplied by a number of cells.
FILTERED, LOOKED_UP, PROJECTED = np.eye(3, dtype=np.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Query:
    """What a search is asked for. It may also return placements that score less.

    Attributes:
        threshold: [] the score to beat.
        aids: What its method prepared beside the weights, such as lookup tables.
        encoded: The pyramid's cells as its method encodes them, if it does.
        enough: [] if not 0, it may stop at a higher floor that this many placements beat.
        room: If given, it need only return the best so many.
    """

    threshold: Any = -np.inf
    aids: Any = None
    encoded: Any = None
    enough: Any = 0
    room: int | None = dataclasses.field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Placements:
    """Placements of either family, on the device or on the host. Index it to select rows.

    Attributes:
        scores: [slots] minus infinity where a slot is unused or its placement was pruned.
        views: [slots] which of the model's `views` each is of.
        levels: [slots] the root's entry in the table of levels.
        places: [slots, filters, 2] each filter's top left cell in its own level, the root's first.
        partial_scores: [slots, steps] the score after each depth of `cf`, or each of a star's
            filters. A hierarchy's `exact` leaves it at minus infinity.
        count: [] no slot from this one on is in use.
        floor: [] a search that stopped short missed nothing above this score.
        work: [3] the cells that met a full filter, a lookup table, and a filter in a subspace.
        boxes: [slots, 4] the objects in pixels, once `located` has added them.
        filter_boxes: [slots, filters, 4] the same for the filters.
    """

    scores: Any
    views: Any
    levels: Any
    places: Any
    partial_scores: Any
    count: Any
    floor: Any
    work: Any
    boxes: Any = None
    filter_boxes: Any = None

    @staticmethod
    def empty(slots: int, filters: int, steps: int, xp: Any = jnp) -> "Placements":
        """Returns unused slots, as arrays of JAX or of NumPy."""
        scores, partial_scores, floor = (
            xp.full(shape, -np.inf, np.float32) for shape in (slots, (slots, steps), ())
        )
        views, levels, places = (xp.zeros((slots, *s), np.int32) for s in [(), (), (filters, 2)])
        count, work = xp.asarray(slots, np.int32), xp.zeros(3, np.float32)
        return Placements(scores, views, levels, places, partial_scores, count, floor, work)

    @staticmethod
    def joined(each: Sequence["Placements"]) -> "Placements":
        """Returns the slots of one or more, in order, with all their work."""
        if len(each) == 1:
            return each[0]
        xp, names = namespace([one.scores for one in each]), each[0].rows
        return Placements(
            **{name: xp.concat([getattr(one, name) for one in each]) for name in names},
            count=sum(map(len, each)),
            floor=xp.array([one.floor for one in each]).max(),
            work=sum(one.work for one in each),
        )

    @property
    def rows(self) -> dict[str, Any]:
        """The fields that have a row for each slot."""
        return {name: rows for name in _ROWS if (rows := getattr(self, name)) is not None}

    def replace(self, **fields: Any) -> "Placements":
        """Returns a copy with some other fields."""
        return Placements(**vars(self) | fields)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, slots: Any) -> "Placements":
        rows = {name: column[slots] for name, column in self.rows.items()}
        return self.replace(**rows, count=len(rows["scores"]))

    def best_first(self) -> "Placements":
        """Sorts by falling score, and leaves equals in order."""
        return self[namespace(self.scores).argsort(-self.scores, stable=True)]

    def best(self, room: int) -> "Placements":
        """Keeps the best so many, and raises the floor to the next one's score."""
        if len(self) <= room:
            return self
        scores, slots = jax.lax.top_k(self.scores, room + 1)
        return self[slots[:room]].replace(floor=jnp.maximum(self.floor, scores[room]))

    def located(self, frames: Frames, table: Levels) -> "Placements":
        """Adds their boxes, given the model's frames and the pyramid's table of levels."""
        xp = namespace(self.levels)
        sides = xp.stack([table.cell_width, table.cell_size] * 2, axis=1)
        cell, origin = (xp.asarray(a)[self.levels] for a in (sides, table.origin))
        boxes, filter_boxes = frames.boxes(self.views, self.places, cell, origin)
        return self.replace(boxes=boxes, filter_boxes=filter_boxes)

    def on_host(self, least: float | None = None) -> "Placements":
        """Returns NumPy arrays: all slots, or else only those that score above `least`."""
        host = Placements(*(a if a is None else np.asarray(a) for a in vars(self).values()))
        return host if least is None else host[np.flatnonzero(host.scores[: host.count] > least)]
