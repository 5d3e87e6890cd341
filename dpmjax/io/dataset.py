"""Labelled photos, whatever format they came from."""

import dataclasses
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpmjax.errors import InputError
from dpmjax.io.files import as_path
from dpmjax.io.images import read_image

UNNAMED = ""

Box = tuple[float, float, float, float]


class Labelled(NamedTuple):
    """One object in a photo.

    Attributes:
        box: x1, y1, x2, y2 in pixels, from 0 and half-open.
        label: Its class, or `UNNAMED` to stand for whichever class is asked for.
        difficult: Whether training and evaluation ignore it.
    """

    box: Box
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
        voc_id: Its id in a VOC devkit's list.
    """

    path: Path
    objects: tuple[Labelled, ...] = ()
    shape: tuple[int, int] | None = None
    exhaustive: bool = True
    crowds: tuple[Labelled, ...] = ()
    coco_id: int | str | None = None
    voc_id: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", as_path(self.path, "the path of a photo"))

    @property
    def labelled(self) -> bool:
        """Whether anybody has said what it shows, even if that is nothing."""
        return self.exhaustive or bool(self.objects or self.crowds)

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


class Origin(NamedTuple):
    """Where a data set was loaded from, its format, the names of its splits, and the options."""

    path: Path
    format: str
    splits: tuple[str, ...]
    images: Path | None = None
    ignore_exif: bool = False


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labelled photos.

    Attributes:
        photos: The photos.
        name: What messages call them.
        split: The split that they are.
        notes: A sentence for each kind of thing that the reader left out, guessed or mended.
        coco_ids: The id of each class in a COCO file.
        origin: Where the other splits are, if it was loaded from files.
    """

    photos: tuple[Photo, ...]
    name: str = "the data set"
    split: str = "all"
    notes: tuple[str, ...] = ()
    coco_ids: tuple[tuple[str, int | str], ...] = ()
    origin: Origin | None = None

    def __len__(self) -> int:
        return len(self.photos)

    @property
    def title(self) -> str:
        """What a figure that was measured on it names, such as "the split val of VOC2007"."""
        return f"the split {self.split} of {self.origin.path if self.origin else self.name}"

    def with_photos(self, photos: Iterable[Photo], notes: Iterable[str] = ()) -> "Dataset":
        """Returns the same data set with other photos, and more notes."""
        return dataclasses.replace(self, photos=tuple(photos), notes=(*self.notes, *notes))

    @property
    def labels(self) -> list[str]:
        """The classes that occur, in alphabetical order."""
        return sorted({class_name(each.label) for photo in self.photos for each in photo.objects})

    def spread(self, count: int) -> "Dataset":
        """Returns at most `count` of the photos, evenly spaced."""
        count = min(count, len(self))
        indices = ((2 * step + 1) * len(self) // (2 * count) for step in range(count))
        return self.with_photos(self.photos[index] for index in indices)

    def count(self, label: str) -> int:
        """Returns the number of boxes of a class that are not marked difficult."""
        return sum(len(photo.clear_boxes(label)) for photo in self.photos)

    def require(self, label: str) -> None:
        """Raises an error unless there is a box of the class that is not marked difficult."""
        if not self.count(label):
            named = ", ".join(filter(None, self.labels))
            others = f"; its classes are {named}" if named else ""
            if marked := sum(
                len(p.boxes(label)[0]) + len(p.crowd_boxes(label)) for p in self.photos
            ):
                others = f"; all {marked} are marked as difficult, ignored or iscrowd"
            elif not any(photo.objects for photo in self.photos):
                others = f"; no label file with a box was found for {self.title}"
            raise InputError(f"{self.name}: no usable boxes of class {label!r}{others}")


def class_name(label: str) -> str:
    """Returns the form in which labels are compared."""
    name = unicodedata.normalize("NFC", label).strip().casefold()
    return "person" if name.startswith("pasperson") or name == "inriaperson" else name


def _of_class(objects: tuple[Labelled, ...], label: str) -> tuple[np.ndarray, np.ndarray]:
    wanted = (UNNAMED, class_name(label))
    chosen = [each for each in objects if class_name(each.label) in wanted]
    boxes = np.array([each.box for each in chosen], float).reshape(-1, 4)
    return boxes, np.array([each.difficult for each in chosen], bool)
