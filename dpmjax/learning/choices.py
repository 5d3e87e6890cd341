"""Chooses from the photos what a config leaves open: colour, the family, and mirroring.

Each choice looks at thumbnails of the boxes, which take no time beside training. It trusts only
what holds for photos that it has not seen.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dpmjax.detection.boxes import clip_boxes, iou
from dpmjax.features.kinds import as_features
from dpmjax.features.networks.network import Network
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.earlier import continued
from dpmjax.learning.initialise import completed, design
from dpmjax.learning.projection import fitted_network
from dpmjax.learning.survey import in_photos, readable
from dpmjax.models.model import Model

STAR_BOXES = 50  # With fewer, a star's free parts learn each box by heart.
TELLING_PHOTOS = 12  # Fewer may share a light or a facing by chance.
_MOST_PHOTOS, _BOXES_PER_PHOTO, _ELSEWHERE_PER_BOX = 100, 3, 3
_SIDE, _COLOUR_SIDE = 16, 4
_TELLING_COLOUR = 0.8  # The chance that colour alone ranks an object above the background.
_ONE_FACING = 0.95  # The share of boxes.
_ALIKE = 0.25  # The share of the thumbnails' contrast that their mean explains.
_WORTH_SKIPPING = 1.2  # Times the height at which the model would start.
_DEEP_SIDE, _PLAIN_SIDE = 80, 24  # Pixels that a root needs with three resolutions, and with two.
# Objects that look alike need no free parts. They are placed well from the start, so that further
# rounds and scales add little.
_RIGID = {
    "family": "hierarchy",
    "method": "cf",
    "rounds": 2,
    "levels_per_octave": 5,
    "mining_laps": 0.5,
    "most_boxes": 800,
    "mining_batch": 1500,
}


class Thumbnails(NamedTuple):
    """RGB pictures [n, 16, 16, 3], each one's photo [n], and whether it shows the object [n]."""

    pixels: np.ndarray
    photos: np.ndarray
    objects: np.ndarray


def chosen(
    data: Dataset, label: str, config: TrainConfig, init: Model | None = None
) -> TrainConfig:
    """Settles the features and the family of a class. With the family open, also its mirroring."""
    if init:
        return continued(init, config).filled()
    config = with_features(data, [label], config)
    return with_family(data, label, config).filled()


def with_features(data: Dataset, labels: Sequence[str], config: TrainConfig) -> TrainConfig:
    """Gives a config the features that some classes will share."""
    if config.features is None:
        tells = any(colour_tells(thumbnails(data, label)) for label in labels)
        return dataclasses.replace(config, features="hog-colour" if tells else "hog")
    if isinstance(features := as_features(config.features), Network):
        return dataclasses.replace(config, features=fitted_network(features, data, labels, config))
    return config


def with_family(data: Dataset, label: str, config: TrainConfig) -> TrainConfig:
    """Chooses a class's family and what goes with it, unless the config implies a family."""
    if config.implied_family() or config.pooled:
        return config
    mirror, likeness = looks(thumbnails(data, label))
    if data.count(label) < STAR_BOXES:
        return config.where_open({"family": "hierarchy", "mirror": mirror})
    boxes = np.concatenate([photo.clear_boxes(label) for photo in data.photos])
    sides = boxes[:, 2:] - boxes[:, :2]
    choices: dict[str, Any] = {"family": "star", "mirror": mirror}
    if likeness >= _ALIKE:
        small = np.percentile(sides.min(axis=1), 10)
        choices |= _RIGID | {"depth": 3 if small >= _DEEP_SIDE else 2}
        choices["max_enlargement"] = 1.0 if small >= _PLAIN_SIDE else None
        if config.cache_size:  # The batch then follows from that.
            del choices["mining_batch"]
    config = config.where_open(choices)
    # The finest scales cost the most, so those far under the smallest box are not searched.
    least = round(float(np.percentile(sides[:, 1], 2)) / 2)
    native = design(boxes, completed(config.filled(), boxes)).native_height
    return config.where_open({"min_size": least if least > _WORTH_SKIPPING * native else None})


def thumbnails(data: Dataset, label: str) -> Thumbnails:
    """Shrinks some boxes of a class, and windows of the same sizes elsewhere in their photos."""
    having = data.with_photos(photo for photo in data.photos if len(photo.clear_boxes(label)))
    photos = readable(having.spread(_MOST_PHOTOS)).data.photos

    def visit(photo: Photo, image: np.ndarray) -> list[tuple[np.ndarray, int, bool]]:
        random = np.random.default_rng(number := photos.index(photo))
        boxes = np.asarray(clip_boxes(photo.clear_boxes(label), image.shape))
        boxes = random.permutation(boxes[(boxes[:, 2:] > boxes[:, :2]).all(axis=1)])[
            :_BOXES_PER_PHOTO
        ]
        sizes = (boxes[:, 2:] - boxes[:, :2]).repeat(_ELSEWHERE_PER_BOX, axis=0)
        corners = random.random(sizes.shape) * (image.shape[1::-1] - sizes)
        windows = np.hstack([corners, corners + sizes])
        windows = windows[iou(windows, photo.boxes(label)[0]).max(axis=1) < 0.3]
        picture = Image.fromarray(image)
        return [
            (
                np.asarray(picture.resize((_SIDE, _SIDE), Image.Resampling.BOX, tuple(box))),
                number,
                on,
            )
            for on, each in ((True, boxes), (False, windows))
            for box in each.tolist()
        ]

    rows = [row for found in in_photos("looking at boxes", photos, visit) for row in found]
    pixels, numbers, objects = zip(*rows, strict=True) if rows else ((), (), ())
    shaped = np.reshape(pixels, (-1, _SIDE, _SIDE, 3)) / 255
    return Thumbnails(shaped, np.array(numbers, int), np.array(objects, bool))


def colour_tells(seen: Thumbnails) -> bool:
    """Tells whether the hues alone, with no brightness, set the objects apart."""
    if len(set(seen.photos[seen.objects])) < TELLING_PHOTOS or seen.objects.all():
        return False
    zoom = _SIDE // _COLOUR_SIDE
    means = seen.pixels.reshape(-1, _COLOUR_SIDE, zoom, _COLOUR_SIDE, zoom, 3).mean(axis=(2, 4))
    hues = np.tanh(8 * (means - means.mean(axis=-1, keepdims=True))).reshape(len(means), -1)
    inputs = np.column_stack([hues, abs(hues), np.ones(len(hues))])
    scores, ridge = np.zeros(len(inputs)), np.eye(inputs.shape[1])
    for fold in (seen.photos % 3 == number for number in range(3)):
        rest = inputs[~fold]
        weights = np.linalg.solve(rest.T @ rest + ridge, rest.T @ seen.objects[~fold])
        scores[fold] = inputs[fold] @ weights
    return bool(np.mean(scores[seen.objects, None] > scores[~seen.objects]) >= _TELLING_COLOUR)


def looks(seen: Thumbnails) -> tuple[str | None, float]:
    """Returns how to mirror, if the objects tell, and the share of their contrast that all have.

    That is "none" if they all face one way, and "symmetric" if they have no facing.
    """
    photos, grey = seen.photos[seen.objects], seen.pixels[seen.objects].mean(axis=-1)
    if len(set(photos)) < TELLING_PHOTOS:
        return None, 0
    grey -= grey.mean(axis=(1, 2), keepdims=True)
    grey /= np.linalg.norm(grey, axis=(1, 2), keepdims=True) + 1e-6
    mean = grey.mean(axis=0)
    even, odd = (float(np.sum((mean + sign * mean[:, ::-1]) ** 2)) / 4 for sign in (1, -1))
    facings = (grey - grey[..., ::-1]).reshape(len(grey), -1)
    agreements = (facings @ facings.T * (photos[:, None] != photos)).sum(axis=1)
    if np.mean(agreements > 0) >= _ONE_FACING and odd > even / 10:
        return "none", even + odd
    return "symmetric" if even >= _ALIKE else None, even + odd
