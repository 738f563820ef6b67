"""A process's one connection to the supervisor, whose end of it is `ranks/probes.py`.

The process sends JSON, and receives commands of one byte. faulthandler writes its dumps to the same
descriptor, so each of our lines begins with MARK. A line is short enough for the kernel to take it
in one piece, which lets any thread send at any time without a lock. A long message takes several
lines:

    MARK SERIAL "+" PART        MARK SERIAL " " LAST_PART

A helper that has raised loads this file, so it imports no library that is written in Python.
"""

from __future__ import annotations

import _json
import _signal  # type: ignore[import-not-found]
import _socket
import os
from itertools import count

from .isolation import contained, now, sleep

MARK = b"\x1e"
# A process greets the supervisor with its role. A script and a data-loader worker answer questions.
# Any other fork by multiprocessing can only dump its stack, and a helper only reports its
# exception.
SCRIPT, WORKER, FORK, HELPER = "script", "worker", "fork", "helper"
# These questions ask for more and more. COUNTERS asks for the main stack and the counters. STACK,
# for a rank that is being ended, adds the exception that it is handling. HISTORY adds the flight
# recorder's entries, and HISTORY_WITH_LINES adds the stack of each entry.
COUNTERS, STACK, HISTORY, HISTORY_WITH_LINES = b"p", b"s", b"h", b"l"
# This cheaper question asks which modules the main thread is in the middle of importing.
IMPORTS = b"i"
# These commands get no answer. After HOLD, a process that sees a child fail waits for RESUME.
HOLD, RESUME = b"w", b"r"
# This signal makes faulthandler dump the main thread's stack, even while the GIL is held.
STACK_SIGNAL: int = _signal.SIGRTMAX - 3

_PART = 2**14
_HIGHEST_DESCRIPTOR = 2**14
_PATIENCE, _RETRY = 5.0, 0.001

_serials = count()
_encode = _json.make_encoder(
    *(None, repr, _json.encode_basestring_ascii, None, ":", ",", False, False, True)
)


class _Socket(_socket.socket):
    def __del__(self) -> None:
        """Do not close the descriptor, since the script may be using its number by now."""


class Link:
    """The socket to the supervisor.

    The script may close any descriptor, and then open a file under the same number. So the link
    takes a number far above those that files get, and checks before each use that the number is
    still its own.
    """

    def __init__(self, address: str, **greeting: object) -> None:
        low = _socket.socket(_socket.AF_UNIX)
        try:
            low.settimeout(None)
            low.connect(f"\0{address}")
            numbers = reversed(range(min(os.sysconf("SC_OPEN_MAX"), _HIGHEST_DESCRIPTOR)))
            free = next(number for number in numbers if _identity(number) is None)
            self.fd = os.dup2(low.fileno(), free, inheritable=False)
        finally:
            low.close()
        self._pid, self._identity = os.getpid(), _identity(self.fd)
        self._socket = _Socket(fileno=self.fd)
        # A supervisor that does not read must not keep a process from dying.
        self._socket.setblocking(False)
        self.send(greeting)

    def is_ours(self) -> bool:
        return os.getpid() == self._pid and _identity(self.fd) == self._identity

    def send(self, message: dict[str, object], patience: float = _PATIENCE) -> bool:
        """Say whether the message was sent. If the socket is full, try for `patience` seconds."""
        with contained:
            text, serial = "".join(_encode(message, 0)).encode(), next(_serials)
            deadline = now() + patience
            for end in range(_PART, len(text) + _PART, _PART):
                sign = b"+" if end < len(text) else b" "
                line = b"%s%d%s%s\n" % (MARK, serial, sign, text[end - _PART : end])
                while line:
                    if not self.is_ours():
                        return False
                    try:
                        line = line[self._socket.send(line, _socket.MSG_NOSIGNAL) :]
                    except BlockingIOError:
                        if now() >= deadline:
                            return False
                        sleep(_RETRY)
            return True
        return False

    def receive(self, patience: float = 0.0) -> bytes:
        """Return the next command, or b"" if the time has run out or the link has ended."""
        with contained:
            if self.is_ours():
                try:
                    self._socket.settimeout(patience)
                    return self._socket.recv(1)
                finally:
                    self._socket.setblocking(False)
        return b""

    def close_in_child(self) -> None:
        """A forked child must not keep its parent's link open."""
        if _identity(self.fd) == self._identity:
            self._socket.close()


def _identity(fd: int) -> tuple[int, int] | None:
    with contained:
        status = os.fstat(fd)
        return status.st_dev, status.st_ino
    return None
