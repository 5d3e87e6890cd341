"""The convex step of latent SVM training: fixed examples in, weights out.

The objective is Eq. 4 of Pedersoli et al.:

    |w|² / 2 + sum over terms of  cost * max(0, max over the term's examples of 1 - sign * w·x)

subject to w >= floor. A term holds one positive, or all the known placements of one negative
neighbourhood. Each max is replaced by a log-sum-exp of temperature `smoothing`, which exceeds it
by at most smoothing * log(1 + examples), so that L-BFGS applies.
"""

from functools import reduce
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from dpmjax._runtime.compilation import compiled, on_cpu
from dpmjax.chunks import Array, compact, for_each_chunk

WIDTH_MULTIPLE = 16
_STEP_SIZES = (2.0 ** np.array([1, 0, -0.7, -1.5, -3, -5, -8, -12])).astype(np.float32)
_STEPS_PER_CALL = 25


class Problem(NamedTuple):
    """Examples in preallocated slots.

    Attributes:
        features: [slots, width], where width is a multiple of `WIDTH_MULTIPLE`.
        components: [slots] the row of the weights that scores each example.
        signs: [slots] 1 for a positive, -1 for a negative, 0 for an unused slot.
        terms: [slots] the hinge term of each example, below `slots`.
        costs: [slots] the weight of each term.
        floor: [components, bounded] lower bounds on the first weights of each component.
        smoothing: [] the temperature.
    """

    features: Array
    components: Array
    signs: Array
    terms: Array
    costs: Array
    floor: Array
    smoothing: Array


class Solution(NamedTuple):
    """Weights [components, width], scores [slots], the objective, and the steps taken."""

    weights: np.ndarray
    scores: np.ndarray
    objective: float
    steps: int


class _State(NamedTuple):
    weights: jax.Array
    scores: jax.Array
    objective: jax.Array
    memory: optax.OptState


def hinge_loss(problem: Problem, scores: jax.Array) -> jax.Array:
    """Returns the smoothed loss [...] of scores [slots, ...], without the regulariser."""
    problem = jax.tree.map(jnp.asarray, problem)
    shape = (-1,) + (1,) * (scores.ndim - 1)
    signs, slots = problem.signs.reshape(shape), len(scores)
    losses = jnp.where(signs != 0, (1 - signs * scores) / problem.smoothing, -1e30)
    worst = lax.stop_gradient(jnp.maximum(jax.ops.segment_max(losses, problem.terms, slots), 0))
    shares = jax.ops.segment_sum(jnp.exp(losses - worst[problem.terms]), problem.terms, slots)
    terms = worst + jnp.log(jnp.exp(-worst) + shares)
    return jnp.sum(terms * problem.costs.reshape(shape), axis=0) * problem.smoothing


def example_scores(problem: Problem, weights: Array) -> jax.Array:
    """Returns w·x [slots], and zero in unused slots."""
    problem, chunk = jax.tree.map(jnp.asarray, problem), _chunk()
    used, count = compact(problem.signs != 0, chunk)
    # Folding the features onto themselves leaves XLA a short reduction, and no float32 copy.
    features = problem.features.reshape(len(problem.signs), WIDTH_MULTIPLE, -1)
    folded = jnp.asarray(weights).reshape(len(weights), WIDTH_MULTIPLE, -1)

    def step(first: jax.Array, scores: jax.Array) -> jax.Array:
        slots = lax.dynamic_slice_in_dim(used, first, chunk)
        rows = problem.components[slots]
        products = (features[slots, fold] * folded[rows, fold] for fold in range(WIDTH_MULTIPLE))
        sums = lax.optimization_barrier(reduce(jnp.add, products)).sum(axis=1)
        return scores.at[slots].set(sums, mode="drop")

    return for_each_chunk(0, count, chunk, step, jnp.zeros(len(problem.signs), jnp.float32))


def solve(
    problem: Problem, weights: np.ndarray, *, tolerance: float = 1e-3, max_steps: int = 400
) -> Solution:
    """Minimises the objective from `weights` [components, width].

    It stops when a run of steps lowers the objective by less than the share `tolerance`.
    """
    chex.assert_shape(weights, (len(problem.floor), problem.features.shape[1]))
    problem = jax.device_put(problem)
    state = _start(problem, weights)
    steps = 0
    while steps < max_steps:
        before = float(state.objective)
        state = _descend(problem, state)
        steps += _STEPS_PER_CALL
        if before - float(state.objective) <= tolerance * before:
            break
    return Solution(np.array(state.weights), np.array(state.scores), float(state.objective), steps)


_LBFGS = optax.scale_by_lbfgs(memory_size=12)


@compiled
def _start(problem: Problem, weights: Array) -> _State:
    bounded = problem.floor.shape[1]
    feasible = jnp.asarray(weights).at[:, :bounded].max(problem.floor)
    scores = example_scores(problem, feasible)
    objective = jnp.sum(feasible**2) / 2 + hinge_loss(problem, scores)
    return _State(feasible, scores, objective, _LBFGS.init(feasible))


@compiled
def _descend(problem: Problem, state: _State) -> _State:
    bounded = problem.floor.shape[1]
    bounded_features = problem.features[:, :bounded].astype(jnp.float32)

    def step(_: int, state: _State) -> _State:
        weights, scores, objective, memory = state
        slopes = jax.grad(hinge_loss, argnums=1)(problem, scores)
        gradient = weights + _weighted_sum(problem, slopes)
        pinned = (weights[:, :bounded] <= problem.floor) & (gradient[:, :bounded] > 0)
        free = jnp.ones(weights.shape, bool).at[:, :bounded].set(~pinned)
        ascent, memory = _LBFGS.update(jnp.where(free, gradient, 0), memory, weights)
        direction = jnp.where(free, -ascent, 0)

        # Scores are linear in the step, so one pass over the features serves every step size.
        # Only the few weights that a step pushes through their floor need a correction.
        trials = weights + _STEP_SIZES[:, None, None] * direction
        lift = jnp.maximum(problem.floor - trials[..., :bounded], 0)
        trials = trials.at[..., :bounded].max(problem.floor)
        lifted = jnp.einsum("sb,tcb->sct", bounded_features, lift, precision=lax.Precision.HIGHEST)
        trial_scores = scores[:, None] + example_scores(problem, direction)[:, None] * _STEP_SIZES
        trial_scores += lifted[jnp.arange(len(scores)), problem.components]
        objectives = jnp.sum(trials**2, axis=(1, 2)) / 2 + hinge_loss(problem, trial_scores)

        best = jnp.argmin(objectives)
        moved = _State(trials[best], trial_scores[:, best], objectives[best], memory)
        restarted = state._replace(memory=_LBFGS.init(weights))
        return optax.tree.where(moved.objective < objective, moved, restarted)

    return lax.fori_loop(0, _STEPS_PER_CALL, step, state)


def _weighted_sum(problem: Problem, factors: jax.Array) -> jax.Array:
    """Returns the sum of factor * x for each component, skipping examples far inside the margin."""
    chunk = _chunk()
    matters = jnp.abs(factors) > 1e-5 * problem.costs[problem.terms]

    def total(component: jax.Array) -> jax.Array:
        used, count = compact(matters & (problem.components == component), chunk)

        def step(first: jax.Array, total: jax.Array) -> jax.Array:
            slots = lax.dynamic_slice_in_dim(used, first, chunk)
            scale = factors.at[slots].get(mode="fill", fill_value=0)
            rows = (scale[i] * problem.features[slots[i]] for i in range(chunk))
            return reduce(jnp.add, rows, total)

        return for_each_chunk(
            0, count, chunk, step, jnp.zeros(problem.features.shape[1], "float32")
        )

    return lax.map(total, jnp.arange(len(problem.floor)))


def _chunk() -> int:
    return 8 if on_cpu() else 128
