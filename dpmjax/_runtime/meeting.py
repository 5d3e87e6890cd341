"""Connects the processes of a job to the first, through which they exchange bytes.

`jax.distributed` would do, but it listens on every interface, and it aborts the process when a
port is taken or a peer is missing.
"""

import contextlib
import re
import socket
import time

from dpmjax.errors import InputError
from dpmjax.notes import say

_GREETING = b"dpmjax "
_GREETING_SECONDS = 5


class _Link:
    """A connection that carries whole messages."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        # A host that loses power closes nothing, and one that is busy may be silent for hours.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        if hasattr(socket, "TCP_KEEPIDLE"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)

    def send(self, message: bytes) -> None:
        self.socket.sendall(len(message).to_bytes(8) + message)

    def receive(self, longest: int = 2**36) -> bytes:
        length = int.from_bytes(self._read(8))
        if length > longest:
            raise ConnectionError("it is not dpmjax")
        return self._read(length)

    def _read(self, length: int) -> bytes:
        content = bytearray()
        while len(content) < length:
            if not (more := self.socket.recv(min(length - len(content), 2**20))):
                raise ConnectionError("the connection was closed")
            content += more
        return bytes(content)


class Meeting:
    """The processes of a job, once all have come.

    Attributes:
        processes: How many there are.
        index: This one's number, from 0.
    """

    def __init__(self, coordinator: str, processes: int, index: int, seconds: float) -> None:
        address = re.fullmatch(r"\[?(.+?)\]?:(\d{1,5})", coordinator)
        if not address or not 0 < int(address[2]) < 2**16:
            raise InputError(f"the coordinator must be HOST:PORT, not {coordinator!r}")
        if not 0 <= index < processes:
            raise InputError(f"with {processes} processes, the numbers end at {processes - 1}")
        self.processes, self.index = processes, index
        self._coordinator, self._address = coordinator, (address[1], int(address[2]))
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._links: dict[int, _Link] = {}
        try:
            (self._call if index else self._listen)()
        except BaseException:
            self.close()
            raise

    def exchange(self, message: bytes) -> list[bytes]:
        """Returns what each process has passed."""
        peer = 0
        try:
            if self.index:
                self._links[0].send(message)
                return [self._links[0].receive() for _ in range(self.processes)]
            messages = [message]
            for peer in range(1, self.processes):
                messages.append(self._links[peer].receive())
            for peer in range(1, self.processes):
                for each in messages:
                    self._links[peer].send(each)
            return messages
        except (OSError, KeyError) as error:
            self.close()
            raise InputError(f"process {peer} has left the job: see its messages") from error

    def close(self) -> None:
        """Leaves, which tells the others."""
        while self._links:
            self._links.popitem()[1].socket.close()

    def _listen(self) -> None:
        try:
            family, *_, address = socket.getaddrinfo(*self._address, type=socket.SOCK_STREAM)[0]
            server = socket.create_server(address, family=family, backlog=self.processes + 16)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"cannot listen at {self._coordinator} ({error}): name this host, and a free port"
            ) from error
        say(f"waiting at {address[0]!s}, port {address[1]!s}, for the other processes")
        with server:
            problem = self._admit(server)
        for link in self._links.values():
            with contextlib.suppress(OSError):
                link.send(problem.encode())
        if problem:
            raise InputError(problem)

    def _admit(self, server: socket.socket) -> str:
        """Lets in the other processes. Returns what went wrong, if anything did."""
        while missing := set(range(1, self.processes)) - self._links.keys():
            server.settimeout(max(self._deadline - time.monotonic(), 1e-3))
            try:
                link = _Link(server.accept()[0])
            except TimeoutError:
                absent = ", ".join(map(str, sorted(missing)[:10]))
                return (
                    f"process {absent} did not come to {self._coordinator} in {self._seconds:g} s"
                )
            try:
                link.socket.settimeout(_GREETING_SECONDS)
                index, processes = map(int, link.receive(100).partition(_GREETING)[2].split())
                link.socket.settimeout(None)
            except (OSError, ValueError):
                link.socket.close()  # Something else has found the port.
                continue
            self._links[index if index in missing else -1] = link
            if processes != self.processes:
                return (
                    f"process {index} expects {processes} processes, and process 0 {self.processes}"
                )
            if index not in missing:
                return f"two processes have the number {index}"
        return ""

    def _call(self) -> None:
        say(f"joining process 0 at {self._coordinator}")
        while not self._links:
            try:
                self._links[0] = _Link(socket.create_connection(self._address, _GREETING_SECONDS))
            except (OSError, UnicodeError) as error:
                if time.monotonic() > self._deadline or isinstance(error, UnicodeError):
                    raise InputError(
                        f"process 0 did not answer at {self._coordinator} in {self._seconds:g} s "
                        f"({error})"
                    ) from error
                time.sleep(0.2)
        link = self._links[0]
        try:
            link.send(_GREETING + f"{self.index} {self.processes}".encode())
            link.socket.settimeout(self._seconds + _GREETING_SECONDS)
            problem = link.receive(longest=1000).decode(errors="replace")
            link.socket.settimeout(None)
        except OSError as error:
            problem = f"what answers at {self._coordinator} did not start the job ({error})"
        if problem:
            raise InputError(problem)
