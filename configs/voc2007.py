"""The paper's model for any class of VOC 2007, bundled as `car-cf`, `bicycle-cf` and `horse-cf`.

    dpmjax train --data=VOC2007 --label=car --config=configs/voc2007.py --workdir=runs/car

Add --split=trainval for the official protocol. docs/models.md has accuracies and training times.
"""

from dpmjax import TrainConfig


def get_config() -> TrainConfig:
    """Two components, each tried mirrored too. Their shapes come from the class's boxes."""
    return TrainConfig(
        family="hierarchy",
        features="hog",
        components=2,
        depth=3,
        max_enlargement=2,
        mirror="latent",
        rounds=4,
        mining_scales=2,
        box_regression=False,  # The paper has none.
    )
