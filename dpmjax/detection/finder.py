"""One class's pure stages, from a pyramid to detections. Every way to detect calls these."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from dpmjax._kernels.arrays import Array, namespace
from dpmjax.detection.boxes import clip_boxes
from dpmjax.detection.detections import Detections
from dpmjax.detection.settings import Settings
from dpmjax.detection.suppression import Overlap, choose, lowest_voter
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.model import Model
from dpmjax.scoring.extents import Frames, box_moves, regress_boxes
from dpmjax.search.placements import Placements, Query

_ANY_NUMBER = 2**30
_MOVED_AGAIN = 3  # Cells of a feature map, along a box's shorter side.
_STATIC = {"static": True}

Shape = tuple[int, ...] | Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Finder:
    """A class and its settings as a pytree, so that classes of one shape share their programs.

    Attributes:
        weights: Those of each call of the search.
        queries: What each call is asked. Their threshold is low enough for all voters.
        frames: The filters' shapes.
        components: [views] the component that each view shows.
        regression: [views, 4, 2 * filters + 1] if boxes are regressed from the parts.
        box_filters: [4, 5, 5, channels] if they are regressed from a feature map.
        overlap: The rule of suppression.
        margin: [] how much less than a detection its voters may score, if there is voting.
        threshold: [] the score that a detection must exceed.
        top_k: [] the most detections to report.
        rescored: [] how many of the best hypotheses are rescored.
        logistic: [2] the slope and offset of the log odds, or NaN.
        search: The method's search.
        rescore: Its way to rescore, if it does.
    """

    weights: list[Any]
    queries: list[Query]
    frames: Frames
    components: Array
    regression: Array | None
    box_filters: Array | None
    overlap: Overlap
    margin: Array | None
    threshold: Array
    top_k: Array
    rescored: Array
    logistic: Array
    search: Callable[..., Placements] = dataclasses.field(metadata=_STATIC)
    rescore: Callable[..., Placements] | None = dataclasses.field(metadata=_STATIC)

    @staticmethod
    def of(model: Model, settings: Settings) -> "Finder":
        """Prepares a model of one class. Its weights and the threshold may be traced."""
        method, refines = settings.method, settings.box_regression
        threshold = namespace(settings.threshold).asarray(settings.threshold, np.float32)
        margin = np.array(model.voting, np.float32) if refines and model.voting else None
        least, weights = lowest_voter(threshold, margin), method.weights(model)
        aids = [method.aids(model, each, number, least) for number, each in enumerate(weights)]
        usual = Overlap.of("own" if model.family == "star" else "smaller", model.covered)
        return Finder(
            weights=weights,
            queries=[Query(least, each, enough=np.int32(0)) for each in aids],
            frames=Frames.of(model),
            components=model.view_components,
            regression=model.regression if refines else None,
            box_filters=model.box_filters if refines else None,
            overlap=usual if model.overlap is None else Overlap.of("union", model.overlap),
            margin=margin,
            threshold=threshold,
            top_k=np.array(min(settings.top_k or _ANY_NUMBER, _ANY_NUMBER), np.int32),
            rescored=np.array(min(settings.top_k or method.rescored, _ANY_NUMBER), np.int32),
            logistic=np.full(2, np.nan, np.float32) if model.logistic is None else model.logistic,
            search=method.search,
            rescore=method.rescore if method.rescored else None,
        )

    @property
    def least(self) -> Array:
        """[] the score that a placement must exceed to be of any use."""
        return self.queries[0].threshold

    def find(
        self, pyramid: Pyramid, roots: Sequence, encoded: Any, shape: Shape, room: int, most: int
    ) -> Detections:
        """Returns `most` rows, made of the best `room` placements in a whole pyramid."""
        queries = [dataclasses.replace(each, encoded=encoded, room=room) for each in self.queries]
        calls = [(w, pyramid, own) for w, own in zip(self.weights, roots, strict=True)]
        found = [self.search(*call, query) for call, query in zip(calls, queries, strict=True)]
        if self.rescore:
            pairs = zip(calls, found, self.to_rescore(found), strict=True)
            found = [self.rescore(*call, each, chosen) for call, each, chosen in pairs]
        best = self.numbered(found).best(room).located(self.frames, pyramid.levels)
        return self.finish(self.moved(best, pyramid.feature_map, shape), shape, most)

    def moved(self, found: Placements, feature_map: Array | None, shape: Shape) -> Placements:
        """Moves located placements' boxes by the box filters, if there are any."""
        if self.box_filters is None or feature_map is None or not len(found):
            return found
        move, xp = box_moves(self.box_filters, feature_map), namespace(found.boxes)
        boxes = clip_boxes(move(clip_boxes(found.boxes, shape), shape), shape)
        # A second move sees the object from nearer, unless the map is too coarse to show more.
        down, across = (
            (boxes[:, 3 - axis] - boxes[:, 1 - axis]) * feature_map.shape[axis] / shape[axis]
            for axis in (0, 1)
        )
        large = xp.minimum(down, across) >= _MOVED_AGAIN
        return found.replace(boxes=xp.where(large[:, None], move(boxes, shape), boxes))

    def to_rescore(self, found: Sequence[Placements]) -> list[Array]:
        """Marks [slots] the best hypotheses among all that were found in a photo."""
        xp = namespace(scores := [each.scores for each in found])
        ranked = xp.sort(xp.concat(scores))
        least = ranked[xp.maximum(len(ranked) - self.rescored, 0)]
        return [(each >= least) & (each > -np.inf) for each in scores]

    @staticmethod
    def numbered(found: Sequence[Placements]) -> Placements:
        """Joins the results of all calls of the search, each of which counts its views from 0."""
        return Placements.joined(
            [each.replace(views=each.views + n) for n, each in enumerate(found)]
        )

    def survivors(
        self, found: Placements, shape: Shape, most: int = _ANY_NUMBER
    ) -> tuple[Array, Array, Array]:
        """Is `choose` for located placements, once their boxes are regressed and clipped."""
        boxes = clip_boxes(found.boxes, shape)
        if self.regression is not None:
            weights = namespace(found.views).asarray(self.regression)[found.views]
            boxes = clip_boxes(regress_boxes(weights, boxes, found.filter_boxes), shape)
        return choose(boxes, found.scores, self.threshold, self.overlap, self.margin, most)

    def finish(self, found: Placements, shape: Shape, most: int = _ANY_NUMBER) -> Detections:
        """Makes detections of all the located placements in a photo, on the host or the device."""
        xp = namespace(found.scores)
        rows, boxes, count = self.survivors(found, shape, most)
        found, count = found[rows], xp.minimum(count, self.top_k)
        used = xp.arange(len(found)) < count
        scores = xp.where(used, found.scores, -np.inf)
        # Suppression goes best first, so it is right down to where a search stopped looking.
        sure = xp.sum(lowest_voter(scores, self.margin) > found.floor)
        return Detections(
            boxes=boxes * used[:, None],
            scores=scores,
            probabilities=xp.where(used, probabilities(self.logistic, found.scores), 0),
            classes=xp.zeros_like(found.views),
            parts=found.filter_boxes[:, 1:] * used[:, None, None],
            components=xp.asarray(self.components)[found.views] * used,
            partial_scores=xp.where(used[:, None], found.partial_scores, -np.inf),
            count=count,
            overflowed=(found.floor > self.least) & (sure < self.top_k),
            **dict(zip(("work", "lookups", "pca_products"), found.work, strict=True)),
        )


def probabilities(logistic: Array, scores: Array) -> Array:
    """Returns the chance [n] that each detection is right, given the log odds' slope and offset."""
    xp = namespace(logistic, scores)
    with np.errstate(invalid="ignore"):  # A model that is not calibrated has NaN.
        return xp.exp(-xp.logaddexp(0, -(logistic[0] * scores + logistic[1])))
