"""What all experiments share: their flags, their data, and the files of their results."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags
from matplotlib.figure import Figure

from dpmjax.cli.command import Command
from dpmjax.cli.outputs import is_json_with
from dpmjax.cli.shared_flags import declare_kernels
from dpmjax.errors import InputError
from dpmjax.io.dataset import Dataset
from dpmjax.io.files import write_file
from dpmjax.io.layouts import TESTING_SPLITS, TRAINING_SPLITS, load_dataset
from dpmjax.notes import say
from dpmjax.plots.saving import save_figure


class Experiment:
    """One run of one experiment. A subclass declares its other flags first.

    Attributes:
        given: The parsed flags.
        test: The photos to measure on.
    """

    def __init__(self, command: Command, required: Sequence[str] = ()) -> None:
        flag = command.flag
        flag(flags.DEFINE_string, "data", None, "The data set, such as INRIA or a VOC devkit.")
        flag(flags.DEFINE_string, "train_split", None, "Default: train, or else trainval.")
        flag(flags.DEFINE_string, "test_split", None, "Default: test, or else val.")
        flag(flags.DEFINE_string, "workdir", None, "Keeps results, and models for others to reuse.")
        declare_kernels(command)
        command.parse(required=["data", *required, "workdir"])
        self.given = command.flags
        self._folder = command.outputs.folder(self.given.workdir)
        self.test = self._load(self.given.test_split, TESTING_SPLITS)

    @functools.cached_property
    def _training(self) -> Dataset:
        return self._load(self.given.train_split, TRAINING_SPLITS)

    def _load(self, split: str | None, usual: Sequence[str]) -> Dataset:
        data = load_dataset(self.given.data, split, prefer=usual)
        say(*data.notes)
        return data

    def _claim(self, name: str) -> None:
        """Names the files of the results, and refuses to replace any but an experiment's."""
        self._stem = stem = self._folder / name
        record, *others = (Path(f"{stem}.{ending}") for ending in ("json", "md", "png"))
        # The other files are ours if they go with a record that is.
        if not (record.is_file() and is_json_with("split", "images", "results")(record)):
            for path in filter(Path.exists, (record, *others)):
                raise InputError(f"{path}: no experiment wrote it, so it is left alone")

    def write(
        self, results: Any, *, table: Sequence[Sequence[Any]] = (), figure: Figure | None = None
    ) -> None:
        """Writes the JSON, with a Markdown table whose first row is its header, or a figure."""
        stem = self._stem
        record = {"split": self.test.split, "images": len(self.test), "results": results}
        write_file(f"{stem}.json", json.dumps(record, default=lambda a: a.tolist()).encode())
        if table:
            rows = [[_cell(value) for value in row] for row in table]
            rows.insert(1, ["---"] * len(rows[0]))
            text = "".join(f"| {' | '.join(row)} |\n" for row in rows)
            write_file(f"{stem}.md", text.encode())
        if figure:
            save_figure(figure, f"{stem}.png")
        say(f"wrote {stem}.*, measured on {len(self.test)} photos of {self.test.title}")
        if table:
            print(text, end="")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return (
        ""
        if value is None
        else "".join(f"\\{c}" if c in "\\|<[*`" else c for c in " ".join(str(value).split()))
    )
