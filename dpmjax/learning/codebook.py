"""Statistics of HOG cells: a K-means codebook for the bounds, and principal axes for the PCA."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax._runtime.compilation import compiled
from dpmjax._runtime.hosts import on_all_hosts, require_same
from dpmjax._runtime.threads import progress
from dpmjax.chunks import ceil_div
from dpmjax.detection.scan import plan_pieces, scan
from dpmjax.errors import InputError
from dpmjax.features.hog import CHANNELS, MIRRORED_CHANNELS, OUTSIDE_CELL
from dpmjax.features.plan import reference_levels
from dpmjax.features.pyramid import Pyramid
from dpmjax.io.dataset import Dataset
from dpmjax.io.files import naming
from dpmjax.io.layouts import TRAINING_SPLITS, DataLike, as_dataset
from dpmjax.io.provenance import contents
from dpmjax.models.star import PCA_CHANNELS
from dpmjax.notes import say
from dpmjax.scoring.bounds import MAX_CODEWORDS, quantise

_MAX_PHOTOS = 300
_CELLS = 100_000
_ITERATIONS = 40
_CELLS_PER_CHUNK = 500
# Padding and blank regions repeat one cell. Any error in it would add up instead of cancelling.
_EXACT_WORDS = np.stack([OUTSIDE_CELL, np.zeros(CHANNELS, np.float32)])


def learn_codebook(data: DataLike, size: int = 256, *, seed: int = 0) -> np.ndarray:
    """Clusters the cells of some photos by K-means, and returns the centres [size, 32].

    The cell that pads an image and the blank cell are always among them.
    """
    if not len(_EXACT_WORDS) < size <= MAX_CODEWORDS:
        raise InputError(f"a codebook has 3 to {MAX_CODEWORDS} codewords, not {size}")
    photos = as_dataset(data, TRAINING_SPLITS)
    if photos is not data:
        say(*photos.notes)
    require_same("photos", lambda: (size, seed, contents(photos)))
    cells = sample_cells(photos, seed)
    random = np.random.default_rng(seed)
    start = np.concatenate([_EXACT_WORDS, random.choice(cells, size - len(_EXACT_WORDS))])
    chunks = np.resize(cells, (ceil_div(len(cells), _CELLS_PER_CHUNK), _CELLS_PER_CHUNK, CHANNELS))
    return np.asarray(_lloyd(start, chunks))


def principal_axes(cells: np.ndarray) -> np.ndarray:
    """Returns [32, 6]: the five axes that hold most of the cells' energy, and the truncation."""
    moments = cells.T.astype(float) @ cells
    axes = np.linalg.eigh(moments)[1][:, :-PCA_CHANNELS:-1]
    return np.column_stack([axes, OUTSIDE_CELL]).astype(np.float32)


def sample_cells(data: Dataset, seed: int = 0) -> np.ndarray:
    """Draws cells [n, 32] evenly from the pyramids of some photos, and adds their mirror images."""
    photos = data.spread(_MAX_PHOTOS).photos

    def sample(number: int) -> list[np.ndarray]:
        with naming(photos[number].path):
            image = photos[number].read()
        shape = image.shape[0], image.shape[1]
        levels = reference_levels(shape, 1)

        def visit(pyramid: Pyramid, _: int) -> np.ndarray:
            cells = [pyramid.level(entry)[1:-1, 1:-1] for entry in range(len(levels))]
            flat = np.concatenate([each.reshape(-1, CHANNELS) for each in cells])
            chosen = np.random.default_rng([seed, number]).permutation(len(flat))
            return flat[chosen[: _CELLS // len(photos)]]

        return scan(image, plan_pieces(shape, levels, 1), visit)

    found = progress(on_all_hosts(sample, range(len(photos))), "sampling cells", len(photos))
    cells = np.concatenate(
        [np.zeros((0, CHANNELS), np.float32), *(a for each in found for a in each)]
    )
    if not len(cells):
        raise InputError(f"{data.name}: its images are too small to have HOG cells")
    return np.concatenate([cells, cells[:, MIRRORED_CHANNELS]])


@compiled
def _lloyd(codebook: np.ndarray, chunks: np.ndarray) -> jax.Array:
    cells = chunks.reshape(-1, CHANNELS)

    def step(_: int, codebook: jax.Array) -> jax.Array:
        codes = lax.map(lambda chunk: quantise(codebook, chunk).codes, chunks).reshape(-1)
        sums = jax.ops.segment_sum(cells, codes, len(codebook))
        counts = jnp.bincount(codes, length=len(codebook))[:, None]
        means = jnp.where(counts > 0, sums / jnp.maximum(counts, 1), codebook)
        return means.at[: len(_EXACT_WORDS)].set(_EXACT_WORDS)

    return lax.fori_loop(0, _ITERATIONS, step, codebook)
