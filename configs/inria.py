"""The paper's INRIA person model, bundled as `person-cf`.

    dpmjax train --data=INRIAPerson --label=person --config=configs/inria.py --workdir=runs/person

docs/models.md has its accuracy and training time.
"""

from dpmjax import TrainConfig


def get_config() -> TrainConfig:
    """One component of 8 x 3 cells, run only at scales where all three resolutions exist."""
    return TrainConfig(
        family="hierarchy",
        features="hog",
        components=1,
        root_rows=8,
        root_columns=3,
        # One level of enlargement, down to 120 pixels. At the last level a person has no second
        # scale at which to win a root block, so that is where `cf` misses most.
        max_enlargement=128 / 120,
        rounds=6,
        # These three narrow the gap between `cf` and `exact`.
        coarse_emphasis=1.6,
        c=0.001,
        positive_weight=8,
        # The SVM's own boundary. A learned one would count INRIA's unlabelled people as errors.
        threshold=0.0,
        box_regression=False,  # The paper has none.
    )
