"""Where ranks compare notes: the job's store, which does not depend on the collectives on test."""

import json
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from trainlaunch.stages.preflight import blame
from trainlaunch.stages.preflight.contract import Config, Fault

_LAST_LOOK = timedelta(seconds=3)
_PREFIX = "preflight"


def _number(name: str, mpi_name: str) -> int:
    return int(os.environ.get(name) or os.environ[f"OMPI_COMM_WORLD_{mpi_name}"])


class StoreExchange:
    """One rank's way to give values to all others."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.rank = _number("RANK", "RANK")
        self.world = _number("WORLD_SIZE", "SIZE")
        self.local_rank = _number("LOCAL_RANK", "LOCAL_RANK")
        self.host = config.host
        # Longer than ours, which can say who is behind.
        self.torch_timeout = timedelta(seconds=config.timeout + 60)
        # By rank, once all have told theirs.
        self.hosts: list[str] = []
        self.step = "the rendezvous"
        self._steps = 0
        self._gathers = 0

    def open(self) -> None:
        # The call that `init_process_group` makes.
        meeting = dist.rendezvous("env://", self.rank, self.world, timeout=self.torch_timeout)
        self.store = next(meeting)[0]
        self._notes = dist.PrefixStore(_PREFIX, self.store)
        self.hosts = self.gather(self.host)

    def begin(self, step: str) -> None:
        self.step = step
        self._steps += 1
        self._notes.set(f"step/{self.rank}", json.dumps([self.host, self._steps, step]))

    def gather(self, value: object = None) -> list[Any]:
        """Give every rank's value to all. A rank that waits here is ahead of one that does not."""
        self.begin(self.step)
        self._gathers += 1
        key = str(self._gathers)
        self._notes.set(f"{key}/{self.rank}", json.dumps(value))
        if self.rank == 0:
            values = b",".join(self._notes.get(f"{key}/{rank}") for rank in range(self.world))
            self._notes.set(key, b"[" + values + b"]")
        return list(json.loads(self._notes.get(key)))

    def overdue(self) -> Fault:
        """Ask on a new connection, as a waiting thread holds the first."""
        try:
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            notes = dist.PrefixStore(_PREFIX, dist.TCPStore(address, port, timeout=_LAST_LOOK))
            # Unlike `get`, this does not wait for a missing key.
            found = [notes.compare_set(f"step/{rank}", "", "[]") for rank in range(self.world)]
        except RuntimeError:
            what = f"preflight_timeout ({self.config.timeout:g} s) ran out. No store answers."
            return Fault(what, "Look in that host's log.", self.config.hosts[0])
        # A rank that has said nothing is on the host that an even share would give it.
        hosts = self.config.hosts
        places = [
            json.loads(note) or (hosts[rank * len(hosts) // self.world], 0, "start-up")
            for rank, note in enumerate(found)
        ]
        steps = [(number, name) for _, number, name in places]
        return blame.laggards(self.config.timeout, [host for host, *_ in places], steps)
