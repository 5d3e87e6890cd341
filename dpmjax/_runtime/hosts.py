"""Shares photos between the processes of a job."""

import hashlib
import itertools
from collections.abc import Callable, Generator, Iterable
from typing import Any

import jax

from dpmjax._runtime.meeting import Meeting
from dpmjax._runtime.packing import pack, unpack
from dpmjax._runtime.program_cache import source_digest
from dpmjax._runtime.threads import in_parallel
from dpmjax.errors import InputError

JOINING_SECONDS = 300
_ITEMS_PER_HOST = 16
_meeting: Meeting | None = None


def join_hosts(
    coordinator: str | None = None,
    processes: int | None = None,
    index: int | None = None,
    *,
    timeout: float = JOINING_SECONDS,
) -> None:
    """Makes `detect_many`, `evaluate`, `calibrate` and `train` share their photos between hosts.

    Call it first, in every process. All must then make the same calls with the same data, which
    they check, and all get the whole result. They exchange only arrays and text, unencrypted.

    Args:
        coordinator: The host and port of process 0, which listens at that address alone until the
            others have come. On Slurm and Cloud TPU, JAX finds all three.
        processes: The number of processes.
        index: This one's number, from 0.
        timeout: The seconds to wait for the others.
    """
    global _meeting
    if _meeting:
        return
    if coordinator is None or processes is None or index is None:
        coordinator, processes, index = _from_cluster(coordinator, processes, index)
    _meeting = Meeting(coordinator, processes, index, timeout)
    require_same("version of dpmjax", source_digest)


def require_same(what: str, describe: Callable[[], object]) -> None:
    """Raises an error on every host unless all describe something alike. Alone, it does nothing."""
    if _meeting:
        digests = gathered(what, hashlib.sha256(ascii(describe()).encode()).hexdigest())
        if odd := [index for index, each in enumerate(digests) if each != digests[0]]:
            raise InputError(
                f"processes 0 and {odd[0]} differ in their {what}, which must be the same"
            )


def gathered(what: str, value: Any) -> list:
    """Returns the value that each host has passed."""
    if not _meeting:
        return [value]
    topics, values = zip(*map(unpack, _meeting.exchange(pack((what, value)))), strict=True)
    if len(set(topics)) > 1:
        raise InputError("the processes do different things: run the same command in each")
    return list(values)


def on_all_hosts[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    describe: Callable[[Item], object] = lambda _: None,
) -> Generator[Result]:
    """Is `in_parallel`, on every host once they have joined. They compare what they `describe`."""
    if not _meeting:
        yield from in_parallel(function, items)
        return

    def attempt(item: Item) -> tuple[Any, InputError | None]:
        # Raised on one host alone, an error would leave the others without its cause.
        try:
            return function(item), None
        except InputError as error:
            return None, error

    hosts, waiting = _meeting.processes, iter(items)
    while True:
        block = list(itertools.islice(waiting, hosts * _ITEMS_PER_HOST))
        require_same("photos", lambda: list(map(describe, block)))  # noqa: B023
        if not block:
            return
        shares = gathered("results", list(in_parallel(attempt, block[_meeting.index :: hosts])))
        for position in range(len(block)):
            result, error = shares[position % hosts][position // hosts]
            if error:
                raise error
            yield result


def _from_cluster(
    coordinator: str | None, processes: int | None, index: int | None
) -> tuple[str, int, int]:
    """Asks the scheduler for what is not given, as `jax.distributed.initialize` would."""
    # JAX has no public way to ask without also starting its own coordinator.
    from jax._src.clusters import ClusterEnv

    address, processes, index, devices = ClusterEnv.auto_detect_unset_distributed_params(
        coordinator, processes, index, None, None, JOINING_SECONDS
    )
    if address is None or processes is None or index is None:
        raise InputError(
            "cannot join the other hosts: outside Slurm and Cloud TPU, give the coordinator's "
            "address, the number of processes and this one's number"
        )
    if coordinator is None:  # The next port leaves JAX's own free for `jax.distributed`.
        host, _, port = address.rpartition(":")
        address = f"{host}:{int(port) + 1 if int(port) < 2**16 - 1 else int(port) - 1}"
    for platform in ("cuda", "rocm") if devices else ():
        jax.config.update(f"jax_{platform}_visible_devices", ",".join(map(str, devices or ())))
    return address, processes, index
