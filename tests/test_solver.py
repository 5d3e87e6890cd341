import chex
import jax
import numpy as np
import optax
import pytest
from scipy import optimize

from dpmjax._kernels import examples
from dpmjax._runtime.devices import use_kernels
from dpmjax.errors import InputError
from dpmjax.learning.cache import ExampleCache, NegativeKey
from dpmjax.learning.solver import (
    example_scores,
    hinge_loss,
    on_devices,
    solve,
    start_training,
    train_step,
)
from dpmjax.learning.vectors import Example

WIDTH = 16
FLOOR = np.array([[0.3, 0.05, -9], [0.0, 0.2, 0.1]], np.float32)


def example(random, component, sign):
    features = random.normal(0.25 * sign * np.linspace(-1, 1, WIDTH), 1)
    return Example(component, features.astype(np.float16))


def small_cache(seed, negatives=50):
    """Two components, an unused positive, free slots, and negatives in terms of one to three."""
    random = np.random.default_rng(seed)
    cache = ExampleCache(21, negatives, WIDTH)
    for slot in range(20):
        cache.set_positive(slot, example(random, slot % 2, 1))
    for term in range(20):
        for placement in range(1 + term % 3):
            cache.add_negative(NegativeKey(term, placement), example(random, term % 2, -1))
    return cache


def quadratic_program(problem):
    """Solves the true hinge objective with SciPy, using one slack variable for each term."""
    used = np.flatnonzero(problem.signs)
    terms, term_of = np.unique(problem.terms[used], return_inverse=True)
    size, costs = 2 * WIDTH, problem.costs[terms].astype(float)
    rows = np.zeros((len(used), size + len(terms)))
    for row, slot in enumerate(used):
        start = WIDTH * problem.components[slot]
        rows[row, start : start + WIDTH] = problem.signs[slot] * problem.features[slot]
        rows[row, size + term_of[row]] = 1
    lower = np.full((2, WIDTH), -np.inf)
    lower[:, :3] = problem.floor
    result = optimize.minimize(
        lambda x: x[:size] @ x[:size] / 2 + costs @ x[size:],
        np.zeros(size + len(terms)),
        jac=lambda x: np.concatenate([x[:size], costs]),
        bounds=optimize.Bounds(np.concatenate([lower.ravel(), np.zeros(len(terms))])),
        constraints=optimize.LinearConstraint(rows, lb=1),
        method="SLSQP",
        options={"maxiter": 500, "ftol": 1e-10},
    )
    assert result.success
    return result.x[:size].reshape(2, WIDTH), result.fun


@pytest.fixture
def kernels(request):
    with use_kernels(request.param):
        yield


def with_kernels(*names):
    return pytest.mark.parametrize("kernels", names, indirect=True)


def plain_loss(weights, problem):
    """The smoothed objective, with a row of a table for each term."""
    scores = (weights[problem.components] * problem.features).sum(axis=1)
    losses = (1 - problem.signs * scores) / problem.smoothing
    members = (problem.terms == np.arange(len(scores))[:, None]) & (problem.signs != 0)
    table = jax.numpy.pad(jax.numpy.where(members, losses, -np.inf), ((0, 0), (0, 1)))
    return (weights**2).sum() / 2 + problem.smoothing * problem.costs @ jax.nn.logsumexp(table, 1)


@with_kernels("cpu", "dense")
def test_the_loss_and_its_gradient_are_the_equations_under_jit_and_vmap(kernels):
    problem = small_cache(0).problem(0.2, 0.1, FLOOR, 0.05)
    batch = np.random.default_rng(0).normal(0, 0.3, (3, 2, WIDTH)).astype(np.float32)

    found, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(loss), (0, None)))(batch, problem)
        for loss in (hinge_loss, plain_loss)
    )
    chex.assert_trees_all_close(found, expected, atol=2e-5)


def test_shapes_that_do_not_fit_are_refused():
    problem, weights = small_cache(0).problem(0.2, 0.1, FLOOR, 0.05), np.zeros((2, WIDTH), "f")
    with pytest.raises(InputError, match=r"shape \(2, 16\), not \(1, 16\)"):
        start_training(weights[:1], problem, optax.sgd(0.1))
    with pytest.raises(InputError, match="multiple of 16"):
        hinge_loss(weights[:, :9], problem._replace(features=problem.features[:, :9]))
    with pytest.raises(InputError, match="number of slots"):
        solve(problem._replace(features=problem.features[:9]), weights)


def test_a_step_is_that_of_optax_on_the_problem_that_it_is_given():
    problems = [small_cache(seed).problem(0.2, 0.1, FLOOR - 9, 0.05) for seed in range(3)]
    optimiser, weights = optax.adamw(0.05, weight_decay=0.5), np.ones((2, WIDTH), np.float32)
    state, memory = start_training(weights, problems[0], optimiser), optimiser.init(weights)
    loss = jax.jit(jax.value_and_grad(hinge_loss))
    for problem in problems:
        state = train_step(state, problem, optimiser)
        update, memory = optimiser.update(loss(weights, problem)[1], memory, weights)
        weights = optax.apply_updates(weights, update)
        np.testing.assert_allclose(state.weights, weights, atol=1e-5)
        assert state.objective == pytest.approx(float(loss(weights, problem)[0]), rel=1e-5)


@pytest.mark.parametrize("optimiser", [optax.sgd(0.02, 0.9), optax.lbfgs()])
def test_any_optimiser_reaches_the_optimum_and_keeps_the_floor(optimiser):
    problem, start = small_cache(0).problem(0.2, 0.1, FLOOR, 0.05), np.zeros((2, WIDTH), "f")
    state = start_training(start, problem, optimiser)
    for _ in range(100):
        state = train_step(state, problem, optimiser)
        assert (np.asarray(state.weights)[:, :3] >= FLOOR).all()
    assert state.objective == pytest.approx(solve(problem, start).objective, rel=1e-3)


@pytest.mark.parametrize("scale", [0, 1e-12, 1e9])
def test_both_bodies_of_the_products_have_the_precision_of_float32(scale):
    random = np.random.default_rng(0)
    features, rows = random.normal(size=(50, 64)).astype(np.float16), random.integers(-1, 3, 50)
    weights, factors = (scale * random.standard_normal(n, np.float32) for n in ((3, 64), 50))
    masks, exact = rows == np.arange(3)[:, None], features.astype(float)
    for name in ("cpu", "dense"):
        with use_kernels(name):
            scores = jax.jit(examples.scores_of)(features, rows, weights)
            sums = jax.jit(examples.weighted_sum, static_argnums=3)(features, rows, factors, 3)
        np.testing.assert_allclose(scores, (weights @ exact.T * masks).sum(0), atol=1e-5 * scale)
        np.testing.assert_allclose(sums, (masks * factors) @ exact, atol=1e-5 * scale)


@with_kernels("dense")
def test_dense_products_have_no_loop_and_no_float32_features(kernels):
    problem = small_cache(0).problem(0.2, 0.1, FLOOR, 0.05)
    text = str(jax.make_jaxpr(jax.grad(hinge_loss))(np.ones((2, WIDTH), "f"), problem))
    assert "f16[71,16]" in text and "f32[71,16]" not in text and "while" not in text


@with_kernels("dense")
def test_the_sum_of_shares_does_not_depend_on_their_order(kernels):
    shares, terms = np.random.default_rng(0).random(200, np.float32), np.arange(200) % 5
    sums = examples.sum_of_shares(shares, terms)
    np.testing.assert_array_equal(sums, examples.sum_of_shares(shares[::-1], terms[::-1]))
    np.testing.assert_allclose(sums[:5], np.bincount(terms, shares), atol=1e-3)


def test_a_cpu_shares_the_cache_and_an_accelerator_gets_only_its_used_quarters():
    cache = ExampleCache(30, 66, WIDTH)
    cache.set_positive(24, Example(0, np.ones(WIDTH)))
    problem = cache.problem(1, 1, FLOOR, 0.05)
    assert on_devices(problem).features.unsafe_buffer_pointer() == cache.features.ctypes.data
    with use_kernels("dense"):
        uploaded = on_devices(problem)
        assert len(uploaded.features) == 48
        scores = jax.jit(example_scores)(uploaded, np.ones((2, WIDTH), "f"))
    np.testing.assert_array_equal(scores, WIDTH * cache.signs)


@with_kernels("cpu", "dense")
@pytest.mark.parametrize("seed", range(3))
def test_the_optimum_is_that_of_an_independent_solver(seed, kernels):
    cache = small_cache(seed)
    weights = np.zeros((2, WIDTH), np.float32)
    for smoothing in (0.05, 0.005, 0.0005):
        problem = cache.problem(0.2, 0.1, FLOOR, smoothing)
        solution = solve(problem, weights, tolerance=1e-7)
        weights = solution.weights
    expected, objective = quadratic_program(problem)
    assert np.isclose(expected[:, :3], FLOOR).any(), "the test needs an active bound"
    assert solution.objective == pytest.approx(objective, rel=1e-3)
    np.testing.assert_allclose(weights, expected, atol=5e-3)
    assert (weights[:, :3] >= FLOOR).all()
    direct = np.sum(weights[cache.components] * cache.features, axis=1) * abs(cache.signs)
    np.testing.assert_allclose(solution.scores * abs(cache.signs), direct, atol=1e-4)


def test_default_settings_stop_within_the_smoothing_error_of_the_optimum():
    problem = small_cache(0).problem(0.2, 0.1, FLOOR, 0.05)
    solution = solve(problem, np.zeros((2, WIDTH), np.float32))
    assert solution.objective == pytest.approx(quadratic_program(problem)[1], rel=0.03)


def test_a_neighbourhood_has_one_hinge_term_however_often_it_is_mined():
    cache, weights = ExampleCache(0, 8, WIDTH), np.ones((1, WIDTH), np.float32)

    def loss_after(key, value):
        cache.add_negative(key, Example(0, np.full(WIDTH, value / WIDTH, np.float16)))
        problem = cache.problem(1, 1, FLOOR[:1], 1e-4)
        return float(hinge_loss(weights, problem)) - WIDTH / 2

    assert loss_after(NegativeKey("here", 1), 1) == pytest.approx(2, abs=1e-3)
    assert loss_after(NegativeKey("here", 1), 1) == pytest.approx(2, abs=1e-3)
    assert cache.negatives == 1
    assert loss_after(NegativeKey("here", 2), 0.5) == pytest.approx(2, abs=1e-3)
    assert loss_after(NegativeKey("here", 3), 2) == pytest.approx(3, abs=1e-3)
    assert loss_after(NegativeKey("there", 1), 1) == pytest.approx(5, abs=1e-3)


def test_the_cache_is_bounded_and_evicts_the_easiest():
    cache = ExampleCache(1, 4, WIDTH)
    added = [cache.add_negative(NegativeKey(n, 0), Example(0, np.zeros(WIDTH))) for n in range(6)]
    assert added == [True] * 4 + [False] * 2
    scores = np.array([-9, 0.5, -3, -0.9, -0.2])
    cache.evict(scores, below=-1, room=1)
    assert {key.neighbourhood for key in cache.keys()} == {0, 2, 3}  # noqa: SIM118
    cache.evict(scores, below=-1, room=2)
    assert cache.signs.tolist() == [0, -1, 0, 0, -1]


def test_a_positive_keeps_its_older_placement_when_that_scores_higher():
    cache, weights = ExampleCache(1, 1, WIDTH), np.array([[1.0] * WIDTH, [3.0] * WIDTH])
    offers = [(0, -2), (0, 2), (0, 1), (1, 1), (0, 2.5)]
    taken = [cache.offer_positive(0, Example(c, np.full(WIDTH, x)), weights) for c, x in offers]
    assert taken == [True, True, False, True, False]
    assert (cache.components[0], cache.features[0, 0]) == (1, 1)
