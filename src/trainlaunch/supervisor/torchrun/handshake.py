"""Through torchrun's store, the hosts learn each other's names and test the control channel."""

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
from trainlaunch.serial import dump, load
from trainlaunch.supervisor.torchrun.result import ChannelInfo

# Two releases may not understand each other's messages, so they do not find each other's keys.
_PREFIX = f"trainlaunch/{__version__}"
# TCP sends a lost SYN again after 1, 3 and 7 s.
_PATIENCE = 10.0
_INTERVAL = 0.05


class Handshake:
    def __init__(self, store: Any, node_rank: int, nodes: int, own: ChannelInfo) -> None:
        """Create this before torchrun assigns the ranks, which waits for all hosts for us."""
        self.channel = own
        self.hosts: tuple[str, ...] = ()
        self.addresses: tuple[str, ...] = ()
        self.no_channel = ""
        self._store, self._node_rank, self._nodes = store, node_rank, nodes
        if store.check([self._keys("address")[node_rank]]):
            raise RuntimeError(
                f"The hosts of this store have met already, with another node of rank {node_rank}. "
                "If they are another job, give all hosts of this one another --master-port."
            )
        if node_rank == 0:
            store.set(f"{_PREFIX}/channel", json.dumps(dump(own)))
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
            self.channel = load(ChannelInfo, json.loads(store.get(f"{_PREFIX}/channel")))
        if absent:
            others = name_hosts([self.hosts[keys.index(key)] for key in absent])
            self.no_channel = f"trainlaunch {__version__} does not run on {others}"
        else:
            self._try_channel(master_addr)

    def _try_channel(self, master_addr: str) -> None:
        keys = self._keys("address")
        own = _check_connection(master_addr, self.channel) if self._node_rank else master_addr
        self._store.set(keys[self._node_rank], own)
        addresses = self._read(keys)
        if not (own or _resolves(master_addr)):
            self.no_channel = (
                f"the name {master_addr} does not resolve here. The ranks need it too, so give its "
                "host --local-addr with its IP address"
            )
        elif cut_off := [host for host, at in zip(self.hosts, addresses, strict=True) if not at]:
            port = self.channel.port
            self.no_channel = f"{name_hosts(cut_off)} cannot reach TCP port {port} of {master_addr}"
        else:
            self.addresses = tuple(addresses)

    def _keys(self, kind: str) -> list[str]:
        return [f"{_PREFIX}/{kind}/{n}" for n in range(self._nodes)]

    def _read(self, keys: list[str]) -> list[str]:
        return [value.decode(errors="replace") for value in self._store.multi_get(keys)]


def distinct(names: Sequence[str]) -> tuple[str, ...]:
    """Each host's record needs a name of its own, so hosts on one machine get their node ranks."""
    names = [name.replace("/", "_") or "node" for name in names]
    counts = Counter(names)
    return tuple(f"{name}#{n}" if counts[name] > 1 else name for n, name in enumerate(names))


def _resolves(name: str) -> bool:
    with suppress(OSError, UnicodeError):
        return bool(socket.getaddrinfo(name, None))
    return False


def _check_connection(address: str, channel: ChannelInfo) -> str:
    """Return this host's own address if the leader answers. A proxy may accept any call."""
    deadline = time.monotonic() + _PATIENCE
    expected = channel.job.encode()
    while (left := deadline - time.monotonic()) > 0:
        with suppress(OSError), socket.create_connection((address, channel.port), left) as link:
            if link.makefile("rb").read(len(expected)) == expected:
                return str(link.getsockname()[0])
        time.sleep(_INTERVAL)
    return ""
