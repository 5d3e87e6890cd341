"""Finds the photo of each entry, by one set of rules for all formats.

1. A path that leads to a file is taken as it is.
2. Otherwise the names must agree, but for letter case, the ending and what an upload did to them.
3. An entry never gets a photo from another split's folder. Nor does it from a folder that other
   entries rightly name, unless it names that folder too.
4. Of the photos that remain, the one whose path is most alike wins. A tie is left out.
5. A photo goes to the entry that fits it best.
"""

import collections
import functools
import os
import re
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from dpmjax.io.labels import names
from dpmjax.io.labels.entries import Entry
from dpmjax.io.labels.names import plain

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio adds it.
_ANY_PREFIX = "/"  # Stands for one in a key, since no name has it.
# Beside one of these, a photo of the same name is the copy that was made for labelling.
_ORIGINALS = (".heic", ".heif", ".hif", ".avif")
_AS_STATED = (1,)


class Place(NamedTuple):
    """The names of the folders in a path: all, those that tell photos apart, and the splits."""

    folders: tuple[str, ...]
    telling: frozenset[str]
    splits: frozenset[str]

    @staticmethod
    def of(parts: Iterable[str]) -> "Place":
        """Sorts the names of some folders."""
        folders = tuple(plain(part) for part in parts if part not in ("/", ".."))
        telling = (n for n in folders if not names.is_role(n) and not names.folder_split(n))
        splits = filter(None, map(names.folder_split, folders))
        return Place(folders, frozenset(telling), frozenset(splits))


class Match(NamedTuple):
    """The photos that fit an entry best, and how well.

    Attributes:
        guessed: Whether the names or the folders disagree.
        astray: Whether the entry names a folder that the photos are not in.
    """

    photos: Sequence[Path] = ()
    fit: tuple = ()
    guessed: bool = False
    astray: bool = False


class Pool:
    """The `photos` to pair with, which were sought in some `folders`."""

    def __init__(
        self, photos: Iterable[Path], folders: Sequence[Path], root: Path, *, named: bool = False
    ) -> None:
        """`root` holds the labels. A folder that the user has `named` has nothing to do with it."""
        self.photos = list(dict.fromkeys(photos))
        tops = [_parts(each) for each in (root, *folders)]
        self._skipped = len(tops[1]) if named else names.shared_length(tops)
        self._skipped_in_labels = len(tops[0]) if named else self._skipped
        self._places: dict[Path, Place] = {}
        self._index = collections.defaultdict(list)
        for photo in self.photos:
            key = _key(photo.stem)
            for name in {key, _UPLOAD_PREFIX.sub(_ANY_PREFIX, key)}:
                for folder in ("", *self.place(photo).telling):
                    self._index[name, folder].append(photo)

    def place(self, photo: Path) -> Place:
        """Describes a photo's folders, below those that all share."""
        if (folder := photo.parent) not in self._places:
            self._places[folder] = Place.of(_parts(folder)[self._skipped :])
        return self._places[folder]

    def matches(self, entries: Sequence[Entry], preferred: Container[Path]) -> list[Match]:
        """Applies rules 2 to 4. A `preferred` photo wins a tie."""

        @functools.cache
        def stated_place(home: Path, folders: tuple[str, ...], split: str) -> Place:
            own = Place.of(_parts(home)[self._skipped_in_labels :] + folders)
            usual = names.named_split(split)
            return own._replace(splits=own.splits | {usual}) if usual else own

        def wanted(entry: Entry, name: str) -> tuple[str, Place]:
            *folders, last = names.stated_path(name).parts or [""]
            return last, stated_place(entry.source.parent, tuple(folders), entry.split)

        asked = [[wanted(entry, name) for name in entry.names] for entry in entries]
        binding = {
            folder
            for (name, place), *_ in asked
            for folder in place.telling
            if (self._known_key(name), folder) in self._index
        }

        def match(entry: Entry, choices: list[tuple[str, Place]]) -> Match:
            found = [
                self._match(name, place, entry.split, binding, preferred, rank)
                for rank, (name, place) in enumerate(choices)
            ]
            return min(found, key=lambda each: (len(each.photos) != 1, not each.photos))

        found = list(map(match, entries, asked))
        # A stale folder in every path is ordinary. In only some, it may be a run's predictions.
        if any(each.photos and not each.astray for each in found):
            return [each._replace(guessed=each.guessed or each.astray) for each in found]
        return found

    def _known_key(self, name: str) -> str:
        key = _key(names.stem_of(name))
        keys = key, _UPLOAD_PREFIX.sub("", key), _ANY_PREFIX + key
        return next((key for key in keys if (key, "") in self._index), keys[0])

    def _match(
        self,
        name: str,
        place: Place,
        split: str,
        binding: set[str],
        preferred: Container[Path],
        rank: int,
    ) -> Match:
        key, needed, stem = self._known_key(name), place.telling & binding, names.stem_of(name)
        fits: dict[Path, tuple] = {}
        for photo in min((self._index.get((key, each), []) for each in ("", *needed)), key=len):
            own = self.place(photo)
            if own.telling & binding != needed:
                continue
            if own.splits and place.splits and own.splits.isdisjoint(place.splits):
                continue
            fits[photo] = (
                0,
                -rank,
                plain(photo.stem) == plain(stem),
                len(own.splits & place.splits),
                -len(own.telling ^ place.telling),
                -len(own.splits ^ place.splits),
                own.folders == place.folders,
                names.shared_length([own.folders[::-1], place.folders[::-1]]),
                len(set(own.folders) & {*place.folders, plain(split)}),
                not names.PHOTO_FOLDERS.isdisjoint(own.folders),
                plain(photo.name) == plain(name),
                photo.stem == stem,
                photo in preferred,
                photo.suffix.lower() not in _ORIGINALS,
                -len(own.folders),
            )
        if not fits:
            return Match()
        best = max(fits.values())
        photos = [photo for photo, fit in fits.items() if fit == best]
        own = self.place(photos[0])
        astray = bool(place.telling - own.telling)
        elsewhere = astray and bool(own.telling - place.telling)
        return Match(photos, best, elsewhere or plain(photos[0].stem) != plain(stem), astray)


def as_stated(entry: Entry, images: Path | None) -> Match:
    """Applies rule 1. If the user has named a folder of `images`, paths start there."""
    name = names.stated_path(entry.names[0])
    if names.stem_of(name.name) == name.name or (images and name.is_absolute()):
        return Match()
    path = (images or entry.source.parent) / name
    return Match([path], _AS_STATED) if os.path.isfile(path) else Match()


def best_claims(entries: Sequence[Entry], matches: Sequence[Match]) -> dict[Path, list[Entry]]:
    """Applies rule 5. A photo has several entries if they fit it equally, and name one path."""
    claims = collections.defaultdict(list)
    for entry, match in zip(entries, matches, strict=True):
        if len(match.photos) == 1:
            claims[match.photos[0]].append((entry, match.fit))
    won = {}
    for photo, rivals in claims.items():
        best = max(fit for _, fit in rivals)
        won[photo] = [entry for entry, fit in rivals if fit == best]
        if len(won[photo]) > 1 and best != _AS_STATED:
            meant = {e.source.parent / names.stated_path(e.names[0]).parent for e in won[photo]}
            won[photo] *= len(meant) == 1
    return won


def _key(stem: str) -> str:
    return plain(unquote(stem)).replace(" ", "_")


def _parts(folder: Path) -> tuple[str, ...]:
    return Path(os.path.abspath(folder)).parts
