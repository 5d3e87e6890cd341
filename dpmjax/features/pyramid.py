"""The feature pyramid: every level in one flat buffer."""

import dataclasses
import math
from collections.abc import Mapping

import chex
import jax
import jax.numpy as jnp
import numpy as np

from dpmjax._kernels.arrays import Array, ceil_div, namespace, take
from dpmjax._kernels.histograms import cell_count
from dpmjax._kernels.loops import put, scratch
from dpmjax._kernels.resample import image_in, pack_photo, resample
from dpmjax._kernels.strips import STRIP_COLUMNS, Ribbon, fill_strips
from dpmjax._kernels.tiles import Storage
from dpmjax._runtime import recycling
from dpmjax._runtime.compilation import compiled
from dpmjax._runtime.devices import dense
from dpmjax.errors import InputError
from dpmjax.features.base import Features
from dpmjax.features.hog import HOG
from dpmjax.features.kinds import as_features, assumed_features
from dpmjax.features.networks.network import Network
from dpmjax.features.plan import CELL_SIZE, Levels, Plan, Scales, check_size, plan_pyramid
from dpmjax.features.pooled import POOLED_LEVELS, PooledPlan, all_levels, plan_pooled, pooled_cells


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pyramid:
    """Cells at several scales.

    Cell (y, x) of a level covers the photo from (y, x) to (y + 1, x + 1) times its cell's sides.
    The cells of its ring, and all beyond them, read as one outside cell: padding takes no memory.

    Attributes:
        cells: [capacity, channels]. The last is that outside cell.
        levels: The table of levels.
        features: What made the cells.
        feature_map: [rows, columns, channels] what a network's levels were pooled from.
    """

    cells: Array
    levels: Levels
    features: Features
    feature_map: Array | None = None

    @property
    def storage(self) -> Storage:
        """Where each level's cells are."""
        return _storage(self.levels, len(self.cells))

    @property
    def used_cells(self) -> jax.Array:
        """[] how many of `cells` hold levels. The rest, but for the last, are never read."""
        (rows, columns), (first, stride) = self.storage.shape.clip(0).T, self.storage[:2]
        # Pooled levels lie side by side, so the rest of the last row may be another level's.
        return jnp.max(first + rows * stride - (stride - columns) * (1 - self.levels.ring))

    @property
    def scales(self) -> np.ndarray:
        """[levels] each level's scale, as voc-release5 counts it: 1 where cells have 8 pixels."""
        sizes = np.asarray(self.levels.cell_size)
        return CELL_SIZE / sizes[sizes > 0]

    def windows(self, level: Array, corner: Array, shape: tuple[int, ...]) -> Array:
        """Returns cells [..., rows, columns, channels] from `corner` [..., 2] of `level` [...]."""
        addresses = self.storage.addresses(level, corner, shape)
        return namespace(addresses, self.cells).asarray(self.cells)[addresses]

    def check_fits(self, channels: int, label: str) -> None:
        """Refuses a model that has other channels."""
        if channels != self.cells.shape[1]:
            raise InputError(
                f"the {label} model takes {channels} channels, "
                f"but the pyramid has {self.cells.shape[1]}"
            )

    def depth_levels(self, level: Array, depth: int) -> list[jax.Array]:
        """Returns the entries of a root's level and of the finer ones, `depth` in all."""
        levels = [jnp.asarray(level)]
        for _ in range(1, depth):
            levels.append(take(self.levels.finer, levels[-1]).clip(0))
        return levels

    def level(self, entry: int, padding: tuple[int, int] = (0, 0)) -> np.ndarray:
        """Copies a level [rows, columns, channels] to the host, padded by some cells (y, x)."""
        host = jax.device_get(self)
        shape = host.levels.grid[entry] + 2 * np.array(padding)
        return np.asarray(host.windows(np.array(entry), -np.array(padding), tuple(shape)))


def feature_pyramid(
    image: Array,
    features: Features | str = HOG,
    *,
    levels_per_octave: int | None = None,
    extra_octave: bool = False,
) -> Pyramid:
    """Computes voc-release5's levels of `image` [height, width, 3], RGB from 0 to 255.

    They are 10 an octave by default. A network's are pooled, with 2 an octave along each side.
    The table of levels follows from the image's shape alone, so it stays concrete under `jit`.
    """
    chex.assert_shape(image, (None, None, 3))
    check_size(shape := (image.shape[0], image.shape[1]))
    if isinstance(features := as_features(features), Network):
        cells, per_octave = features.feature_map(image).cells, levels_per_octave or POOLED_LEVELS
        grid = cells.shape[0], cells.shape[1]
        pooled = plan_pooled(shape, grid, all_levels(grid, per_octave), per_octave)
        return dataclasses.replace(
            jax.jit(build_pyramid)(features, cells, pooled), levels=pooled.levels
        )
    scales = Scales(levels_per_octave or 10, extra_octave)
    plan = plan_pyramid(shape, scales.reference_levels(shape), scales, features)
    room = math.prod(shape)
    if not (plan.wholes or dense()):  # Spare room costs a CPU nothing, and spares it compiling.
        plan = plan.in_bucket(room := plan.smallest_bucket())
    # Recycled memory is on this thread's device, and an image of JAX's may be on any.
    build = _compiled_build if namespace(image) is np else jax.jit(build_pyramid)
    built = build(features, pack_photo(image, room), plan)
    recycling.trim()
    return dataclasses.replace(built, levels=plan.levels)


def hog_pyramid(
    image: Array, *, levels_per_octave: int = 10, extra_octave: bool = False
) -> Pyramid:
    """Is `feature_pyramid` with HOG."""
    return feature_pyramid(image, levels_per_octave=levels_per_octave, extra_octave=extra_octave)


def pyramid_from_levels(
    levels: Mapping[int, Array], *, levels_per_octave: int = 10, outside: Array | None = None
) -> Pyramid:
    """Makes a pyramid of cells that you already have. Differentiable in them.

    Args:
        levels: Cells [rows, columns, channels] by level number k, whose cells have
            8 * 2^(k / levels_per_octave) pixels. Like `hog`'s, they start one cell into the image.
        levels_per_octave: How much the number grows as the cells double.
        outside: [channels] every cell beyond a level. By default HOG's if there are 32 channels,
            and else zeros.
    """
    numbers = sorted(levels)
    features = assumed_features(levels[numbers[0]].shape[-1])
    outside = features.outside if outside is None else outside
    chex.assert_shape(list(levels.values()), (None, None, len(outside)))
    shapes = np.array([levels[number].shape[:2] for number in numbers], np.int32)
    finer = [number - levels_per_octave for number in numbers]
    sides = np.array([CELL_SIZE * 2 ** (k / levels_per_octave) for k in numbers], np.float32)
    table = Levels(
        number=np.array(numbers, np.int32),
        grid=shapes + 2,
        cell_size=sides,
        cell_width=sides,
        finer=np.array([numbers.index(k) if k in levels else -1 for k in finer], np.int32),
        first=np.cumsum([0, *shapes.prod(axis=1)[:-1]], dtype=np.int32),
        stride=shapes[:, 1].copy(),
        origin=np.zeros_like(shapes),
        ring=np.ones((), np.int32),
    )
    rows = [*(levels[number].reshape(-1, len(outside)) for number in numbers), outside[None]]
    return Pyramid(namespace(rows).concat(rows).astype(np.float32), table, features)


def resample_photo(photo: Array, plan: Plan) -> jax.Array:
    """Returns the buffer of a plan's images, given its window of a photo from `pack_photo`."""
    return resample(photo, plan.window[1] - plan.window[0], plan.images, plan.bricks)


def build_pyramid(features: Features, photo: Array, plan: Plan | PooledPlan) -> Pyramid:
    """Computes a plan's levels from its window of a photo, from `pack_photo`, or a feature map."""
    if isinstance(plan, PooledPlan):
        return Pyramid(pooled_cells(photo, plan), plan.levels, features, photo)
    pixels, channels = resample_photo(photo, plan), features.channels
    storage, rows = _storage(plan.levels, capacity_of(plan)), capacity_of(plan) // STRIP_COLUMNS
    cells = scratch((rows, STRIP_COLUMNS * channels))
    cells = put(cells, jnp.tile(features.outside, (1, STRIP_COLUMNS)), rows - 1)
    for offset, shape, cell_size, first in plan.wholes:
        level = _whole_level(features, jnp.asarray(image_in(pixels, offset, shape)), cell_size)
        cells = put(cells, level.reshape(-1, cells.shape[1]), first // STRIP_COLUMNS)
    offsets, shapes = (take(table, plan.level_images) for table in plan.images[1::-1])
    for cell_size, strips in plan.strips.items() if features.reach is not None else ():
        levels = Ribbon(pixels, offsets, shapes, jnp.zeros_like(shapes), cell_size)
        cells = fill_strips(cells, storage, strips, levels, features.halo, features.of_ribbon)
    return Pyramid(cells.reshape(-1, channels), plan.levels, features)


_compiled_build = compiled(build_pyramid)


def capacity_of(plan: Plan) -> int:
    """Returns how many cells the pyramid of a plan has room for."""
    return STRIP_COLUMNS * (sum(each.capacity for each in plan.strips.values()) + 1)


def stored_cells(features: Features, image: Array, cell_size: int) -> jax.Array:
    """Returns the cells [rows, columns, channels] of a whole image, but for the outermost."""
    y, x = (
        np.arange(cell_count(n, cell_size) * cell_size).clip(max=n - 1) for n in image.shape[:2]
    )
    cells = features.checked_cells(jnp.float32(image[y][:, x]), cell_size)
    return cells[1:-1, 1:-1].astype(jnp.float32)


def _whole_level(features: Features, image: jax.Array, cell_size: int) -> jax.Array:
    """Returns the stored cells of an image, in rows of whole strips."""
    cells = stored_cells(features, image, cell_size)
    spare = ceil_div(cells.shape[1], STRIP_COLUMNS) * STRIP_COLUMNS - cells.shape[1]
    return jnp.pad(cells, [(0, 0), (0, spare), (0, 0)])


def _storage(levels: Levels, capacity: int) -> Storage:
    return Storage(
        levels.first, levels.stride, levels.grid - 2 * levels.ring, capacity - 1, levels.ring
    )
