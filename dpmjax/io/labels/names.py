"""What the names of folders and files say: their role, and their split."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePosixPath

from dpmjax.io.images import IMAGE_SUFFIXES

PHOTO_FOLDERS = frozenset({
    "images", "image", "imgs", "img", "jpegimages", "pngimages", "photos", "photo", "pictures",
    "pics", "data",
})  # fmt: skip
LABEL_FOLDERS = frozenset({
    "labels", "label", "labeltxt", "annotations", "annotation", "annots", "anno", "anns", "ann",
    "xml", "xmls", "txt", "json",
})  # fmt: skip
# These say what a folder holds, and not which of several photos is meant.
_ROLES = PHOTO_FOLDERS | LABEL_FOLDERS | {"obj", "set", "dataset", "files"}
_SPLITS = {
    "train": "train", "training": "train", "trainval": "trainval",
    "val": "val", "valid": "val", "validation": "val", "validate": "val",
    "test": "test", "testing": "test",
}  # fmt: skip


def plain(name: str) -> str:
    """Returns the form in which names are compared."""
    return unicodedata.normalize("NFC", name).casefold()


def stated_path(name: str) -> PurePosixPath:
    """Parses a path that may have been written on another system."""
    return PurePosixPath(name.strip().replace("\\", "/"))


def stem_of(name: str) -> str:
    """Drops the ending of a photo's name, if it has one."""
    stem, dot, ending = name.rpartition(".")
    return stem if f"{dot}{ending}".lower() in IMAGE_SUFFIXES else name


def is_role(folder: str) -> bool:
    """Tells whether a folder's name only says what kind of file it holds."""
    return plain(folder) in _ROLES


@functools.lru_cache(maxsize=4096)
def folder_split(folder: str) -> str | None:
    """Returns "val" for valid, val2017 or obj_val_data, but nothing for train_station."""
    return _SPLITS.get("".join(word for word in _words(folder) if word not in _ROLES))


def named_split(name: str) -> str | None:
    """Returns "val" for any name that has just that split among its words, such as kite_val."""
    found = {_SPLITS[word] for word in _words(name) if word in _SPLITS}
    return folder_split(name) or (found.pop() if len(found) == 1 else None)


def shared_length(paths: Sequence[Sequence[str]]) -> int:
    """Returns how many leading parts some paths have in common."""
    same = [len(set(parts)) == 1 for parts in zip(*paths, strict=False)]
    return [*same, False].index(False)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", plain(name))
