"""Labelled photos, whatever format they came from."""

import dataclasses
import math
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpmjax.errors import InputError
from dpmjax.io.images import read_image

UNNAMED = ""
_FURTHEST = 1e9


class Labelled(NamedTuple):
    """One object in a photo.

    Attributes:
        box: x1, y1, x2, y2 in pixels, from 0 and half-open.
        label: Its class, or `UNNAMED` to stand for whichever class is asked for.
        difficult: Whether training and evaluation ignore it.
    """

    box: tuple[float, float, float, float]
    label: str = UNNAMED
    difficult: bool = False


@dataclasses.dataclass(frozen=True)
class Photo:
    """An image file and its objects.

    Attributes:
        path: The image file.
        objects: The labelled objects of all classes.
        shape: The height and width that the annotation states, if it does.
        exhaustive: Whether every object is labelled, so that the rest can serve as negatives.
        crowds: Regions that hold many unlabelled objects of their class. They give no negatives,
            and evaluation ignores what is found in them.
        coco_id: The image's id in a COCO file.
    """

    path: Path
    objects: tuple[Labelled, ...] = ()
    shape: tuple[int, int] | None = None
    exhaustive: bool = True
    crowds: tuple[Labelled, ...] = ()
    coco_id: int | str | None = None

    def boxes(self, label: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the boxes [n, 4] of a class, and whether each is difficult [n]."""
        return _of_class(self.objects, label)

    def clear_boxes(self, label: str) -> np.ndarray:
        """Returns the boxes [n, 4] of a class that are not difficult."""
        boxes, difficult = self.boxes(label)
        return boxes[~difficult]

    def crowd_boxes(self, label: str) -> np.ndarray:
        """Returns the crowds [n, 4] of a class."""
        return _of_class(self.crowds, label)[0]

    def read(self) -> np.ndarray:
        """Reads the image, and checks that it is the one that the boxes were drawn on."""
        image = read_image(self.path)
        if self.objects and self.shape not in (None, image.shape[:2]):
            height, width = self.shape or ()
            raise InputError(
                f"{self.path}: the image is {image.shape[1]}x{image.shape[0]} as shown, but its "
                f"boxes were drawn on {width}x{height}: it was resized or rotated since"
            )
        return image


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labelled photos.

    Attributes:
        photos: The photos.
        name: What messages call them.
        split: The split that they are.
        notes: Sentences on what the reader left out.
        coco_ids: The id of each class in a COCO file.
    """

    photos: tuple[Photo, ...]
    name: str = "the data set"
    split: str = "all"
    notes: tuple[str, ...] = ()
    coco_ids: tuple[tuple[str, int | str], ...] = ()

    def __len__(self) -> int:
        return len(self.photos)

    @property
    def labels(self) -> list[str]:
        """The classes that occur, in alphabetical order."""
        return sorted({class_name(each.label) for photo in self.photos for each in photo.objects})

    def spread(self, count: int) -> "Dataset":
        """Returns at most `count` of the photos, evenly spaced."""
        count = min(count, len(self))
        indices = ((2 * step + 1) * len(self) // (2 * count) for step in range(count))
        return dataclasses.replace(self, photos=tuple(self.photos[index] for index in indices))

    def count(self, label: str) -> int:
        """Returns the number of boxes of a class that are not marked difficult."""
        return sum(len(photo.clear_boxes(label)) for photo in self.photos)

    def require(self, label: str) -> None:
        """Raises an error unless there is a box of the class that is not marked difficult."""
        if not self.count(label):
            named = ", ".join(filter(None, self.labels))
            others = f"; its classes are {named}" if named else ""
            raise InputError(f"{self.name}: no usable boxes of class {label!r}{others}")


# A reader for each split of a data set. It takes the pictures' folder, if the user named one.
Splits = dict[str, Callable[[Path | None], Dataset]]


def class_name(label: str) -> str:
    """Returns the form in which labels are compared."""
    name = unicodedata.normalize("NFC", label).strip().casefold()
    return "person" if name.startswith("pasperson") or name == "inriaperson" else name


def number(text: str | None, what: str) -> float:
    """Parses a coordinate or a size."""
    if text is None:
        raise InputError(f"{what} is missing")
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise InputError(f"{what} is {text!r}, not a number such as 12 or 12.5")


def flag(text: str | None, what: str) -> bool:
    """Parses a yes-or-no field, which is no when absent."""
    word = (text or "").strip().lower()
    if word in ("", "false", "no", "unspecified"):
        return False
    return word in ("true", "yes") or number(text, what) != 0


def checked_box(x1: float, y1: float, x2: float, y2: float) -> tuple[float, float, float, float]:
    """Returns a box, unless it is inside out. One with no area is too small for any model."""
    if x2 < x1 or y2 < y1 or max(map(abs, (x1, y1, x2, y2))) > _FURTHEST:
        raise InputError(f"a box at ({x1:g}, {y1:g}) is {x2 - x1:g} wide and {y2 - y1:g} high")
    return x1, y1, x2, y2


def hull(points: Sequence[float]) -> tuple[float, float, float, float]:
    """Returns the box around points x, y, x, y, ..."""
    if len(points) % 2:
        raise InputError("a polygon has an odd number of coordinates")
    return checked_box(min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2]))


def stated_shape(height: str | None, width: str | None) -> tuple[int, int] | None:
    """Parses an image's size. Tools that do not know it leave it out or write zeros."""
    shape = (
        round(number((height or "").strip() or "0", "the height")),
        round(number((width or "").strip() or "0", "the width")),
    )
    return shape if min(shape) > 0 else None


def _of_class(objects: tuple[Labelled, ...], label: str) -> tuple[np.ndarray, np.ndarray]:
    wanted = (UNNAMED, class_name(label))
    chosen = [each for each in objects if class_name(each.label) in wanted]
    boxes = np.array([each.box for each in chosen], float).reshape(-1, 4)
    return boxes, np.array([each.difficult for each in chosen], bool)
