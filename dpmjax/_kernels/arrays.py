"""Array operations in the forms that XLA compiles best."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax._runtime.devices import dense

Array = jax.Array | np.ndarray

# TF32 on a GPU and three passes of bfloat16 on a TPU, which move a score by about 1e-4.
FILTER_PRECISION = lax.Precision.HIGH


def settled[Tree](tree: Tree) -> Tree:
    """Has a CPU store these arrays. XLA would fuse them into each use, and compute them again."""
    return tree if dense() else lax.optimization_barrier(tree)


def namespace(*arrays: Any) -> Any:
    """Returns `jax.numpy` if any of these is JAX's, and else NumPy, which compiles nothing."""
    return jnp if any(isinstance(each, jax.Array) for each in jax.tree.leaves(arrays)) else np


def ceil_div[Number: Any](dividend: Number, divisor: Any) -> Number:
    """Divides and rounds up."""
    return -(-dividend // divisor)


def take(table: Array, indices: Array) -> jax.Array:
    """Is `table[indices]` for indices known to be in range, which XLA fuses and vectorises."""
    return jnp.asarray(table).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def unravel(index: jax.Array, side: int) -> jax.Array:
    """Turns indices [...] into rows of `side` items, none negative, into (row, column) [..., 2]."""
    divisor = jnp.asarray(side, index.dtype)
    return jnp.stack([lax.div(index, divisor), lax.rem(index, divisor)], axis=-1)


def read_runs(flat: jax.Array, starts: jax.Array, length: int) -> jax.Array:
    """Returns `flat[start : start + length]` for each of `starts` [...], as [..., length]."""
    dimensions = lax.GatherDimensionNumbers((starts.ndim,), (), (0,))
    return lax.gather(flat, starts[..., None], dimensions, (length,), mode="promise_in_bounds")


def total(terms: Iterable[Array]) -> jax.Array:
    """Adds a few arrays in order. XLA vectorises that far better than a short reduction."""
    return jnp.asarray(reduce(jnp.add, terms))


def interleaved_sum(terms: Sequence[Array]) -> jax.Array:
    """Adds arrays in four independent chains, so that additions do not wait for one another."""
    return total(total(terms[first::4]) for first in range(len(terms[:4])))


def compact(mask: jax.Array, slack: int) -> tuple[jax.Array, jax.Array]:
    """Returns the indices where `mask` [n] holds, then out-of-range ones [n + slack]; the count."""
    size = len(mask)
    rank = jnp.cumsum(mask)
    indices = jnp.full(size + slack, size)
    slots = jnp.where(mask, rank - 1, len(indices))
    return indices.at[slots].set(jnp.arange(size), mode="drop"), rank[-1]
