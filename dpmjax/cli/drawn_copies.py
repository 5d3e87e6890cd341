"""The folder that `--draw` names."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from dpmjax.io.drawings import encode_drawing, has_mark
from dpmjax.io.files import write_file


class DrawnCopies:
    """Names a copy of each photo. None replaces another, or any file but an earlier drawing."""

    def __init__(self, folder: Path, photos: Sequence[Path]) -> None:
        # Some file systems ignore letter case.
        taken = {os.path.realpath(photo).casefold() for photo in photos}
        counters: dict[str, itertools.count] = {}
        self._paths: dict[Path, Path] = {}
        for photo in photos:
            ending = ".jpg" if photo.suffix.lower() in (".jpg", ".jpeg") else ".png"
            for copy in counters.setdefault(photo.stem + ending, itertools.count(1)):
                path = folder / f"{photo.stem}.detected{'' if copy == 1 else copy}{ending}"
                real = os.path.realpath(path)
                free = not os.path.lexists(real) or has_mark(Path(real))
                if free and real.casefold() not in taken:
                    taken.add(real.casefold())
                    self._paths[photo] = path
                    break

    def write(self, photo: Path, picture: Image.Image) -> None:
        """Writes the copy of a photo."""
        write_file(self._paths[photo], encode_drawing(picture, self._paths[photo].suffix))
