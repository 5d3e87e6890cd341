"""Finds objects in image files or folders, and prints them as JSON.

Usage:   dpmjax detect PATH... [flags]
Example: dpmjax detect photos --model=person,car --output=found.json --draw=drawn
"""

import itertools
import os
import sys
from pathlib import Path

from absl import flags

from dpmjax.cli import shared_flags
from dpmjax.cli.command import Command, check_folder, check_output, complain, say
from dpmjax.detection.detections import merge
from dpmjax.detection.detector import Detector, in_batches
from dpmjax.detection.export import json_list, json_rows
from dpmjax.errors import InputError
from dpmjax.hosts import on_all_hosts
from dpmjax.io.files import naming, write_file
from dpmjax.io.images import images_in, read_image, write_image
from dpmjax.io.model_file import load_model
from dpmjax.parallel import progress
from dpmjax.plots.detections import draw_detections

# An image's rows of JSON, and what went wrong with it.
_Outcome = tuple[list[str], InputError | None]


def main(command: Command) -> int:
    """Runs the command. A file that cannot be read is named, and the others still count."""
    command.flag(
        flags.DEFINE_list, "model", ["person"], f"{shared_flags.MODEL_HELP} Commas join several."
    )
    command.flag(flags.DEFINE_string, "output", None, "A JSON file to write instead of printing.")
    command.flag(
        flags.DEFINE_string, "draw", None, "A folder for copies with the detections drawn."
    )
    shared_flags.declare_options(command, "the model's working point")
    shared_flags.declare_hosts(command)
    paths = command.parse(required=["model"], positional="an image file or a folder", many=True)
    given = command.flags
    check_output(given.output, ".json")
    detector = Detector(list(map(load_model, given.model)), **shared_flags.options(command))
    images = list(dict.fromkeys(image for path in paths for image in _images_at(path)))
    drawings = _drawing_paths(images, Path(given.draw)) if given.draw else {}

    def process(batch: list[str]) -> list[_Outcome]:
        outcomes: dict[str, _Outcome] = {}
        read = {}
        for path in batch:
            try:
                with naming(path):
                    read[path] = detector.check_size(read_image(path))
            except InputError as error:
                outcomes[path] = [], error
        for path, found in zip(read, map(merge, detector.many([*read.values()])), strict=True):
            outcomes[path] = json_rows(path, found), None
            try:
                if drawings:
                    write_image(drawings[path], draw_detections(read[path], found))
            except InputError as error:
                outcomes[path] = outcomes[path][0], error
        return [outcomes[path] for path in batch]

    results = itertools.chain.from_iterable(on_all_hosts(process, list(in_batches(images))))
    rows, failures = [], 0
    for image_rows, error in progress(results, "detecting", len(images)):
        rows += image_rows
        if error:
            complain(error)
            failures += 1
    if rows or failures < len(images):
        if given.output:
            write_file(given.output, json_list(rows).encode())
            say(f"wrote {given.output}: {len(rows)} detections in {len(images) - failures} images")
        else:
            sys.stdout.write(json_list(rows))
    return 1 if failures else 0


def _images_at(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    if not (images := images_in(Path(path))):
        raise InputError(f"{path}: no image files in this folder")
    return [os.path.join(path, image.relative_to(path)) for image in images]


def _drawing_paths(images: list[str], folder: Path) -> dict[str, Path]:
    """Names the drawings so that none replaces a source or another, in any letter case."""
    check_folder(folder)
    taken = {os.path.realpath(image).casefold() for image in images}
    counters: dict[str, itertools.count] = {}
    drawings = {}
    for image in images:
        source = Path(image)
        ending = ".jpg" if source.suffix.lower() in (".jpg", ".jpeg") else ".png"
        for copy in counters.setdefault(source.stem + ending, itertools.count(1)):
            drawings[image] = folder / f"{source.stem}.detected{'' if copy == 1 else copy}{ending}"
            if (name := os.path.realpath(drawings[image]).casefold()) not in taken:
                taken.add(name)
                break
    return drawings
