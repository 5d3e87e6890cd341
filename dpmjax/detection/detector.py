"""From photos to labelled boxes."""

import contextlib
import copy
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Unpack, cast

import chex
import jax
import numpy as np

from dpmjax._runtime.compilation import Bundle
from dpmjax._runtime.devices import dense, local_devices
from dpmjax._runtime.hosts import on_all_hosts, require_same
from dpmjax._runtime.threads import in_parallel
from dpmjax.detection.batches import BATCH_SIZES, find_in_batches, padded
from dpmjax.detection.detections import Detections, merge
from dpmjax.detection.layout import Sampling
from dpmjax.detection.pieces import Piece, is_cropped, lay_out
from dpmjax.detection.rivals import contested
from dpmjax.detection.scan import looked_at, scan
from dpmjax.detection.searcher import Searcher, grouped, searcher_for
from dpmjax.detection.settings import Options, settings_for, sizes_sought
from dpmjax.errors import InputError
from dpmjax.features.networks.network import Network
from dpmjax.features.plan import Levels, has_finer
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.files import file_digest
from dpmjax.io.images import ImageLike, as_rgb, read_header
from dpmjax.io.model_file import ModelLike, as_model, model_digest
from dpmjax.models.model import Model

Models = ModelLike | Sequence[ModelLike]

_BATCH_PIXELS = 16_000_000  # For each device. It bounds the photos that wait on the host.


def detect(model: Models, image: ImageLike, **options: Unpack[Options]) -> Detections:
    """Finds objects in an image. Classes with the same features share one pyramid.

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
    """Cuts arrays, paths or `Photo`s into the lists that suit `Detector.many`."""
    devices = len(local_devices()) if dense() else 0
    batch, pixels = [], 0.0
    for item in items:
        batch.append(item)
        pixels += devices and _pixels(getattr(item, "path", item))
        if len(batch) >= BATCH_SIZES[-1] * devices or pixels >= _BATCH_PIXELS * devices:
            yield batch
            batch, pixels = [], 0
    if batch:
        yield batch


def _pixels(image: Any) -> float:
    """Counts the pixels of an array or, without decoding it, of a file."""
    if not isinstance(image, str | os.PathLike):
        return math.prod(image.shape[:2])
    with contextlib.suppress(InputError):  # Whoever reads it will say what is wrong.
        if os.path.isfile(image):  # Reading a pipe would drain it.
            return math.prod(read_header(image).shape)
    return math.inf


def detect_in_pyramid(
    model: Models,
    pyramid: Pyramid,
    image_shape: tuple[int, ...] | None = None,
    **options: Unpack[Options],
) -> Detections:
    """Is `detect` on features that you already have, with as many channels as the model.

    Args:
        model: One model or several.
        pyramid: From `pyramid_from_levels` or `feature_pyramid`. Every level that has the finer
            ones for a root's parts is searched, unless `min_size` or `max_size` is given.
        image_shape: The height and width that boxes are clipped to. By default, what the finest
            level covers.
        **options: As for `detect`, but the pyramid has its own `levels_per_octave`.
    """
    models = classes_of(model)
    if not isinstance(pyramid, Pyramid):
        raise InputError(
            f"expected a Pyramid, not {type(pyramid).__name__}: for an image, call detect"
        )
    chex.assert_rank(pyramid.cells, 2)
    if options.get("levels_per_octave") is not None:
        raise InputError("levels_per_octave is the pyramid's own: give it to what makes that")
    if not np.isfinite(np.asarray(pyramid.cells)).all():
        raise InputError("the pyramid's features must be finite")
    levels, pyramid = jax.device_get(pyramid.levels), jax.device_put(pyramid)
    shape = image_shape or tuple(
        (levels.grid[0] * (levels.cell_size[0], levels.cell_width[0])).tolist()
    )
    least, most = options.get("min_size") or 0, options.get("max_size") or math.inf

    def searcher_of(model: Model) -> Searcher:
        pyramid.check_fits(model.channels, model.label)
        sizes: Options = {"min_size": least or 1}
        if model.pooled:  # The pyramid's map cannot be enlarged any more.
            sizes = {"min_size": None, "max_size": None}
        return searcher_for(model, settings_for(model, options | sizes))

    def run(searcher: Searcher) -> Detections:
        model, geometries = searcher.model, searcher.target.geometries
        heights = np.outer([e.box_shape[0] for e in geometries], levels.cell_size)
        numbers = [set(levels.number[(least <= row) & (row <= most)].tolist()) for row in heights]
        if model.pooled:
            own = searcher.target.root_levels((round(shape[0]), round(shape[1])))
            numbers = list(map(set.intersection, numbers, own))
        if not has_finer(levels, depth := model.geometries[0].depth).any():
            raise InputError(f"the {model.label} model needs {depth} levels an octave apart")
        roots = [list(map(Bundle.of, searcher.target.roots(levels, numbers)))]

        def one_piece(visit: Callable, revisit: Callable | None) -> list:
            found = [visit(pyramid, 0)]
            return [again[0](pyramid)] if revisit and (again := revisit(found)) else found

        return _in_pieces([searcher], [(levels, roots)], shape, one_piece, feature_map)[0]

    feature_map, searchers = jax.device_get(pyramid.feature_map), list(map(searcher_of, models))
    return merge(contested(list(map(run, searchers)), searchers))


class Detector:
    """Models and options, checked and moved to the device once. Call it with an image.

    Attributes:
        models: A model of each class, in the order given.
        settings: The options as they apply to each.
    """

    def __init__(self, model: Models, **options: Unpack[Options]) -> None:
        self.models = classes_of(model)
        self.settings = [settings_for(each, options) for each in self.models]
        self._searchers = list(map(searcher_for, self.models, self.settings))
        self._groups, self._devices = grouped(self._searchers), local_devices()
        for sampling, group in self._groups:
            if sampling.pooled:  # Weights that cannot be had are then one error, not one a photo.
                cast(Network, group[0].model.features).frozen()

    def showing(self, count: int) -> "Detector":
        """Returns a detector of only the first so many classes. The others still compete."""
        other = copy.copy(self)
        other.models, other.settings = self.models[:count], self.settings[:count]
        return other

    def __call__(self, image: ImageLike) -> Detections:
        """Returns the detections of all classes together, best first."""
        return merge(self.by_model(image))

    def by_model(self, image: ImageLike) -> list[Detections]:
        """Returns each class's detections."""
        return self.many([image])[0]

    def many(self, images: Sequence[ImageLike]) -> list[list[Detections]]:
        """Is `by_model` for each image. An accelerator takes those of about one size together."""
        found: list[dict[Searcher, Detections]] = [{} for _ in images]
        batched: list[dict[int, Any]] = [{} for _ in self._groups]
        for number, image in enumerate(map(as_rgb, images)):
            activations: dict = {}
            for (sampling, group), waiting in zip(self._groups, batched, strict=True):
                shape, targets = image.shape[:2], tuple(each.target for each in group)
                if dense() and (room := padded(shape, targets, sampling)):
                    waiting[number] = image, room
                else:
                    by_class = _in_photo(group, sampling, image, activations)
                    found[number] |= zip(group, by_class, strict=True)
        for (_, group), waiting in zip(self._groups, batched, strict=True):
            if not waiting:
                continue
            results = find_in_batches(group, list(waiting.values()), self._devices)
            for number, by_class in zip(waiting, results, strict=True):
                found[number] |= zip(group, by_class, strict=True)
        ordered = ([each[searcher] for searcher in self._searchers] for each in found)
        return [contested(each, self._searchers)[: len(self.models)] for each in ordered]

    def identity(self) -> list:
        """Returns all that decides the detections in an image."""
        return [*(model_digest(each.model) for each in self._searchers), *self.settings, dense()]

    def sizes_sought(self) -> list[str]:
        """Says how large the objects are that each class can find. Those alike share a line."""
        alike: dict[str, list[str]] = {}
        for model, settings in zip(self.models, self.settings, strict=True):
            sizes = sizes_sought(model, settings).removeprefix(model.label)
            alike.setdefault(sizes, []).append(model.label)
        return [", ".join(labels) + sizes for sizes, labels in alike.items()]

    def check_size(self, image: np.ndarray) -> np.ndarray:
        """Returns the image unless it is too large, so that no batch fails for it."""
        for sampling, group in self._groups:
            is_cropped(image.shape[:2], tuple(each.target for each in group), sampling)
        return image

    def build_pyramids(self, image: np.ndarray) -> None:
        """Does only the work that comes before any search, a piece at a time, for timing it."""
        for sampling, group in self._groups:
            pieces = _pieces(group, sampling, image)
            scan(
                image,
                group[0].features,
                pieces,
                lambda each, _: jax.block_until_ready(each.cells).size,
            )


def classes_of(model: Models) -> list[Model]:
    """Loads one or several models, and returns a model of each class."""
    several = isinstance(model, Sequence) and not isinstance(model, str)
    given: Any = model if several else [model]
    if not given:
        raise InputError("give one or more models")
    return [each for one in given for each in as_model(one).split()]


def _pieces(group: list[Searcher], sampling: Sampling, image: np.ndarray) -> list[Piece]:
    return lay_out(image.shape[:2], tuple(each.target for each in group), sampling)


def _in_photo(
    group: list[Searcher], sampling: Sampling, image: np.ndarray, activations: dict
) -> list[Detections]:
    pieces = _pieces(group, sampling, image)
    tables = [(each.plan.levels, each.roots) for each in pieces]
    seen = looked_at(image, features := group[0].features, pieces, activations)
    feature_map = getattr(seen, "cells", None)
    return _in_pieces(
        group, tables, image.shape, partial(scan, seen, features, pieces), feature_map
    )


def _in_pieces(
    group: list[Searcher],
    pieces: Sequence[tuple[Levels, Sequence[list[Bundle]]]],
    shape: tuple[int, ...],
    scan_pieces: Callable[[Callable, Callable | None], list],
    feature_map: np.ndarray | None,
) -> list[Detections]:
    """Is `Finder.find` a piece at a time, with no capacity that can overflow.

    Args:
        group: The classes.
        pieces: Each piece's table of levels, and each class's roots in it.
        shape: The photo's.
        scan_pieces: Is `scan`, given its two visitors.
        feature_map: A network's, for the box filters.
    """
    results: dict[int, Detections] = {}
    waiting = list(range(len(group)))
    # A lone piece leaves the other cores to its classes, if they have the device that it is on.
    over_classes = in_parallel if len(pieces) == len(local_devices()) == 1 else map

    def visit(attempt: int, pyramid: Pyramid, index: int) -> dict[int, Any]:
        (levels, roots), shared = pieces[index], {}  # type: ignore[var-annotated]

        def search(number: int) -> Any:
            slots = group[number].search(pyramid, roots[number], shared, attempt)
            return slots if group[number].finder.rescore else group[number].hits(levels, slots)

        return dict(zip(waiting, over_classes(search, waiting), strict=True))

    def revisit(found: list[dict]) -> dict[int, Callable[[Pyramid], dict]]:
        jobs: dict[int, list] = {}
        for number in (each for each in waiting if group[each].finder.rescore):
            calls = list(np.ndindex(len(found), len(found[0][number])))
            marks = group[number].finder.to_rescore([found[i][number][call] for i, call in calls])
            for (index, call), chosen in zip(calls, marks, strict=True):
                if chosen.any():
                    jobs.setdefault(index, []).append((number, call, chosen))

        def rescore(index: int, pyramid: Pyramid) -> dict:
            for number, call, chosen in jobs[index]:
                slots, roots = found[index][number], pieces[index][1][number]
                slots[call] = group[number].rescore(call, pyramid, roots[call], slots[call], chosen)
            return found[index]

        return {index: partial(rescore, index) for index in jobs}

    for attempt in itertools.takewhile(lambda _: waiting, itertools.count()):
        twice = any(group[number].finder.rescore for number in waiting)
        found = scan_pieces(partial(visit, attempt), revisit if twice else None)
        for number in waiting:
            searcher, hits = group[number], [each[number] for each in found]
            if searcher.finder.rescore:
                hits = list(map(searcher.hits, (levels for levels, _ in pieces), hits))
            results[number] = searcher.finish(hits, shape, feature_map).after(results.get(number))
        waiting[:] = [number for number in waiting if results[number].overflowed]
    return [results[number] for number in range(len(group))]
