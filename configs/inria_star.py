"""The default person model, a star, bundled as `person`.

    dpmjax train --data=INRIAPerson --label=person --config=configs/inria_star.py --workdir=person

docs/models.md has its accuracy and training time.
"""

from dpmjax import TrainConfig


def get_config() -> TrainConfig:
    """One mirrored pair of 12 x 4 cells, which finds people from 96 pixels with no enlargement."""
    return TrainConfig(
        family="star",
        components=1,
        root_rows=12,
        root_columns=4,
        max_enlargement=1,
        levels_per_octave=8,
        rounds=5,
        # For one small model a cascade saves little, and it would cut the curve's tail.
        method="exact",
        # The SVM's own boundary. A learned one would count INRIA's unlabelled people as errors.
        threshold=0.0,
    )
