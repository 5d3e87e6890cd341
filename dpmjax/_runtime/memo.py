"""Keeps what was computed from photos while a training lasts, up to a number of bytes."""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

import jax
import numpy as np


class _Memo:
    def __init__(self) -> None:
        self.held: dict[Hashable, tuple[Any, int]] = {}
        self.free, self.users, self.lock = 0.0, 0, threading.Lock()


_memo = _Memo()


@contextlib.contextmanager
def keeping(size: float) -> Iterator[None]:
    """Lets `keep` hold so many bytes. Contexts that overlap share the first one's room."""
    with _memo.lock:
        _memo.free, _memo.users = _memo.free if _memo.users else size, _memo.users + 1
    try:
        yield
    finally:
        with _memo.lock:
            _memo.users -= 1
            if not _memo.users:
                _memo.held, _memo.free = {}, 0


def pixels_key(image: np.ndarray) -> Hashable:
    """Returns a key that is equal for images with the same pixels."""
    return image.shape, hashlib.sha256(np.ascontiguousarray(image)).digest()


def is_keeping() -> bool:
    """Tells whether anything is kept now."""
    return bool(_memo.users)


def keep[Value](key: Hashable, value: Value, copy: Callable[[Value], Value] = lambda x: x) -> None:
    """Holds a `copy` of a pytree, which nobody may then change, if there is room.

    Once full, it takes no more. Training goes round and round its photos, so dropping the oldest
    would always drop the next one needed.
    """
    size = sum(getattr(each, "nbytes", 0) for each in jax.tree.leaves(value))
    with _memo.lock:
        if _memo.users and size <= _memo.free and key not in _memo.held:
            _memo.held[key] = copy(value), size
            _memo.free -= size


def recalled(key: Hashable) -> Any:
    """Returns what is kept under a key, or None."""
    return _memo.held.get(key, (None,))[0]


def kept[Value](key: Callable[[], Hashable], compute: Callable[[], Value]) -> Value:
    """Returns `compute()`, or what it gave before. The key is worked out only if it is of use."""
    if not _memo.users:
        return compute()
    if (value := recalled(name := key())) is None:
        keep(name, value := compute())
    return cast(Value, value)


def given_up[Value](key: Callable[[], Hashable], compute: Callable[[], Value]) -> Value:
    """Is `kept` for the last time: the value makes room for others."""
    name = key() if _memo.users else None
    with _memo.lock:
        value, size = _memo.held.pop(name, (None, 0))
        _memo.free += size
    return compute() if value is None else value
