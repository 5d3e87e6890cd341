"""Writes what an experiment measured: JSON, with a Markdown table or a figure."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from dpmjax.cli.outputs import is_json_with
from dpmjax.errors import InputError
from dpmjax.io.dataset import Dataset
from dpmjax.io.files import write_file
from dpmjax.notes import say
from dpmjax.plots.saving import save_figure


class Results:
    """The path of an experiment's files, without their endings, and the photos it measures on."""

    def __init__(self, stem: Path, test: Dataset) -> None:
        self.stem, self.test = stem, test
        record, *others = (Path(f"{stem}.{ending}") for ending in ("json", "md", "png"))
        # The other files are ours if they go with a record that is.
        if not (record.is_file() and is_json_with("split", "images", "results")(record)):
            for path in filter(Path.exists, (record, *others)):
                raise InputError(f"{path}: no experiment wrote it, so it is left alone")

    def write(
        self, results: Any, *, table: Sequence[Sequence[Any]] = (), figure: Figure | None = None
    ) -> None:
        """Writes the JSON, with a Markdown table whose first row is its header, or a figure."""
        stem = self.stem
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


def told(data: Dataset) -> Dataset:
    """Prints the notes of a data set, and returns it."""
    say(*data.notes)
    return data


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return (
        ""
        if value is None
        else "".join(f"\\{c}" if c in "\\|<[*`" else c for c in " ".join(str(value).split()))
    )
