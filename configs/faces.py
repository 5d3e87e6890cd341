"""The small face model that the demo runs, bundled as `face`.

    dpmjax train --data=faces/training.xml --label=face --config=configs/faces.py --workdir=face

docs/models.md has its accuracy and training time.
"""

from dpmjax import TrainConfig


def get_config() -> TrainConfig:
    """Four photos are too few to learn a working point from, so it is set to favour precision."""
    return TrainConfig(
        family="hierarchy",
        features="hog",
        components=1,
        root_rows=4,
        root_columns=4,
        threshold=-0.1,
        box_regression=False,
    )
