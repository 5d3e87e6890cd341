"""Weights that have not seen a box, for placing the model on it.

An SVM's weights are a sum of its examples. Where positives are few, each one's own term is so large
that its old placement keeps winning, and latent updates stop after the first round. Without that
term, a box is placed by what the others have in common.
"""

import numpy as np

from dpmjax._runtime.hosts import agreed, job_devices
from dpmjax._runtime.threads import in_parallel
from dpmjax.learning.solver import Problem, on_devices, own_solution


def weights_without_each_fold(
    problem: Problem, weights: np.ndarray, folds: np.ndarray
) -> list[np.ndarray]:
    """Solves a problem again without each fold of its positives.

    Args:
        problem: The examples, with the positives in the first slots.
        weights: [components, width] its solution. They stand in for every fold if there is only
            one, or if there are no examples yet.
        folds: [positives] the fold of each, from 0.
    """
    count = int(folds.max()) + 1
    if count == 1 or not problem.signs.any():
        return [weights] * count
    problem = on_devices(problem)  # Once, so that the folds share the features.

    def without(fold: int) -> np.ndarray:
        signs = np.array(problem.signs)
        signs[np.flatnonzero(folds == fold)] = 0
        return own_solution(problem._replace(signs=signs), weights).weights

    # Devices that share a solve must meet in one order, which threads would not keep.
    each = in_parallel if len(job_devices()) == 1 else map
    return agreed("folds", list(each(without, range(count))))
