"""From photos to labelled boxes."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Unpack

import chex
import jax
import numpy as np

from dpmjax._runtime.hosts import on_all_hosts, require_same
from dpmjax.detection.detections import Detections, merge
from dpmjax.detection.hierarchy_search import HierarchySearch
from dpmjax.detection.layout import lay_out
from dpmjax.detection.model_search import ModelSearch, Piece
from dpmjax.detection.scan import batch_size, scan
from dpmjax.detection.settings import Options, Settings, settings_for, sizes_sought
from dpmjax.detection.star_search import StarSearch
from dpmjax.errors import InputError
from dpmjax.features.hog import CHANNELS
from dpmjax.features.plan import Plan, has_finer
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.files import file_digest
from dpmjax.io.images import ImageLike, as_rgb
from dpmjax.io.model_file import ModelLike, as_model, model_digest
from dpmjax.models.families import Model
from dpmjax.models.star import Star

Models = ModelLike | Sequence[ModelLike]

_BATCHED_PIXELS = 500_000  # A larger photo fills an accelerator by itself.
# What each search's `finish` returns.
_Outcomes = dict[ModelSearch, tuple[list[Detections], bool]]


def detect(model: Models, image: ImageLike, **options: Unpack[Options]) -> Detections:
    """Finds objects in an image. Several models share one pyramid.

    Args:
        model: One or several, each loaded, or a bundled model's name, or a path.
        image: [height, width, 3] uint8 RGB, or a Pillow image, or a path.
        **options: See `Options`.
    """
    return Detector(model, **options)(image)


def detect_many(
    model: Models, images: Iterable[ImageLike], **options: Unpack[Options]
) -> Iterator[Detections]:
    """Is `detect` for each of `images`, which may differ in size. Results come in order."""
    detector, shape = Detector(model, **options), list(getattr(images, "shape", []))
    # A stack of grey images has three axes too, but the last is their width.
    one_array = len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)
    if one_array or isinstance(images, str) or not isinstance(images, Iterable):
        raise InputError("detect_many takes several images: for a single one, call detect")
    require_same("models and options", detector.identity)

    def taken(image: ImageLike) -> ImageLike:
        # Images wait their turn as copies, since a video reader may refill one for every frame.
        return image if isinstance(image, str | os.PathLike) else as_rgb(image).copy()

    def digests(batch: list[ImageLike]) -> list:
        return [
            file_digest(each)
            if isinstance(each, str | os.PathLike)
            else (np.asarray(each).shape, hashlib.sha256(np.asarray(each)).digest())
            for each in batch
        ]

    batches = on_all_hosts(detector.many, in_batches(map(taken, images)), digests)
    return (merge(by_model) for batch in batches for by_model in batch)


def in_batches[Item](items: Iterable[Item]) -> Iterator[list[Item]]:
    """Cuts images, or what stands for them, into the lists that suit `Detector.many`."""
    waiting, size = iter(items), batch_size()
    return iter(lambda: list(itertools.islice(waiting, size)), [])


def detect_in_pyramid(
    model: Models,
    pyramid: Pyramid,
    image_shape: tuple[int, ...] | None = None,
    **options: Unpack[Options],
) -> Detections:
    """Is `detect` on features that you already have, with as many channels as the model.

    Args:
        model: One model or several.
        pyramid: From `pyramid_from_levels` or `hog_pyramid`. Every level that has the finer ones
            for a root's parts is searched, unless `min_size` or `max_size` is given.
        image_shape: The height and width that boxes are clipped to. By default, what the finest
            level covers.
        **options: As for `detect`, but the pyramid has its own `levels_per_octave`.
    """
    models = _listed(model)
    if not isinstance(pyramid, Pyramid):
        raise InputError(
            f"expected a Pyramid, not {type(pyramid).__name__}: for an image, call detect"
        )
    chex.assert_rank(pyramid.cells, 2)
    if options.get("levels_per_octave") is not None:
        raise InputError("levels_per_octave is the pyramid's own: give it to what makes that")
    low, high = float(pyramid.cells.min()), float(pyramid.cells.max())
    if not math.isfinite(high - low):
        raise InputError("the pyramid's features must be finite")
    # A power of two, so that similar pyramids share the prepared model.
    cell_range = 2.0 ** math.ceil(math.log2(max(high, 0) - min(low, 0) or 1))
    levels, piece = jax.device_get(pyramid.levels), Piece(jax.device_put(pyramid), {})
    shape = image_shape or tuple((levels.grid[0] * levels.cell_size[0]).tolist())
    least, most = options.get("min_size") or 0, options.get("max_size") or math.inf

    def run(model: Model) -> Detections:
        _check_channels(model, pyramid.cells.shape[1], "the pyramid")
        settings = settings_for(model, options | {"min_size": least or 1})
        search = search_for(model, dataclasses.replace(settings, cell_range=cell_range))
        heights = np.outer([each.shape[0] for each in model.geometries], levels.cell_size)
        numbers = [set(levels.number[(least <= row) & (row <= most)].tolist()) for row in heights]
        if not has_finer(levels, depth := model.geometries[0].depth).any():
            raise InputError(f"the {model.label} model needs {depth} levels an octave apart")
        places = search.target.places(levels, numbers, 0)

        def attempt(searches: list[ModelSearch], number: int) -> _Outcomes:
            found = search.second_visit([search.visit(piece, places, number)], 1)(piece.pyramid, 0)
            return {search: search.finish(shape, [levels], [found], 1)}

        return _until_complete([search], attempt)[search][0]

    return merge(list(map(run, models)))


class Detector:
    """Models and options, checked and moved to the device once. Call it with an image.

    Attributes:
        models: The models, in the order given.
        settings: The options as they apply to each.
    """

    def __init__(self, model: Models, **options: Unpack[Options]) -> None:
        self.models = _listed(model)
        for each in self.models:
            _check_channels(each, CHANNELS, "an image's HOG")
        self.settings = [settings_for(each, options) for each in self.models]
        self._searches = list(map(search_for, self.models, self.settings))
        # Searches can share a pyramid if they agree on its density and its finest cells.
        extra = {each.target.per_octave for each in self._searches if each.extra_octave}
        self._groups = collections.defaultdict(list)
        for search in self._searches:
            per_octave = search.target.per_octave
            extra_octave = per_octave in extra and search.extra_octave is not False
            self._groups[per_octave, extra_octave].append(search)

    def __call__(self, image: ImageLike) -> Detections:
        """Returns the detections of all models together, best first."""
        return merge(self.by_model(image))

    def by_model(self, image: ImageLike) -> list[Detections]:
        """Returns each model's detections."""
        return self.many([image])[0]

    def many(self, images: Sequence[ImageLike]) -> list[list[Detections]]:
        """Is `by_model` for each image. Those that are small and of one size go as one batch."""
        pixels = list(map(as_rgb, images))
        alike = len({each.shape for each in pixels}) == 1 and pixels[0].size <= 3 * _BATCHED_PIXELS
        # Only whole batches are formed, since each size of batch compiles its own programs.
        batches = [pixels] if alike and len(pixels) == batch_size() else [[e] for e in pixels]
        return [by_model for batch in batches for by_model in self._batch(batch)]

    def _batch(self, images: list[np.ndarray]) -> list[list[Detections]]:
        found: dict[ModelSearch, list[Detections]] = {}
        for (_, extra_octave), searches in self._groups.items():
            found |= _until_complete(searches, partial(_search_together, images, extra_octave))
        return [[found[search][photo] for search in self._searches] for photo in range(len(images))]

    def identity(self) -> list:
        """Returns all that decides the detections in an image."""
        return [*map(model_digest, self.models), *self.settings]

    def sizes_sought(self) -> list[str]:
        """Says for each model how large the objects are that it can find."""
        return list(map(sizes_sought, self.models, self.settings))

    def check_size(self, image: np.ndarray) -> np.ndarray:
        """Returns the image unless it is too large once enlarged, so that no batch fails for it."""
        self.pyramid_plans(image.shape)
        return image

    def pyramid_plans(self, image_shape: tuple[int, ...]) -> list[list[Plan]]:
        """Returns the pieces of each pyramid that is built for an image of some shape."""
        return [
            _shared_layout(searches, image_shape, extra_octave, 1)[0]
            for (_, extra_octave), searches in self._groups.items()
        ]


def search_for(model: Model, settings: Settings) -> ModelSearch:
    """Returns the search of the model's family."""
    return _prepared(_Snapshot(model), settings)


def _listed(model: Models) -> list[Model]:
    if isinstance(model, str) or not isinstance(model, Sequence):
        return [as_model(model)]
    if not (models := list(map(as_model, model))):
        raise InputError("give one or more models")
    return models


def _check_channels(model: Model, channels: int, source: str) -> None:
    if model.channels != channels:
        raise InputError(
            f"the {model.label} model takes {model.channels} channels, but {source} has {channels}"
        )


class _Snapshot:
    """A model, compared by what it holds now: its arrays may be changed in place later."""

    def __init__(self, model: Model) -> None:
        self.model = jax.tree.map(np.array, model)
        arrays, structure = jax.tree.flatten(self.model)
        self._content = structure, *((each.shape, each.dtype, each.tobytes()) for each in arrays)

    def __hash__(self) -> int:
        return hash(self._content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Snapshot) and self._content == other._content


@functools.lru_cache(maxsize=32)
def _prepared(snapshot: _Snapshot, settings: Settings) -> ModelSearch:
    """Keeps recent searches, since preparing a star takes a tenth as long as running it."""
    model = snapshot.model
    if isinstance(model, Star):
        return StarSearch(model, settings)
    return HierarchySearch(model, settings)


def _until_complete(
    searches: list[ModelSearch], run: Callable[[list[ModelSearch], int], _Outcomes]
) -> dict[ModelSearch, list[Detections]]:
    """Calls `run(searches, attempt)` for those that are not yet complete."""
    found: dict[ModelSearch, list[Detections]] = {}
    attempts = itertools.count()
    while searches:
        outcomes = run(searches, next(attempts))
        for search, (detections, _) in outcomes.items():
            if search in found:
                # Of an earlier, incomplete attempt only the work remains.
                pairs = zip(found[search], detections, strict=True)
                detections = [merge([earlier[:0], new]) for earlier, new in pairs]
            found[search] = detections
        searches = [search for search in searches if not outcomes[search][1]]
    return found


def _shared_layout(
    searches: list[ModelSearch], shape: tuple[int, ...], extra_octave: bool, batch: int
) -> tuple[list[Plan], list[list]]:
    targets = tuple(search.target for search in searches)
    return lay_out((shape[0], shape[1]), targets, extra_octave, "packed", batch)


def _search_together(
    images: list[np.ndarray], extra_octave: bool, searches: list[ModelSearch], attempt: int
) -> _Outcomes:
    """Runs searches on one pyramid."""
    shape, batch = images[0].shape, len(images)
    plans, places = _shared_layout(searches, shape, extra_octave, batch)

    def visit(pyramid: Pyramid, index: int) -> list:
        piece = Piece(pyramid, {}, batch)
        pairs = zip(searches, places[index], strict=True)
        return [search.visit(piece, own, attempt) for search, own in pairs]

    def revisit(found: list[list]) -> Callable[[Pyramid, int], list]:
        visits = [
            each.second_visit([piece[i] for piece in found], batch)
            for i, each in enumerate(searches)
        ]
        return lambda pyramid, index: [second(pyramid, index) for second in visits]

    stacked = np.concatenate(images) if batch > 1 else images[0]
    twice = any(each.revisits for each in searches)
    held = max(e.bytes_held(places[0][i]) for i, e in enumerate(searches)) if plans else 0
    found = scan(stacked, plans, visit, revisit if twice else None, held)
    tables = [plan.levels for plan in plans]
    return {
        search: search.finish(shape, tables, [piece[i] for piece in found], batch)
        for i, search in enumerate(searches)
    }
