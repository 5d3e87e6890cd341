"""Lets a model recognise the photos that it has seen, wherever they have moved since.

A record is text: the first digits of the SHA-256 of each file, in order and joined.
"""

import contextlib
from collections.abc import Iterable

from dpmjax.errors import InputError
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.io.files import file_digest

DIGITS = 12


def fingerprint(photo: Photo) -> str:
    """Identifies a photo by its file's content. One that cannot be read has an empty one."""
    with contextlib.suppress(InputError):
        if photo.path.is_file():  # Reading a pipe would drain it.
            return file_digest(photo.path).hex()
    return ""


def record_of(photos: Iterable[Photo]) -> str:
    """Returns the record of some photos."""
    return joined(fingerprint(photo)[:DIGITS] for photo in photos)


def joined(records: Iterable[str]) -> str:
    """Returns the record of all the photos in several records."""
    return "".join(sorted(set().union(*map(_members, records))))


def recorded(photos: Iterable[Photo], record: str) -> list[Photo]:
    """Returns those of some photos that are in a record."""
    members = _members(record)
    return [photo for photo in photos if members and fingerprint(photo)[:DIGITS] in members]


def contents(data: Dataset) -> list:
    """Describes the pixels and the labels of a data set, but not where it is."""
    return [(fingerprint(p), p.objects, p.crowds, p.shape, p.exhaustive) for p in data.photos]


def _members(record: str) -> set[str]:
    return {record[start : start + DIGITS] for start in range(0, len(record), DIGITS)}
