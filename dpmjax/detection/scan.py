"""Builds a photo's pyramid in independent pieces, on all cores, in reused memory.

A root and its parts are whole octaves apart, so levels whose numbers are equal modulo the levels
per octave need no others. On a CPU one such chain, or a few small ones, is a piece: it fits
the cache, it bounds memory, and one core takes it from pixels to hypotheses. An accelerator gets
all levels at once, of several photos if they have one size.
"""

import collections
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Literal

import jax
import numpy as np

from dpmjax._runtime.compilation import compiled, on_cpu
from dpmjax._runtime.threads import Budget, in_parallel, thread_count
from dpmjax.detection import spares
from dpmjax.features.plan import Plan, plan_pyramid
from dpmjax.features.pyramid import Buffers, Pyramid, buffer_shapes, fill_buffers, pack_photo

Split = Literal["chains", "packed", "whole"]

_MOST_FILL = 0.85  # Leaves the searches room for the padding of more levels.
_MOST_LEVELS = 24
_ACCELERATOR_LANES = 32
_ACCELERATOR_BATCH = 8
_HELD_BYTES = 1536 * 2**20
# Where a piece takes more memory than this, some threads wait. A computer has about 2 GB a core.
_memory = Budget(1280 * 2**20)
_fill_buffers = compiled(fill_buffers, donate_argnames="buffers")


def batch_size() -> int:
    """Returns how many photos of one size are best searched as one pyramid."""
    return 1 if on_cpu() else _ACCELERATOR_BATCH


def plan_pieces(
    photo_shape: tuple[int, int],
    levels: Collection[int],
    per_octave: int,
    *,
    extra_octave: bool = False,
    split: Split = "packed",
    batch: int = 1,
) -> list[Plan]:
    """Splits levels into plans that share one bucket.

    Args:
        photo_shape: Height and width.
        levels: The level numbers.
        per_octave: The levels in an octave.
        extra_octave: See `plan_pyramid`.
        split: "chains" makes a plan of each chain, "packed" joins those that fit the bucket
            together, and "whole" makes a single plan, as any choice does on an accelerator.
        batch: See `plan_pyramid`.
    """
    chains = collections.defaultdict(list)
    for number in sorted(levels):
        chains[0 if split == "whole" or not on_cpu() else number % per_octave].append(number)
    lanes = 1 if on_cpu() else _ACCELERATOR_LANES * batch

    def plan(numbers: list[int], **bucket: int) -> Plan:
        options = {"extra_octave": extra_octave, "lanes": lanes, "batch": batch, **bucket}
        return plan_pyramid(photo_shape, tuple(sorted(numbers)), per_octave, **options)

    plans = [plan(chain) for chain in chains.values()]
    bucket = max((each.bucket for each in plans), default=0)
    if split != "packed":
        return [plan(chain, min_bucket=bucket) for chain in chains.values()]
    pieces = _packed(list(chains.values()), [each.fill(bucket) for each in plans])
    # With the most cells first, the threads end at about the same time.
    return sorted(
        (plan(piece, min_bucket=bucket) for piece in pieces), key=lambda each: -each.strip_rows
    )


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


def scan[Result](
    image: np.ndarray,
    plans: list[Plan],
    visit: Callable[[Pyramid, int], Result],
    revisit: Callable[[list[Result]], Callable[[Pyramid, int], Result]] | None = None,
    visit_bytes: int = 0,
) -> list[Result]:
    """Calls `visit(pyramid, index)` for each plan, and returns the results.

    Args:
        image: [batch * height, width, 3] uint8.
        plans: From `plan_pieces`.
        visit: Returns what it finds in a piece, as finished arrays. It may not keep the pyramid.
        revisit: If given, turns the results of all pieces into a second visitor, whose results
            are returned instead.
        visit_bytes: The memory that a visit takes.
    """
    if not plans:
        return []
    photo = jax.device_put(pack_photo(image, plans[0].bucket))
    shapes = buffer_shapes(plans[0].bucket)
    # A large photo's pieces are built twice rather than held all at once.
    hold = revisit is not None and 4 * math.prod(shapes[1]) * (len(plans) - 1) <= _HELD_BYTES
    held: dict[int, jax.Array] = {}

    # An accelerator's memory does not go by the host's cores.
    piece_bytes = 4 * sum(map(math.prod, shapes)) + visit_bytes if on_cpu() else 0

    def run(visitor: Callable[[Pyramid, int], Result], index: int) -> Result:
        with _memory.holding(piece_bytes):
            return build_and_visit(visitor, index)

    def build_and_visit(visitor: Callable[[Pyramid, int], Result], index: int) -> Result:
        plan = plans[index]
        if index in held:
            return visitor(Pyramid(held[index], plan.levels, plan.lanes), index)
        used = (spares.take(shape, partial(np.zeros, shape, np.float32)) for shape in shapes)
        pixels, cells = _fill_buffers(photo, plan, Buffers(*used))
        result = visitor(Pyramid(cells, plan.levels, plan.lanes), index)
        spares.give(pixels.shape, pixels)
        if hold:
            held[index] = cells
        else:
            spares.give(cells.shape, cells)
        return result

    results = list(in_parallel(partial(run, visit), range(len(plans))))
    if revisit is not None:
        results = list(in_parallel(partial(run, revisit(results)), range(len(plans))))
    for cells in held.values():
        spares.give(cells.shape, cells)
    spares.trim()
    return results
