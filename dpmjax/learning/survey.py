"""Looks over the photos before the long work, and leaves out those that cannot be used."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpmjax._runtime import memo
from dpmjax._runtime.hosts import on_all_hosts
from dpmjax._runtime.threads import progress
from dpmjax.detection.boxes import area, clip_boxes
from dpmjax.errors import InputError, Unlearnable
from dpmjax.features.base import Features
from dpmjax.features.networks.network import FeatureMap, Network
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.io.files import naming
from dpmjax.io.labels.assembly import UNREADABLE
from dpmjax.models.model import Model
from dpmjax.notes import counted, note

_MOST_SEARCHED = 150_000_000  # Pixels, once enlarged.


class Survey(NamedTuple):
    """The photos that can be used, each with its true shape, and a sentence for each omission."""

    data: Dataset
    notes: list[str]


def survey(data: Dataset, label: str) -> Survey:
    """Leaves out the photos that cannot be read, or whose boxes were not drawn on them."""
    whole, notes = readable(data.with_photos(photo for photo in data.photos if photo.labelled))
    kept: list[Photo] = []
    misfits: list[Photo] = []
    stated = {photo.path for photo in data.photos if photo.shape}
    for photo in whole.photos:
        boxes = photo.boxes(label)[0]
        # Where the labels state the right size, a box far over the border is likely to be meant.
        least = 0.1 if photo.path in stated else 0.5
        outside = area(clip_boxes(boxes, photo.shape or ())) < least * area(boxes)
        (misfits if outside.any() else kept).append(photo)
    template = "# photo[/s] [is/are] left out, since a box is mostly outside [it/them]"
    notes += note(template, (photo.path for photo in misfits))
    usable = data.with_photos(kept)
    if not usable.count(label):
        raise Unlearnable(f"{data.name}: {'. '.join(notes)}")
    if marked := sum(len(photo.boxes(label)[0]) for photo in kept) - usable.count(label):
        notes.append(counted("# box[/es] [is/are] marked difficult, and not learned from", marked))
    return Survey(usable, notes)


def readable(data: Dataset) -> Survey:
    """Decodes every photo, so that a damaged one cannot end the long work that follows."""

    def shape_of(photo: Photo) -> tuple[int, int] | InputError:
        try:
            height, width, _ = photo.read().shape
        except InputError as error:
            return error
        return height, width

    def once(photo: Photo) -> tuple[int, int] | InputError:
        return memo.kept(lambda: ("shape", photo), lambda: shape_of(photo))

    shapes = list(progress(on_all_hosts(once, data.photos), "checking photos", len(data)))
    pairs = zip(data.photos, shapes, strict=True)
    kept = [dataclasses.replace(p, shape=shape) for p, shape in pairs if isinstance(shape, tuple)]
    errors = (each for each in shapes if isinstance(each, InputError))
    return Survey(data.with_photos(kept), [*note(UNREADABLE, errors)])


def searchable(model: Model, data: Dataset) -> Survey:
    """Leaves out the `readable` photos that take the model minutes each, if there are others."""
    if model.pooled:
        return Survey(data, [])
    enlargement = max(max(model.native_heights) / model.smallest_height, 1)
    pixels = {photo: math.prod(photo.shape or ()) * enlargement**2 for photo in data.photos}
    most = max(_MOST_SEARCHED, min(pixels.values()))
    template = "# photo[/s] [is/are] too slow to search once enlarged, and not calibrated on"
    notes = note(template, (photo.path for photo in data.photos if pixels[photo] > most))
    return Survey(data.with_photos(p for p in data.photos if pixels[p] <= most), [*notes])


def seen(photo: Photo, features: Features | None) -> np.ndarray | FeatureMap:
    """Returns a photo's image, or for a network its feature map, which spares decoding it again."""
    if not isinstance(features, Network):
        return photo.read()
    key: tuple = photo.path, type(features), features.projection_digest()
    return memo.kept(lambda: key, lambda: features.feature_map(photo.read()))


def in_photos[Result](
    what: str,
    photos: Sequence[Photo],
    visit: Callable[[Photo, Any], Result],
    features: Features | None = None,
) -> Iterable[Result]:
    """Yields `visit(photo, what `seen` gives)` in order, from all cores and hosts, with a bar."""

    def named(photo: Photo) -> Result:
        with naming(photo.path):
            return visit(photo, seen(photo, features))

    return progress(on_all_hosts(named, photos), what, len(photos))
