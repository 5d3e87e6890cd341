"""Shows a matplotlib figure in a notebook, or writes it to a file."""

import io
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from dpmjax.io.drawings import MARK
from dpmjax.io.files import PathLike, write_file

_MARKS: dict[str, dict[str, Any]] = {
    ".png": {"metadata": {"Software": MARK}},
    ".pdf": {"metadata": {"Creator": MARK}},
    ".svg": {"metadata": {"Creator": MARK}},
    ".jpg": {"pil_kwargs": {"comment": MARK}},
    ".jpeg": {"pil_kwargs": {"comment": MARK}},
}
FIGURE_SUFFIXES = tuple(_MARKS)


class Picture(Figure):
    """A figure that a notebook shows although pyplot has never been imported."""

    def _repr_png_(self) -> bytes:
        content = io.BytesIO()
        self.savefig(content, format="png")
        return content.getvalue()


def encode_figure(figure: Figure, suffix: str) -> bytes:
    """Returns a marked figure in the format that one of `FIGURE_SUFFIXES` names."""
    content = io.BytesIO()
    figure.savefig(content, format=suffix[1:], dpi=110, **_MARKS[suffix.lower()])
    return content.getvalue()


def save_figure(figure: Figure, path: PathLike) -> None:
    """Writes a figure in the format that the file's ending names."""
    write_file(path, encode_figure(figure, Path(path).suffix))
