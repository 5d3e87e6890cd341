"""Latent SVM training and calibration. These names are the kit that `train` is made of."""

# Importing optax takes longer than searching a photo.
__lazy_modules__ = [
    f"dpmjax.learning.{name}" for name in ("cache", "negatives", "positives", "solver", "task")
]

from dpmjax.learning.cache import ExampleCache
from dpmjax.learning.negatives import mine_negatives
from dpmjax.learning.positives import update_positives, warp_positives
from dpmjax.learning.solver import Problem, hinge_loss, solve, start_training, train_step
from dpmjax.learning.task import Task

__all__ = [
    "ExampleCache",
    "Problem",
    "Task",
    "hinge_loss",
    "mine_negatives",
    "solve",
    "start_training",
    "train_step",
    "update_positives",
    "warp_positives",
]
