"""DINOv2-small (Oquab et al., 2023): a vision transformer, trained without labels."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax.features.networks.network import Network
from dpmjax.features.networks.pretrained import Pretrained

_PATCH, _WIDTH, _LAYERS, _HEADS = 14, 384, 12, 6
_TRAINED_SIDE = 37

Linear = tuple[Any, Any]  # A matrix [inputs, outputs] and a bias [outputs].


class Dinov2(Network):
    """The last layer's tokens of `facebook/dinov2-small`."""

    name = "dinov2"
    stride, width = _PATCH, _WIDTH
    pretrained = Pretrained(
        "facebook/dinov2-small",
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        88_249_960,
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    )

    @staticmethod
    def prepared(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """See `Network`."""
        patches, positions = (
            arrays[f"embeddings.{name}"]
            for name in ("patch_embeddings.projection.weight", "position_embeddings")
        )
        return {
            "patches": (
                patches.transpose(2, 3, 1, 0).reshape(-1, _WIDTH),
                arrays["embeddings.patch_embeddings.projection.bias"],
            ),
            "class_token": arrays["embeddings.cls_token"][0] + positions[0, :1],
            "positions": positions[0, 1:].reshape(_TRAINED_SIDE, _TRAINED_SIDE, _WIDTH),
            "layers": jax.tree.map(
                lambda *each: np.stack(each), *(_layer(arrays, n) for n in range(_LAYERS))
            ),
            "norm": (arrays["layernorm.weight"], arrays["layernorm.bias"]),
        }

    @staticmethod
    def forward(frozen: dict[str, Any], pixels: jax.Array) -> jax.Array:
        """See `Network`."""
        rows, columns = (side // _PATCH for side in pixels.shape[:2])
        patches = (
            pixels.reshape(rows, _PATCH, columns, -1).swapaxes(1, 2).reshape(rows, columns, -1)
        )
        positions = jax.image.resize(
            frozen["positions"], (rows, columns, _WIDTH), "cubic-pytorch", antialias=False
        )
        tokens = (_linear(frozen["patches"], patches) + positions).reshape(-1, _WIDTH)
        tokens = jnp.concatenate([frozen["class_token"], tokens])
        tokens, _ = lax.scan(_block, tokens, frozen["layers"])
        scale, shift = frozen["norm"]
        return (_normalised(tokens[1:]) * scale + shift).reshape(rows, columns, _WIDTH)


def _block(tokens: jax.Array, layer: dict[str, Linear]) -> tuple[jax.Array, None]:
    heads = _linear(layer["heads"], _normalised(tokens)).reshape(len(tokens), 3, _HEADS, -1)
    query, key, value = heads.transpose(1, 2, 0, 3)
    attended = jax.nn.softmax(query @ key.mT) @ value
    tokens += _linear(layer["mix"], attended.swapaxes(0, 1).reshape(tokens.shape))
    hidden = _linear(layer["widen"], _normalised(tokens))
    # The exact GELU. JAX's own goes through erfc, which is slower.
    hidden *= (1 + lax.erf(hidden / math.sqrt(2))) / 2
    return tokens + _linear(layer["narrow"], hidden), None


def _linear(weights: Linear, inputs: jax.Array) -> jax.Array:
    return inputs @ weights[0] + weights[1]


def _normalised(tokens: jax.Array) -> jax.Array:
    centred = tokens - tokens.mean(axis=-1, keepdims=True)
    return centred * lax.rsqrt(jnp.mean(centred**2, axis=-1, keepdims=True) + 1e-6)


def _layer(arrays: dict[str, np.ndarray], number: int) -> dict[str, Linear]:
    """Folds the norms' scales and shifts, and all other factors, into four products."""

    def read(name: str) -> Linear:
        return arrays[f"{prefix}{name}.weight"].T, arrays[f"{prefix}{name}.bias"]

    def after(norm: str, linear: Linear) -> Linear:
        scale, shift = read(norm)
        return scale[:, None] * linear[0], shift @ linear[0] + linear[1]

    def times(factor: np.ndarray | float, linear: Linear) -> Linear:
        return linear[0] * factor, linear[1] * factor

    prefix = f"encoder.layer.{number}."
    query, key, value = (read(f"attention.attention.{each}") for each in ("query", "key", "value"))
    query = times((_WIDTH // _HEADS) ** -0.5, query)
    heads = jax.tree.map(lambda *each: np.concatenate(each, axis=-1), query, key, value)
    first, second = (arrays[f"{prefix}layer_scale{each}.lambda1"] for each in (1, 2))
    return {
        "heads": after("norm1", heads),
        "mix": times(first, read("attention.output.dense")),
        "widen": after("norm2", read("mlp.fc1")),
        "narrow": times(second, read("mlp.fc2")),
    }
