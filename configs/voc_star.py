"""A star for any class of PASCAL VOC, bundled as `bicycle`, `car` and `horse`.

    dpmjax train --data=VOC2007 --label=bicycle --config=configs/voc_star.py --workdir=bicycle

`car` has more boxes, many of them small, and adds --config.members=1 --config.max_enlargement=2.
`horse` adds --config.members=2. docs/models.md has accuracies and training times.
"""

from dpmjax import TrainConfig


def get_config() -> TrainConfig:
    """Four runs are pooled into 24 components, whose shapes come from the boxes."""
    return TrainConfig(
        family="star",
        features="hog",
        components=3,
        members=4,
        max_enlargement=1,
        root_rounds=2,
        rounds=4,
        mining_laps=0.5,
        mining_scales=2,
        mining_batch=2500,
        cache_size=14000,
        # For one small model a cascade saves little, and it would cut the curve's tail.
        method="exact",
    )
