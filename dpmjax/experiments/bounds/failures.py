r"""How often each bound on a part's score fails in real photos.

Each photo is resized to 480 x 360, and every part is scored on its 8-pixel and 4-pixel cells.

Example: python -m dpmjax.experiments.bounds.failures --data=VOC2007 --model=release5/VOC2007 \
             --photos=100 --workdir=runs/bounds
"""

import itertools

import numpy as np
from PIL import Image

from dpmjax._runtime.threads import in_parallel, progress
from dpmjax.cli.command import Command
from dpmjax.experiments.bounds.intervals import part_intervals
from dpmjax.experiments.bounds.study import BoundsStudy
from dpmjax.experiments.study import launch
from dpmjax.io.dataset import Photo

_CHANCES = (0.01, 0.05, 0.5)
_ROUNDING = 1e-5
_STRONG = 0.999


def main(command: Command) -> None:
    """Runs the experiment."""
    study = BoundsStudy(command, "failures")

    def count(photo: Photo) -> np.ndarray:
        """Returns [bounds, 5]: places, failures, strong places, their failures, total radius."""
        image = np.asarray(Image.fromarray(photo.read()).resize((480, 360), Image.Resampling.BOX))
        totals = np.zeros((1 + len(_CHANCES), 5))
        for model, cell_size in itertools.product(study.models, (4, 8)):
            found = part_intervals(model, image, cell_size)
            errors = abs(found.scores - found.estimates)
            strong = found.scores >= np.quantile(found.scores[::2, ::2], _STRONG)
            radii = [found.holder, *map(found.radius, _CHANCES)]
            for row, radius in zip(totals, radii, strict=True):
                fails = errors > radius + _ROUNDING
                row += fails.size, fails.sum(), strong.sum(), fails[strong].sum(), radius.sum()
        return totals

    by_photo = np.array(
        list(progress(in_parallel(count, study.test.photos), "scoring", len(study.test)))
    )
    places, failures, strong, strong_failures, radii = by_photo.sum(axis=0).T
    columns = {
        "bound": ["Hölder", *(f"Chebyshev, p_e = {chance}" for chance in _CHANCES)],
        "mean half width": radii / places,
        "fails (%)": 100 * failures / places,
        "in the worst photo (%)": 100 * (by_photo[..., 1] / by_photo[..., 0]).max(axis=0),
        "among the top 0.1% of scores (%)": 100 * strong_failures / strong,
    }
    study.write(columns, table=[list(columns), *zip(*columns.values(), strict=True)])


if __name__ == "__main__":
    raise SystemExit(launch(main, __doc__))
