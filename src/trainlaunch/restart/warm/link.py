"""The child's side of a standby's connection, which carries lines of JSON in both directions.

The supervisor's side is `standby.Standby`.
"""

import json
import os
import select
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

ADDRESS_VARIABLE = "_TRAINLAUNCH_STANDBY"
# A launcher gets the attempt's number in this variable when it is told to go.
ATTEMPT_VARIABLE = "_TRAINLAUNCH_ATTEMPT"
_OOM_SCORE = Path("/proc/self/oom_score_adj")
# After each slice of work, a spare standby rests `_REST` times as long as it waited for a core.
_SLICE, _REST, _LONGEST_REST = 0.01, 10, 1.0
_HEARTBEAT = 1.0


def is_ours(variable: str) -> bool:
    """Say whether a standby gets this variable only when it is told to go.

    torchrun's error file is among them, as torchrun names a new one for each attempt.
    """
    ours = ("_TRAINLAUNCH_", "_trainlaunch_", "TORCHELASTIC_ERROR_FILE")
    return variable.startswith(ours)


class StandbyLink:
    """Receives three messages: the `order`, a claim that it confirms, and the word to go.

    A spare standby is one that starts while the job trains. It yields the cores to the job, and is
    the first that the kernel kills for memory.
    """

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(f"\0{os.environ.pop(ADDRESS_VARIABLE)}")
        self._unread = b""
        self.order = self._receive()
        self._score = ""
        self._since, self._worked = time.monotonic(), time.thread_time()
        self._told = self._since
        if self.order["is_spare"]:
            with suppress(OSError):
                self._score = _OOM_SCORE.read_text()
                _OOM_SCORE.write_text("1000")

    def tell(self, **news: object) -> None:
        self._told = time.monotonic()
        self._socket.sendall(json.dumps(news).encode() + b"\n")

    def quit(self, **news: object) -> NoReturn:
        """Send a last message and exit. This raises nothing, as a library might catch it."""
        with suppress(OSError):
            self.tell(**news)
        os._exit(0)

    def is_claimed(self, within: float | None = 0) -> bool:
        return bool(self._unread or select.select([self._socket], [], [], within)[0])

    def find_spec(self, *_: object) -> None:
        """Rest between imports if others want this core. On `sys.meta_path`, this finds nothing.

        A lower priority would work better, but only root could raise it again.
        """
        now, worked = time.monotonic(), time.thread_time()
        if self.order["is_spare"] and now - self._since > _SLICE:
            if now - self._told > _HEARTBEAT:
                self.tell()
            waited = now - self._since - (worked - self._worked)
            self.is_claimed(within=max(0, min(_REST * waited, _LONGEST_REST)))
            self._since, self._worked = time.monotonic(), time.thread_time()

    def wait_for_go(self) -> None:
        self._receive()
        if self._score:
            with suppress(OSError):
                _OOM_SCORE.write_text(self._score)
        self.tell(claimed=True)
        env = self._receive()["env"]
        os.environ.update({name: value for name, value in env.items() if is_ours(name)})
        self._socket.close()

    def _receive(self) -> dict[str, Any]:
        while b"\n" not in self._unread:
            if not (data := self._socket.recv(2**16)):
                sys.exit()
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return dict(json.loads(line))
