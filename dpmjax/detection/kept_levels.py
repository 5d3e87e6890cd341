"""Spares a training from computing a level of a photo again, for any round or class."""

from collections.abc import Callable, Hashable

import jax
import numpy as np

from dpmjax._runtime import memo
from dpmjax._runtime.devices import current_device
from dpmjax.features.base import Features
from dpmjax.features.plan import Plan, has_cells
from dpmjax.features.pyramid import capacity_of
from dpmjax.models.model import content_of


def photo_key(image: np.ndarray, features: Features) -> Hashable:
    """Returns a key that is equal wherever the same features see the same pixels."""
    return memo.pixels_key(image), content_of(features)


def kept_cells(
    key: Hashable, features: Features, plan: Plan, compute: Callable[[], jax.Array]
) -> jax.Array:
    """Returns a plan's cells: from the levels that are kept, if all are, and else by `compute`."""
    levels, places = plan.levels, {}
    for entry in np.flatnonzero(has_cells(levels)).tolist():
        source = plan.images.shape[plan.level_images[entry]]
        name = key, float(levels.cell_size[entry]), *source.tolist(), *levels.origin[entry].tolist()
        first, rows = int(levels.first[entry]), int(levels.grid[entry, 0]) - 2
        places[name] = slice(first, first + rows * int(levels.stride[entry]))
    known = list(map(memo.recalled, places))
    if any(each is None for each in known):
        cells = compute()
        for name, place in places.items():
            # Copies, since JAX reuses no buffer that NumPy still sees.
            memo.keep(name, np.asarray(cells)[place], np.array)
        return cells
    joined = np.zeros((capacity_of(plan), features.channels), np.float32)
    joined[-1] = features.outside
    for place, level in zip(places.values(), known, strict=True):
        joined[place] = level
    return jax.device_put(joined, current_device(), may_alias=False)
