"""Where a command's results go. All is checked before the long work, and no user's file is lost."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dpmjax.detection.export import COCO_FIELDS, ROW_FIELDS, is_json_list, is_voc_results
from dpmjax.errors import InputError
from dpmjax.io.drawings import DRAWING_SUFFIXES, has_mark
from dpmjax.io.files import DRAFT_PREFIX, PathLike, is_stream, naming, write_file
from dpmjax.io.model_file import is_model_file
from dpmjax.notes import say

STANDARD_OUTPUT = "-"


class Kind(NamedTuple):
    """A kind of file: its name, its endings with the usual one first, and how to know ours."""

    name: str
    suffixes: tuple[str, ...]
    is_ours: Callable[[Path], bool]


def is_json_with(*fields: str) -> Callable[[Path], bool]:
    """Returns a test for a JSON object that starts with the first field, and has all."""

    def test(path: Path) -> bool:
        with path.open("rb") as file, contextlib.suppress(ValueError, RecursionError):
            start = file.read(64)
            ours = start.startswith(f'{{"{fields[0]}": '.encode())
            return ours and json.loads(start + file.read()).keys() >= set(fields)
        return False

    return test


DETECTIONS = Kind("list of detections", (".json",), partial(is_json_list, fields=ROW_FIELDS))
REPORT = Kind("report", (".json",), is_json_with("ap", "images", "classes"))
COCO_RESULTS = Kind("list of COCO results", (".json",), partial(is_json_list, fields=COCO_FIELDS))
VOC_RESULTS = Kind("list of VOC results", (".txt",), is_voc_results)
MODEL = Kind("model", (".safetensors",), is_model_file)
PICTURE = Kind("picture", DRAWING_SUFFIXES, has_mark)


class Output(NamedTuple):
    """A file to write, or standard output."""

    path: str
    kind: Kind

    @property
    def suffix(self) -> str:
        """The ending that decides the content."""
        return Path(self.path).suffix.lower() or self.kind.suffixes[0]

    @property
    def occupied(self) -> bool:
        """Whether writing would replace anything."""
        target = Path(os.path.realpath(self.path))
        return self.path != STANDARD_OUTPUT and target.is_file() and target.stat().st_size > 0

    def check(self) -> None:
        """Refuses a name that cannot be written, or that holds anything but our earlier output."""
        if self.path == STANDARD_OUTPUT or is_stream(self.path):
            return
        # As it will be written: the folder in missing/../a.png need not exist.
        target, endings = Path(os.path.realpath(self.path)), " or ".join(self.kind.suffixes)
        with naming(self.path):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                target.stat()  # A name may be too long.
            if target.is_dir() or self.path.endswith(("/", os.sep)):
                raise InputError(f"it is a folder; name a file that ends in {endings}")
            if self.occupied and not self.kind.is_ours(target):
                raise InputError(
                    f"it is not a {self.kind.name} that dpmjax wrote, so it is left alone"
                )
            if self.suffix not in self.kind.suffixes:
                raise InputError(f"the name of a {self.kind.name} must end in {endings}")
            if target.exists() and not os.access(target, os.W_OK):
                raise InputError("it is read-only, so it is left alone")
        check_folder(target.parent)

    def write(self, content: bytes) -> None:
        """Writes the whole content, unless something else has taken the name in the meantime."""
        if self.path == STANDARD_OUTPUT:
            sys.stdout.flush()
            sys.stdout.buffer.write(content)
        else:
            self.check()
            write_file(self.path, content)


class Outputs:
    """The outputs of one command, which must not get in each other's way."""

    def __init__(self) -> None:
        self._files: dict[Path, str] = {}
        self._folders: dict[Path, str] = {}
        self._standard_output_is_taken = False

    def file(self, path: PathLike, kind: Kind) -> Output:
        """Checks and claims a file."""
        output = Output(str(path), kind)
        if output.path in (STANDARD_OUTPUT, "/dev/stdout"):
            if self._standard_output_is_taken:
                raise InputError("only one result can go to standard output")
            if kind.suffixes[0] != ".json" and sys.stdout.isatty():
                raise InputError(f"a {kind.name} is not text: pipe it, or name a file")
            self._standard_output_is_taken = True
            return output._replace(path=STANDARD_OUTPUT)
        output.check()
        if not is_stream(path):
            self._claim(path, self._files)
        return output

    def folder(self, path: str) -> Path:
        """Checks and claims a folder."""
        if path == STANDARD_OUTPUT:
            raise InputError("a folder of files cannot go to standard output")
        check_folder(path)
        self._claim(path, self._folders)
        return Path(path)

    def print(self, text: object) -> None:
        """Prints a result. It becomes a message if a file's content goes to standard output."""
        (say if self._standard_output_is_taken else print)(text)

    def _claim(self, path: PathLike, claims: dict[Path, str]) -> None:
        # Some file systems ignore letter case.
        key = Path(os.path.realpath(path).casefold())
        rivals = [name for other, name in self._files.items() if key.is_relative_to(other)]
        if claims is self._files:
            others = (self._files | self._folders).items()
            rivals += [name for other, name in others if other.is_relative_to(key)]
        if rivals:
            raise InputError(f"{path}: it collides with another output, {rivals[0]}")
        claims[key] = str(path)


def check_folder(path: PathLike) -> None:
    """Refuses a folder for results that could not be made or written to."""
    folder = Path(os.path.realpath(path))
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if not nearest.is_dir():
        raise InputError(f"{nearest}: it is a file, but a folder is needed there")
    # Only a trial shows a disk that is full or mounted read-only.
    with naming(nearest), tempfile.TemporaryFile(dir=nearest, prefix=DRAFT_PREFIX) as trial:
        os.write(trial.fileno(), b"\0")
