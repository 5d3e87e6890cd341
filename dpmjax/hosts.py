"""Shares photos between the processes of a `jax.distributed` job."""

import itertools
import pickle
from collections.abc import Callable, Generator, Iterable
from typing import Any

import jax
import numpy as np

from dpmjax.errors import InputError
from dpmjax.parallel import in_parallel

_ITEMS_PER_HOST = 16
_joined = False


def join_hosts(
    coordinator: str | None = None, processes: int | None = None, index: int | None = None
) -> None:
    """Makes `detect_many`, `evaluate`, `calibrate` and `train` share their photos between hosts.

    Call it first, in every process. All must then make the same calls with the same data, and all
    get the whole result. They exchange pickles, so they must trust each other and their network.

    Args:
        coordinator: The host and port of process 0. On Slurm and Cloud TPU, JAX finds all three.
        processes: The number of processes.
        index: This one's number, from 0.
    """
    global _joined
    if not jax.distributed.is_initialized():
        try:
            jax.distributed.initialize(coordinator, processes, index)
        except ValueError as error:
            raise InputError(f"cannot join the other hosts: {error}") from error
    _joined = True


def on_all_hosts[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result]:
    """Is `in_parallel`, on every host once they have joined."""
    if not _joined:
        yield from in_parallel(function, items)
        return

    def attempt(item: Item) -> tuple[Any, InputError | None]:
        # Raised on one host alone, an error would leave the others waiting.
        try:
            return function(item), None
        except InputError as error:
            return None, error

    hosts, waiting = jax.process_count(), iter(items)
    while block := list(itertools.islice(waiting, hosts * _ITEMS_PER_HOST)):
        shares = _exchange(list(in_parallel(attempt, block[jax.process_index() :: hosts])))
        for position in range(len(block)):
            result, error = shares[position % hosts][position // hosts]
            if error:
                raise error
            yield result


def _exchange(share: Any) -> list:
    """Returns what each host has passed."""
    from jax.experimental.multihost_utils import process_allgather

    content = np.frombuffer(pickle.dumps(share), np.uint8)
    sizes = process_allgather(np.int32(len(content)))
    # Powers of two keep the number of compiled programs small.
    padded = np.pad(content, (0, (1 << int(sizes.max()).bit_length()) - len(content)))
    return [
        pickle.loads(row[:n].tobytes())
        for row, n in zip(process_allgather(padded), sizes, strict=True)
    ]
