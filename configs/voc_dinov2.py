"""All 20 classes of PASCAL VOC on DINOv2's features, bundled as `voc`.

    dpmjax train --data=VOC2007 --config=configs/voc_dinov2.py --workdir=runs/voc

docs/networks.md has its accuracy and training time.
"""

from dpmjax import TrainConfig


def get_config() -> TrainConfig:
    """A hierarchy of a root and four parts for each class."""
    return TrainConfig(
        family="hierarchy",
        features="dinov2",
        # With the cascade, that leaves 20 classes the time of two passes at 32 x 24 cells.
        map_cells=972,
        method="cf-cascade",
        holdout=0.0,  # Most classes have too few boxes to spare any, so all cross-validate.
    )
