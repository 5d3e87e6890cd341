"""Moves boxes from the frame that they were drawn in to the pixels of the photo as it is shown.

Some tools turn a photo as its EXIF tag says, and others show the stored pixels. A photo's labels
may betray which, and one tool has usually labelled a whole set.
"""

from collections.abc import Sequence
from pathlib import Path

from dpmjax.io.dataset import Box
from dpmjax.io.images import Header
from dpmjax.io.labels.entries import Entry
from dpmjax.notes import Notes

_SLACK = 1.05  # Boxes often cross the border a little.


def onto_photos(
    pairs: Sequence[tuple[Entry, Path, Header]], ignore_exif: bool, notes: Notes
) -> None:
    """Rewrites the boxes and the shape of each entry."""
    pairs = [pair for pair in pairs if pair[0].objects or pair[0].crowds]
    _find_fractions(pairs, notes)
    signs = [_on_stored_pixels(entry, header) for entry, _, header in pairs]
    proven = {sign for sign in signs if sign is not None}
    for (entry, path, header), sign in zip(pairs, signs, strict=True):
        stored = False
        if header.orientation.turned:
            stored = (ignore_exif or entry.stored or proven == {True}) if sign is None else sign
            subject = "# photo[/s] [is/are] turned by EXIF"
            if stored:
                notes.add(f"{subject}, which the labels ignore, so the boxes are turned too", path)
            elif sign is None and proven != {False}:
                advice = "if the labelling tool ignored that, give --ignore_exif"
                notes.add(f"{subject}, and the boxes are taken as shown ({advice})", path)
        _move(entry, header, stored)
        height, width = header.shape
        if entry.shape not in (None, header.shape):
            stated = "{1}x{0}".format(*entry.shape or ())
            notes.add(
                "# photo[/s] [is/are] of another size than the labels state, and cannot be used",
                f"{path} is {width}x{height}, not {stated}",
            )
        outside = (
            path
            for (x1, y1, x2, y2), *_ in entry.objects
            if not (0 <= (x1 + x2) / 2 <= width and 0 <= (y1 + y2) / 2 <= height)
        )
        notes.add("# box[/es] lie[s/] mostly outside the photo", *outside)


def _find_fractions(pairs: Sequence[tuple[Entry, Path, Header]], notes: Notes) -> None:
    """Notices a converter that wrote fractions into a format of pixels."""
    in_pixels = [entry for entry, _, _ in pairs if not entry.fractions]
    edges = [edge for entry in in_pixels for each in _boxes(entry) for edge in each]
    if all(1 - _SLACK <= edge <= _SLACK for edge in edges) and any(edge % 1 for edge in edges):
        for entry in in_pixels:
            entry.fractions = True
        notes.add("the boxes of # photo[/s] are taken as fractions of its sides", *in_pixels)


def _on_stored_pixels(entry: Entry, header: Header) -> bool | None:
    """Tells whether the boxes were drawn on the stored pixels, if the entry alone shows it."""
    shown, stored = header.shape, header.shape[::-1]
    if not header.orientation.swapped or shown == stored:
        return None
    # Some tools show the turned photo but state the stored size, which the boxes may give away.
    if not entry.fractions and entry.shape != shown:
        right, bottom = (max(box[side] for box in _boxes(entry)) for side in (2, 3))
        fits = [bottom <= _SLACK * h and right <= _SLACK * w for h, w in (shown, stored)]
        if fits[0] != fits[1]:
            return fits[1]
    return {shown: False, stored: True}.get(entry.shape or (0, 0))


def _move(entry: Entry, header: Header, stored: bool) -> None:
    (height, width), turn = header.shape, header.orientation
    if entry.fractions or (turn.swapped and entry.shape == (width, height)):
        entry.shape = header.shape
    drawn_on = (height, width) if stored and turn.swapped else (width, height)

    def moved(box: Box) -> Box:
        scales = 2 * drawn_on if entry.fractions else (1,) * 4
        x1, y1, x2, y2 = (edge * scale for edge, scale in zip(box, scales, strict=True))
        if stored and turn.swapped:
            x1, y1, x2, y2 = y1, x1, y2, x2
        if stored and turn.flip_x:
            x1, x2 = width - x2, width - x1
        if stored and turn.flip_y:
            y1, y2 = height - y2, height - y1
        return x1, y1, x2, y2

    if stored or entry.fractions:
        for boxes in (entry.objects, entry.crowds):
            boxes[:] = [each._replace(box=moved(each.box)) for each in boxes]


def _boxes(entry: Entry) -> list[Box]:
    return [each.box for each in entry.objects + entry.crowds]
