import dataclasses
import functools

import jax
import numpy as np
import pytest

import dpmjax
from dpmjax import Geometry, plan_roots
from dpmjax._kernels.resample import pack_photo
from dpmjax._runtime.compilation import compiled
from dpmjax.detection import clip_boxes, suppress
from dpmjax.features.hog import HOG
from dpmjax.features.plan import Scales, plan_pyramid
from dpmjax.features.pyramid import build_pyramid
from dpmjax.scoring import Frames, lookup_table, placement_features, quantise_pyramid
from dpmjax.search import Query
from tests import twins
from tests.synthetic import noise, random_component

search_cf, search_exact = compiled(dpmjax.search_cf), compiled(dpmjax.search.search_exact)
scores_of = jax.jit(jax.vmap(dpmjax.placement_score, (None, None, 0, 0)))

pytestmark = pytest.mark.usefixtures("quick_compiles")

PADDING = 24
PAPER = Geometry((2, 3), overhang=(1, 1))
GEOMETRIES = [
    PAPER,
    Geometry((2, 1), links="tree", root_block=2),
    Geometry((1, 2), links="rigid", overhang=(0, 1)),
    Geometry((2, 2), depth=2, window=5, root_block=4),
    Geometry((3, 2), depth=1),
]
every_geometry = pytest.mark.parametrize(
    "geometry", GEOMETRIES, ids=lambda g: f"{g.links}-{g.depth}-{g.window}"
)


@functools.cache
def pyramid_of(seed=0, levels=(-1, 0, 1, 2)):
    """Every level is exactly twice as large as the next."""
    plan = plan_pyramid((64, 128), levels, Scales(1), HOG)
    photo = pack_photo(noise(64, 128, seed), bucket := plan.smallest_bucket())
    return jax.device_get(compiled(build_pyramid)(HOG, photo, plan.in_bucket(bucket)))


def run(search, component, pyramid=None, stages=None):
    """Returns the used slots of a search."""
    pyramid = pyramid or pyramid_of()
    side = component.geometry.root_block if search is search_cf else 3
    roots = plan_roots(component.geometry, pyramid.levels, side)
    return search(component, pyramid, roots, Query(aids=stages)).on_host(-np.inf)


def brute_force(component, level):
    levels = [
        pyramid_of().level(level - depth, (PADDING,) * 2)
        for depth in range(component.geometry.depth)
    ]
    return twins.BruteForce(component, levels, PADDING)


def by_root(found):
    roots = map(tuple, np.column_stack([found.levels, found.places[:, 0]]).tolist())
    return dict(zip(roots, found.scores, strict=True))


@every_geometry
def test_exact_equals_brute_force(geometry):
    component = random_component(geometry)
    found = run(search_exact, component)
    for slot in np.linspace(0, len(found.scores) - 1, 5).astype(int):
        twin = brute_force(component, found.levels[slot])
        best = twin.rigid if geometry.links == "rigid" else twin.exact
        assert found.scores[slot] == pytest.approx(best(found.places[slot, 0]), abs=1e-4)


def test_lateral_links_change_the_answer():
    component = random_component(PAPER)
    loose = dataclasses.replace(component, laterals=0 * component.laterals)
    assert (run(search_exact, component).places != run(search_exact, loose).places).any()


def test_exact_visits_every_root_once():
    found = run(search_exact, random_component(PAPER))
    grids = {2: (4, 8), 3: (2, 4)}  # The second has no cell left once HOG drops the outer ring.
    assert pyramid_of().levels.grid[2:4].tolist() == [list(grid) for grid in grids.values()]
    expected = [(2, y, x) for y in range(-1, 4 - 2 + 2) for x in range(-1, 8 - 3 + 2)]
    assert sorted(by_root(found)) == expected
    assert len(found.scores) == len(expected)


def test_cf_keeps_the_best_root_of_each_block_and_descends_greedily():
    component = random_component(PAPER)
    found = run(search_cf, component)
    twin, blocks = brute_force(component, 2), {}
    for _, y, x in by_root(run(search_exact, component)):
        blocks.setdefault(((y + 1) // 3, (x + 1) // 3), []).append((y, x))
    winners = [max(roots, key=lambda at: twin.response(0, 0, at)) for roots in blocks.values()]
    assert sorted(winners) == sorted(map(tuple, found.places[:, 0].tolist()))
    for score, places in zip(found.scores, found.places, strict=True):
        expected_score, expected_places = twin.greedy(places[0])
        assert score == pytest.approx(expected_score, abs=1e-4)
        # Parts wholly outside the image tie; the twin and the search both take the first.
        np.testing.assert_array_equal(places, expected_places)


@pytest.mark.parametrize("geometry", [*GEOMETRIES, Geometry((1, 1), depth=4)], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_cf_never_beats_exact_and_scores_are_weights_times_features(geometry, seed):
    component, pyramid = random_component(geometry, seed), pyramid_of(seed, (-2, -1, 0, 1))
    cf, exact = run(search_cf, component, pyramid), run(search_exact, component, pyramid)
    best = by_root(exact)
    assert len(cf.scores) and all(score <= best[root] + 1e-4 for root, score in by_root(cf).items())
    for found in (cf, exact):
        expected = scores_of(component, pyramid, found.levels, found.places)
        np.testing.assert_allclose(found.scores, expected, atol=1e-4)


def test_features_are_the_gradient_of_the_score():
    component, pyramid = random_component(PAPER), pyramid_of()
    found = run(search_cf, component)
    placement = pyramid, found.levels[1], found.places[1]
    gradient = jax.jit(jax.grad(dpmjax.placement_score))(component, *placement)
    features = jax.jit(placement_features, static_argnums=0)(PAPER, *placement)
    jax.tree.map(np.testing.assert_allclose, gradient, features)


def test_rescoring_gives_the_exact_score_of_the_chosen_roots_alone():
    component, pyramid = random_component(PAPER), pyramid_of()
    found = search_cf(component, pyramid, roots := plan_roots(PAPER, pyramid.levels, 3))
    chosen = np.isin(np.arange(len(found.scores)), [1, 4])
    rescored = compiled(dpmjax.search.rescore_exact)(
        component, pyramid, roots, found, chosen
    ).on_host()
    best = by_root(run(search_exact, component))
    np.testing.assert_array_equal(rescored.scores[~chosen], found.scores[~chosen])
    for slot in (1, 4):
        assert rescored.scores[slot] == pytest.approx(
            best[2, *found.places[slot, 0].tolist()], abs=1e-4
        )
    assert rescored.work[0] - found.work[0] == 2 * 6 * (1 + 4 * 3**2 + 16 * 7**2)


def test_the_cascade_drops_exactly_what_falls_short_and_does_no_work_for_it():
    component = random_component(PAPER)
    full = run(search_cf, component)
    stages = np.quantile(full.partial_scores[:, :2], 0.3, axis=0).astype(np.float32)
    survivors = (full.partial_scores[:, :2] >= stages).all(axis=1)
    assert 0 < survivors.sum() < len(survivors)
    np.testing.assert_array_equal(
        run(search_cf, component, None, stages).scores, full.scores[survivors]
    )
    nothing = run(search_cf, component, None, np.full(2, np.inf, np.float32))
    assert not len(nothing.scores) and nothing.work[0] < full.work[0] / 4


@pytest.mark.parametrize("geometry", GEOMETRIES[:3], ids=lambda g: g.links)
def test_exact_on_mirrored_features_gives_mirrored_scores_and_placements(geometry):
    component, pyramid = random_component(geometry), pyramid_of()
    cells = pyramid.cells.copy()
    for entry in range(3):
        addresses = pyramid.storage.addresses(
            np.array(entry), np.ones(2, int), tuple(pyramid.levels.grid[entry] - 2)
        )
        cells[addresses] = HOG.mirrored(pyramid.cells[addresses])
    found = run(search_exact, component)
    twin = run(search_exact, component.mirrored(), dataclasses.replace(pyramid, cells=cells))

    # Match each part with the one that rests at its mirror position.
    widths = 2**geometry.filter_depths
    rest = geometry.rest_places
    flipped = np.column_stack([rest[:, 0], (widths - 1) * geometry.shape[1] - rest[:, 1]])
    partner = [
        np.flatnonzero((rest == at).all(axis=1) & (widths == w))[0]
        for at, w in zip(flipped, widths, strict=True)
    ]
    places = twin.places[:, partner]
    places[..., 1] = 8 * widths - geometry.shape[1] - places[..., 1]
    order, twin_order = (np.lexsort(each[:, 0].T) for each in (found.places, places))
    np.testing.assert_allclose(twin.scores[twin_order], found.scores[order], atol=1e-4)
    np.testing.assert_array_equal(places[twin_order], found.places[order])


def test_pixels_to_suppressed_boxes_under_jit_and_vmap():
    component = random_component(Geometry((2, 3), depth=2))

    def single(image):
        pyramid = dpmjax.hog_pyramid(image, levels_per_octave=2)
        found = dpmjax.search_cf(
            component, pyramid, plan_roots(component.geometry, pyramid.levels, 3)
        )
        boxes = found.located(Frames.of(dpmjax.Model([component])), pyramid.levels).boxes
        return found.scores, suppress(clip_boxes(boxes, image.shape), found.scores)

    images = np.stack([noise(128, 192, seed) for seed in range(2)])
    scores, kept = jax.jit(jax.vmap(single))(images)
    expected_scores, expected_kept = jax.jit(single)(images[1])
    np.testing.assert_allclose(scores[1], expected_scores, atol=1e-3)
    np.testing.assert_array_equal(kept[1], expected_kept)
    assert 0 < kept[1].sum() < np.isfinite(scores[1]).sum()


def test_boxes_of_a_placement_at_rest():
    places = PAPER.rest_places + np.array([1, 2]) * 2 ** PAPER.filter_depths[:, None]
    frames = Frames.of(dpmjax.Model([random_component(PAPER)]))
    [box], [parts] = frames.boxes(
        np.array([0]), places[None], np.array([16.0]), np.zeros((1, 2), int)
    )
    assert parts[[0, 1, 3, 5]].tolist() == [
        [32, 16, 80, 48],
        [32, 16, 56, 32],
        [56, 32, 80, 48],
        [32, 16, 44, 24],
    ]
    assert box.tolist() == [32, 16, 80, 48]


def test_cf_bounds_with_a_perfect_codebook_shortlists_exactly_what_beats_the_threshold():
    component, codebook = random_component(PAPER), dpmjax.bundled_codebook()
    cells = quantise_pyramid(codebook, pyramid_of())
    table = lookup_table(codebook, component.filters)
    search = compiled(dpmjax.search.search_cf_bounds)
    roots = plan_roots(PAPER, pyramid_of().levels, PAPER.root_block)

    def shortlist(pyramid, cells, error_probability):
        full = np.asarray(search_cf(component, pyramid, roots).scores)
        threshold = np.quantile(full[np.isfinite(full)], 0.71)
        aids = table, error_probability, np.full(2, -np.inf)
        found = search(component, pyramid, roots, Query(threshold, aids, cells))
        listed = np.isfinite(found.scores)
        np.testing.assert_array_equal(found.scores[listed], full[listed])
        return listed, full > threshold

    snapped = dataclasses.replace(pyramid_of(), cells=codebook[np.asarray(cells.codes)])
    listed, wanted = shortlist(snapped, cells._replace(errors=0 * cells.errors), 0.05)
    assert wanted.any() and (listed == wanted).all()
    listed, wanted = shortlist(pyramid_of(), cells, 0.01)
    assert listed[wanted].all() and listed.sum() > shortlist(pyramid_of(), cells, np.inf)[0].sum()
