"""Tells the photos in a folder from its other files."""

import collections
from collections.abc import Iterable
from pathlib import Path

from dpmjax.io.drawings import is_drawn_copy
from dpmjax.io.images import IMAGE_SUFFIXES
from dpmjax.notes import Note, note


def is_photo(path: Path) -> bool:
    """Tells by its ending whether a file is a photo. Our own drawings are not."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not is_drawn_copy(path)


def skipped(files: Iterable[Path], reason: str) -> list[Note]:
    """Counts by their endings some files that are not photos. `reason` says what else they lack."""
    drawings: list[Path] = []
    others: list[Path] = []
    for path in files:
        (drawings if path.suffix.lower() in IMAGE_SUFFIXES else others).append(path)
    endings = collections.Counter(path.suffix.lower() or "with no ending" for path in others)
    counts = ", ".join(f"{count} {ending}" for ending, count in endings.most_common(12))
    notes = note(f"# file[/s] [is/are] skipped as {reason} ({counts})", others)
    return notes + note("# drawing[/s] that dpmjax made [is/are] skipped", drawings)
