"""The files of a data set, listed once: its photos, its label files by format, and the rest."""

import collections
import functools
import os
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path

from dpmjax.errors import InputError
from dpmjax.io.files import files_in
from dpmjax.io.folders import is_photo
from dpmjax.io.labels import names
from dpmjax.io.labels.entries import Entry
from dpmjax.io.labels.pairing import Match, Pool, as_stated

_FIELD = rb"(?:[ \t,;]+[-+]?[\d.][\d.eE+-]*+)"
_XML = rb"(?is)(?:\s|<\?.*?\?>|<!--.*?-->|<![^->][^>]*>)*+<(?:\w+:)?%s[\s/>]"
# For each ending: the formats, and how the start of such a file looks.
_SIGNS = {
    ".xml": {"dlib": _XML % b"dataset", "CVAT": _XML % b"annotations", "VOC": _XML % b"annotation"},
    ".json": {
        "Label Studio": rb'(?s)\s*\[.*?"(data"\s*:\s*\{|original_width"\s*:)',
        "LabelMe": rb'(?s)\s*\{.*?"shapes"\s*:\s*\[',
        "COCO": rb'(?s)\s*\{.*?"(images|annotations)"\s*:\s*\[\s*[]{[]',
    },
    ".txt": {
        "PASCAL": rb"(?is).*?image\s+size[^:\n]*:\s*\d+\s*x",
        "YOLO": rb"(?sm).*?(?:^|\r)[ \t]*(?:\d+|[^\s#,]+%s{2})%s{2}(?:\s|$|[,;])"
        % (_FIELD, _FIELD),
    },
    ".csv": {"CSV": rb"(?is).*?\bx[_ ]?min\b"},
    ".tsv": {"CSV": rb"(?is).*?\bx[_ ]?min\b"},
    ".dat": {"OpenCV": rb"\S+\.[a-zA-Z]+(\s+\d+){5}"},
}


class Inventory:
    """Lists each folder once, and only when that is needed.

    Attributes:
        path: The folder or file that the user named.
        root: That folder, or that file's.
        images: The photos' folder, if the user named one.
        understood: Files that a reader has used although they hold no labels.
    """

    def __init__(self, path: Path, images: Path | None) -> None:
        path.stat()
        if images and not images.is_dir():
            raise InputError(f"the photos' folder {images} does not exist")
        self.path, self.images = path, images
        self.root = path if path.is_dir() else path.parent
        self.understood: set[Path] = set()
        self.files_in = functools.cache(files_in)
        self._beside: list[Path] = []
        self._pools: dict[tuple[Path, ...], Pool] = {}

    @property
    def files(self) -> list[Path]:
        """All that the user named."""
        return self.files_in(self.path) if self.path == self.root else [self.path]

    @functools.cached_property
    def labels(self) -> dict[str, list[Path]]:
        """The label files by format."""
        found = collections.defaultdict(list)
        for file in self.files:
            if name := format_of(file):
                found[name].append(file)
        return dict(found)

    def folders_of(self, file: Path) -> tuple[str, ...]:
        """Returns the folders between the root and one of `files`."""
        return file.parts[len(self.root.parts) : -1]

    def photos_in(self, folder: Path) -> list[Path]:
        """Lists the photos under a folder."""
        return list(filter(is_photo, self.files_in(folder)))

    def move_root(self, root: Path) -> None:
        """Follows a file of settings that was named, to the folder where it says the data is."""
        if self.path != self.root:
            self.root = root
        elif not is_under(root, self.root):
            self.path = self.root = root

    def look_also_in(self, folders: Iterable[Path]) -> None:
        """Adds folders of photos that the layout names."""
        for folder in sorted(folders):
            if not any(is_under(folder, each) for each in (self.root, *self._beside)):
                self._beside.append(folder)

    def pair(
        self, entries: Sequence[Entry], preferred: Container[Path] = ()
    ) -> tuple[list[Match], Pool | None]:
        """Returns the match of each entry, and the photos that were searched, if any were."""
        stated = [as_stated(entry, self.images) for entry in entries]
        if entries and all(match.photos for match in stated) and self.path != self.root:
            return stated, None
        tried = []
        for pool in self._pools_for({entry.split for entry in entries}):
            alike = pool.matches(entries, preferred)
            matches = [a if a.photos else b for a, b in zip(stated, alike, strict=True)]
            tried.append((sum(bool(match.photos) for match in matches), matches, pool))
            if 2 * tried[-1][0] >= len(entries):
                break
        return max(tried, key=lambda each: each[0])[1:]

    def _pools_for(self, splits: set[str]) -> Iterator[Pool]:
        """Yields the photos under the root, and then those of the usual folders beside it too."""
        if self.images:
            yield self._pool(self.images)
            return
        yield self._pool(self.root, *self._beside)
        root = Path(os.path.abspath(self.root))
        above = root.parents[: 2 if names.plain(root.parent.name) in names.LABEL_FOLDERS else 1]
        usual = set(filter(None, map(names.named_split, splits)))
        beside = [each for folder in above for each in entries_of(folder) if each != root]
        wanted = [
            each
            for each in beside
            if names.plain(each.name) in names.PHOTO_FOLDERS | splits
            or names.folder_split(each.name) in usual
            or (names.plain(root.name) in names.LABEL_FOLDERS and is_photo(each))
        ]
        if wanted:
            yield self._pool(self.root, *self._beside, *wanted)

    def _pool(self, *places: Path) -> Pool:
        if places not in self._pools:
            found = (self.files_in(each) if each.is_dir() else [each] for each in places)
            photos = (photo for each in found for photo in each if is_photo(photo))
            self._pools[places] = Pool(photos, places, self.root, named=bool(self.images))
        return self._pools[places]


def format_of(file: Path) -> str | None:
    """Tells the format of a label file from how it starts."""
    if not (signs := _SIGNS.get(file.suffix.lower())) or not os.path.isfile(file):
        return None
    # In JSON, long lists or a whole photo may come before what tells the format.
    length = 2**22 if file.suffix.lower() == ".json" else 2**13
    try:
        with file.open("rb") as stream:
            # Dropping these lets a file in UTF-16 be recognised, and then read or named.
            start = stream.read(length).lstrip(b"\xef\xbb\xbf\xff\xfe").replace(b"\0", b"")
    except OSError:
        return None
    return next((name for name, sign in signs.items() if re.match(sign, start)), None)


def entries_of(folder: Path) -> list[Path]:
    """Lists what a folder shows, without going deeper. One that cannot be read is empty."""
    return sorted(folder.glob("[!.]*"))


def is_under(path: Path, folder: Path) -> bool:
    """Tells whether a path is in a folder, as they are written."""
    return Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder))
