"""Shares photos, and on request devices, between the processes of a job."""

import atexit
import hashlib
import itertools
from collections.abc import Callable, Generator, Iterable
from typing import Any

import jax

from dpmjax._runtime.devices import local_devices
from dpmjax._runtime.meeting import Meeting
from dpmjax._runtime.packing import pack, unpack
from dpmjax._runtime.program_cache import source_digest
from dpmjax._runtime.threads import in_parallel
from dpmjax.errors import InputError

JOINING_SECONDS = 300
_ITEMS_PER_HOST = 16
_meeting: Meeting | None = None
_sharing_devices = False


def join_hosts(
    coordinator: str | None = None,
    processes: int | None = None,
    index: int | None = None,
    *,
    timeout: float = JOINING_SECONDS,
    share_devices: bool = False,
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
        share_devices: Also start `jax.distributed`, and spread the solver's examples over the
            devices of all hosts. It listens on further ports, and aborts if a peer dies.
    """
    global _meeting, _sharing_devices
    if _meeting:
        return
    if coordinator is None or processes is None or index is None:
        coordinator, processes, index = _from_cluster(coordinator, processes, index)
    _meeting = Meeting(coordinator, processes, index, timeout)
    require_same("version of dpmjax", source_digest)
    require_same("choice of share_devices", lambda: share_devices)
    if share_devices:
        _start_distributed(coordinator, _meeting, timeout)
        _sharing_devices = True


def job_devices() -> list[jax.Device]:
    """Returns the devices of all hosts if they share them, and else this host's."""
    return jax.devices() if _sharing_devices else local_devices()


def agreed[Value](what: str, value: Value) -> Value:
    """Returns the value that process 0 has passed."""
    return gathered(what, None if _meeting and _meeting.index else value)[0]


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


def _start_distributed(address: str, meeting: Meeting, timeout: float) -> None:
    """Starts JAX's service at the address where the meeting no longer listens."""
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(
            address,
            meeting.processes,
            meeting.index,
            cluster_detection_method="deactivate",
            initialization_timeout=max(int(timeout), 10),
            coordinator_bind_address=address,
        )
    except RuntimeError as error:
        raise InputError(f"cannot share devices: {error}") from error
    jax.devices()  # Each host's backend waits for all the others to start.
    atexit.register(meeting.close)  # JAX waits at exit for the others, so they must be told first.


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
