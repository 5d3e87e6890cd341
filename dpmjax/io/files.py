"""Reading, listing and writing files, with errors that name the file."""

import collections
import contextlib
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from dpmjax.errors import InputError

PathLike = str | os.PathLike[str]

MAX_LISTED_FILES = 3_000_000
DRAFT_PREFIX = ".dpmjax-"
_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")  # What systems leave in folders.


class _NamedError(InputError):
    """An error that names its file already."""


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Turns a failure to read, parse or write `path` into an `InputError` that names it."""
    try:
        yield
    except OSError as error:
        raise _NamedError(f"{path}: {error.strerror or error}") from error
    except ValueError as error:
        named = isinstance(error, _NamedError) or str(error).startswith(f"{path}: ")
        raise _NamedError(str(error) if named else f"{path}: {error}") from error


def as_path(path: object, what: str) -> Path:
    """Returns an argument as a path. If it is none, the caller may have swapped two."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected {what}, not {type(path).__name__}: check the arguments' order")
    return Path(path)


def file_digest(path: PathLike) -> bytes:
    """Returns the SHA-256 of a file's content."""
    with naming(path), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def write_file(path: PathLike, content: bytes) -> None:
    """Writes all of `content` or nothing, making the folder if need be."""
    with replacing(path) as file:
        file.write(content)


def is_stream(path: PathLike) -> bool:
    """Tells a pipe or a device, such as /dev/null, from a file."""
    return Path(path).is_char_device() or Path(path).is_fifo()


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Opens a draft that takes the place of `path`, and its permissions, once it is whole."""
    with naming(path):
        if is_stream(path):
            with Path(path).open("wb") as file:
                yield file
            return
        target = Path(path).resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f"{DRAFT_PREFIX}{secrets.token_hex(8)}")
        try:
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def files_in(folder: Path) -> list[Path]:
    """Lists the files in a folder and its subfolders, linked ones too, but for hidden ones.

    A folder that cannot be read is listed as a file, so that it is counted as left out.
    """
    found: list[Path] = []
    # With each folder go the real paths of those that led to it. A link to one is a circle.
    waiting = collections.deque([(folder, tuple(folder.resolve().parents))])
    while waiting:
        place, above = waiting.popleft()
        if (real := place.resolve()) in above:
            continue
        try:
            entries = list(os.scandir(place))
        except OSError:
            found.append(place)
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _LITTER:
                continue
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                waiting.append((place / entry.name, (*above, real)))
            elif "." not in entry.name and (target := _flattened_link(place / entry.name)):
                waiting.append((target, (*above, real)))
            else:
                found.append(place / entry.name)
        if len(found) + len(waiting) > MAX_LISTED_FILES:
            raise InputError(f"{folder}: a folder may hold at most {MAX_LISTED_FILES:,} files")
    return sorted(set(found), key=lambda path: path.parts)


def _flattened_link(file: Path) -> Path | None:
    """Follows a link to a folder that Git on Windows, or a zip file, has made a line of text."""
    with contextlib.suppress(OSError, ValueError):
        if file.is_file() and file.stat().st_size < 256:
            text = file.read_text(encoding="utf-8")
            target = Path(os.path.normpath(file.parent / text))
            return target if text.startswith("../") and target.is_dir() else None
    return None
