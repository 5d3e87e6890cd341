"""Which device a thread uses, and which bodies of the kernels suit it."""

import contextlib
import os
from typing import Literal

import jax

from dpmjax.errors import InputError

Kernels = Literal["dense", "cpu"]

# JAX traces again when this changes, also in a caller's own `jit`.
_chosen = jax.make_user_context(os.environ.get("DPMJAX_KERNELS") or None)


def use_kernels(kernels: Kernels | None) -> contextlib.AbstractContextManager:
    """Returns a context in which the "dense" or the "cpu" kernels run, whatever the device."""
    return _chosen(_checked(kernels))


def chosen_kernels() -> Kernels | None:
    """Returns the kernels that were asked for, if any."""
    return _checked(_chosen.value)


def dense() -> bool:
    """Tells whether kernels take their dense bodies, which are an accelerator's default."""
    kernels = chosen_kernels()
    return kernels == "dense" if kernels else not on_cpu()


def on_cpu() -> bool:
    """Tells whether this thread's programs run on the host's cores."""
    return current_device().platform == "cpu"


def current_device() -> jax.Device:
    """Returns the device of this thread."""
    return local_devices()[0]


def local_devices() -> list[jax.Device]:
    """Returns this host's devices, or the one that `jax.default_device` names."""
    chosen = jax.default_device.value
    if isinstance(chosen, jax.Device):
        return [chosen]
    return jax.local_devices(backend=chosen)


class OnEachDevice[Item]:
    """A pytree that is copied once to each device, or set of devices, that asks for it."""

    def __init__(self, tree: Item) -> None:
        self._tree = jax.device_get(tree)
        self._copies: dict[object, Item] = {}

    def here(self, sharding: jax.sharding.Sharding | None = None) -> Item:
        """Returns the copy with a sharding, or else on this thread's device."""
        if (where := sharding or current_device()) not in self._copies:
            self._copies[where] = jax.device_put(self._tree, sharding)
        return self._copies[where]


def _checked(kernels: Kernels | None) -> Kernels | None:
    if kernels not in ("dense", "cpu", None):
        raise InputError(f"the kernels must be dense or cpu, not {kernels!r}")
    return kernels
