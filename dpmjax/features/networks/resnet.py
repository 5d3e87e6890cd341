"""ResNet-18 (He et al., 2016), with timm's ImageNet weights."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax.features.networks.network import Network
from dpmjax.features.networks.pretrained import Pretrained

_STAGES, _BLOCKS = 4, 2

Convolution = tuple[Any, Any]  # A kernel [side, side, inputs, outputs] and a bias [outputs].


class Resnet18(Network):
    """The last two stages of `timm/resnet18.a1_in1k`, on the finer one's cells."""

    name = "resnet18"
    stride, width = 16, 256 + 512
    pretrained = Pretrained(
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        46_807_446,
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    )

    @staticmethod
    def prepared(arrays: dict[str, np.ndarray]) -> dict[str, Convolution]:
        """Folds each batch norm into its convolution."""

        def folded(name: str) -> Convolution:
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            scale = arrays[f"{norm}.weight"] / np.sqrt(arrays[f"{norm}.running_var"] + 1e-5)
            bias = arrays[f"{norm}.bias"] - scale * arrays[f"{norm}.running_mean"]
            return arrays[f"{name}.weight"].transpose(2, 3, 1, 0) * scale, bias

        names = (name.removesuffix(".weight") for name, each in arrays.items() if each.ndim == 4)
        return {name: folded(name) for name in names}

    @staticmethod
    def forward(frozen: dict[str, Convolution], pixels: jax.Array) -> jax.Array:
        """See `Network`."""
        # Cell i's field is centred on pixel 16 i, but the trained weights look half a cell further:
        # a mirrored photo gives the mirrored map best with no shift.
        *_, fine, coarse = stages(frozen, pixels)
        for axis, side in enumerate(fine.shape[:2]):
            before, after = np.arange(side) // 2, np.arange(1, side + 1) // 2
            coarse = (coarse.take(before, axis) + coarse.take(after, axis, mode="clip")) / 2
        # The stages differ in scale, and so would not count alike in the projection.
        return jnp.concatenate([_unit(fine), _unit(coarse)], axis=-1)


def stages(frozen: dict[str, Convolution], pixels: jax.Array) -> list[jax.Array]:
    """Returns each stage's output [rows, columns, channels], at strides of 4 to 32 pixels."""
    cells = jax.nn.relu(_convolved(frozen["conv1"], pixels, 2))
    cells = lax.reduce_window(
        cells, -jnp.inf, lax.max, (3, 3, 1), (2, 2, 1), [(1, 1), (1, 1), (0, 0)]
    )
    outputs = []
    for stage, block in itertools.product(range(1, _STAGES + 1), range(_BLOCKS)):
        name = f"layer{stage}.{block}"
        shortcut = frozen.get(f"{name}.downsample.0")
        inner = jax.nn.relu(_convolved(frozen[f"{name}.conv1"], cells, 2 if shortcut else 1))
        passed = _convolved(shortcut, cells, 2) if shortcut else cells
        outputs.append(cells := jax.nn.relu(_convolved(frozen[f"{name}.conv2"], inner, 1) + passed))
    return outputs[_BLOCKS - 1 :: _BLOCKS]


def _convolved(weights: Convolution, cells: jax.Array, stride: int) -> jax.Array:
    kernel, bias = weights
    padding = 2 * [(len(kernel) // 2,) * 2]  # At a stride of 2, "SAME" would shift the map.
    layout = "NHWC", "HWIO", "NHWC"
    convolved = lax.conv_general_dilated(
        cells[None], kernel, (stride, stride), padding, dimension_numbers=layout
    )
    return convolved[0] + bias


def _unit(cells: jax.Array) -> jax.Array:
    return cells * lax.rsqrt(jnp.sum(cells**2, axis=-1, keepdims=True) + 1e-6)
