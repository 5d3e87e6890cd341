"""Used device buffers. Faulting in the pages of a new one costs about as much as filling it."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

from dpmjax._runtime.threads import current_device

_KEPT_BYTES = 256 * 2**20
_spares: collections.deque[tuple[Hashable, Any]] = collections.deque()
_lock = threading.Lock()


def take(key: Hashable, make: Callable[[], Any]) -> Any:
    """Returns arrays that were given back under `key` on this device, or else new ones."""
    key = key, (device := current_device())
    with _lock:
        for age, (name, buffers) in enumerate(_spares):
            if name == key:
                del _spares[age]
                return buffers
    # Naming the device commits them to it, as used ones are. Else each program compiles twice.
    return jax.device_put(make(), device)


def give(key: Hashable, buffers: Any) -> None:
    """Keeps a pytree of arrays for whoever next asks for `key`."""
    [device] = jax.tree.leaves(buffers)[0].devices()
    with _lock:
        _spares.appendleft(((key, device), buffers))


def trim() -> None:
    """Frees those that have waited longest, down to a bounded total."""
    with _lock:
        sizes = [sum(array.nbytes for array in jax.tree.leaves(each)) for _, each in _spares]
        while sum(sizes) > _KEPT_BYTES * jax.local_device_count():
            sizes.pop()
            _spares.pop()
