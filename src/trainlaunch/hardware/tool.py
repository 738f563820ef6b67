"""Talks to a device's driver through a child process, so that a hung driver cannot block us."""

import json
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

_TIME_TO_DIE = 0.5


class DeviceTool:
    """Runs at most one child, which prints a JSON object on each line. Failures raise OSError."""

    def __init__(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        self._command = command
        self._environ = environ
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        # This is the child's stdin and stdout. Unlike a pipe, a socket can be shut down while
        # another thread is blocked reading it.
        self._socket: socket.socket | None = None
        self._closed = False

    def ask(self, timeout: float) -> Any:
        """Send an empty line and return the answer. The child stays for the next question."""
        deadline = time.monotonic() + timeout
        with self._running() as connection:
            connection.sendall(b"\n")
            return next(_objects(connection, deadline))

    def second_report(self, timeout: float) -> Any:
        """Run a program that reports periodically, and return its second report."""
        deadline = time.monotonic() + timeout
        with self._running() as connection:
            reports = _objects(connection, deadline)
            _, second = next(reports), next(reports)
            self._stop()
            return second

    def close(self) -> None:
        """End the child and any wait for its answer. No child is started after this."""
        self._closed = True
        if connection := self._socket:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        with self._lock:
            self._stop()

    @contextmanager
    def _running(self) -> Iterator[socket.socket]:
        with self._lock:
            try:
                if not self._closed and (not self._child or self._child.poll() is not None):
                    self._start()
                # A child that is stuck in the driver survives SIGKILL. We start no other beside it.
                if self._closed or not self._socket:
                    raise OSError("it has been stopped")
                yield self._socket
            except (OSError, ValueError):
                self._stop()
                raise

    def _start(self) -> None:
        self._stop()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                self._command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                env=self._environ,
            )

    def _stop(self) -> None:
        """Kill the child. Its exit code is ignored, as the supervisor may have reaped it first."""
        if not self._socket:
            return
        self._socket.close()
        self._socket = None
        if self._child:
            self._child.kill()
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(_TIME_TO_DIE)


def _objects(connection: socket.socket, deadline: float) -> Iterator[Any]:
    """Yield the child's JSON lines, and skip others, such as the warnings of a driver's library."""
    rest = b""
    while (left := deadline - time.monotonic()) > 0:
        connection.settimeout(left)
        if not (data := connection.recv(2**16)):
            raise OSError("it ended without an answer")
        *lines, rest = (rest + data).split(b"\n")
        yield from (json.loads(line) for line in lines if line.startswith(b"{"))
    raise TimeoutError("timed out")
