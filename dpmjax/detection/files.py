"""Detection in image files. One that cannot be used does not stop the others."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpmjax._runtime.hosts import on_all_hosts, require_same
from dpmjax._runtime.packing import packable
from dpmjax._runtime.threads import in_parallel, progress
from dpmjax.detection.detections import Detections
from dpmjax.detection.detector import Detector, in_batches
from dpmjax.errors import InputError
from dpmjax.io.dataset import Photo
from dpmjax.io.files import naming
from dpmjax.io.provenance import fingerprint

_FEW_PHOTOS = 256


@packable
class Outcome(NamedTuple):
    """Each model's detections in a photo, unless it could not be searched, and what went wrong."""

    found: list[Detections] | None
    error: InputError | None = None


@dataclasses.dataclass
class Journal:
    """What one detector has found, by each photo's fingerprint: in earlier runs, and in this."""

    earlier: dict[str, list[Detections]] = dataclasses.field(default_factory=dict)
    new: dict[str, list[Detections]] = dataclasses.field(default_factory=dict)


class _Read(NamedTuple):
    photo: Photo
    image: np.ndarray
    key: str


def detect_in_files(
    detector: Detector,
    photos: Sequence[Photo],
    journal: Journal | None = None,
    use: Callable[[Photo, np.ndarray, list[Detections]], None] | None = None,
) -> Generator[Outcome]:
    """Yields the outcome of each photo, in order.

    Args:
        detector: What to run.
        photos: The photos.
        journal: Spares the search of photos that it knows, and learns the others.
        use: Called with each photo, its pixels and its detections, in the thread that has them.
    """
    require_same("models and options", detector.identity)
    require_same("photos", lambda: list(map(fingerprint, photos)))
    known = journal.earlier if journal else {}

    def read(photo: Photo) -> _Read | InputError:
        try:
            with naming(photo.path):
                image = detector.check_size(photo.read())
        except InputError as error:
            return error
        return _Read(photo, image, fingerprint(photo) if journal else "")

    def outcome(pair: tuple[_Read | InputError, Any]) -> Outcome:
        each, found = pair
        if isinstance(each, InputError):
            return Outcome(None, each)
        if journal and each.key:
            journal.new[each.key] = found
        try:
            if use:
                use(each.photo, each.image, found)
        except InputError as error:
            return Outcome(found, error)
        return Outcome(found)

    def in_batch(batch: list[Photo]) -> list[Outcome]:
        # Each thread takes a batch. A lone batch spreads its photos over the threads instead.
        loaded = list(in_parallel(read, batch))
        usable = {n: each for n, each in enumerate(loaded) if isinstance(each, _Read)}
        found = {n: known[each.key] for n, each in usable.items() if each.key in known}
        waiting = {n: each.image for n, each in usable.items() if n not in found}
        found |= zip(waiting, detector.many(list(waiting.values())), strict=True)
        return list(in_parallel(outcome, [(each, found.get(n)) for n, each in enumerate(loaded)]))

    # Cutting reads the files' headers, which for many files should overlap with the search.
    batches = in_batches(photos) if len(photos) > _FEW_PHOTOS else list(in_batches(photos))
    with contextlib.closing(on_all_hosts(in_batch, batches, len)) as outcomes:
        yield from progress(itertools.chain.from_iterable(outcomes), "detecting", len(photos))
