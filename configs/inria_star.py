"""The default person model, a star, bundled as `person`.

    dpmjax train --data=INRIAPerson --label=person --config=configs/inria_star.py --workdir=person

docs/models.md has its accuracy and training time.
"""

from dpmjax import TrainConfig


def get_config() -> TrainConfig:
    """One mirrored pair of 12 x 4 cells."""
    return TrainConfig(
        family="star",
        features="hog",
        components=1,
        root_rows=12,
        root_columns=4,
        # Of the pyramids that take a quarter of OpenCV's time, this one loses the least AP.
        min_size=106,
        levels_per_octave=7,
        holdout=0.04,
        rounds=5,
        latent_folds=1,  # As the bundled model was trained. More are untried on INRIA.
        # For one small model a cascade saves little, and it would cut the curve's tail.
        method="exact",
        # The SVM's own boundary. A learned one would count INRIA's unlabelled people as errors.
        threshold=0.0,
    )
