"""Carries output to our stdout and stderr, byte for byte, without tearing lines.

Each pipe has a thread that blocks on a slow log. That slows the writer down, keeps our memory
flat, and leaves the event loop free for heartbeats and signals.
"""

import asyncio
import logging
import os
import queue
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

_CHUNK = 2**16
_TAIL = 2**16
# How long a writer may keep others waiting with half a line, unless it writes in bulk.
_PATIENCE = 1.0
_BULK = 4096
# When the job ends, a log that takes nothing for this long is given up.
_STALLED = 10.0


class Sink:
    """A stream that several sources share. Whoever has begun a line may finish it."""

    def __init__(self, fd: int) -> None:
        self.written = 0
        self._fd = fd
        self._turn = threading.Condition()
        self._queue: deque[object] = deque()
        self._open_line: object | None = None
        self._protected_until = 0.0

    def write(self, source: object, data: bytes, prefix: bytes = b"") -> None:
        with self._turn:
            if self._open_line is source and self._queue and (end := data.rfind(b"\n") + 1):
                self._emit(source, data[:end], prefix)
                data = data[end:]
            if data:
                if self._open_line is not source:
                    self._await_turn(source)
                self._emit(source, data, prefix)
            if self._queue:
                self._turn.notify_all()

    def retire(self, source: object) -> None:
        with self._turn:
            if self._open_line is source:
                self._protected_until = 0
                self._turn.notify_all()

    def _await_turn(self, source: object) -> None:
        self._queue.append(source)
        while True:
            if self._queue[0] is not source:
                self._turn.wait()
            elif self._open_line and (wait := self._protected_until - time.monotonic()) > 0:
                self._turn.wait(wait)
            else:
                break
        self._queue.popleft()
        if self._open_line:
            self._put(b"\n")
            self._open_line = None

    def _emit(self, source: object, data: bytes, prefix: bytes) -> None:
        continues = self._open_line is source
        if prefix:
            head = b"" if continues else prefix
            self._put(head + data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:])
        else:
            self._put(data)
        last_line = data[data.rfind(b"\n") + 1 :]
        self._open_line = source if last_line else None
        if last_line.startswith(b"\r"):  # A progress bar redraws itself anyway.
            self._protected_until = 0
        elif not continues or len(last_line) < len(data) or len(data) >= _BULK:
            self._protected_until = time.monotonic() + _PATIENCE

    def _put(self, data: bytes) -> None:
        rest = memoryview(data)
        # A closed or full log must not fail the job, so then the output is dropped.
        with suppress(OSError):
            while rest:
                try:
                    count = os.write(self._fd, rest[:_CHUNK])
                except BlockingIOError:
                    select.select([], [self._fd], [])
                else:
                    rest = rest[count:]
                    self.written += count


class Relay:
    """Copies a pipe to a sink, and remembers the end of it."""

    def __init__(
        self, pipe: int, sink: Sink, prefix: str = "", redact: Callable[[str], str] | None = None
    ) -> None:
        self.inode = os.fstat(pipe).st_ino
        self.drained = asyncio.Event()
        self._tail = bytearray()
        self._loop = asyncio.get_running_loop()
        chunks = _redacted_lines(pipe, redact) if redact else _chunks(pipe)
        threading.Thread(
            target=self._copy, args=(chunks, sink, prefix.encode()), daemon=True
        ).start()

    def tail(self) -> str:
        text = self._tail[-_TAIL:].decode(errors="replace")
        # Where the start was cut off, it might be the end of a secret.
        return (text.partition("\n")[2] or text[1024:]) if len(self._tail) > _TAIL else text

    def _copy(self, chunks: Iterator[bytes], sink: Sink, prefix: bytes) -> None:
        for data in chunks:
            self._tail += data
            if len(self._tail) > 4 * _TAIL:
                del self._tail[: -2 * _TAIL]
            sink.write(self, data, prefix)
        sink.retire(self)
        with suppress(RuntimeError):  # The loop may have closed.
            self._loop.call_soon_threadsafe(self.drained.set)


def _chunks(pipe: int) -> Iterator[bytes]:
    while data := os.read(pipe, _CHUNK):
        yield data
    os.close(pipe)


def _redacted_lines(pipe: int, redact: Callable[[str], str]) -> Iterator[bytes]:
    with open(pipe, "rb") as lines:
        while line := lines.readline(16 * _CHUNK):
            yield os.fsencode(redact(os.fsdecode(line)))


class Console(logging.Handler):
    """Our two streams, and our own log, which goes to stderr and never blocks its caller."""

    def __init__(self, redact: Callable[[str], str] = str) -> None:
        super().__init__()
        _fill_closed_streams()
        self.stdout = Sink(1)
        self.stderr = self.stdout if os.path.sameopenfile(1, 2) else Sink(2)
        self.redact = redact
        self._lines: queue.SimpleQueue[bytes | threading.Event] = queue.SimpleQueue()
        threading.Thread(target=self._write_lines, daemon=True).start()
        log = logging.getLogger("trainlaunch")
        log.addHandler(self)
        log.setLevel(logging.INFO)
        log.propagate = False

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        line = f"trainlaunch: {level}{self.redact(record.getMessage().rstrip())}\n"
        self._lines.put(line.encode(errors="backslashreplace"))

    def flush(self) -> None:
        flushed = threading.Event()
        self._lines.put(flushed)
        written = -1
        while written < self.stderr.written and not flushed.is_set():
            written = self.stderr.written
            flushed.wait(_STALLED)

    async def drain(self, relays: list[Relay]) -> None:
        """Wait for relays whose writers are gone, for as long as the log keeps taking output."""
        pending = {asyncio.ensure_future(relay.drained.wait()) for relay in relays}
        written = -1
        while pending and written < self.stdout.written + self.stderr.written:
            written = self.stdout.written + self.stderr.written
            _, pending = await asyncio.wait(pending, timeout=_STALLED)

    def _write_lines(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, bytes):
                self.stderr.write(self, line)
            else:
                line.set()


def _fill_closed_streams() -> None:
    """Else the next file that we open would become stdout."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
