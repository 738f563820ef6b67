"""In torchrun's store, the hosts learn of each other, and agree whether they have a channel."""

import json
import os
import socket
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from trainlaunch import __version__
from trainlaunch.diagnose.wording import name_hosts
from trainlaunch.job.gathering import Invitation
from trainlaunch.serial import dump, load

# Two releases may not understand each other's messages, so they do not find each other's keys.
_PREFIX = f"trainlaunch/{__version__}"
# TCP sends a lost SYN again after 1, 3 and 7 s.
_PATIENCE = 10.0
_INTERVAL = 0.05


class Greetings:
    def __init__(self, store: Any, node_rank: int, nodes: int, own: Invitation) -> None:
        """Greet before torchrun assigns the ranks. That waits for all hosts, greeting or not."""
        self.invitation = own
        self.hosts: tuple[str, ...] = ()
        self.addresses: tuple[str, ...] = ()
        self.apart = ""
        self._store, self._node_rank, self._nodes = store, node_rank, nodes
        if node_rank == 0:
            store.set(f"{_PREFIX}/invitation", json.dumps(dump(own)))
        store.set(self._keys("host")[node_rank], socket.gethostname())

    def complete(self, master_addr: str) -> None:
        store, keys = self._store, self._keys("host")
        if os.environ.get("TORCH_ELASTIC_WORKER_IDENTICAL") == "1":  # Then torchrun has not waited.
            with suppress(RuntimeError):
                store.wait(keys)
        absent = [] if store.check(keys) else [key for key in keys if not store.check([key])]
        present = [key for key in keys if key not in absent]
        names = dict(zip(present, self._read(present), strict=True))
        self.hosts = distinct([names.get(key, f"node-{n}") for n, key in enumerate(keys)])
        if keys[0] in names:
            self.invitation = load(Invitation, json.loads(store.get(f"{_PREFIX}/invitation")))
        if absent:
            others = name_hosts([self.hosts[keys.index(key)] for key in absent])
            self.apart = f"trainlaunch {__version__} does not run on {others}"
        else:
            self._try_channel(master_addr)

    def _try_channel(self, master_addr: str) -> None:
        keys = self._keys("address")
        own = _knock(master_addr, self.invitation) if self._node_rank else master_addr
        self._store.set(keys[self._node_rank], own)
        addresses = self._read(keys)
        if cut_off := [host for host, at in zip(self.hosts, addresses, strict=True) if not at]:
            port = self.invitation.port
            self.apart = f"{name_hosts(cut_off)} cannot reach TCP port {port} of {master_addr}"
        else:
            self.addresses = tuple(addresses)

    def _keys(self, kind: str) -> list[str]:
        return [f"{_PREFIX}/{kind}/{n}" for n in range(self._nodes)]

    def _read(self, keys: list[str]) -> list[str]:
        return [value.decode(errors="replace") for value in self._store.multi_get(keys)]


def distinct(names: Sequence[str]) -> tuple[str, ...]:
    """Hosts that share a machine are told apart by their node ranks. A record is named for each."""
    names = [name.replace("/", "_") or "node" for name in names]
    counts = Counter(names)
    return tuple(f"{name}#{n}" if counts[name] > 1 else name for n, name in enumerate(names))


def _knock(address: str, invitation: Invitation) -> str:
    """Return this host's own address, or nothing. A proxy may accept a call that leads nowhere."""
    deadline = time.monotonic() + _PATIENCE
    expected = invitation.job.encode()
    while (left := deadline - time.monotonic()) > 0:
        with suppress(OSError), socket.create_connection((address, invitation.port), left) as link:
            if link.makefile("rb").read(len(expected)) == expected:
                return str(link.getsockname()[0])
        time.sleep(_INTERVAL)
    return ""
