"""Statistics of cells: a K-means codebook for the bounds, and principal axes for the PCA."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from PIL import Image

from dpmjax._kernels.arrays import ceil_div
from dpmjax._runtime.compilation import compiled
from dpmjax._runtime.hosts import require_same
from dpmjax.detection.layout import Sampling
from dpmjax.detection.pieces import WHOLE_PIXELS, Piece
from dpmjax.detection.scan import scan
from dpmjax.errors import InputError
from dpmjax.features.base import Features
from dpmjax.features.kinds import as_features
from dpmjax.features.networks.network import FeatureMap
from dpmjax.features.plan import Scales
from dpmjax.features.pooled import FINEST_ROOT_CELL, box_windows, with_shapes
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.dataset import Dataset, Photo
from dpmjax.io.layouts import TRAINING_SPLITS, DataLike, as_dataset
from dpmjax.io.provenance import contents
from dpmjax.learning.survey import in_photos
from dpmjax.models.cascades import PCA_CHANNELS
from dpmjax.notes import say
from dpmjax.scoring.bounds import MAX_CODEWORDS, quantise

_MAX_PHOTOS = 300
_CELLS = 100_000
_CELLS_OF_A_MAP = 2000
_ITERATIONS = 40
_CELLS_PER_CHUNK = 500
_EXACT_WORDS = 2


def learn_codebook(
    data: DataLike, size: int = 256, *, features: Features | str = "hog", seed: int = 0
) -> np.ndarray:
    """Clusters the cells of some photos by K-means, and returns the centres [size, channels].

    The cell that pads an image and the blank cell are always among them.
    """
    if not _EXACT_WORDS < size <= MAX_CODEWORDS:
        raise InputError(f"a codebook has 3 to {MAX_CODEWORDS} codewords, not {size}")
    features, photos = as_features(features), as_dataset(data, TRAINING_SPLITS)
    if photos is not data:
        say(*photos.notes)
    require_same("photos", lambda: (size, seed, features, contents(photos)))
    cells = sample_cells(photos, features, seed)
    drawn = np.random.default_rng(seed).choice(cells, size - _EXACT_WORDS)
    # Padding and blank regions repeat one cell. Any error in it would add up instead of cancelling.
    start = np.vstack([features.outside, np.zeros(features.channels), drawn], dtype=np.float32)
    shape = ceil_div(len(cells), _CELLS_PER_CHUNK), _CELLS_PER_CHUNK, features.channels
    return np.asarray(_lloyd(start, np.resize(cells, shape)))


def principal_axes(cells: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Returns [channels, 6]: the outside cell's axis, those with most energy, and then zeros."""
    moments = cells.T.astype(float) @ cells
    moments += 1e6 * moments.trace() * np.outer(outside, outside)
    axes = np.linalg.eigh(moments)[1][:, ::-1][:, :PCA_CHANNELS]
    return np.pad(axes, [(0, 0), (0, PCA_CHANNELS - axes.shape[1])]).astype(np.float32)


def sample_cells(data: Dataset, features: Features, seed: int = 0) -> np.ndarray:
    """Draws cells [n, channels] evenly from some photos' pyramids, and adds any mirror images."""
    photos, sampling = data.spread(_MAX_PHOTOS).photos, Sampling.of(Scales(1), features)

    def of_map(photo: Photo, seen: FeatureMap) -> list[np.ndarray]:
        """Pools cells of all sizes, of which the small ones are as common as in a pyramid."""
        random = np.random.default_rng([seed, photos.index(photo)])
        cells, count = np.asarray(seen.cells), min(_CELLS // len(photos), _CELLS_OF_A_MAP)
        sizes = np.minimum(
            FINEST_ROOT_CELL / (1 - random.random((2, count))), np.c_[cells.shape[:2]].T
        )
        starts = random.random((2, count)) * (np.c_[cells.shape[:2]].T - sizes)
        boxes = np.column_stack([*starts[::-1], *(starts + sizes)[::-1]])
        pooled = box_windows(cells, boxes, cells.shape, (1, 1), 0)[:, 0, 0]
        return [np.asarray(with_shapes(pooled, *np.log2(sizes)), np.float32)]

    def sample(photo: Photo, image: np.ndarray) -> list[np.ndarray]:
        shrink = math.isqrt(math.prod(image.shape[:2]) // WHOLE_PIXELS) + 1
        image = np.asarray(Image.fromarray(image).reduce(shrink))
        levels = sampling.scales.reference_levels(image.shape[:2])

        def visit(pyramid: Pyramid, _: int) -> np.ndarray:
            cells = [pyramid.level(entry)[1:-1, 1:-1] for entry in range(len(levels))]
            flat = np.concatenate([each.reshape(-1, features.channels) for each in cells])
            chosen = np.random.default_rng([seed, photos.index(photo)]).permutation(len(flat))
            return flat[chosen[: _CELLS // len(photos)]]

        pieces = [Piece.of(sampling.plan(image.shape[:2], levels))] if levels else []
        return scan(image, features, pieces, visit)

    visit: Callable = of_map if sampling.pooled else sample
    found = in_photos("sampling cells", photos, visit, features)
    if not (samples := [cells for each in found for cells in each if len(cells)]):
        raise InputError(f"{data.name}: its images are too small to have cells")
    cells, order = np.concatenate(samples), features.mirror_order
    return (
        cells
        if order is None or sampling.pooled
        else np.concatenate([cells, cells[:, np.asarray(order)]])
    )


@compiled
def _lloyd(start: np.ndarray, chunks: np.ndarray) -> jax.Array:
    cells = chunks.reshape(-1, start.shape[1])

    def step(_: int, codebook: jax.Array) -> jax.Array:
        codes = lax.map(lambda chunk: quantise(codebook, chunk).codes, chunks).reshape(-1)
        sums = jax.ops.segment_sum(cells, codes, len(codebook))
        counts = jnp.bincount(codes, length=len(codebook))[:, None]
        means = jnp.where(counts > 0, sums / jnp.maximum(counts, 1), codebook)
        return means.at[:_EXACT_WORDS].set(start[:_EXACT_WORDS])

    return lax.fori_loop(0, _ITERATIONS, step, start)
