"""Where the training of the two families differs in numbers alone."""

from typing import NamedTuple


class Recipe(NamedTuple):
    """What a family uses where the config leaves it open. Most fields are `TrainConfig`'s.

    Attributes:
        boxes_per_component: How many boxes each component needs, up to `most_components`.
        hard: Negatives are mined above this score. The margin is at -1, and its corner is rounded.
        easy: They are dropped under this one.
    """

    mirror: str
    max_root_cells: int
    mining_steps: int
    mining_laps: float | None
    latent_folds: int
    c: float
    negatives_per_photo: int
    boxes_per_component: int
    most_components: int
    hard: float
    easy: float


RECIPES = {
    "hierarchy": Recipe(
        mirror="symmetric",
        max_root_cells=30,
        mining_steps=3,
        mining_laps=None,
        latent_folds=1,
        c=0.002,
        negatives_per_photo=8,
        boxes_per_component=80,
        most_components=2,
        hard=-1.02,
        easy=-1.3,
    ),
    # A star's search costs far more than a solve. So it solves often, and mines well ahead.
    "star": Recipe(
        mirror="latent",
        max_root_cells=48,
        mining_steps=8,
        mining_laps=1,
        latent_folds=6,
        c=0.005,
        negatives_per_photo=24,
        boxes_per_component=36,
        most_components=3,
        hard=-1.1,
        easy=-1.8,
    ),
}
