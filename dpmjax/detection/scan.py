"""Builds the pieces of a photo's pyramid on all cores, in reused memory."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.resample import image_in, pack_photo
from dpmjax._runtime import memo, recycling
from dpmjax._runtime.compilation import Bundle, compiled
from dpmjax._runtime.devices import current_device, on_cpu
from dpmjax._runtime.threads import in_parallel
from dpmjax.detection.kept_levels import kept_cells, photo_key
from dpmjax.detection.pieces import Piece
from dpmjax.features.base import Features
from dpmjax.features.networks.network import FeatureMap, Network
from dpmjax.features.plan import CELL_SIZE, Plan
from dpmjax.features.pooled import PooledPlan
from dpmjax.features.pyramid import Pyramid, build_pyramid, resample_photo

_HELD_BYTES = 1536 * 2**20
# An accelerator's memory does not grow with the host's threads, so large pieces take turns.
_LARGE_BUCKET = 2_000_000
_turns: dict[jax.Device, threading.Semaphore] = collections.defaultdict(
    lambda: threading.Semaphore(2)
)


def scan[Result](
    image: np.ndarray | FeatureMap,
    features: Features,
    pieces: Sequence[Piece],
    visit: Callable[[Pyramid, int], Result],
    revisit: Callable[[list[Result]], dict[int, Callable[[Pyramid], Result]]] | None = None,
) -> list[Result]:
    """Calls `visit(pyramid, index)` for each piece, and returns the results.

    Args:
        image: [height, width, 3] uint8, or what `looked_at` made of it.
        features: What makes the cells.
        pieces: From `lay_out`.
        visit: Returns what it finds in a piece, as finished arrays. It may not keep the pyramid.
        revisit: If given, turns the results of all pieces into a second visitor for some of them,
            whose results replace the first.
    """
    held: dict[int, jax.Array] = {}
    seen: Any = looked_at(image, features, pieces)
    # An accelerator computes a level sooner than it could be sent one.
    keeps = memo.is_keeping() and on_cpu() and isinstance(seen, np.ndarray)
    key = photo_key(seen, features) if keeps else None

    @functools.lru_cache(maxsize=1)  # Whole pieces all read the same.
    def window(y1: int, x1: int, y2: int, x2: int, room: int) -> jax.Array:
        return jax.device_put(pack_photo(seen[y1:y2, x1:x2], room))

    def read(piece: Piece) -> jax.Array:
        if isinstance(seen, FeatureMap):
            return jnp.asarray(seen.cells)
        return window(*piece.plan.window.ravel().tolist(), piece.photo_room)

    def packed(piece: Piece) -> jax.Array | np.ndarray:
        if not piece.mosaic:
            return read(piece)
        halved = np.empty((*piece.plan.window[1], 3), np.float32)
        for crop, (low, high) in piece.mosaic:
            _paste(halved[low[0] : high[0], low[1] : high[1]], low, crop, read(crop))
        return pack_photo(halved, piece.photo_room)

    def built(piece: Piece) -> jax.Array:
        def compute() -> jax.Array:
            return cells_of(features, packed(piece), piece.tables)

        return kept_cells(key, features, piece.plan, compute) if key else compute()

    def run(visitor: Callable[[Pyramid], Result], index: int, hold: bool = False) -> Result:
        piece, known = pieces[index], held.pop(index, None)
        waits = piece.bucket > _LARGE_BUCKET and not on_cpu()
        with _turns[current_device()] if waits else contextlib.nullcontext():
            cells = built(piece) if known is None else known
            result = visitor(Pyramid(cells, piece.plan.levels, features))
        # A large photo's pieces are built twice rather than held all at once.
        if hold and cells.nbytes * len(pieces) <= _HELD_BYTES:
            held[index] = cells
        else:
            recycling.give(cells)
        return result

    def first(index: int) -> Result:
        return run(lambda pyramid: visit(pyramid, index), index, revisit is not None)

    if pieces and not (pieces[0].mosaic or key):
        read(pieces[0])  # Once, before the threads all ask for it.
    results = list(in_parallel(first, range(len(pieces))))
    again = revisit(results) if revisit and pieces else {}
    for index, result in zip(again, in_parallel(lambda n: run(again[n], n), again), strict=True):
        results[index] = result
    recycling.give(*held.values())
    recycling.trim()
    return results


def looked_at(
    image: np.ndarray | FeatureMap,
    features: Features,
    pieces: Sequence[Piece],
    shared: dict | None = None,
) -> np.ndarray | FeatureMap:
    """Returns what some pieces are made from: a network's feature map, or else the image."""
    if isinstance(features, Network) and isinstance(image, np.ndarray):
        return features.feature_map(image, cast(PooledPlan, pieces[0].plan).grid, shared)
    return image


@compiled
def cells_of(features: Features, photo: jax.Array | np.ndarray, tables: Bundle[Plan]) -> jax.Array:
    """Returns the cells of `build_pyramid`."""
    return jnp.asarray(build_pyramid(features, photo, tables.opened()).cells)


@compiled
def _images_of(photo: jax.Array | np.ndarray, tables: Bundle[Plan]) -> jax.Array:
    return resample_photo(photo, tables.opened())


def _paste(
    target: np.ndarray, corner: np.ndarray, crop: Piece, photo: jax.Array | np.ndarray
) -> None:
    """Fills `target`, which starts at a `corner` [2] of a whole image, from a crop of that."""
    buffer, images, own = (
        _images_of(photo, crop.tables),
        crop.plan.images,
        crop.plan.level_images[0],
    )
    image = image_in(np.asarray(buffer), int(images.offset[own]), tuple(images.shape[own].tolist()))
    y, x = corner - CELL_SIZE * crop.plan.levels.origin[0]
    target[...] = image[y : y + len(target), x : x + target.shape[1]]
    del image  # JAX reuses no buffer that NumPy still sees.
    recycling.give(buffer)
