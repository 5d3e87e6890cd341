"""Host threads that each drive a device, and progress bars for the work that they do."""

import collections
import functools
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterable, Sized
from concurrent.futures import Future, ThreadPoolExecutor, wait

import jax
from tqdm.auto import tqdm

from dpmjax._runtime.devices import chosen_kernels, local_devices, use_kernels

_MAX_THREADS = 10
_local = threading.local()


def in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result]:
    """Maps in order on all cores and devices, taking only a few items ahead of the consumer.

    A compiled program releases the interpreter's lock, so threads do run side by side. Inside
    another such map the cores are busy already, and this one runs in its caller's thread. So does
    a lone item, which can then spread its own work.

    Each thread has one of the caller's devices, and the caller's choice of kernels.
    """
    if hasattr(_local, "number") or (isinstance(items, Sized) and len(items) == 1):
        yield from map(function, items)
        return
    devices, kernels = local_devices(), chosen_kernels()

    def on_device(item: Item) -> Result:
        with jax.default_device(devices[_local.number % len(devices)]), use_kernels(kernels):
            return function(item)

    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(_workers(os.getpid()).submit(on_device, item))
            if len(pending) > 4 * thread_count():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def progress[Item](items: Iterable[Item], what: str, total: int | None = None) -> Iterable[Item]:
    """Shows a bar on standard error while `items` are consumed, if that is a terminal."""
    return tqdm(items, desc=what, total=total, disable=None, leave=False, delay=0.5)


def thread_count() -> int:
    """Returns how many threads `in_parallel` uses."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Every device gets the same number.
    devices = jax.local_device_count()
    return max(min(cores or 1, _MAX_THREADS) // devices, 1) * devices


@functools.cache
def _workers(process: int) -> ThreadPoolExecutor:
    """Returns the threads of a process: a forked child inherits the pool but not its threads."""
    numbers = itertools.count()
    return ThreadPoolExecutor(
        thread_count(), "dpmjax", lambda: setattr(_local, "number", next(numbers))
    )
