"""The searches of a star, against brute force and against each other, on small random models."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dpmjax
from dpmjax import search
from dpmjax._runtime import recycling
from dpmjax._runtime.compilation import compiled
from dpmjax.models import Stages
from dpmjax.scoring import lookup_table, quantise
from dpmjax.scoring.springs import Springs
from dpmjax.search import Query, pack_star, plan_sites
from dpmjax.search.stars import trees
from dpmjax.search.stars.bank import Filters
from dpmjax.search.stars.scene import Scene
from tests import twins
from tests.synthetic import random_star

pytestmark = pytest.mark.usefixtures("quick_compiles")


def asked(function):
    """Compiles a search, which then takes the fields of its query one by one."""
    program = compiled(function)

    def run(bank, pyramid, sites, threshold, enough=0, aids=None, encoded=None):
        return program(bank, pyramid, sites, Query(np.float32(threshold), aids, encoded, enough))

    return run


exact = asked(search.search_star_exact)
branch = asked(search.search_dtbb)
branch_bounds = asked(search.search_dtbb_bounds)
cascade_bounds = asked(search.search_cascade_bounds)
cascade_pca = asked(search.search_cascade_pca)
rescore = compiled(search.rescore_star)
REACHES = [4, 1, None, 7]


@pytest.fixture(scope="module")
def pyramid():
    image = dpmjax.sample_image("astronaut")[40:140:, 160:296]
    levels = {k: np.asarray(dpmjax.hog(image, 8 * 2**k if k >= 0 else 4)) for k in (-1, 0, 1)}
    return dpmjax.pyramid_from_levels(levels, levels_per_octave=1)


def scene(model, pyramid):
    return pack_star(model), pyramid, plan_sites(model.geometries, pyramid.levels, pixels=60_000)


def with_bounds(model, pyramid, threshold, error_probability, *more_aids):
    codebook, filters = dpmjax.bundled_codebook(), pack_star(model).filters
    tables = Filters(*(lookup_table(codebook, each.weights).rounded() for each in filters))
    aids = tables, error_probability, *more_aids
    return *scene(model, pyramid), threshold, 0, aids, quantise(codebook, pyramid.cells)


def by_root(found):
    """Returns {(level, y, x): (score, component, places)}."""
    used = found.on_host(-np.inf)
    rows = zip(used.scores, used.views, used.levels, used.places, strict=True)
    result = {(int(level), *places[0].tolist()): (s, c, places) for s, c, level, places in rows}
    assert len(result) == found.count
    return result


def assert_same(found, expected, tolerance):
    """With a tolerance, places may differ where blank regions make ties."""
    assert found.keys() == expected.keys()
    for key, (score, component, places) in expected.items():
        assert abs(found[key][0] - score) <= tolerance
        assert tolerance or (found[key][1] == component and (found[key][2] == places).all())


def quantile(model, pyramid, share):
    """Returns a threshold that this share of the root places beat, in a gap between scores."""
    scores = np.sort([row[0] for row in by_root(exact(*scene(model, pyramid), -np.inf)).values()])
    near = scores[int((1 - share) * len(scores)) - 4 :][:8]
    widest = np.diff(near).argmax()
    return float(near[widest : widest + 2].mean())


def open_stages(lowest=-np.inf):
    return Stages(np.full((2, 4), lowest, "f4"), np.full((2, 3), -np.inf, "f4"))


@pytest.mark.parametrize(("seed", "reach"), list(enumerate(REACHES * 2)))
def test_exact_matches_brute_force(pyramid, seed, reach):
    model = random_star(seed, spring=0.02 if seed < 4 else 0.002, reach=reach)
    expected = {}
    for entry in (1, 2):
        for (component, *root), (score, parts) in twins.star_scores(model, pyramid, entry).items():
            if score > expected.get((entry, *root), [-np.inf])[0]:
                expected[entry, *root] = score, component, np.array([root, *parts])
    found = by_root(exact(*scene(model, pyramid), -np.inf))
    assert_same(found, expected, 1e-4)
    assert np.mean([np.array_equal(found[key][2], expected[key][2]) for key in found]) > 0.98


@pytest.mark.parametrize("reach", REACHES)
@settings(max_examples=6)
@given(seed=st.integers(0, 999), share=st.sampled_from([0.03, 0.3, 1]))
def test_dtbb_returns_exactly_what_exact_does(pyramid, reach, seed, share):
    model = random_star(seed, spring=[0.05, 0.004][seed % 2], reach=reach)
    threshold = quantile(model, pyramid, share) if share < 1 else -np.inf
    expected = by_root(exact(*scene(model, pyramid), threshold))
    assert expected
    assert_same(by_root(branch(*scene(model, pyramid), threshold, 0)), expected, 0)


@pytest.mark.parametrize("reach", [4, None])
@pytest.mark.parametrize("best", [1, 20, 10**6])
def test_dtbb_stops_once_it_has_the_best_k(pyramid, reach, best):
    model = random_star(3, reach=reach)
    every = by_root(exact(*scene(model, pyramid), -np.inf))
    top = max(row[0] for row in every.values())
    lowered = [dataclasses.replace(each, biases=each.biases - top) for each in model.components]
    model = dataclasses.replace(model, components=tuple(lowered))
    found = branch(*scene(model, pyramid), -np.inf, best)
    assert_same(by_root(found), by_root(exact(*scene(model, pyramid), float(found.floor))), 0)
    assert found.count == len(every) if best > len(every) else best <= found.count < len(every) / 2


def test_lambda_prunes_part_nodes_and_keeps_the_best_place(pyramid):
    model = random_star(1, reach=None)

    @compiled
    def rectangles(bank, pyramid, sites):
        view = Scene.of(bank, pyramid, sites)
        parts, zeros = view.full_maps()[1], np.zeros(16, int)
        rows = view.candidates(zeros, zeros, zeros + 1, 2 * np.argwhere(np.ones((4, 4))), side=2)
        # With no threshold, only Eq. 17 can drop a node.
        both = [trees.PartTrees.of(parts, lower) for lower in (parts, None)]
        return [
            trees.bound_nodes(view, each, 1, -np.inf, rows, np.ones(16, bool))[0] for each in both
        ]

    pruned, whole = jax.device_get(rectangles(*scene(model, pyramid)))
    areas = [(rows.high - rows.low + 1).prod(axis=-1).mean() for rows in (pruned, whole)]
    assert areas[0] < areas[1] / 5
    best = twins.star_scores(model, pyramid, 1)
    for root, low, high, gains in zip(
        pruned.root, pruned.low, pruned.high, pruned.gains, strict=True
    ):
        for corner in np.ndindex(2, 2):
            if (key := (0, *(root + corner).tolist())) in best:
                assert (low <= best[key][1]).all() and (best[key][1] <= high).all()
        assert np.isfinite(gains).all()


@pytest.mark.parametrize("reach", [4, None])
@pytest.mark.parametrize("share", [0.03, 0.5])
def test_with_sure_bounds_dtbb_bounds_is_exact(pyramid, reach, share):
    model = random_star(5, reach=reach)
    threshold = quantile(model, pyramid, share)
    found = branch_bounds(*with_bounds(model, pyramid, threshold, 1e-3))
    assert_same(by_root(found), by_root(exact(*scene(model, pyramid), threshold)), 1e-4)


@pytest.mark.parametrize("reach", [4, None])
def test_cascades_that_prune_nothing_are_exact(pyramid, reach):
    model, order = random_star(6, reach=reach), np.array([[2, 0, 1], [1, 2, 0]])
    threshold, axes = quantile(model, pyramid, 0.3), np.eye(32, 6, dtype="f4")
    expected = by_root(exact(*scene(model, pyramid), threshold))
    found = cascade_bounds(*with_bounds(model, pyramid, threshold, 0.5, order, open_stages()))
    assert_same(by_root(found), expected, 1e-4)
    aids = pack_star(model).projected(axes).filters, order, open_stages(), open_stages()
    found = cascade_pca(*scene(model, pyramid), threshold, 0, aids, pyramid.cells @ axes)
    assert_same(by_root(found), expected, 1e-4)


@pytest.mark.parametrize("reach", [4, None])
def test_what_survives_hard_pruning_has_its_placements_exact_score(pyramid, reach):
    model, order = random_star(7, reach=reach), np.array([[2, 0, 1], [1, 2, 0]])
    threshold = quantile(model, pyramid, 0.3)
    every = exact(*scene(model, pyramid), threshold)
    roots = np.asarray(every.partial_scores)[: every.count, 0]
    stages = open_stages()
    stages.scores[:, 0] = stages.moves[:, 0] = np.median(roots)
    for found in (
        branch_bounds(*with_bounds(model, pyramid, threshold, np.inf)),
        cascade_bounds(*with_bounds(model, pyramid, threshold, 0.5, order, stages)),
    ):
        assert 0 < found.count < every.count
        for (level, *_), (score, component, places) in by_root(found).items():
            expected = twins.star_placement_score(model, pyramid, component, level, places)
            assert score == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("junk", [-77, 1e30, -np.inf])
def test_what_the_memory_held_changes_nothing(pyramid, monkeypatch, junk):
    model = random_star(5)
    arguments = with_bounds(model, pyramid, threshold := quantile(model, pyramid, 0.1), 0.05)

    def both():
        return by_root(branch_bounds(*arguments)), by_root(exact(*scene(model, pyramid), threshold))

    def used(like):
        value = junk if like.dtype == np.float32 else -77
        return jax.device_put(np.full(like.shape, value, like.dtype), jax.devices()[0])

    clean = both()
    monkeypatch.setattr(recycling, "take", used)
    for found, expected in zip(both(), clean, strict=True):
        assert_same(found, expected, 0)


def test_rescoring_finds_the_same_parts_again(pyramid):
    model = random_star(2)
    found = exact(*scene(model, pyramid), quantile(model, pyramid, 0.2)).on_host(-np.inf)[:40]
    roots = found.replace(
        places=found.places * (np.arange(4) == 0)[:, None], scores=0 * found.scores
    )
    again = rescore(*scene(model, pyramid), roots, np.arange(40) < 37)
    np.testing.assert_allclose(again.scores, [*found.scores[:37], 0, 0, 0], atol=1e-4)
    np.testing.assert_array_equal(again.places, [*found.places[:37], *roots.places[37:]])


def test_search_works_under_vmap_over_weights(pyramid):
    model = random_star(2)
    sites = scene(model, pyramid)[2]

    def best(scale):
        bank = pack_star(jax.tree.map(lambda weights: scale * weights, model))
        return search.search_star_exact(bank, pyramid, sites, Query(0.0)).scores.max()

    once, twice = compiled(jax.vmap(best))(np.float32([1, 2])).tolist()
    assert once > 0 and twice == pytest.approx(2 * once, abs=1e-4)


@given(
    spring=st.floats(0.001, 1), slope=st.floats(-2, 2), reach=st.integers(0, 12),
    low=st.integers(-15, 15), high=st.integers(-15, 15), budget=st.floats(-1, 3),
)  # fmt: skip
def test_spring_extremes_match_enumeration(spring, slope, reach, low, high, budget):
    springs = Springs(np.float32(spring), np.float32(slope), np.int32(reach), wide=True)
    costs = {move: spring * move**2 + slope * move for move in range(-reach, reach + 1)}
    least = min((cost for move, cost in costs.items() if low <= move <= high), default=np.inf)
    assert springs.least_cost(np.int32(low), np.int32(high)) == pytest.approx(least, abs=1e-4)
    first, last = springs.affordable(np.float32(budget))
    for move, cost in costs.items():
        assert (first <= move <= last) == (cost <= budget) or abs(cost - budget) < 0.03
