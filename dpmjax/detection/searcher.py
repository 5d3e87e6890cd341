"""Runs one class's stages from the host, a piece at a time, for detection and for training."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from dpmjax._kernels.arrays import Array
from dpmjax._runtime.compilation import Bundle, compiled
from dpmjax._runtime.devices import OnEachDevice
from dpmjax.detection.detections import Detections
from dpmjax.detection.finder import Finder
from dpmjax.detection.layout import PooledTarget, Sampling, Target
from dpmjax.detection.pieces import Piece, lay_out
from dpmjax.detection.settings import Settings
from dpmjax.features.base import Features
from dpmjax.features.networks.network import Network
from dpmjax.features.plan import CELL_SIZE, Levels, Scales
from dpmjax.features.pyramid import Pyramid
from dpmjax.models.model import Model, content_of
from dpmjax.search.placements import Placements

# One object makes about this many placements in a piece, all but one of which are suppressed.
_PLACEMENTS_PER_OBJECT = 16
_MOST_KEPT = 64


class Searcher:
    """A class, ready to search with some settings.

    Attributes:
        model: A model of that one class.
        settings: The options as they apply to it.
        finder: Its pure stages.
        target: What it searches.
        encoder: How its method encodes a pyramid, if it does.
        encoding: Equal for searchers whose encoders are.
        room: If not 0, for how many candidates a batch of photos needed room.
        extra_octave: Whether its levels under the 4-pixel octave have 2-pixel cells. None if it
            needs no such level, and so can share a pyramid of either kind.
    """

    def __init__(self, model: Model, settings: Settings) -> None:
        model.check()
        self.model, self.settings, self.finder = model, settings, Finder.of(model, settings)
        self.room = 0
        self.encoder = settings.method.encoder(model)
        self.encoding = self.encoder and (self.encoder[0], content_of(self.encoder[1]))
        geometries = tuple(model.geometries[number] for number in model.view_components)
        sizes = tuple(settings.min_size or model.native_heights[n] for n in model.view_components)
        context = max(each.context(model.reach) for each in geometries)
        limits = settings.levels_per_octave, sizes, settings.max_size, context
        self.target = Target(settings.method, geometries, *limits)
        pairs = zip(sizes, geometries, strict=True)
        finest_cell = min(size / each.shape[0] / 2 ** (each.depth - 1) for size, each in pairs)
        self.extra_octave = model.extra_octave if finest_cell < CELL_SIZE / 2 else None
        if isinstance(model.features, Network):
            asked = dataclasses.replace(
                self.target, min_sizes=(settings.min_size or 0,) * len(sizes)
            )
            map_cells, self.extra_octave = model.features.map_cells, None
            self.target = PooledTarget(**vars(asked), aspects=model.aspects, map_cells=map_cells)

    @functools.cached_property
    def on_devices(self) -> OnEachDevice[tuple[Finder, Features]]:
        """The finder and the features, which are uploaded once."""
        return OnEachDevice((self.finder, self.model.features))

    @functools.cached_property
    def sampling(self) -> Sampling:
        """The pyramid that it needs when it runs alone."""
        scales = Scales(self.target.per_octave, bool(self.extra_octave))
        return Sampling.of(scales, self.model.features)

    @property
    def features(self) -> Features:
        """The features, with their weights on this thread's device."""
        return self.on_devices.here()[1]

    def lay_out(self, shape: tuple[int, ...], steps: frozenset[int] | None = None) -> list[Piece]:
        """Returns the pieces that it alone needs in a photo. With `steps`, one for each chain."""
        target = dataclasses.replace(self.target, steps=steps)
        return lay_out((shape[0], shape[1]), (target,), self.sampling)

    def search(
        self,
        pyramid: Pyramid,
        roots: Sequence[Bundle],
        shared: dict | None = None,
        attempt: int = 0,
    ) -> list[Placements]:
        """Returns all slots of each call of the search in a piece, on the host.

        Args:
            pyramid: The piece's features.
            roots: Its roots for this class.
            shared: Keeps the piece's encodings for other classes.
            attempt: How often a search for the `top_k` has stopped too soon.
        """
        finder, shared = self.on_devices.here()[0], {} if shared is None else shared
        asked: dict[str, Any] = {}
        if self.encoder:
            with shared.setdefault("lock", threading.Lock()):  # Classes may search side by side.
                if self.encoding not in shared:
                    shared[self.encoding] = _encode(*self.encoder, pyramid)
            asked["encoded"] = shared[self.encoding]
        if top_k := self.settings.top_k:
            enough = (1 + _PLACEMENTS_PER_OBJECT * (top_k - 1)) * 8**attempt
            asked["enough"] = np.int32(min(enough, 2**30))
        return [
            _call(finder.search, weights, pyramid, own, (dataclasses.replace(query, **asked),))
            .on_host()
            for weights, own, query in zip(finder.weights, roots, finder.queries, strict=True)
        ]  # fmt: skip

    def rescore(
        self, call: int, pyramid: Pyramid, roots: Bundle, found: Placements, chosen: Array
    ) -> Placements:
        """Places exactly the parts of the `chosen` [slots] in the result of one call."""
        if not chosen.any():
            return found
        weights = self.on_devices.here()[0].weights[call]
        return _call(
            self.settings.method.rescore, weights, pyramid, roots, (found, chosen)
        ).on_host()

    def hits(
        self, levels: Levels, found: Sequence[Placements], least: float | None = None
    ) -> Placements:
        """Returns those of a piece's placements that score above `least`, with their boxes.

        By default these are all that can be a detection, or vote on one.
        """
        least = float(self.finder.least) if least is None else least
        hits = Finder.numbered([each.on_host(least) for each in found])
        # A photo's pieces add up to more work than float32 counts exactly.
        return hits.located(self.finder.frames, levels).replace(work=hits.work.astype(float))

    def finish(
        self, hits: Sequence[Placements], shape: tuple[int, ...], feature_map: Array | None = None
    ) -> Detections:
        """Returns the detections in a photo, given the hits in all its pieces."""
        filters = len(self.finder.frames.zooms)
        steps = filters if self.model.family == "star" else self.model.geometries[0].depth
        if not hits:
            nothing = np.zeros(0, np.float32)
            empty = Placements.empty(0, filters, steps, np)
            hits = [
                empty.replace(
                    boxes=nothing.reshape(0, 4), filter_boxes=nothing.reshape(0, filters, 4)
                )
            ]
        moved = self.finder.moved(Placements.joined(hits), feature_map, shape)
        found = self.finder.finish(moved, shape, int(self.finder.top_k))
        return self.named(found).trimmed()

    def named(self, found: Detections) -> Detections:
        """Gives detections the name of this class."""
        return dataclasses.replace(found, names=self.model.labels)


_recent: dict[Hashable, Searcher] = {}


def searcher_for(model: Model, settings: Settings) -> Searcher:
    """Keeps recent searchers, since preparing a star takes a tenth as long as running it."""
    if any(
        isinstance(each, jax.core.Tracer) for each in jax.tree.leaves((model, settings.threshold))
    ):
        return Searcher(model, settings)
    # The key and the copy are of what the model holds now: its arrays may be changed in place.
    settings = dataclasses.replace(settings, threshold=float(settings.threshold))
    key = content_of(model), settings
    searcher = _recent.pop(key, None) or Searcher(jax.tree.map(np.array, model), settings)
    _recent[key] = searcher
    for oldest in list(_recent)[:-_MOST_KEPT]:
        _recent.pop(oldest, None)
    return searcher


def grouped(searchers: Sequence[Searcher]) -> list[tuple[Sampling, list[Searcher]]]:
    """Gathers those that can share a pyramid: they agree on its features and its scales."""
    extra = {each.target.per_octave for each in searchers if each.extra_octave}
    groups = collections.defaultdict(list)
    for each in dict.fromkeys(searchers):
        per_octave, features = each.target.per_octave, each.model.features
        scales = Scales(per_octave, per_octave in extra and each.extra_octave is not False)
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(features))
        groups[Sampling.of(scales, features), traced or content_of(features)].append(each)
    return [(sampling, members) for (sampling, _), members in groups.items()]


@functools.partial(compiled, static_argnames="stage")
def _call(
    stage: Callable, weights: Any, pyramid: Pyramid, roots: Bundle, more: tuple
) -> Placements:
    return stage(weights, pyramid, roots.opened(), *more)


@functools.partial(compiled, static_argnames="encode")
def _encode(encode: Callable, basis: np.ndarray, pyramid: Pyramid) -> Any:
    return encode(basis, pyramid)
