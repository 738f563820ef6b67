"""The supervisor's console: its own log, and the pipes or terminals that its children write to.

`relay.py` does the copying. This file sets it up for each child, and at the end of the job waits
until all output has been delivered.
"""

import asyncio
import fcntl
import logging
import os
import queue
import struct
import termios
import threading
import time
from collections.abc import Callable, Sequence

from trainlaunch.process.relay import Relay, Sink, copy_size

# If the log's reader takes nothing for this long, a restart or the verdict no longer waits for it.
_STALLED = 10.0
_MOMENT = 1.0
_INTERVAL = 0.002


class Console(logging.Handler):
    """Our stdout and stderr. It also handles our log, which goes to stderr and never blocks."""

    def __init__(self, redact: Callable[[str], str] = str) -> None:
        super().__init__()
        _fill_closed_streams()
        self.stdout = Sink(1)
        self.stderr = self.stdout if os.path.sameopenfile(1, 2) else Sink(2)
        self.redact = redact
        # These apply to the ranks' output: the `log_bars` setting, the descriptors that the ranks
        # get as terminals, and those terminals' default size as (columns, rows).
        self.log_bars: float | None = None
        self.terminals: tuple[int, ...] = ()
        self.window: tuple[int, ...] = (0, 0)
        # SageMaker puts a time before each line, and most other platforms do not.
        self.shows_times = False
        self._lines: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=self._write_lines, daemon=True).start()
        log = logging.getLogger("trainlaunch")
        log.addHandler(self)
        log.setLevel(logging.INFO)
        log.propagate = False

    def connect(self, prefix: str, *, ours: bool) -> tuple[list[int], list[Relay]]:
        """Make a child's stdout and stderr. Return the descriptors to give it, and their relays.

        `ours` marks one of our own tools, whose output all goes to stderr and is redacted like our
        log.
        """
        terminals = () if ours else self.terminals
        redact, log_bars = (self.redact, None) if ours else (None, self.log_bars)
        # If both streams are terminals they share one, because two relays could reorder the writes
        # to one screen and garble its progress bars.
        merged = terminals == (1, 2)
        streams, relays = [], []
        for fd, sink in ((1, self.stderr if ours else self.stdout), (2, self.stderr)):
            is_terminal = fd in terminals and not (merged and fd == 1)
            readable, writable = _open_terminal(fd, self.window) if is_terminal else os.pipe()
            relays.append(Relay(readable, sink, prefix, redact, log_bars))
            streams.append(writable)
            # A terminal's two ends have different inodes, and the child holds this end.
            if is_terminal:
                relays[-1].inode = os.fstat(writable).st_ino
        if merged:
            os.dup2(streams[1], streams[0], inheritable=False)
        return streams, relays

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        redact = str if getattr(record, "masked", False) else self.redact
        when = time.strftime("%Y-%m-%d %H:%M:%S ") if self.shows_times else ""
        line = f"{when}trainlaunch: {level}{redact(record.getMessage().rstrip())}\n"
        self._lines.put(line.encode(errors="backslashreplace"))

    def deliver(self, patience: float, out_of_time: Callable[[], bool] = bool) -> str:
        """Wait until all output is written, or until the log has taken none for `patience` seconds.

        Return a message if output was lost, and otherwise "".
        """
        self._await_delivery(max(patience, _STALLED), out_of_time)
        dropped = sum(sink.dropped for sink in {self.stdout, self.stderr})
        if not (lost := dropped + self._undelivered()):
            return ""
        why = "the log is closed or full" if dropped else "the log's reader did not take them"
        loss = f"{lost:,} bytes of output were lost: {why}."
        logging.getLogger("trainlaunch").error("%s", loss)
        self._await_delivery(_MOMENT, bool)
        return loss

    def _await_delivery(self, patience: float, out_of_time: Callable[[], bool]) -> None:
        start = since = time.monotonic()
        written = 0
        while self.stdout.relays or self.stderr.relays or self._lines.unfinished_tasks:
            now = time.monotonic()
            if written < (written := self.stdout.written + self.stderr.written):
                since = now
            # If nothing is left to deliver, the pipe is held by a process that even SIGKILL could
            # not end, so we wait only a moment.
            stalled = now - since > (patience if self._undelivered() else _MOMENT)
            if stalled or (now - start > _MOMENT and out_of_time()):
                return
            time.sleep(_INTERVAL if now - start < _MOMENT else 50 * _INTERVAL)

    def _undelivered(self) -> int:
        count = sum(map(len, self._lines.queue.copy()))
        for sink in {self.stdout, self.stderr}:
            count += sum(sink.waiting.copy().values()) + sum(r.unread() for r in sink.relays.copy())
        return count

    async def drain(self, relays: list[Relay]) -> None:
        """Wait for relays whose writers are gone, for as long as the log keeps taking output."""
        pending = {asyncio.ensure_future(relay.drained.wait()) for relay in relays}
        written = -1
        while pending and written < self.stdout.written + self.stderr.written:
            written = self.stdout.written + self.stderr.written
            _, pending = await asyncio.wait(pending, timeout=_STALLED)

    def _write_lines(self) -> None:
        while True:
            self.stderr.write(self, self._lines.get())
            self._lines.task_done()


def _fill_closed_streams() -> None:
    """Open /dev/null on any closed standard stream, or our next file would take its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _open_terminal(like: int, window: Sequence[int]) -> tuple[int, int]:
    """Like `os.pipe`, but a pseudo-terminal, so that a rank draws its bars and we still see them.

    It gets the size of the terminal `like`, or else `window` (columns, rows).
    """
    readable, writable = os.openpty()
    modes = termios.tcgetattr(writable)
    modes[1] &= ~termios.OPOST  # The real terminal turns LF into CRLF.
    termios.tcsetattr(writable, termios.TCSANOW, modes)
    columns, rows = window
    fcntl.ioctl(readable, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    copy_size(like, readable)
    return readable, writable
