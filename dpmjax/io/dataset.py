"""Labelled photos, whatever format they came from."""

import dataclasses
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpmjax.errors import InputError
from dpmjax.io.images import read_image

UNNAMED = ""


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
    """

    path: Path
    objects: tuple[Labelled, ...] = ()
    shape: tuple[int, int] | None = None
    exhaustive: bool = True

    def boxes(self, label: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the boxes [n, 4] of a class, and whether each is difficult [n]."""
        wanted = (UNNAMED, class_name(label))
        objects = [each for each in self.objects if class_name(each.label) in wanted]
        boxes = np.array([each.box for each in objects], float).reshape(-1, 4)
        return boxes, np.array([each.difficult for each in objects], bool)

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
    """Photos, a name for them in messages, and the split that they are."""

    photos: tuple[Photo, ...]
    name: str = "the data set"
    split: str = "all"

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
        return sum(int(np.sum(~photo.boxes(label)[1])) for photo in self.photos)

    def require(self, label: str) -> None:
        """Raises an error unless there is a box of the class that is not marked difficult."""
        if not self.count(label):
            named = ", ".join(filter(None, self.labels))
            others = f"; its classes are {named}" if named else ""
            raise InputError(f"{self.name}: no usable boxes of class {label!r}{others}")


def class_name(label: str) -> str:
    """Returns the form in which labels are compared."""
    name = label.strip().casefold()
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
    """Returns a box, unless it has no area."""
    if x2 <= x1 or y2 <= y1:
        raise InputError(f"a box at ({x1:g}, {y1:g}) is {x2 - x1:g} wide and {y2 - y1:g} high")
    return x1, y1, x2, y2


def stated_shape(height: str | None, width: str | None) -> tuple[int, int] | None:
    """Parses an image's size. Tools that do not know it leave it out or write zeros."""
    shape = round(number(height or "0", "the height")), round(number(width or "0", "the width"))
    return shape if all(shape) else None
