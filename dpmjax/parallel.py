"""Host threads, and progress bars for the work that they do."""

import collections
import functools
import os
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 10
_local = threading.local()


def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result, None, None]:
    """Maps in order on all cores, taking only a few items ahead of the results consumed.

    A compiled program releases the interpreter's lock, so threads do run side by side. Inside
    another such map the cores are busy already, and this one runs in its caller's thread.
    """
    if getattr(_local, "is_worker", False):
        yield from map(function, items)
        return
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(_workers(os.getpid()).submit(function, item))
            if len(pending) > 4 * thread_count():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def progress(items: Iterable[Item], what: str, total: int | None = None) -> Iterable[Item]:
    """Shows a bar on standard error while `items` are consumed, if that is a terminal."""
    return tqdm(items, desc=what, total=total, disable=None, leave=False, delay=0.5)


def thread_count() -> int:
    """Returns how many threads `in_parallel` uses."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)


@functools.cache
def _workers(process: int) -> ThreadPoolExecutor:
    """Returns the threads of a process: a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(thread_count(), "dpmjax", lambda: setattr(_local, "is_worker", True))
