"""The paper's model for any class of VOC 2009.

    dpmjax train --data=VOC2009 --label=car --config=configs/voc2009.py --workdir=runs/car

Add --split=trainval for the official protocol. We have not trained on VOC 2009 itself.
"""

from dpmjax import TrainConfig


def get_config() -> TrainConfig:
    """As for VOC 2007, with three components."""
    return TrainConfig(
        family="hierarchy",
        features="hog",
        components=3,
        depth=3,
        max_enlargement=2,
        mirror="latent",
        rounds=4,
        mining_scales=2,
        box_regression=False,  # The paper has none.
    )
