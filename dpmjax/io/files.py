"""Reading and writing files, with errors that name the file."""

import contextlib
import io
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO
from xml.etree import ElementTree

from dpmjax.errors import InputError

PathLike = str | os.PathLike[str]

MAX_ANNOTATION_BYTES = 256 * 2**20
MAX_XML_DEPTH = 64
DRAFT_PREFIX = ".dpmjax-"
_SAMPLED_FILES = 50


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


def write_file(path: PathLike, content: bytes) -> None:
    """Writes all of `content` or nothing, making the folder if need be."""
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Opens a draft that takes the place of `path` once it is whole."""
    with naming(path):
        if Path(path).is_char_device() or Path(path).is_fifo():
            with Path(path).open("wb") as file:
                yield file
            return
        target = Path(path).resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f"{DRAFT_PREFIX}{secrets.token_hex(8)}")
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def read_annotation(path: Path) -> bytes:
    """Returns the bytes of an annotation file, unless it is past the limit."""
    if path.stat().st_size > MAX_ANNOTATION_BYTES:
        raise InputError(f"annotation files may have at most {MAX_ANNOTATION_BYTES >> 20} MB")
    return path.read_bytes()


def read_lines(path: Path) -> list[str]:
    """Returns the lines of a text file, without the space around each."""
    try:
        return [line.strip() for line in read_annotation(path).decode("utf-8-sig").splitlines()]
    except UnicodeDecodeError as error:
        raise InputError("its text is not UTF-8: save it again with that encoding") from error


def read_xml(path: Path) -> ElementTree.Element:
    """Returns the root of an annotation file. Names of tags and attributes are in lower case."""
    depth = 0
    for event, element in _xml_events(path):
        depth += 1 if event == "start" else -1
        if depth > MAX_XML_DEPTH:
            raise InputError(f"XML may be nested at most {MAX_XML_DEPTH} deep")
        if event == "end":
            element.tag = _plain_tag(element)
            element.attrib = {name.lower(): value for name, value in element.items()}
    return element


def xml_files(path: Path, root_tag: str) -> list[Path]:
    """Lists those of `path`, or of the files in it, that are XML with a given root."""
    files = [path] if path.is_file() else entries(path).values()
    files = [file for file in files if file.suffix.lower() == ".xml"]

    def tag(file: Path) -> str:
        with naming(file):
            return _plain_tag(next(_xml_events(file))[1])

    # A folder may hold a file for each photo, and one look at a few is enough to rule it out.
    if not any(tag(file) == root_tag for file in files[:_SAMPLED_FILES]):
        return []
    return [file for file in files if tag(file) == root_tag]


def entries(folder: Path) -> dict[str, Path]:
    """Lists what a folder shows, in order, by lower-case name. A missing folder is empty."""
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    shown: dict[str, Path] = {}
    for path in paths:
        if not (name := path.name.lower()).startswith("."):
            # Where two names differ only in case, both must be listed.
            shown[f"{name}/{path.name}" if name in shown else name] = path
    return shown


def _xml_events(path: Path) -> Iterator[tuple[str, ElementTree.Element]]:
    try:
        yield from ElementTree.iterparse(
            io.BytesIO(read_annotation(path).lstrip()), ("start", "end")
        )
    except (ElementTree.ParseError, LookupError) as error:
        raise InputError(f"not valid XML ({error})") from error


def _plain_tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2].lower()
