"""Reads Ultralytics' YAML and Darknet's `.data`: the classes, and where each split is."""

__lazy_modules__ = ["yaml"]

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dpmjax.errors import InputError
from dpmjax.io.files import naming
from dpmjax.io.labels import names, parsing
from dpmjax.io.labels.inventory import Inventory, entries_of

SUFFIXES = (".yaml", ".yml", ".data")
_NULLS = ("", "~", "null", "none", "true", "false")
_DECLARES = re.compile(rb"(?im)(^|\r)\W{0,9}(names|nc|train)\W*[:=]")


class Classes(NamedTuple):
    """The name of each class's number, and whether lines go on with key points, if known."""

    names: dict[int, str]
    key_points: bool | None = None


class Config(NamedTuple):
    """A file of settings, the folder that its paths start from, and its fields in lower case."""

    file: Path
    root: Path
    fields: dict[str, Any]

    @property
    def sources(self) -> dict[str, list[str]]:
        """The folders, lists and photos of each split. CVAT names splits as it likes."""
        found = {}
        for key, value in self.fields.items():
            listed = [str(each) for each in (value if isinstance(value, list) else [value])]
            listed = [each for each in listed if each.lower() not in _NULLS]
            lists = all(each.lower().endswith(".txt") for each in listed)
            other = key in ("names", "labels") or isinstance(value, dict)
            if listed and not other and (names.folder_split(key) or lists):
                found[key] = listed
        return found

    def classes(self, inventory: Inventory) -> Classes:
        """Reads the classes."""
        with naming(self.file):
            given = self.fields.get("names") or []
            if isinstance(given, str) and self.file.suffix != ".data" and "." not in given:
                given = [given]
            elif isinstance(given, str):
                if not (file := next(self.tails(given), None)):
                    raise InputError(f"its list of class names, {given}, does not exist")
                inventory.understood.add(file)
                with naming(file):
                    given = listed_names(file)
            pairs = given.items() if isinstance(given, dict) else enumerate(given)
            named = {int(parsing.number(key, "a class's number")): name for key, name in pairs}
            if not all(isinstance(name, str) for name in named.values()):
                raise InputError("each of its names must be text")
        return Classes(named, "kpt_shape" in self.fields)

    def tails(self, name: str, least: int = 1) -> Iterator[Path]:
        """Finds a path that was written for another folder or computer, by its longest tails."""
        parts = names.stated_path(name).parts or (".",)
        starts = list(range(max(len(parts) - least, 0) + 1))
        # Roboflow writes ../train/images for its own folder, and there may be another set's above.
        if parts[0] == ".." and any(map(names.folder_split, parts)):
            starts[:2] = starts[1::-1]
        roots = dict.fromkeys([self.root, self.file.parent])
        paths = (root.joinpath(*parts[first:]) for first in starts for root in roots)
        return filter(os.path.exists, paths)


def read_config(file: Path) -> Config | None:
    """Reads a file, unless it holds the settings of something else."""
    with naming(file):
        if not _DECLARES.search(parsing.read_annotation(file).replace(b"\0", b"")):
            return None
        if file.suffix.lower() == ".data":
            pairs = (n.partition("=") for n in parsing.read_lines(file) if not n.startswith("#"))
            content = {key.strip(): value.strip() for key, _, value in pairs}
        else:
            try:
                # Every value stays text, so that a class may be called "no" or "1".
                content = yaml.load(parsing.read_annotation(file), yaml.BaseLoader)
            except (yaml.YAMLError, RecursionError) as error:
                raise InputError(f"not valid YAML ({' '.join(str(error).split())})") from error
    if not isinstance(content, dict):
        return None
    fields = {key.lower(): value for key, value in content.items()}
    stated = file.parent / names.stated_path(str(fields.get("path", "")))
    return Config(file, stated if os.path.isdir(stated) else file.parent, fields)


def classes_in(folder: Path, inventory: Inventory) -> Classes | None:
    """Returns the classes that a file of settings in a folder names."""
    for file in entries_of(folder):
        with contextlib.suppress(InputError):  # It may well be no concern of ours.
            config = read_config(file) if file.suffix.lower() in SUFFIXES else None
            if config and config.fields.get("names"):
                inventory.understood.add(file)
                return config.classes(inventory)
    return None


def listed_names(file: Path) -> dict[int, str]:
    """Reads a file with the name of a class on each line."""
    return dict(enumerate("\n".join(parsing.read_lines(file)).rstrip().splitlines()))
