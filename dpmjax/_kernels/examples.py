"""The solver's products with its examples, on one device or on the mesh that holds them.

`features` [held, width] are those of the first slots, so they may end before the last slot or run
past it. `rows` [slots] gives each example's row of the weights, and is -1 in unused slots.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpmjax._kernels.arrays import Array, ceil_div, compact, settled, total
from dpmjax._kernels.loops import for_each_chunk
from dpmjax._runtime.devices import dense

WIDTH_MULTIPLE = 16
_CHUNK = 8
_SLOTS = "slots"
_joined = partial(lax.all_gather, tiled=True)


def upload(features: np.ndarray, used: np.ndarray, devices: Sequence[jax.Device]) -> jax.Array:
    """Spreads features [slots, width] over devices, up to the last quarter with a `used` slot."""
    quarter = 8 * ceil_div(len(used), 32)
    end = quarter * (np.flatnonzero(used).max(initial=0) // quarter + 1)
    if len(devices) == 1:  # A CPU reads them where they are, so one shape serves.
        return jax.device_put(features[:end] if dense() else features)
    share = 8 * ceil_div(min(int(end), len(used)), 8 * len(devices))

    def shard(index: Any) -> np.ndarray:
        own = features[index]
        return own if len(own) == share else np.pad(own, ((0, share - len(own)), (0, 0)))

    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, _SLOTS), jax.P(_SLOTS))
    return jax.make_array_from_callback((share * len(devices), features.shape[1]), sharding, shard)


@jax.custom_vjp
def scores_of(features: jax.Array, rows: jax.Array, weights: jax.Array) -> jax.Array:
    """Returns w·x [slots], or zero if unused. Weights [components, n] meet the first n features."""
    body = _dense_scores if dense() or weights.shape[1] < features.shape[1] else _cpu_scores
    return _fitted(_spread(body, _joined, features, [rows], weights), len(rows))


def weighted_sum(features: jax.Array, rows: jax.Array, factors: jax.Array, count: int) -> jax.Array:
    """Returns the sum [count, width] of factor * x in each row. A CPU skips factors of zero."""

    def body(features: jax.Array, rows: jax.Array, factors: jax.Array) -> jax.Array:
        masked = jnp.where(rows == jnp.arange(count)[:, None], factors, 0)
        if dense():
            return _product("cs,sw->cw", masked, features)
        return lax.map(partial(_cpu_sum, features), masked)

    return _spread(body, lax.psum, features, [rows, factors])


def sum_of_shares(shares: jax.Array, terms: Array) -> jax.Array:
    """Adds the shares [slots], from 0 to 1, of each term, to the same bits on every device."""
    if dense():
        # A GPU adds in no fixed order, but up to 256, sums of multiples of 2^-16 are exact.
        fixed = lax.stop_gradient(shares)
        shares = jnp.round(fixed * 2**16) / 2**16 + (shares - fixed)
    return jax.ops.segment_sum(shares, terms, len(shares))


scores_of.defvjp(
    lambda *given: (scores_of(*given), given),
    lambda given, slopes: (None, None, weighted_sum(given[0], given[1], slopes, len(given[2]))),
)


def _spread(
    body: Callable, join: Callable, features: jax.Array, columns: list[jax.Array], *whole: jax.Array
) -> jax.Array:
    """Runs `body` on each device's slots of the features and columns, and joins the results."""
    columns = [_fitted(each, len(features)) for each in columns]
    if _SLOTS not in (mesh := jax.typeof(features).sharding.mesh).auto_axes:
        return body(features, *columns, *whole)

    def joined(own: jax.Array, columns: list[jax.Array], whole: tuple) -> jax.Array:
        parts = (each.reshape(-1, len(own))[lax.axis_index(_SLOTS)] for each in columns)
        return join(body(own, *parts, *whole), _SLOTS)

    # Only the features are sharded. From a sharded column, XLA would go on to shard the results.
    specs = jax.P(_SLOTS), jax.P(), jax.P()
    on_mesh = jax.shard_map(joined, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=False)
    return on_mesh(features, columns, whole)


def _fitted(array: jax.Array, length: int) -> jax.Array:
    """Cuts a vector to a length, or pads it with zeros."""
    return jnp.pad(array[:length], (0, max(length - len(array), 0)))


def _product(subscripts: str, factors: jax.Array, features: jax.Array) -> jax.Array:
    """Is `einsum` in the features' type, with sums in float32 and nearly its precision.

    A float32 product would copy the features, and as TF32 it is too coarse for a line search.
    """
    # Scaled to the top of float16's range, the factors are the sum of a high and a low half.
    shift = 14 - jnp.frexp(jnp.abs(factors).max(axis=1, keepdims=True, initial=0))[1].clip(-100)
    scaled, kind = jnp.ldexp(factors, shift), jnp.finfo(features.dtype)
    high = lax.reduce_precision(scaled, kind.nexp, kind.nmant)  # XLA may drop a pair of casts.
    halves = jnp.concatenate([high, scaled - high]).astype(features.dtype)
    both = jnp.einsum(subscripts, halves, features, precision="highest", preferred_element_type="f")
    return jnp.ldexp(total(jnp.split(both, 2)), -shift)


def _dense_scores(features: jax.Array, rows: jax.Array, weights: jax.Array) -> jax.Array:
    scores = _product("cw,sw->cs", weights, features[:, : weights.shape[1]])
    return jnp.where(rows == jnp.arange(len(weights))[:, None], scores, 0).sum(axis=0)


def _cpu_scores(features: jax.Array, rows: jax.Array, weights: jax.Array) -> jax.Array:
    used, count = compact(rows >= 0, _CHUNK)
    # Folding the features onto themselves leaves XLA a short reduction, and no float32 copy.
    features, weights = (x.reshape(len(x), WIDTH_MULTIPLE, -1) for x in (features, weights))

    def step(first: jax.Array, scores: jax.Array) -> jax.Array:
        slots = lax.dynamic_slice_in_dim(used, first, _CHUNK)
        own = rows[slots]
        sums = total(features[slots, fold] * weights[own, fold] for fold in range(WIDTH_MULTIPLE))
        return scores.at[slots].set(settled(sums).sum(axis=1), mode="drop")

    return for_each_chunk(count, len(rows), _CHUNK, step, jnp.zeros(len(rows), jnp.float32))


def _cpu_sum(features: jax.Array, factors: jax.Array) -> jax.Array:
    used, count = compact(factors != 0, _CHUNK)

    def step(first: jax.Array, sums: jax.Array) -> jax.Array:
        slots = lax.dynamic_slice_in_dim(used, first, _CHUNK)
        scale = factors.at[slots].get(mode="fill", fill_value=0)
        return total([sums, *(scale[i] * features[slots[i]] for i in range(_CHUNK))])

    return for_each_chunk(count, len(factors), _CHUNK, step, jnp.zeros(features.shape[1], "f"))
