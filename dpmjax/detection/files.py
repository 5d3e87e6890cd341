"""Detection in image files. One that cannot be used does not stop the others."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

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
    """Each class's detections in a photo, unless it could not be searched, and what went wrong."""

    found: list[Detections] | None
    error: InputError | None = None


@dataclasses.dataclass
class Journal:
    """What one detector has found, by each photo's fingerprint: in earlier runs, and in this."""

    earlier: dict[str, list[Detections]] = dataclasses.field(default_factory=dict)
    new: dict[str, list[Detections]] = dataclasses.field(default_factory=dict)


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

    def read(photo: Photo) -> np.ndarray | InputError:
        try:
            with naming(photo.path):
                return detector.check_size(photo.read())
        except InputError as error:
            return error

    def in_batch(batch: list[Photo]) -> list[Outcome]:
        # Each thread decodes a batch. A lone batch spreads its photos over the threads instead.
        loaded = list(enumerate(in_parallel(read, batch)))
        outcomes = {n: Outcome(None, each) for n, each in loaded if isinstance(each, InputError)}
        images = {n: each for n, each in loaded if isinstance(each, np.ndarray)}
        keys = {number: fingerprint(batch[number]) if journal else "" for number in images}
        found = {n: journal.earlier[k] for n, k in keys.items() if journal and k in journal.earlier}
        waiting = [number for number in images if number not in found]
        found |= zip(waiting, detector.many([images[number] for number in waiting]), strict=True)
        for number, image in images.items():
            if journal and keys[number]:
                journal.new[keys[number]] = found[number]
            outcomes[number] = Outcome(found[number])
            try:
                if use:
                    use(batch[number], image, found[number])
            except InputError as error:
                outcomes[number] = Outcome(found[number], error)
        return [outcomes[number] for number in range(len(batch))]

    # Cutting reads the files' headers, which for many files should overlap with the search.
    batches = in_batches(photos) if len(photos) > _FEW_PHOTOS else list(in_batches(photos))
    with contextlib.closing(on_all_hosts(in_batch, batches, len)) as results:
        yield from progress(itertools.chain.from_iterable(results), "detecting", len(photos))
