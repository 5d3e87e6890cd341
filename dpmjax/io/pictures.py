"""Finds the image that an annotation names, although folders move and names go stale."""

import collections
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from dpmjax.errors import InputError
from dpmjax.io.files import entries
from dpmjax.io.images import IMAGE_SUFFIXES, images_in

_USUAL_FOLDERS = ("images", "jpegimages", "pngimages", "imgs", "img")


class Pictures:
    """The images under some folders. An earlier folder wins, and later ones are read on demand."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self.folders = list(dict.fromkeys(folders))
        self._by_stem: dict[Path, dict[str, list[Path]]] = {}

    @staticmethod
    def near(folder: Path, images: Path | None, names: Iterable[str] = ()) -> "Pictures":
        """Looks in `images` if given, or else where tools put the pictures for labels in `folder`.

        Subfolders called one of `names`, such as a split's, come before their parents.
        """
        if images and not images.is_dir():
            raise InputError(f"the pictures' folder {images} does not exist")
        names = [name.lower() for name in names]
        parent = folder.absolute().parent

        def inside(base: Path, wanted: Iterable[str]) -> list[Path]:
            shown = entries(base)
            return [shown[name] for name in wanted if name in shown and shown[name].is_dir()]

        beside = [*inside(parent, names), *inside(parent, _USUAL_FOLDERS)]
        bases = [images] if images else [*inside(folder, _USUAL_FOLDERS), folder, *beside]
        return Pictures(each for base in bases for each in (*inside(base, names), base))

    def find(self, *names: str) -> Path:
        """Returns the image that best fits the first of `names` that fits any.

        Letter case, the kind of slash, leading folders and the file's ending may all differ.
        """
        for name in filter(None, names):
            wanted = PurePosixPath(name.strip().replace("\\", "/"))
            if exact := next(
                (f / wanted for f in self.folders if wanted.suffix and os.path.isfile(f / wanted)),
                None,
            ):
                return exact
            stem = wanted.stem if wanted.suffix.lower() in IMAGE_SUFFIXES else wanted.name
            for folder in self.folders:
                if found := self._index(folder).get(_plain(stem)):
                    return _closest(wanted, found, folder)
        where = self.folders[0] if self.folders else "its folder"
        raise InputError(f"no image named {names[0]!r} in {where}: name their folder with --images")

    def first_images(self) -> list[Path]:
        """Lists the images of the first folder that has any."""
        index = next(filter(None, map(self._index, self.folders)), {})
        return sorted(path for paths in index.values() for path in paths)

    def _index(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._by_stem:
            self._by_stem[folder] = collections.defaultdict(list)
            for path in images_in(folder):
                self._by_stem[folder][_plain(path.stem)].append(path)
        return self._by_stem[folder]


def _closest(wanted: PurePosixPath, found: list[Path], folder: Path) -> Path:
    def fit(path: Path) -> tuple[int, bool, bool, int]:
        folders = zip(reversed(wanted.parent.parts), reversed(path.parent.parts), strict=False)
        shared = [_plain(ours) == _plain(theirs) for ours, theirs in folders]
        same_name = _plain(path.name) == _plain(wanted.name), path.stem == wanted.stem
        return [*shared, False].index(False), *same_name, -len(path.relative_to(folder).parts)

    best, *others = sorted(found, key=fit, reverse=True)
    if others and fit(others[0]) == fit(best):
        raise InputError(f"the image {str(wanted)!r} could be {best} or {others[0]}")
    return best


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
