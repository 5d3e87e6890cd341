"""Shows a matplotlib figure in a notebook, or writes it to a file."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from dpmjax.io.files import PathLike, naming, write_file


class Picture(Figure):
    """A figure that a notebook shows although pyplot has never been imported."""

    def _repr_png_(self) -> bytes:
        content = io.BytesIO()
        self.savefig(content, format="png")
        return content.getvalue()


def save_figure(figure: Figure, path: PathLike) -> None:
    """Writes a figure in the format that the file's ending names, such as .png or .pdf."""
    content = io.BytesIO()
    with naming(path):
        figure.savefig(content, format=Path(path).suffix[1:] or "png", dpi=110)
    write_file(path, content.getvalue())
