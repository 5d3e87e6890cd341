"""The convex step of latent SVM training: fixed examples in, weights out.

The objective is Eq. 4 of Pedersoli et al.:

    |w|² / 2 + sum over terms of  cost * max(0, max over the term's examples of 1 - sign * w·x)

subject to w >= floor. A term holds one positive, or all the known placements of one negative
neighbourhood. Each max is replaced by a log-sum-exp of temperature `smoothing`, which exceeds it
by at most smoothing * log(1 + examples), so that L-BFGS applies.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from dpmjax._kernels import examples
from dpmjax._kernels.arrays import Array
from dpmjax._runtime.compilation import compiled
from dpmjax._runtime.hosts import agreed, job_devices
from dpmjax._runtime.packing import packable
from dpmjax.errors import InputError

WIDTH_MULTIPLE = examples.WIDTH_MULTIPLE
_LBFGS = optax.lbfgs(memory_size=12, linesearch=None)
_STEP_SIZES = tuple(2.0**power for power in (1, 0, -0.7, -1.5, -3, -5, -8, -12))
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
        prior: [components, width] if given, the regulariser pulls towards these and not to zero.
    """

    features: Array
    components: Array
    signs: Array
    terms: Array
    costs: Array
    floor: Array
    smoothing: Array
    prior: Array | None = None


@packable
class Solution(NamedTuple):
    """Weights [components, width], scores [slots], the objective, and the steps taken."""

    weights: np.ndarray
    scores: np.ndarray
    objective: float
    steps: int


class TrainState(NamedTuple):
    """Weights [components, width], their scores [slots] and objective [], and optax's state."""

    weights: jax.Array
    scores: jax.Array
    objective: jax.Array
    memory: optax.OptState


@jax.jit  # Run eagerly on a mesh, every operation would compile apart.
def hinge_loss(weights: Array, problem: Problem) -> jax.Array:
    """Returns the objective [] of weights [components, width], regulariser included.

    It is Eq. 4 of Pedersoli et al., smoothed. It is pure, for `jit`, `vmap` and `grad`, to which
    the features are constants. It leaves the floor to the optimiser.
    """
    return _objective(weights, example_scores(problem, weights), problem)


@jax.jit
def example_scores(problem: Problem, weights: Array) -> jax.Array:
    """Returns w·x [slots] for weights [components, width], and zero in unused slots."""
    _check(weights, problem)
    return examples.scores_of(*_examples(problem), jnp.asarray(weights))


@partial(jax.jit, static_argnames="optimiser")
def start_training(
    weights: Array, problem: Problem, optimiser: optax.GradientTransformation
) -> TrainState:
    """Returns the state for `train_step`, with weights [components, width] raised to the floor."""
    _check(weights, problem)
    feasible = _projected(weights, problem)
    return _evaluated(feasible, problem, optimiser.init(feasible))


@partial(jax.jit, static_argnames=("optimiser", "step_sizes"))
def train_step(
    state: TrainState,
    problem: Problem,
    optimiser: optax.GradientTransformation,
    step_sizes: tuple[float, ...] = (),
) -> TrainState:
    """Takes one step on `hinge_loss`, and projects the weights onto the floor.

    Weights that the gradient presses against their floor sit the step out.

    Args:
        state: From `start_training` or the last step.
        problem: The examples. Without `step_sizes`, each step may have others.
        optimiser: Any of optax's. Make it once, since each new one compiles again.
        step_sizes: If given, the best of these multiples of the update is taken. If none lowers
            the objective, the weights stay and the optimiser starts afresh.
    """
    if not step_sizes:
        state = _evaluated(state.weights, problem, state.memory)
    weights, scores, objective, memory = state
    decay, slopes = jax.grad(_objective, (0, 1))(weights, scores, problem)
    # Most examples are far outside the margin, and need not be read.
    slopes = jnp.where(jnp.abs(slopes) > 1e-5 * problem.costs[problem.terms], slopes, 0)
    gradient = decay + examples.weighted_sum(*_examples(problem), slopes, len(weights))
    free = (weights > _floor(problem)) | (gradient <= 0)
    gradient = jnp.where(free, gradient, 0)

    def allowed(trial: jax.Array) -> jax.Array:
        return _projected(jnp.where(free, trial, weights), problem)

    extras = {"value": objective, "grad": gradient}
    update, memory = optax.with_extra_args_support(optimiser).update(
        gradient, memory, weights, value_fn=lambda w: hinge_loss(allowed(w), problem), **extras
    )
    if not step_sizes:
        return _evaluated(allowed(weights + update), problem, memory)
    moved = _line_search(state._replace(memory=memory), problem, free * update, step_sizes)
    restarted = state._replace(memory=optimiser.init(weights))
    return optax.tree.where(moved.objective < objective, moved, restarted)


def solve(
    problem: Problem, weights: np.ndarray, *, tolerance: float = 1e-3, max_steps: int = 400
) -> Solution:
    """Minimises the objective from `weights` [components, width], on all devices.

    It stops when a run of steps lowers the objective by less than the share `tolerance`. Hosts that
    have joined must all call it, from one thread, and all get the solution of process 0.
    """
    return agreed("solution", own_solution(on_devices(problem), weights, tolerance, max_steps))


def on_devices(problem: Problem) -> Problem:
    """Spreads NumPy features over the devices, where `hinge_loss` and `train_step` use them."""
    if isinstance(problem.features, jax.Array):
        return problem
    if len(problem.features) != len(problem.signs):
        raise InputError("the problem's features and signs differ in their number of slots")
    used = np.asarray(problem.signs) != 0
    return problem._replace(features=examples.upload(problem.features, used, job_devices()))


def own_solution(
    problem: Problem, weights: np.ndarray, tolerance: float = 1e-3, max_steps: int = 400
) -> Solution:
    """Is this host's part of `solve`, after `on_devices`. On one device, threads may call it."""
    sharding = jnp.asarray(problem.features).sharding
    start, descend = _ON_ONE_DEVICE if sharding.num_devices == 1 else _ON_A_MESH
    state, steps, done = start(problem, weights), 0, False
    while steps < max_steps and not done:
        before = float(state.objective)
        state, steps = descend(problem, state), steps + _STEPS_PER_CALL
        done = before - float(state.objective) <= tolerance * before
        if not sharding.is_fully_addressable:  # A host that went on alone would wait for ever.
            done = agreed("convergence", done)
    return Solution(np.array(state.weights), np.array(state.scores), float(state.objective), steps)


def _start(problem: Problem, weights: Array) -> TrainState:
    return start_training(weights, problem, _LBFGS)


def _descend(problem: Problem, state: TrainState) -> TrainState:
    step = partial(train_step, problem=problem, optimiser=_LBFGS, step_sizes=_STEP_SIZES)
    return lax.fori_loop(0, _STEPS_PER_CALL, lambda _, state: step(state), state)


# `compiled` tells its programs apart by shapes, and not by shardings.
_ON_ONE_DEVICE = compiled(_start), compiled(_descend)
_ON_A_MESH = jax.jit(_start), jax.jit(_descend)


def _objective(weights: Array, scores: jax.Array, problem: Problem) -> jax.Array:
    """Eq. 4 of Pedersoli et al., with a log-sum-exp for each max, given the scores [slots]."""
    _, _, signs, terms, costs, _, smoothing, prior = problem
    losses = jnp.where(signs != 0, (1 - signs * scores) / smoothing, -1e30)
    worst = lax.stop_gradient(jnp.maximum(jax.ops.segment_max(losses, terms, len(terms)), 0))
    shares = examples.sum_of_shares(jnp.exp(losses - worst[terms]), terms)
    hinges = worst + jnp.log(jnp.exp(-worst) + shares)
    departure = weights if prior is None else weights - prior
    return jnp.sum(departure**2) / 2 + smoothing * jnp.sum(costs * hinges)


def _line_search(
    state: TrainState, problem: Problem, direction: jax.Array, step_sizes: tuple[float, ...]
) -> TrainState:
    """Moves by the best of some multiples of a direction [components, width]."""
    # Scores are linear in the step, so one pass over the features serves every step size.
    # Only the few weights that a step pushes through their floor need a correction.
    sizes = np.array(step_sizes, np.float32)
    unbounded = state.weights + sizes[:, None, None] * direction
    trials = _projected(unbounded, problem)
    lift = (trials - unbounded)[..., : problem.floor.shape[1]]
    scores = state.scores + sizes[:, None] * example_scores(problem, direction)
    if lift.size:  # jax 0.11 crashes on an empty product on a mesh.
        scores += jax.vmap(partial(examples.scores_of, *_examples(problem)))(lift)
    objectives = jax.vmap(_objective, (0, 0, None))(trials, scores, problem)
    best = jnp.argmin(objectives)
    return TrainState(trials[best], scores[best], objectives[best], state.memory)


def _check(weights: Array, problem: Problem) -> None:
    shape = len(problem.floor), problem.features.shape[1]
    if weights.shape != shape:
        raise InputError(f"the problem needs weights of shape {shape}, not {weights.shape}")
    if shape[1] % WIDTH_MULTIPLE:
        raise InputError(f"pad the features with zeros to a multiple of {WIDTH_MULTIPLE}")


def _evaluated(weights: jax.Array, problem: Problem, memory: optax.OptState) -> TrainState:
    scores = example_scores(problem, weights)
    return TrainState(weights, scores, _objective(weights, scores, problem), memory)


def _examples(problem: Problem) -> tuple[jax.Array, jax.Array]:
    return jnp.asarray(problem.features), jnp.where(problem.signs != 0, problem.components, -1)


def _floor(problem: Problem) -> jax.Array:
    unbounded = problem.features.shape[1] - problem.floor.shape[1]
    return jnp.pad(problem.floor, ((0, 0), (0, unbounded)), constant_values=-jnp.inf)


def _projected(weights: Array, problem: Problem) -> jax.Array:
    # Unlike `maximum`, this gives a weight that leaves its floor its whole gradient.
    return jnp.where(weights < _floor(problem), _floor(problem), weights)
