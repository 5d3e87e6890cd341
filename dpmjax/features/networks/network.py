"""A frozen network, run once on the whole photo, and a projection of what it gives."""

import copy
import functools
import hashlib
import math
import threading
from typing import Any, ClassVar, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from dpmjax._kernels.arrays import FILTER_PRECISION, Array
from dpmjax._runtime.compilation import compiled
from dpmjax._runtime.devices import OnEachDevice
from dpmjax._runtime.memo import given_up, kept, pixels_key
from dpmjax.errors import InputError
from dpmjax.features.base import Features
from dpmjax.features.networks.pretrained import Pretrained, weights_folder
from dpmjax.features.plan import Shape

USUAL_MAP_CELLS = 972  # 36 x 27
FEWEST_MAP_CELLS, MOST_MAP_CELLS = 64, 8192
# After the projection, a cell has channels for its edges, one that marks the photo's inside, and
# some for its own size and shape.
_EDGE_CHANNELS, SHAPE_CHANNELS = 4, 4
ADDED_CHANNELS = _EDGE_CHANNELS + 1 + SHAPE_CHANNELS

_INSIDE = 0.3
_MEAN, _DEVIATION = 255 * np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
# Photos are stretched to the nearest of these aspect ratios, so that few programs are compiled.
_ASPECT_STEP, _MOST_STEPS = 4 / 3, 7
_loading = threading.Lock()


class FeatureMap(NamedTuple):
    """A photo's cells [rows, columns, channels], and the shape of its pixels."""

    cells: Array
    shape: tuple[int, ...]


class Network(Features):
    """Features whose levels are all pooled from one feature map of the photo.

    A subclass sets `name` and the first three attributes, and defines `prepared` and `forward`.

    Attributes:
        pretrained: The published weights. A model file names them, and does not hold them.
        stride: The pixels along a cell of the network's output.
        width: The numbers in such a cell.
        map_cells: About how many cells a photo is resized to.
        weights: The `mean` [width] and `projection` [width, k] that training fits. Without them,
            the network's output is used as it is.
    """

    pretrained: ClassVar[Pretrained]
    stride: ClassVar[int]
    width: ClassVar[int]
    reach = None

    def __init__(self) -> None:
        self.map_cells, self.channels = USUAL_MAP_CELLS, self.width + ADDED_CHANNELS

    @staticmethod
    def prepared(arrays: dict[str, np.ndarray]) -> Any:
        """Turns the published arrays into the pytree that `forward` takes."""
        raise NotImplementedError

    @staticmethod
    def forward(frozen: Any, pixels: jax.Array) -> jax.Array:
        """Takes [height, width, 3], normalised as for ImageNet, to [rows, columns, width]."""
        raise NotImplementedError

    @property
    def source(self) -> str:
        """The weights that it needs, as a model file records them."""
        return self.pretrained.source

    @property
    def mirror_order(self) -> tuple[int, ...]:  # type: ignore[override]
        """A network says nearly the same of a mirrored photo, so only the columns are flipped."""
        return tuple(range(self.channels))

    def fitted(self, map_cells: int, weights: dict[str, Array] | None) -> Self:
        """Returns the same network with another size of map and another projection."""
        other = copy.copy(self)
        other.map_cells, other.weights = map_cells, weights
        other.channels = ADDED_CHANNELS + (
            weights["projection"].shape[1] if weights else self.width
        )
        return other

    def cells(self, image: jax.Array, cell_size: int) -> jax.Array:
        """Refuses."""
        raise InputError(f"{self.name} features are made of a whole photo: call feature_pyramid")

    def picture(self, weights: np.ndarray) -> np.ndarray:
        """Draws how much each cell of a filter weighs, since the channels have no looks."""
        return np.asarray(np.linalg.norm(weights[..., :-SHAPE_CHANNELS], axis=-1))

    def frozen(self) -> Any:
        """Returns the network's weights, on this thread's device."""
        with _loading, jax.ensure_compile_time_eval():
            return _loaded(cast(Any, type(self)), weights_folder()).here()

    def activations(self, image: Array, grid: Shape) -> Array:
        """Runs the network on a photo [height, width, 3], resized to give [*grid, width]."""
        return _activations(type(self), self.frozen(), self.resized(image, grid))

    def kept_activations(self, image: np.ndarray) -> np.ndarray:
        """Is `activations` at the usual size. In training, `feature_map` then reuses them."""
        grid = map_grid(image.shape, self.map_cells)
        key = functools.partial(self._key, image, grid)
        return kept(key, lambda: np.asarray(self.activations(image, grid)))

    def feature_map(
        self, image: Array, grid: Shape | None = None, shared: dict | None = None
    ) -> FeatureMap:
        """Returns the map of a photo [height, width, 3]: pure, if that is an array of JAX's.

        `shared` keeps this photo's activations for other projections of the same network.
        """
        grid, shared = (
            grid or map_grid(image.shape, self.map_cells),
            {} if shared is None else shared,
        )
        if isinstance(image, jax.Array):
            return FeatureMap(projected(self.weights, self.activations(image, grid)), image.shape)
        key = functools.cache(functools.partial(self._key, image, grid))

        def compute() -> np.ndarray:
            if (run := (type(self), grid)) not in shared:
                shared[run] = given_up(key, lambda: self.activations(image, grid))
            return np.asarray(projected(self.weights, shared[run]))

        return FeatureMap(kept(lambda: (key(), self.projection_digest()), compute), image.shape)

    def projection_digest(self) -> bytes:
        """Tells apart networks of one kind that were fitted differently."""
        content = b"".join(np.asarray(each).tobytes() for each in jax.tree.leaves(self.weights))
        return hashlib.sha256(content + b"%d" % self.map_cells).digest()

    def resized(self, image: Array, grid: Shape) -> Array:
        """Resizes a photo to the pixels of a grid of cells, bicubically."""
        height, width = (side * self.stride for side in grid)
        if isinstance(image, np.ndarray) and image.dtype == np.uint8:
            # Pillow compiles nothing for a new size. In one call, it would choose the axes' order.
            narrow = Image.fromarray(image).resize((width, len(image)), Image.Resampling.BICUBIC)
            return np.asarray(narrow.resize((width, height), Image.Resampling.BICUBIC))
        resized = jnp.asarray(image, jnp.float32)
        for shape in (len(image), width, 3), (height, width, 3):  # Rounded twice, as by Pillow.
            exact = jax.image.resize(resized, shape, "cubic").clip(0, 255)
            resized = exact + jax.lax.stop_gradient(jnp.floor(exact + 0.5) - exact)
        return resized

    def _key(self, image: np.ndarray, grid: Shape) -> tuple:
        return type(self), grid, pixels_key(image)


def map_grid(photo_shape: tuple[int, ...], map_cells: int) -> Shape:
    """Returns the rows and columns of a photo's feature map."""
    steps = round(math.log(photo_shape[1] / photo_shape[0], _ASPECT_STEP))
    stretch = _ASPECT_STEP ** (max(min(steps, _MOST_STEPS), -_MOST_STEPS) / 2)
    return round(math.sqrt(map_cells) / stretch), round(math.sqrt(map_cells) * stretch)


def run_network(network: type[Network], frozen: Any, pixels: Array) -> jax.Array:
    """Is a network's `forward` for RGB from 0 to 255."""
    with jax.default_matmul_precision("high"):
        return network.forward(frozen, (jnp.asarray(pixels, jnp.float32) - _MEAN) / _DEVIATION)


_activations = compiled(run_network, static_argnames="network", network=True)


@compiled
def projected(weights: dict[str, Array] | None, activations: Array) -> jax.Array:
    """Makes a feature map's cells of activations [rows, columns, width]. Pooling fills the last."""
    if weights:
        centred = activations - weights["mean"]
        activations = jnp.dot(centred, weights["projection"], precision=FILTER_PRECISION)
    rest = jnp.zeros((*activations.shape[:2], 1 + SHAPE_CHANNELS), jnp.float32)
    return jnp.concatenate(
        [activations, _edges(activations), rest.at[..., 0].set(_INSIDE)], axis=-1
    )


def _edges(cells: Array) -> jax.Array:
    """Returns, for each axis, how unlike a cell's two neighbours are, and how unlike it is to them.

    No linear filter could tell that. It parts an object from another of the same class.
    """
    unit = cells * jax.lax.rsqrt(jnp.sum(cells**2, axis=-1, keepdims=True) + 1e-12)
    wide = jnp.pad(unit, [(1, 1), (1, 1), (0, 0)], "edge")
    pairs = (wide[:-2, 1:-1], wide[2:, 1:-1]), (wide[1:-1, :-2], wide[1:-1, 2:])
    products = [each for one, other in pairs for each in (one * other, unit * (one + other) / 2)]
    return (1 - jnp.stack([each.sum(axis=-1) for each in products], axis=-1)) / 2


@functools.cache
def _loaded(network: type[Network], folder: str | None) -> OnEachDevice:
    return OnEachDevice(network.prepared(network.pretrained.load()))
