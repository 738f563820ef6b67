"""Times hosts in changing pairs, to single out a slow host or link."""

import math
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from trainlaunch.stages.preflight import blame
from trainlaunch.stages.preflight.blame import Pair
from trainlaunch.stages.preflight.collectives import message_size
from trainlaunch.stages.preflight.devices import DeviceGroup
from trainlaunch.stages.preflight.store_exchange import StoreExchange

# Enough for all pairs of 16 hosts. Among more, every host is tested but not every link.
_MOST_ROUNDS = 15
_FIRST_TRIES = 3
# A busy CPU makes some tries slow; a slow link makes all of them slow. So a pair's best try
# counts, and a suspect gets this many more, for at least this long, to clear itself.
_SECOND_TRIES = 3
_SECOND_CHANCE = 3.0
# A wait for a CPU is not the link's fault. But on a busy host, a rank to which data trickles is
# waiting for one most of the time, so only this much counts.
_LONGEST_EXCUSE = 0.2


def find_slow(exchange: StoreExchange, device_group: DeviceGroup) -> list[str]:
    pairs = _Pairs(exchange, device_group)
    # Less than this is the scheduler's noise.
    margin = 0.02 if device_group.on_cpu else 0.002
    rounds = blame.rounds(pairs.hosts, _MOST_ROUNDS)
    for matches in rounds:
        for _ in range(_FIRST_TRIES):
            pairs.play(matches)
    tries, start = 0, pairs.clock
    while suspects := blame.slow_links(pairs.best, pairs.unhindered, margin):
        if tries >= _SECOND_TRIES and pairs.clock - start > _SECOND_CHANCE:
            break
        tries += 1
        for matches in rounds:
            if again := [pair for pair in matches if pair in suspects]:
                pairs.play(again)
    return blame.slow_warnings(pairs.best, suspects, pairs.size)


def _wait_for_cpu() -> float:
    """Seconds that this process's threads have been ready to run, and not running."""
    nanoseconds = 0
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            nanoseconds += int((thread / "schedstat").read_text().split()[1])
    return nanoseconds / 1e9


class _Pairs:
    def __init__(self, exchange: StoreExchange, device_group: DeviceGroup) -> None:
        self._exchange, self._device_group = exchange, device_group
        self._ranks: dict[str, list[int]] = {}
        for rank, host in enumerate(exchange.hosts):
            self._ranks.setdefault(host, []).append(rank)
        self.hosts = list(self._ranks)
        # Each GPU has its own way to the network. CPU ranks share one.
        self._width = 1 if device_group.on_cpu else min(map(len, self._ranks.values()))
        self._out = torch.zeros(message_size(device_group) // 4, device=device_group.device)
        self._in = torch.zeros_like(self._out)
        # Bytes in each direction of one try.
        self.size = message_size(device_group) * self._width
        self.best: dict[Pair, float] = {}
        self.unhindered: dict[Pair, float] = {}
        # Rank 0's, so that all ranks decide alike.
        self.clock = 0.0
        self._wait = _wait_for_cpu()

    def play(self, matches: list[Pair]) -> None:
        exchange = self._exchange
        opponent = {a: b for pair in matches for a, b in (pair, pair[::-1])}.get(exchange.host)
        place = self._ranks[exchange.host].index(exchange.rank)
        exchange.begin(f"the test of pairs on {self._device_group.backend}")
        start = time.perf_counter()
        if opponent and place < self._width:
            self._swap(self._ranks[opponent][place])
        now = time.perf_counter()
        reports = exchange.gather((now - start, now, self._waited()))
        self.clock = reports[0][1]
        for pair in matches:
            ranks = [rank for host in pair for rank in self._ranks[host][: self._width]]
            seconds = max(reports[rank][0] for rank in ranks)
            self.best[pair] = min(seconds, self.best.get(pair, math.inf))
            seconds -= min(_LONGEST_EXCUSE, max(reports[rank][2] for rank in ranks))
            self.unhindered[pair] = min(seconds, self.unhindered.get(pair, math.inf))

    def _waited(self) -> float:
        """Since the last try, as a rank that starts this one late holds up its opponent."""
        before, self._wait = self._wait, _wait_for_cpu()
        return self._wait - before

    def _swap(self, peer: int) -> None:
        group = self._device_group.group
        both = [
            dist.P2POp(dist.irecv, self._in, peer, group),
            dist.P2POp(dist.isend, self._out, peer, group),
        ]
        for work in dist.batch_isend_irecv(both):
            work.wait()
        self._device_group.finish()
