"""Trains many models of different shapes in one process, and counts its memory maps.

Usage: python benchmarks/sweep.py --data=faces/training.xml --label=face
It runs on Linux, which ends a process at 65,530 maps.
"""

import itertools
import time
from pathlib import Path

from absl import app, flags

import dpmjax

_DATA = flags.DEFINE_string("data", None, "A small data set.", required=True)
_LABEL = flags.DEFINE_string("label", None, "Its class.", required=True)
_TRAININGS = flags.DEFINE_integer("trainings", 100, "How many to run.", 1, 100)


def main(_: list[str]) -> None:
    """Prints a line for each training, and at last the most maps that the process held."""
    data, counts, start = dpmjax.load_dataset(_DATA.value), [], time.monotonic()

    def count(_: object = None) -> None:
        counts.append(Path("/proc/self/maps").read_bytes().count(b"\n"))

    shapes = itertools.product(range(25), ("hierarchy", "star"), (4, 5))
    for number, (step, family, rows) in enumerate(itertools.islice(shapes, _TRAININGS.value), 1):
        config = dpmjax.TrainConfig(
            family=family,
            root_rows=rows + step // 9,
            root_columns=rows + step // 3 % 3 - 1,
            overhang=step % 3 / 4,
            parts=2 + step % 3,
            depth=2,
            levels_per_octave=3,
            rounds=1,
            root_rounds=0,
            latent_folds=1,
            mining_steps=1,
            mining_batch=100,
            cache_size=200 + number,  # A shape of the solver's arrays.
            positive_overlap=0.5,
            box_regression=False,
        )
        dpmjax.train(data, _LABEL.value, config, on_round=count, quiet=True)
        count()
        print(f"{number:3} {family:9} {counts[-1]:6} maps {time.monotonic() - start:5.0f} s")
    print(f"most maps: {max(counts)}")


if __name__ == "__main__":
    app.run(main)
