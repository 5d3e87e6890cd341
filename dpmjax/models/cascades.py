"""What calibration learns for the cascades: thresholds for each of many detection thresholds."""

from typing import NamedTuple

import jax
import numpy as np

from dpmjax._kernels.arrays import Array, namespace

PCA_CHANNELS = 6


class Cascade(NamedTuple):
    """Thresholds that prune a hierarchy's hypothesis after each depth but the last.

    Attributes:
        finals: [steps] detection thresholds, ascending.
        stages: [steps, components, depth - 1] the partial scores needed to reach each of them.
    """

    finals: Array
    stages: Array

    def at(self, threshold: Array | float) -> Array:
        """Returns the stage thresholds [components, depth - 1] that are safe at `threshold`."""
        return _safe_step(self.finals, self.stages, threshold)


class Stages(NamedTuple):
    """The thresholds of one pass of the cascade of parts. Leading axes are allowed.

    Attributes:
        scores: [components, 1 + parts] the running score needed after the root and each part.
        moves: [components, parts] what the running score, less the cost of the next part's move,
            must reach for that move to be tried.
    """

    scores: Array
    moves: Array


class StarCascade(NamedTuple):
    """The same for a star.

    Attributes:
        finals: [steps] detection thresholds, ascending.
        order: [components, parts] the parts in the order that they are placed.
        axes: [channels, 6] the principal axes of the cells.
        full: The thresholds for full filters, with a leading axis of steps.
        pca: The same for filters projected on `axes`.
    """

    finals: Array
    order: Array
    axes: Array
    full: Stages
    pca: Stages

    def at(self, threshold: Array | float) -> tuple[Stages, Stages]:
        """Returns the full and the PCA thresholds that are safe at a detection threshold."""
        return _safe_step(self.finals, (self.full, self.pca), threshold)


def _safe_step[Tree](finals: Array, stages: Tree, threshold: Array | float) -> Tree:
    xp = namespace(threshold)
    step = xp.sum(xp.asarray(threshold, np.float32) >= finals) - 1
    return jax.tree.map(lambda steps: xp.where(step >= 0, xp.asarray(steps)[step], -np.inf), stages)
