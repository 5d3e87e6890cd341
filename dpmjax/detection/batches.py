"""An accelerator's way: whole pyramids of many photos at once, spread over the devices.

Only pixels and their tables go up, and only the kept rows come back. Photos of about one size are
padded to the same capacities, and so share a batch and its programs.
"""

import collections
import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dpmjax._kernels.resample import MARGIN, pack_photo
from dpmjax._kernels.strips import STRIP_COLUMNS
from dpmjax._kernels.tiles import capacities, with_capacities
from dpmjax._runtime.compilation import Bundle, compiled
from dpmjax.detection.detections import Detections
from dpmjax.detection.finder import Finder
from dpmjax.detection.fixed import Tables, plan_whole
from dpmjax.detection.layout import Sampling, Target
from dpmjax.detection.searcher import Searcher
from dpmjax.features.base import Features
from dpmjax.features.plan import Shape
from dpmjax.features.pyramid import Pyramid, build_pyramid

BATCH_SIZES = (1, 8, 32)  # Photos on one device. Each size compiles its own programs.
_MOST_PIXELS = 4_000_000  # Of a photo's finest image. Larger ones go a piece at a time.
_MOST_CELLS = 7_000_000  # In a batch on one device.
_BYTES_PER_CELL = 4000  # Two batches take up to 1,200 each, and the allocator needs some slack.
_FIRST_ROOM = 1024  # Candidates of one class in one photo.
_MORE_ROOM = 8
_CANDIDATES_PER_ROW = 8
_running = threading.BoundedSemaphore(2)  # Batches at once: one computes while one is uploaded.


class Padded(NamedTuple):
    """A photo's tables, with room for so many `pixels` and `cells`."""

    tables: Bundle[Tables]
    pixels: int
    cells: int


@functools.lru_cache(maxsize=1024)
def padded(shape: Shape, targets: tuple[Target, ...], sampling: Sampling) -> Padded | None:
    """Pads a photo to the smallest usual one that holds it. None if it must go alone."""
    if sampling.pooled:
        return None
    finest = sampling.finest_shape(shape, targets)
    if max(math.prod(finest), math.prod(shape)) > _MOST_PIXELS:
        return None
    tables = plan_whole(shape, targets, sampling)
    needed = np.array([math.prod(shape), *capacities(tables)])
    first = max(math.floor(2 * math.log2(math.prod(shape) / (480 * 640))), -4)
    rooms = (_usual_room(rung, targets, sampling) for rung in range(first, first + 3))
    pixels, *room = next((each for each in rooms if (each >= needed).all()), needed).tolist()
    tables = with_capacities(tables, room)
    cells = STRIP_COLUMNS * sum(each.capacity for each in tables[0].strips.values())
    return Padded(Bundle.of(tables), pixels, cells)


@functools.lru_cache(maxsize=256)
def _usual_room(rung: int, targets: tuple[Target, ...], sampling: Sampling) -> np.ndarray:
    """Returns the pixels and capacities of 2^(rung / 2) times 640 x 480, either way up."""
    short, long = (math.ceil(side * 2 ** (rung / 4)) for side in (480, 640))
    both = [capacities(plan_whole(s, targets, sampling)) for s in ((short, long), (long, short))]
    return np.array([short * long, *np.max(both, axis=0)])


def find_in_batches(
    searchers: Sequence[Searcher],
    images: Sequence[tuple[np.ndarray, Padded]],
    devices: Sequence[jax.Device],
) -> list[list[Detections]]:
    """Returns the detections, indexed [image][searcher], of classes that share a pyramid."""
    alike = collections.defaultdict(list)
    for number, (_, (tables, pixels, cells)) in enumerate(images):
        alike[pixels, cells, tables.structure, tables.kinds].append(number)
    found: dict[int, list[Detections]] = {}
    memory = (devices[0].memory_stats() or {}).get("bytes_limit", math.inf)
    most_cells = min(_MOST_CELLS, memory / _BYTES_PER_CELL)
    for (_, cells, *_), numbers in alike.items():
        sizes = [size for size in BATCH_SIZES if size == 1 or size * cells <= most_cells]
        for batch in itertools.batched(numbers, sizes[-1] * len(devices)):  # noqa: B911
            used = devices if len(batch) > 1 else devices[:1]
            size = len(used) * min(each for each in sizes if each * len(used) >= len(batch))
            results = _find(searchers, [images[number] for number in batch], size, used)
            found |= zip(batch, results, strict=True)
    return [found[number] for number in range(len(images))]


def upload(images: Sequence[tuple[np.ndarray, Padded]]) -> tuple[np.ndarray, Bundle[Tables]]:
    """Returns all that the host sends for a batch: the packed photos, and their tables."""
    pixels = images[0][1].pixels
    photos = np.zeros((len(images), 3 * pixels + MARGIN), np.uint8)
    for (image, _), row in zip(images, photos, strict=True):
        pack_photo(image, pixels, row)
    return photos, jax.tree.map(lambda *each: np.stack(each), *(own.tables for _, own in images))


def _find(
    searchers: Sequence[Searcher],
    images: Sequence[tuple[np.ndarray, Padded]],
    size: int,
    devices: Sequence[jax.Device],
) -> list[list[Detections]]:
    """Searches one batch, which repeats its last photo up to `size`."""
    mesh, count = Mesh(np.array(devices), ("photos",)), len(images)
    spread, copied = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["photos"], []))
    run = functools.partial(_over_photos, mesh=mesh if len(devices) > 1 else None)
    inputs, by_class = upload(images), []
    with _running:
        if count < size:
            inputs = _repeated(inputs, size=size)
        photos, tables = jax.device_put(inputs, spread)
        features = searchers[0].on_devices.here(copied)[1]
        pyramids = run(stage=_pyramid, shared=features, each=(photos, tables))
        encoded: dict = {None: None}

        def launch(number: int, room: int) -> Detections:
            searcher = searchers[number]
            if searcher.encoder and searcher.encoding not in encoded:
                encode, basis = searcher.encoder
                encoded[searcher.encoding] = run(stage=encode, shared=basis, each=(pyramids[0],))
            each = pyramids[0], pyramids[1][number], encoded[searcher.encoding], pyramids[2]
            finder = searcher.on_devices.here(copied)[0]
            return run(stage=_detections, shared=finder, each=each, options=(room,))

        launched = [
            launch(number, each.room or _FIRST_ROOM) for number, each in enumerate(searchers)
        ]
        for number, (searcher, found) in enumerate(
            zip(searchers, jax.device_get(launched), strict=True)
        ):
            room = searcher.room or _FIRST_ROOM
            while (short := found.overflowed | (found.count > found.scores.shape[1])).any():
                room *= _MORE_ROOM
                if short[:count].mean() > 0.5:  # Then the next batch is likely to need it too.
                    searcher.room = room
                found = jax.device_get(launch(number, room)).after(found)
            by_class.append(searcher.named(found))
    return [[each.of_photo(photo).trimmed() for each in by_class] for photo in range(count)]


@functools.partial(compiled, static_argnames="size")
def _repeated[Tree](arrays: Tree, size: int) -> Tree:
    return jax.tree.map(lambda each: each[jnp.arange(size).clip(max=len(each) - 1)], arrays)


@functools.partial(compiled, static_argnames=("stage", "mesh", "options"))
def _over_photos(
    stage: Callable, mesh: Mesh | None, shared: Any, each: tuple, options: tuple = ()
) -> Any:
    """Maps `stage(shared, *each, *options)` over a batch, on all devices of a mesh."""
    run = jax.vmap(lambda shared, each: stage(shared, *each, *options), (None, 0))
    if mesh:
        specs = PartitionSpec(), PartitionSpec("photos")
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=specs[1])
    return run(shared, each)


def _pyramid(features: Features, photo: jax.Array, tables: Bundle[Tables]) -> tuple:
    plan, roots = tables.opened()
    # The searches need no features, and a network's weights should not be copied for each photo.
    pyramid = build_pyramid(features, photo, plan)
    weightless = jax.tree.map(lambda _: None, features)
    return Pyramid(pyramid.cells, plan.levels, weightless), roots, plan.window[1]


def _detections(
    finder: Finder, pyramid: Pyramid, roots: list, encoded: Any, shape: jax.Array, room: int
) -> Detections:
    return finder.find(pyramid, roots, encoded, shape, room, room // _CANDIDATES_PER_ROW)
