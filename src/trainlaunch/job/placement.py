"""Where a job's supervisors find each other. The defaults are for SageMaker."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from trainlaunch.serial import dump, load

VARIABLE = "_TRAINLAUNCH_PLACEMENT"


@dataclass(frozen=True)
class Placement:
    control_port: int = 27183
    # Set when all hosts are processes on this machine. It tells their sockets from another run's.
    local_run: str | None = None
    # The `run` process. Should it be killed, the job stops.
    parent: int | None = None
    # Set by `run --image`. Unlike the SDK's local mode, it lets each host end on its own.
    compose_run: bool = False
    # Which of 1 and 2 lead to the user's terminal, and its columns and rows at the start.
    terminals: tuple[int, ...] = ()
    window: tuple[int, ...] = (0, 0)
    # In place of `control_port`: the descriptor of a socket that is bound already.
    door: int | None = None

    @classmethod
    def from_environ(cls, environ: Mapping[str, str]) -> "Placement":
        return load(cls, json.loads(environ.get(VARIABLE, "{}")))

    def to_environ(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dump(self))}

    def address_of(self, host: str) -> str:
        return "127.0.0.1" if self.local_run else host
