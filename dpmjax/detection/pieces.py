"""Cuts a photo's pyramid into independent pieces, on the host.

A root and its parts are whole octaves apart, so levels whose numbers are equal modulo the levels
per octave need no others. One such chain, or a few small ones, is a piece: it fits the cache, and
one core takes it from pixels to placements. The fine levels of a large photo are cut into crops.
"""

import collections
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpmjax._kernels.arrays import ceil_div
from dpmjax._runtime.compilation import Bundle
from dpmjax._runtime.threads import thread_count
from dpmjax.detection.layout import Sampling, Target, needed_levels, with_finer_levels
from dpmjax.errors import InputError
from dpmjax.features.plan import CELL_SIZE, Crop, Plan, Shape, check_size

WHOLE_PIXELS = 13_000_000  # Phones' usual photos are not cut.
CROP_PIXELS = 8_500_000
_MOST_ENLARGED = 10**10  # Pixels. A CPU would take hours for more.
_MOST_FILL = 0.85  # Leaves the searches room for the padding of more levels.
_MOST_LEVELS = 24
_BEYOND = 2**23
_PIXELS_PER_POOLED_CELL = 8  # An image of so many has about as many roots.

Rectangle = tuple[np.ndarray, np.ndarray]


class Piece(NamedTuple):
    """Some levels, or a crop of them.

    Attributes:
        plan: How to build it. A pooled pyramid is one piece, with a `PooledPlan`.
        bucket: The pixels of its largest image that it has room for.
        tables: The plan as one array.
        roots: For each target, those of each call of its search.
        mosaic: If it starts from a halved image and not the photo: the crops that make that image,
            each with the pixels that it supplies.
    """

    plan: Plan
    bucket: int
    tables: Bundle[Plan]
    roots: Sequence[list[Bundle]] = ()
    mosaic: Sequence[tuple["Piece", Rectangle]] = ()

    @property
    def photo_room(self) -> int:
        """The pixels that its window is padded to. A crop may shrink its window by up to half."""
        return self.bucket if self.plan.pixels_read <= self.bucket else 4 * self.bucket

    @staticmethod
    def of(plan: Plan, bucket: int = 0) -> "Piece":
        """Returns a piece with no roots, and with room for at least a `bucket`."""
        bucket = plan.smallest_bucket(bucket)
        return Piece(plan := plan.in_bucket(bucket), bucket, Bundle.of(plan))


class _Draft(NamedTuple):
    plan: Plan
    numbers: Collection[int] = ()  # In a photo that is cut: the levels of its roots,
    own: Rectangle | None = None  # and for a crop, the places there that belong to it.
    mosaic: Sequence[tuple[Plan, Rectangle]] = ()


@functools.lru_cache(maxsize=128)
def lay_out(shape: Shape, targets: tuple[Target, ...], sampling: Sampling) -> list[Piece]:
    """Returns the pieces that some targets need in a photo. Most share one bucket."""
    if sampling.pooled:
        return [_pooled(shape, targets, sampling)]
    levels, numbers = needed_levels(shape, targets), [each.root_levels(shape) for each in targets]
    if not levels:
        return []
    if is_cropped(shape, targets, sampling):
        drafts = list(_cropped(shape, targets, sampling))
        buckets = sorted(each.plan.smallest_bucket(1) for each in drafts)
        # The few crops that a wide margin makes much larger get a bucket of their own.
        bucket = max(each for each in buckets if each <= 1.5 * buckets[len(buckets) // 2])
    else:
        chains = list(_chains(levels, sampling).values())
        plans = [sampling.plan(shape, chain) for chain in chains]
        bucket = max(each.smallest_bucket() for each in plans)
        if not targets[0].steps:
            packed = _packed(chains, [each.fill(bucket) for each in plans])
            plans = plans if packed is chains else [sampling.plan(shape, each) for each in packed]
            # With the most cells first, the threads end at about the same time.
            plans.sort(key=lambda each: -each.levels.grid.prod(axis=1).sum())
        drafts = list(map(_Draft, plans))

    def finished(draft: _Draft) -> Piece:
        piece, roots = Piece.of(draft.plan, bucket), []
        for target, views in zip(targets, numbers, strict=True):
            views = [[k for k in own if not draft.numbers or k in draft.numbers] for own in views]
            planned = target.roots(piece.plan.levels, views, piece.bucket, draft.own)
            roots.append(list(map(Bundle.of, planned)))
        mosaic = [(Piece.of(plan, bucket), own) for plan, own in draft.mosaic]
        return piece._replace(roots=roots, mosaic=mosaic)

    return list(map(finished, drafts))


@functools.lru_cache(maxsize=1024)
def is_cropped(shape: Shape, targets: tuple[Target, ...], sampling: Sampling) -> bool:
    """Tells whether a photo's levels are too large to be whole. Refuses what cannot be cut."""
    check_size(shape)
    if sampling.pooled:
        sampling.plan_pooled(shape, targets)
        return False
    finest = sampling.finest_shape(shape, targets)
    if sampling.features.reach is None or any(each.context == math.inf for each in targets):
        check_size(finest, " once enlarged, and is not cut for a model of unbounded reach")
        return False
    if math.prod(finest) > _MOST_ENLARGED:
        raise InputError(
            f"the image has {finest[1]}x{finest[0]} pixels once enlarged, and the limit is "
            f"{_MOST_ENLARGED // 10**6} megapixels: give a larger min_size"
        )
    return max(math.prod(finest), math.prod(shape)) > WHOLE_PIXELS


def _pooled(shape: Shape, targets: Sequence[Target], sampling: Sampling) -> Piece:
    """Returns the one piece of a pooled pyramid."""
    plan: Any = sampling.plan_pooled(shape, targets)
    bucket = _PIXELS_PER_POOLED_CELL * plan.capacity
    roots = {
        each: list(map(Bundle.of, each.roots(plan.levels, each.root_levels(shape), bucket)))
        for each in set(targets)
    }
    return Piece(plan, bucket, Bundle.of(plan), [roots[each] for each in targets])


def _chains(levels: Collection[int], sampling: Sampling) -> dict[int, list[int]]:
    chains = collections.defaultdict(list)
    for number in sorted(levels):
        chains[number % sampling.scales.per_octave].append(number)
    return chains


def _packed(chains: list[list[int]], fills: list[float]) -> list[list[int]]:
    """Joins chains into as few even pieces as fit, since every piece has a fixed cost."""
    # A multiple of the threads keeps them all equally busy.
    for count in range(thread_count(), len(chains), thread_count()):
        pieces: list[list[int]] = [[] for _ in range(count)]
        loads = np.zeros(count)
        for fill, chain in sorted(zip(fills, chains, strict=True), reverse=True):
            lightest = int(loads.argmin())
            pieces[lightest] += chain
            loads[lightest] += fill
        fits = loads.max() <= max(_MOST_FILL, *fills)
        if fits and max(map(len, pieces)) <= _MOST_LEVELS:
            return pieces
    return chains


def _cropped(shape: Shape, targets: Sequence[Target], sampling: Sampling) -> Iterator[_Draft]:
    """Yields crops of each fine level of roots, and the coarse rest of each chain as a whole."""
    scales, per_octave = sampling.scales, sampling.scales.per_octave
    depths: dict[int, int] = {}
    for target in sorted(targets, key=lambda each: each.geometries[0].depth):
        numbers = itertools.chain(*target.root_levels(shape))
        depths |= dict.fromkeys(numbers, target.geometries[0].depth)
    # One more cell, since resampling blurs a crop's edge.
    halo = math.ceil(max(each.context for each in targets)) + (sampling.features.reach or 0) + 1
    root = np.max([geometry.shape for each in targets for geometry in each.geometries], axis=0)

    for step, chain in _chains(depths, sampling).items():
        start = 0  # The halvings after which the photo fits a piece.
        while math.prod(scales.image_shape(shape, start, step) if start else shape) > CROP_PIXELS:
            start += 1
        coarse: set[int] = set()
        rest = []
        for number in chain:
            levels = with_finer_levels([number], depths[number], per_octave)
            finest = sampling.image_shape(shape, min(levels))
            if (
                scales.source(min(levels))[0] >= start
                if start
                else math.prod(finest) <= CROP_PIXELS
            ):
                coarse |= levels
                rest.append(number)
                continue
            zoom = finest[0] / shape[0]
            for crop, own in _crops(shape, number / per_octave, zoom, halo, halo + root):
                yield _Draft(sampling.plan(shape, levels, crop), [number], own)
        if coarse and start:
            number, end = start * per_octave + step, scales.image_shape(shape, start, step)
            mosaic = [
                (
                    sampling.plan(shape, [number], crop),
                    tuple(np.clip(CELL_SIZE * np.array(own), 0, end)),
                )
                for crop, own in _crops(
                    shape, number / per_octave, 2 ** (-step / per_octave), 1, np.ones(2, int)
                )
            ]
            yield _Draft(sampling.plan(shape, coarse, Crop((0, 0), end, start)), rest, None, mosaic)
        elif coarse:
            yield _Draft(sampling.plan(shape, coarse), rest)


def _crops(
    shape: Shape, octaves: float, zoom: float, before: int, after: np.ndarray
) -> Iterator[tuple[Crop, Rectangle]]:
    """Shares out a level's places, and gives each share some cells before and after [2] it.

    The level lies so many `octaves` above level 0, and its largest image is `zoom` times the photo.
    """
    cell = CELL_SIZE * 2**octaves
    grid = np.ceil(np.divide(shape, cell)).astype(int) + 1
    room = CROP_PIXELS / (cell * zoom) ** 2
    # The crops of a panorama are as high as it is, and so the wider.
    side = max(math.sqrt(room), room / grid.min())
    counts = np.where(grid <= side, 1, ceil_div(grid, np.maximum(side - before - after, after)))
    edges = [
        [-_BEYOND, *np.arange(1, count) * cells // count, _BEYOND]
        for cells, count in zip(grid, counts.astype(int), strict=True)
    ]
    for rows, columns in itertools.product(*map(itertools.pairwise, edges)):
        low, high = np.array([rows, columns]).T
        first, end = np.maximum(low - before, 0), np.minimum(high + after, grid)
        yield Crop(tuple(first.tolist()), tuple(end.tolist())), (low, high)
