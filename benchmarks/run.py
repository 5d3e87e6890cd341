"""Times every method, the commands and training beside OpenCV's detectors, and prints the tables.

Usage: taskset -c 0,1 python benchmarks/run.py --data=DATA --workdir=runs/benchmark

DATA holds INRIAPerson, VOC2007, release5/models/VOC2007 and opencv/{inriaperson,car}.xml. It runs
on Linux, and the peers need a C++ compiler and Debian's libopencv-contrib-dev.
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
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import jax
import numpy as np
import peers
from absl import app, flags
from PIL import Image

import dpmjax
from dpmjax._runtime.threads import thread_count
from dpmjax.experiments.bounds.study import calibrated_once, models_at
from dpmjax.search.methods import METHODS

SECTIONS = ("person", "joined", "car", "sizes", "commands", "throughput", "training")
SIZES = [(320, 240), (640, 480), (1920, 1080), (4000, 3000)]
THRESHOLD = -0.5  # Where OpenCV's DPM models stop.

# A child's peak memory starts at its parent's, so this small process stands in between.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)
"""

_DATA = flags.DEFINE_string("data", None, "The folder of data sets and models.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "Keeps calibrated models.", required=True)
_SECTIONS = flags.DEFINE_multi_enum("section", SECTIONS, SECTIONS, "May be repeated.")
_PHOTOS = flags.DEFINE_integer("photos", 20, "How many 640x480 photos to time.")


class Benchmark:
    """The data and the peers. Each section is a method that prints a table."""

    def __init__(self, data: Path, scratch: Path) -> None:
        self.data, self.scratch = data, scratch
        self.inria = dpmjax.load_dataset(data / "INRIAPerson", "test")
        self.people = [p.path for p in self.inria.photos if p.shape == (480, 640)][: _PHOTOS.value]

    @functools.cached_property
    def peers(self) -> dict[str, peers.Peer]:
        """OpenCV's detectors."""
        data, program = self.data, peers.build(self.scratch)
        return {
            "OpenCV DPM, person": peers.Peer(program, data / "opencv/inriaperson.xml"),
            "OpenCV HOG, person": peers.Peer(program, "hog"),
            "OpenCV DPM, car": peers.Peer(program, data / "opencv/car.xml"),
        }

    @functools.cached_property
    def stars(self) -> dict[str, dpmjax.Model]:
        """voc-release5's VOC 2007 models, calibrated on training photos."""
        train = dpmjax.load_dataset(self.data / "VOC2007", "train").spread(300)
        models = models_at(str(self.data / "release5/models/VOC2007"))
        return {each.label: calibrated_once(each, train, Path(_WORKDIR.value)) for each in models}

    @functools.cached_property
    def peer_on_inria(self) -> tuple[float, float]:
        """The AP and the seconds of OpenCV's DPM."""
        return self.peers["OpenCV DPM, person"].evaluate(self.inria, "person")

    def person(self) -> None:
        """The bundled person models on INRIA's test photos."""
        star, hierarchy = map(dpmjax.load_model, ["person", "person-cf"])
        ours = {f"person, {method}": (star, method) for method in ("exact", "cascade-pca")}
        ours |= {f"person-cf, {method}": (hierarchy, method) for method in METHODS["hierarchy"]}
        times = self._in_turns(["OpenCV DPM, person", "OpenCV HOG, person"], ours, self.people)
        aps = [
            self.peer_on_inria[0],
            self.peers["OpenCV HOG, person"].evaluate(self.inria, "person")[0],
        ]
        aps += [
            dpmjax.evaluate(model, self.inria, method=method, threshold=THRESHOLD).ap
            for model, method in ours.values()
        ]
        table(
            ["detector", "ms", "times OpenCV's DPM", "AP at -0.5"],
            [[*a, b] for a, b in zip(times, aps, strict=True)],
        )

    def joined(self) -> None:
        """`cf-bounds` beside the searches that it could replace, for one class and for four."""
        val = dpmjax.load_dataset(self.data / "VOC2007", "val").spread(_PHOTOS.value)
        names, rows = ["person-cf", "car-cf", "bicycle-cf", "horse-cf"], []
        for models in ([dpmjax.load_model(name) for name in names[:count]] for count in (1, 4)):
            ours = {method: (models, method) for method in ("cf", "cf-cascade", "cf-bounds")}
            times = self._in_turns([], ours, [photo.path for photo in val.photos])
            for method, *figures in times:
                images = (photo.read() for photo in val.photos)
                found = list(dpmjax.detect_many(models, images, method=method, threshold=THRESHOLD))
                counts = np.mean([(each.work, each.lookups) for each in found], axis=0) / 1e6
                rows.append([len(models), method, *figures, *counts, sum(map(len, found))])
        header = ["classes", "method", "ms", "times cf", "M cells filtered", "M looked up", "found"]
        table(header, rows, "{:.2f}")

    def car(self) -> None:
        """The release-5 car, and all 20 classes, on VOC's photos enlarged to 640x480."""
        val = dpmjax.load_dataset(self.data / "VOC2007", "val")
        level = dpmjax.Dataset(tuple(p for p in val.photos if p.shape == (375, 500)))
        photos = [
            self._resized(each.path, (640, 480)) for each in level.spread(_PHOTOS.value).photos
        ]
        car, sample = self.stars["car"], val.spread(300)
        ours = {f"car, {method}": (car, method) for method in METHODS["star"]}
        aps = [self.peers["OpenCV DPM, car"].evaluate(sample, "car")[0]]
        aps += [
            dpmjax.evaluate(car, sample, method=each, threshold=THRESHOLD).ap
            for each in METHODS["star"]
        ]
        ours |= {
            f"20 classes, {each}": (list(self.stars.values()), each)
            for each, method in METHODS["star"].items()
            if method.calibrated
        }
        times = self._in_turns(["OpenCV DPM, car"], ours, photos)
        table(
            ["detector", "ms", "times OpenCV's DPM", "AP at -0.5"],
            [[*a, b] for a, b in zip(times, [*aps, None, None], strict=True)],
        )

    def sizes(self) -> None:
        """Every method at four sizes, by stage, beside the least time that the hardware needs."""
        photos = [self._resized(self.people[0], size) for size in SIZES]
        dpmjax.save_model(self.stars["car"], car := self.scratch / "car.safetensors")
        ours = [("person", "person", "exact")]
        ours += [("person-cf", "person-cf", method) for method in METHODS["hierarchy"]]
        ours += [("car", car, method) for method in METHODS["star"]]
        multiply_adds, bandwidth = hardware_limits()
        print(f"{multiply_adds / 1e9:.0f} G multiply-adds and {bandwidth / 1e9:.0f} GB a second\n")
        rows = {}
        for name, peer in self.peers.items():
            seconds = [
                min(peer.detect(photo)[0] for _ in range(3 if i < 2 else 1))
                for i, photo in enumerate(photos)
            ]
            rows[name] = [round(1000 * each) for each in seconds]
        details = []
        for name, model, method in ours:
            command = [
                sys.executable,
                Path(__file__).with_name("one_method.py"),
                model,
                method,
                *photos,
            ]
            lines = subprocess.check_output(command, env=self._environment()).splitlines()
            small, usual, *_, large = results = list(map(json.loads, lines))
            rows[f"{name}, {method}"] = [round(1000 * each["total"]) for each in results]
            least = usual["multiply_adds"] / multiply_adds + usual["bytes"] / bandwidth
            stages = usual["decode"], usual["pyramid"], usual["total"] - usual["pyramid"]
            details.append(
                [
                    f"{name}, {method}",
                    *(1000 * each for each in stages),
                    usual["total"] / least,
                    small["compile"],
                    usual["gigabytes"],
                    large["gigabytes"],
                ]
            )
        table(
            ["ms", *(f"{w}x{h}" for w, h in SIZES)], [[name, *each] for name, each in rows.items()]
        )
        stages = ["decoding (ms)", "pyramid (ms)", "search and boxes (ms)", "times the limit"]
        table(
            ["640x480", *stages, "compiling (s)", "peak (GB)", "peak at 4000x3000 (GB)"],
            details,
            "{:.1f}",
        )

    def commands(self) -> None:
        """Whole `dpmjax detect` processes, first with an empty cache."""
        bare = [
            sys.executable,
            "-c",
            "import jax.numpy as jnp; jnp.ones(1).sum().block_until_ready()",
        ]
        rows = [["import JAX, and one operation", None, min(run(bare)[0] for _ in range(5)), None]]
        rows.append(
            [
                "OpenCV's DPM in INRIA's test photos, detection alone",
                None,
                self.peer_on_inria[1],
                None,
            ]
        )
        sources = {f"one photo of {w}x{h}": self._resized(self.people[0], (w, h)) for w, h in SIZES}
        for name, source in (
            sources | {"INRIA's test folder": self.inria.photos[0].path.parent}
        ).items():
            command, environment = (
                [sys.executable, "-m", "dpmjax", "detect", source],
                self._environment(),
            )
            (first, memory), (second, _) = (run(command, environment) for _ in range(2))
            rows.append([name, first, second, memory])
        table(["process", "first run (s)", "second run (s)", "peak (GB)"], rows, "{:.2f}")

    def throughput(self) -> None:
        """Images a second from the host to the host, on whatever devices JAX has."""
        count = 1 if jax.default_backend() == "cpu" else 50
        person, people = dpmjax.load_model("person"), list(map(dpmjax.read_image, self.people))
        classes = models_at(str(self.data / "release5/models/VOC2007"))
        smaller = [dpmjax.read_image(self._resized(path, (500, 375))) for path in self.people]

        def rate(action: Callable[[], object], images: int) -> float:
            return images / min(timeit.repeat(action, number=1, repeat=2))

        def many(models: list, images: list, **options: str) -> float:
            return rate(lambda: list(dpmjax.detect_many(models, images, **options)), len(images))

        def process(images: int) -> float:
            folder = Path(tempfile.mkdtemp(dir=self.scratch))
            for number, path in zip(range(images), itertools.cycle(self.people)):
                shutil.copy(path, folder / f"{number}.jpg")
            return run([sys.executable, "-m", "dpmjax", "detect", folder], environment)[0]

        # The difference of two folders leaves out the start. The first run only compiles.
        environment = self._environment() | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        _, few, more = process(16), process(16), process(16 + 96 * count)
        rows = [
            ["person, 640x480", many([person], people * 4 * count)],
            [
                "the same, one at a time",
                rate(lambda: [dpmjax.detect(person, e) for e in people], len(people)),
            ],
            ["20 classes, exact, 500x375", many(classes, smaller[:8] * count, method="exact")],
            ["a folder of JPEG files", 96 * count / (more - few)],
        ]
        table(["work", "images a second"], rows, "{:.1f}")

    def training(self) -> None:
        """The whole `dpmjax train` process for the paper's person model, with compilation."""
        config, folder = Path(__file__).parents[1] / "configs/inria.py", self.scratch / "training"
        options = [
            f"--data={self.data / 'INRIAPerson'}",
            "--label=person",
            f"--config={config}",
            f"--workdir={folder}",
        ]
        seconds, memory = run(
            [sys.executable, "-m", "dpmjax", "train", *options], self._environment()
        )
        ap = dpmjax.evaluate(
            dpmjax.load_model(folder / "model.safetensors"), self.inria, method="cf"
        ).ap
        table(
            ["training", "seconds", "peak (GB)", "AP with cf"],
            [["configs/inria.py", round(seconds), f"{memory:.1f}", ap]],
        )

    def _in_turns(self, names: list[str], ours: dict[str, tuple], photos: list[Path]) -> list[list]:
        """Runs all detectors on each photo in turn, so that all meet the same machine."""

        def timer(model: dpmjax.Model | list, method: str | None) -> Callable[[Path], float]:
            def seconds(path: Path) -> float:
                image = dpmjax.read_image(path)
                return timeit.timeit(
                    lambda: dpmjax.detect(model, image, method=method, threshold=THRESHOLD),
                    number=1,
                )

            return seconds

        timers = {name: lambda path, name=name: self.peers[name].detect(path)[0] for name in names}
        timers |= {name: timer(*each) for name, each in ours.items()}
        # Each runs twice in a row, and the second counts: it finds its own data in the caches.
        turns = [[[each(photo), each(photo)][1] for each in timers.values()] for photo in photos]
        medians = np.median(turns, axis=0)
        return [
            [name, f"{1000 * own:.1f}", f"{medians[0] / own:.2f}"]
            for name, own in zip(timers, medians, strict=True)
        ]

    def _resized(self, path: Path, size: tuple[int, int]) -> Path:
        copy = self.scratch / f"{path.stem}-{size[0]}.jpg"
        Image.fromarray(dpmjax.read_image(path)).resize(size).save(copy, quality=92)
        return copy

    def _environment(self) -> dict[str, str]:
        """Returns one in which nothing has been compiled."""
        kept = {name: value for name, value in os.environ.items() if "_CACHE_" not in name}
        return kept | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=self.scratch)}


def run(command: Sequence, environment: dict[str, str] | None = None) -> tuple[float, float]:
    """Returns a process's seconds and peak gigabytes."""
    seconds, gigabytes = subprocess.check_output(
        [sys.executable, "-c", _MEASURE, *command], env=environment
    ).split()
    return float(seconds), float(gigabytes)


def hardware_limits() -> tuple[float, float]:
    """Returns multiply-adds a second in a large matrix product, and bytes a second in a copy."""
    square, values = jax.numpy.ones((2048, 2048)), np.ones(2**26, np.float32)
    copy = values.copy()
    product, moving = (
        min(timeit.repeat(action, number=1, repeat=5))
        for action in (
            lambda: (square @ square).block_until_ready(),
            lambda: np.copyto(copy, values),
        )
    )
    return len(square) ** 3 / product, 2 * values.nbytes / moving


def table(header: list[str], rows: Iterable[list], form: str = "{:.3f}") -> None:
    """Prints a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        cells = (
            form.format(each) if isinstance(each, float) else "" if each is None else str(each)
            for each in row
        )
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def main(_: Sequence[str]) -> None:
    """Runs the sections."""
    print(f"jax {jax.__version__} on {jax.default_backend()}, {thread_count()} threads\n")
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(Path(_DATA.value), Path(scratch))
        for section in _SECTIONS.value:
            getattr(benchmark, section)()


if __name__ == "__main__":
    app.run(main)
