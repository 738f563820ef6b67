"""Says how a job's supervisors find each other. The defaults are for SageMaker."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trainlaunch.serial import dump, load

VARIABLE = "_TRAINLAUNCH_PLACEMENT"


@dataclass(frozen=True)
class Placement:
    control_port: int = 27183
    # If all hosts are processes on this machine, this name tells their sockets from another run's.
    local_run: str | None = None
    # The pid of `trainlaunch run`. Should that be killed, the job stops.
    parent: int | None = None
    # `run --image` sets this. Unlike the SDK's local mode, it lets each host end by itself.
    compose_run: bool = False
    # These descriptors lead to the user's terminal, which has so many columns and rows at first.
    terminals: tuple[int, ...] = ()
    window: tuple[int, ...] = (0, 0)

    # The hosts may have met already. Then their addresses are known, the leader has a bound socket,
    # and a token admits a host.
    addresses: dict[str, str] | None = None
    bound_socket: int | None = None
    token: str = field(default="", repr=False)

    @classmethod
    def from_environ(cls, environ: Mapping[str, str]) -> "Placement":
        return load(cls, json.loads(environ.get(VARIABLE, "{}")))

    def to_environ(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dump(self))}

    def address_of(self, host: str) -> str:
        return "127.0.0.1" if self.local_run else (self.addresses or {}).get(host, host)


def with_terminal(placement: Placement, hosts: int) -> Placement:
    """Tell the only host of a run which of its output streams go to the user's terminal."""
    terminals = tuple(fd for fd in (1, 2) if os.isatty(fd))
    if hosts > 1 or not terminals:
        return placement
    return replace(placement, terminals=terminals, window=tuple(os.get_terminal_size(terminals[0])))
