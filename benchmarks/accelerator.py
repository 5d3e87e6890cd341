"""Measures every target for an H100 on this machine's devices, from the host to the host.

Usage: python benchmarks/accelerator.py --inria=INRIAPerson --release5=release5/models/VOC2007

It prints each figure beside its target as it goes, and at last one line of JSON. A target whose
data is missing is skipped. The status is 1 if a measurement broke, and not if it missed its target.
"""

import functools
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import timeit
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import app, flags, logging
from PIL import Image

import dpmjax
from dpmjax._runtime.devices import dense
from dpmjax._runtime.threads import thread_count
from dpmjax.cli.cache import compilation_cache
from dpmjax.experiments.bounds.study import models_at

# A figure, and what else was learned on the way.
Measured = tuple[float, dict[str, Any]]


class Target(NamedTuple):
    """What is measured, the figure to reach, whether that is a floor, and the flag of its data."""

    what: str
    goal: float
    at_least: bool
    needs: str | None = None


TARGETS = {
    "batched": Target("person with detect_many, photos a second", 3000, True),
    "alone": Target("person on one photo, ms", 2, False),
    "classes": Target("release-5 classes with exact, photos a second", 200, True, "release5"),
    "folder": Target("dpmjax detect on JPEG files, photos a second", 1000, True),
    "ap": Target("AP here against the CPU's, largest difference", 0.005, False, "inria"),
    "training": Target("dpmjax train with configs/inria.py, seconds", 120, False, "inria"),
}
_DISTINCT_PHOTOS = 32

_INRIA = flags.DEFINE_string("inria", None, "INRIAPerson. Without it, bundled photos are timed.")
_RELEASE5 = flags.DEFINE_string("release5", None, "The folder of voc-release5's VOC 2007 models.")
_ONLY = flags.DEFINE_list("only", list(TARGETS), "The targets to measure, in this order.")
_OUTPUT = flags.DEFINE_string("output", None, "A JSON file, written again after each target.")
_PHOTOS = flags.DEFINE_integer("photos", 4096, "How many to time. The 20 classes get an eighth.", 1)
_SCALE = flags.DEFINE_float("scale", 1, "Shrinks the timed photos, to see that it runs.", 0.1)
_AP_PHOTOS = flags.DEFINE_integer("ap_photos", None, "Measure AP on only so many photos.", 1)
_TRAIN_FLAGS = flags.DEFINE_spaceseplist("train_flags", [], "More flags for `dpmjax train`.")
flags.register_validator("only", lambda names: {*names} <= {*TARGETS}, f"choose from {[*TARGETS]}")


class Benchmark:
    """Each target is a method. Compiling is left out of all times but that of training."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch

    def batched(self) -> Measured:
        """The default method, on 640x480 arrays on the host."""
        return self._rate(dpmjax.load_model("person"), (640, 480), _PHOTOS.value)

    def alone(self) -> Measured:
        """The median time of a call that returns before the next one starts."""
        detector = dpmjax.Detector("person")
        images = self._images((640, 480), min(_PHOTOS.value, 200))
        first = sum(_seconds(detector, each) for each in images[:_DISTINCT_PHOTOS])
        milliseconds = 1000 * float(np.median([_seconds(detector, each) for each in images]))
        return milliseconds, {"size": _size(images), "first_pass_seconds": first}

    def classes(self) -> Measured:
        """All classes together, on photos of VOC's usual size."""
        models = models_at(_RELEASE5.value)
        rate, more = self._rate(models, (500, 375), max(_PHOTOS.value // 8, 1), method="exact")
        return rate, more | {"classes": len(models)}

    def folder(self) -> Measured:
        """The difference of a small and a large folder, which leaves out the process's start."""
        images = self._images((640, 480), min(_PHOTOS.value, _DISTINCT_PHOTOS))
        files = [self.scratch / f"{number}.jpg" for number in range(len(images))]
        for image, file in zip(images, files, strict=True):
            Image.fromarray(image).save(file, quality=90)

        def process(count: int) -> float:
            folder = Path(tempfile.mkdtemp(dir=self.scratch))
            for number, file in zip(range(count), itertools.cycle(files)):
                shutil.copy(file, folder / f"{number}.jpg")
            return _command("detect", folder)

        start, count = min(_PHOTOS.value, 256), _PHOTOS.value
        first, few, many = process(start), process(start), process(start + count)
        if many <= few:
            raise ValueError("the larger folder took no longer: give more --photos")
        more = {"with_the_start": (start + count) / many, "first_run_seconds": first}
        return count / (many - few), more | {"size": _size(images)}

    def ap(self) -> Measured:
        """Both bundled person models with their default methods, on INRIA's test photos."""

        def each_model() -> list[float]:
            report = dpmjax.evaluate(["person", "person-cf"], self._test)
            return [each.curve.ap for each in report.classes]

        here = each_model()
        with jax.default_device(jax.devices("cpu")[0]), dpmjax.use_kernels("cpu"):
            cpu = each_model()
        more = {"here": here, "cpu": cpu, "photos": len(self._test)}
        return float(np.abs(np.subtract(here, cpu)).max()), more

    def training(self) -> Measured:
        """The whole process, with nothing compiled before."""
        config, folder = Path(__file__).parents[1] / "configs/inria.py", self.scratch / "training"
        seconds = _command(
            *("train", f"--data={_INRIA.value}", "--label=person", f"--config={config}"),
            *(f"--workdir={folder}", *_TRAIN_FLAGS.value),
            cache=self.scratch / "empty-cache",
        )
        ap = dpmjax.evaluate(folder / "model.safetensors", self._test, method="cf").ap
        return seconds, {"ap_with_cf": ap, "flags": _TRAIN_FLAGS.value}

    @functools.cached_property
    def _test(self) -> dpmjax.Dataset:
        data = dpmjax.load_dataset(_INRIA.value, "test")
        return data.spread(_AP_PHOTOS.value or len(data))

    def _images(self, size: tuple[int, int], count: int) -> list[np.ndarray]:
        """Returns so many arrays, which repeat a few photos."""
        if _has("inria"):
            photos = dpmjax.load_dataset(_INRIA.value, "test").photos
            usual = (each.read() for each in photos if each.shape == (480, 640))
        else:
            usual = (dpmjax.sample_image(name) for name in ("astronaut", "camera"))
        width, height = (round(side * _SCALE.value) for side in size)
        few = itertools.islice(usual, _DISTINCT_PHOTOS)
        resized = (np.asarray(Image.fromarray(each).resize((width, height))) for each in few)
        return list(itertools.islice(itertools.cycle(resized), count))

    def _rate(self, model: Any, size: tuple[int, int], count: int, **options: Any) -> Measured:
        """Returns the photos a second in the best of three passes."""
        images = self._images(size, count)

        def one_pass() -> int:
            return sum(map(len, dpmjax.detect_many(model, images, **options)))

        first, *later = (_seconds(one_pass) for _ in range(4))
        return count / min(later), {"size": _size(images), "first_pass_seconds": first}


def _seconds(action: Callable, *arguments: object) -> float:
    return timeit.timeit(lambda: action(*arguments), number=1)


def _size(images: list[np.ndarray]) -> str:
    return f"{images[0].shape[1]}x{images[0].shape[0]}"


def _has(flag: str) -> bool:
    return os.path.exists(flags.FLAGS[flag].value or "")


def _command(*arguments: object, cache: Path | None = None) -> float:
    """Returns the seconds of a `dpmjax` process. With `cache`, it sees no other cache."""
    environment = dict(os.environ)
    if cache:
        environment = {name: value for name, value in environment.items() if "_CACHE_" not in name}
        environment["XDG_CACHE_HOME"] = str(cache)
    command = [sys.executable, "-m", "dpmjax", *map(str, arguments)]
    return _seconds(
        lambda: subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    )


def measure(benchmark: Benchmark, name: str) -> dict[str, Any]:
    """Prints one target's line, and returns its record."""
    target = TARGETS[name]
    record: dict[str, Any] = {"what": target.what, "target": target.goal, "measured": None}
    if target.needs and not _has(target.needs):
        record |= {"status": "skipped", "why": f"no data at --{target.needs}"}
    else:
        try:
            figure, more = getattr(benchmark, name)()
            met = figure >= target.goal if target.at_least else figure <= target.goal
            record |= {"measured": figure, "status": "met" if met else "missed", **more}
        except Exception as error:  # The other targets are still worth the machine's time.
            traceback.print_exc()
            record |= {"status": "broke", "why": str(error)}
    outcome = record.get("why") or f"{record['measured']:.4g}"
    goal = f"at {'least' if target.at_least else 'most'} {target.goal:g}"
    print(f"{name:9}{record['status']:8}{target.what}: {outcome} (target: {goal})", flush=True)
    return record


def main(_: Sequence[str]) -> int:
    """Measures the chosen targets."""
    logging.set_verbosity(logging.WARNING)
    # This process shares the device with the commands that it starts.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    machine = {
        "devices": [each.device_kind for each in jax.local_devices()],
        "kernels": "dense" if dense() else "cpu",
        "threads": thread_count(),
        "jax": jax.__version__,
    }
    print(", ".join(f"{name}: {value}" for name, value in machine.items()), flush=True)
    targets: dict[str, dict] = {}
    with tempfile.TemporaryDirectory() as scratch, compilation_cache():
        benchmark = Benchmark(Path(scratch))
        for name in _ONLY.value:
            targets[name] = measure(benchmark, name)
            if _OUTPUT.value:
                Path(_OUTPUT.value).write_text(json.dumps(machine | {"targets": targets}) + "\n")
    print(json.dumps(machine | {"targets": targets}))
    return int(any(each["status"] == "broke" for each in targets.values()))


if __name__ == "__main__":
    app.run(main)
