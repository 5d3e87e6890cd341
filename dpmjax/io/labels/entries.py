"""What a reader makes of label files, before any photo is looked for."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dpmjax.errors import InputError
from dpmjax.io.dataset import Box, Labelled
from dpmjax.io.files import naming
from dpmjax.io.labels.names import stated_path, stem_of
from dpmjax.io.labels.parsing import around_turned
from dpmjax.notes import Notes

_FURTHEST = 1e9


@dataclasses.dataclass(eq=False)
class Entry:
    """What a file says of one photo.

    Attributes:
        source: The file.
        names: What the photo may be called, from that file's folder. The likeliest comes first.
        split: The name of the split that it is in, which may be the name of the photo's folder.
        objects: As in `Photo`, and so are `crowds`, `shape`, `exhaustive` and the two ids.
        fractions: Whether the boxes are in fractions of the photo's sides.
        stored: Whether the format's tool never reads EXIF, so that they are on the stored pixels.
        fault: Why the photo cannot be used, if it cannot.
        bad_boxes: Why each box that is left out is so.
        notes: On its other boxes.
    """

    source: Path
    names: Sequence[str]
    split: str = ""
    objects: list[Labelled] = dataclasses.field(default_factory=list)
    crowds: list[Labelled] = dataclasses.field(default_factory=list)
    shape: tuple[int, int] | None = None
    exhaustive: bool = True
    coco_id: int | str | None = None
    voc_id: str | None = None
    fractions: bool = False
    stored: bool = False
    fault: str = ""
    bad_boxes: list[str] = dataclasses.field(default_factory=list)
    notes: Notes = dataclasses.field(default_factory=Notes)

    def __str__(self) -> str:
        own = stem_of(stated_path(self.names[0]).name) == stem_of(self.source.stem)
        return str(self.source) if own else f"{self.names[0]} of {self.source}"

    def add(self, box: Box, label: str, *, difficult: bool = False, crowd: bool = False) -> None:
        """Adds an object or a crowd. A box with no area is too small for any model."""
        x1, y1, x2, y2 = box
        if not max(map(abs, box)) <= _FURTHEST:
            raise InputError(f"a box at ({x1:g}, {y1:g}) is {x2 - x1:g} wide and {y2 - y1:g} high")
        if x2 < x1 or y2 < y1:
            self.notes.add("# box[/es] [was/were] drawn backwards, and [is/are] mended", self)
        box = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
        (self.crowds if crowd else self.objects).append(Labelled(box, label, difficult))

    def add_inclusive(
        self, pixels: Sequence[float], label: str, *, difficult: bool = False, degrees: float = 0
    ) -> None:
        """Adds an object by its first and last pixels x1, y1, x2, y2, which may be turned."""
        x1, y1, x2, y2 = pixels
        # One pixel less than none is how a box with no area is written.
        left, right = (x1, x2 + 1) if x2 + 1 >= x1 else (x1 + 1, x2)
        top, bottom = (y1, y2 + 1) if y2 + 1 >= y1 else (y1 + 1, y2)
        self.add(around_turned((left, top, right, bottom), degrees), label, difficult=difficult)

    def also_named(self, stated: str) -> None:
        """Adds the name that a photo's own label file states. Renaming both leaves it stale."""
        if name := stated_path(stated).name:
            own = self.source.stem
            self.names = [name if stem_of(name) == own else own, stated]

    def skip_shape(self, kind: str) -> None:
        """Counts a point, a line or the like."""
        self.notes.add("# shape[/s] with no area [is/are] left out", f"{self}: {kind}")

    @contextlib.contextmanager
    def reading_box(self) -> Iterator[None]:
        """Leaves out a box that raises an error. Its object is then there, but not labelled."""
        try:
            yield
        except InputError as error:
            self.bad_boxes.append(f"{self}: {error}")

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Leaves out the photo if its labels raise an error."""
        try:
            with naming(str(self)):
                yield
        except InputError as error:
            self.fault = str(error)


@dataclasses.dataclass
class Reading:
    """What the label files say of one split.

    Attributes:
        name: What messages call it.
        entries: In the order that the photos get.
        others: The entries of the other splits, with names alone, if those are known.
        members: The split's photos, if the layout names them and not their label files.
        background: Photos that the layout says show no object.
        unlabelled_is_background: Whether a photo with no label file shows no object.
        coco_ids: As in `Dataset`.
        notes: On all that concerns no single entry.
    """

    name: str
    entries: list[Entry]
    others: list[Entry] | None = None
    members: list[Path] | None = None
    background: Collection[Path] = ()
    unlabelled_is_background: bool = False
    coco_ids: tuple[tuple[str, int | str], ...] = ()
    notes: Notes = dataclasses.field(default_factory=Notes)


class Split(NamedTuple):
    """A split that has not been read yet.

    Attributes:
        read: Reads its label files.
        missing: If the layout lists it but it is not there, a sentence on that.
        extra: Whether it only selects from the others, so that it is never a default.
    """

    read: Callable[[], Reading]
    missing: str = ""
    extra: bool = False


Splits = dict[str, Split]
