"""OpenCV's detectors. They need a C++ compiler and Debian's libopencv-contrib-dev."""

import subprocess
from pathlib import Path

import numpy as np

import dpmjax
from dpmjax.detection import suppress
from dpmjax.evaluation.curves import Curve, match


def build(folder: Path) -> Path:
    """Compiles the driver, and returns the program."""
    libraries = [f"-lopencv_{name}" for name in ("dpm", "objdetect", "imgcodecs", "core")]
    source, program = Path(__file__).with_name("opencv.cpp"), folder / "opencv"
    subprocess.run(
        ["c++", "-O2", source, "-I/usr/include/opencv4", *libraries, "-o", program], check=True
    )
    return program


class Peer:
    """One detector, in a process of its own that waits for paths."""

    def __init__(self, program: Path, model: Path | str) -> None:
        self._rigid, pipe = model == "hog", subprocess.PIPE
        self._process = subprocess.Popen([program, model], stdin=pipe, stdout=pipe, text=True)

    def detect(self, path: Path) -> tuple[float, np.ndarray]:
        """Returns the seconds that detection took, and rows of x1, y1, x2, y2, score."""
        print(path, file=self._process.stdin, flush=True)
        seconds, *numbers = map(float, self._process.stdout.readline().split())
        rows = np.reshape(numbers, (-1, 5))
        # The rigid detector's own grouping averages boxes, which costs it much AP.
        if self._rigid and len(rows):
            rows = rows[np.asarray(suppress(rows[:, :4], rows[:, 4]))]
        return seconds, rows

    def evaluate(self, data: dpmjax.Dataset, label: str) -> tuple[float, float]:
        """Returns the all-point AP, and the seconds that detection took in all."""
        seconds, found = zip(*(self.detect(photo.path) for photo in data.photos), strict=True)
        pairs = zip(found, data.photos, strict=True)
        matches = [match(rows[:, :4], rows[:, 4], *photo.boxes(label)) for rows, photo in pairs]
        return Curve.of(matches).ap, sum(seconds)
