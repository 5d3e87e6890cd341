"""Finds objects in image files or folders, and prints them as JSON.

Usage:   dpmjax detect PATH... [flags]
Example: dpmjax detect photos --model=person,car --output=found.json --draw=drawn
"""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np
from absl import flags

from dpmjax.cli import shared_flags
from dpmjax.cli.cache import journal_for
from dpmjax.cli.command import Command, Unfinished, complain
from dpmjax.cli.drawn_copies import DrawnCopies
from dpmjax.cli.outputs import DETECTIONS, STANDARD_OUTPUT, Output
from dpmjax.detection.detections import Detections, merge
from dpmjax.detection.detector import Detector
from dpmjax.detection.export import json_list, json_rows
from dpmjax.detection.files import detect_in_files
from dpmjax.errors import InputError
from dpmjax.io.dataset import Photo
from dpmjax.io.drawings import is_drawn_copy
from dpmjax.io.files import files_in
from dpmjax.io.folders import is_photo, skipped
from dpmjax.notes import counted, say
from dpmjax.plots.detections import draw_detections

_GO_ON = "the same command goes on from there"


def main(command: Command) -> None:
    """Runs the command. A file that cannot be read is named, and the others still count."""
    command.flag(flags.DEFINE_string, "output", None, "A .json file to write instead of printing.")
    command.flag(
        flags.DEFINE_string, "draw", None, "A folder for copies with the detections drawn."
    )
    shared_flags.declare_options(command, ["person"], "the model's working point")
    shared_flags.declare_hosts(command)
    paths = command.parse(required=["model"], positional="an image file or a folder", many=True)
    given = command.flags
    results = _Results(command.outputs.file(given.output or STANDARD_OUTPUT, DETECTIONS))
    folder = given.draw and command.outputs.folder(given.draw)
    detector = Detector(given.model, **shared_flags.options(command))
    images = _images_at(paths, drawing=bool(folder))
    photos = [Photo(Path(image)) for image in images]
    copies = DrawnCopies(folder, [photo.path for photo in photos]) if folder else None

    def draw(photo: Photo, image: np.ndarray, found: list[Detections]) -> None:
        if copies:
            copies.write(photo.path, draw_detections(image, merge(found)))

    failures = 0
    with journal_for(detector, paths) as journal:
        try:
            with contextlib.closing(detect_in_files(detector, photos, journal, draw)) as outcomes:
                for image, (found, error) in zip(images, outcomes, strict=True):
                    if found and not results.photos:
                        say(*detector.sizes_sought())
                    if found:
                        results.add(json_rows(image, merge(found)))
                    if error:
                        complain(error)
                        failures += 1
        except BaseException:
            command.way_on = f"{results.photos} of {len(images)} photos are done; {_GO_ON}"
            results.close_early()
            raise
        if not results.photos:
            raise Unfinished
        command.way_on = f"all photos are searched; {_GO_ON}"
        results.close()
        if not results.count:
            say(_hint(detector))
        if failures:
            raise Unfinished(f"{failures} of {len(images)} photos failed; once mended, {_GO_ON}")


class _Results:
    """Rows of JSON. Standard output gets them as they come, and a file gets them all at once."""

    def __init__(self, output: Output) -> None:
        self.photos = self.count = 0
        self._output, self._streams = output, output.path == STANDARD_OUTPUT
        self._rows: list[str] = []

    def add(self, rows: list[str]) -> None:
        """Takes the rows of one photo."""
        if not self._streams:
            self._rows += rows
        elif rows:
            sys.stdout.write((",\n" if self.count else "[\n") + ",\n".join(rows))
        self.photos, self.count = self.photos + 1, self.count + len(rows)
        sys.stdout.flush()

    def close(self) -> None:
        """Ends the list."""
        if self._streams:
            print("\n]" if self.count else "[]", flush=True)
        else:
            self._output.write(json_list(self._rows).encode())
            photos = counted("# photo[/s]", self.photos)
            say(f"wrote {self._output.path}: {counted('# detection[/s]', self.count)} in {photos}")

    def close_early(self) -> None:
        """Keeps what there is, but never in place of an earlier run's results."""
        if self._output.occupied:
            say(f"{self._output.path} is left as it was")
        elif self.photos:
            with contextlib.suppress(OSError):  # That may be why the run ends.
                self.close()


def _images_at(paths: list[str], *, drawing: bool) -> list[str]:
    """Lists the photos, as the user would write their paths, and counts the other files."""
    images: list[str] = []
    others: list[str] = []
    for path in paths:
        if not os.path.isdir(path):
            # A pattern such as *.jpg also matches the drawings of an earlier run.
            again = drawing and len(paths) > 1 and is_drawn_copy(Path(path))
            (others if again else images).append(path)
            continue
        before = len(images)
        for file in files_in(Path(path)):
            name = os.path.join(path, os.path.relpath(file, path))
            (images if is_photo(file) else others).append(name)
        if len(images) == before:
            reasons = skipped(map(Path, others), "not photos")
            raise InputError(". ".join([f"{path}: no image files in this folder", *reasons]))
    say(*skipped(map(Path, others), "not photos"))
    return list(dict.fromkeys(images))


def _hint(detector: Detector) -> str:
    if any(model.pooled for model in detector.models):  # Its least size depends on the photo.
        return (
            "nothing was found: try a lower --threshold, or for small objects their height in "
            "pixels as --min_size"
        )
    pairs = zip(detector.models, detector.settings, strict=True)
    least = min(settings.min_size or model.smallest_height for model, settings in pairs)
    return (
        f"nothing was found: for smaller objects try --min_size={max(least // 2, 1):.0f}, "
        "or else a lower --threshold"
    )
