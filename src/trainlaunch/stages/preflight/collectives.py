"""The tests that each rank of the preflight runs.

Each collective runs on known values, every element of its result is checked, and it is timed. With
three hosts or more, the hosts are also timed in pairs, to single out a slow host or link.
"""

import math
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainlaunch.stages.preflight import groups, results
from trainlaunch.stages.preflight.contract import Remark, say
from trainlaunch.stages.preflight.groups import DeviceGroup, StoreExchange
from trainlaunch.stages.preflight.results import Pair, Timing

# The operations that show which rank sent a wrong value come before those that sum values.
OPERATIONS = ("all_to_all", "all_gather", "broadcast", "reduce_scatter", "all_reduce")
# The test values repeat with this period. It is a prime, so that the ranks' chunks differ. Sums of
# such values over 65,536 ranks are exact in float32.
_PERIOD = 251
_TIME_TO_REPEAT = 0.05
_MOST_REPEATS = 10
# Gloo refuses an operation with these words, in the releases of torch that lack it.
_UNSUPPORTED = re.compile(r"no support for|does not support")

# This many rounds cover all pairs of 16 hosts. Among more, every host is tested, but not every
# link.
_MOST_ROUNDS = 15
_FIRST_TRIES = 3
# A busy CPU makes some tries slow, but a slow link makes all of them slow. So a pair's best try
# counts, and a pair that seems slow gets at least this many more tries, over this many seconds.
_EXTRA_TRIES = 3
_EXTRA_SECONDS = 3.0
# Time spent waiting for a CPU is taken off a try, up to this many seconds. The cap is needed
# because on a busy host, a rank behind a slow link also waits for a CPU most of the time.
_MOST_CPU_WAIT = 0.2


@dataclass(frozen=True)
class Case:
    """One call of a collective, with the tensor that it fills and the values that belong there."""

    run: Callable[[], object]
    result: Any
    expected: Any
    # These ranks each sent an equal part of the result. A sum has no such parts.
    senders: range = range(0)


def run_tests(exchange: StoreExchange, backend: str) -> None:
    exchange.open()
    device_groups = groups.join(exchange, backend)
    hosts = exchange.hosts
    before = _efa_bytes()
    rows = [
        measure(exchange, device_group, operation)
        for device_group in device_groups
        for operation in OPERATIONS
    ]
    warnings = []
    if len(set(hosts)) > 1:
        idle = exchange.gather(before is not None and _efa_bytes() == before)
        warnings += results.unused_efa_warnings(
            dict(zip(hosts, idle, strict=True)), device_groups[-1].backend
        )
    if len(set(hosts)) > 2:
        # Only NCCL or Gloo times the pairs, since XLA and Neuron would compile a program for each.
        warnings += find_slow(
            exchange, device_groups[-1] if backend == "nccl" else device_groups[0]
        )
    if exchange.config.compile:
        rows.append(check_compiled(exchange, device_groups[-1]))
    if exchange.rank == 0:
        shape = f"{exchange.world} rank(s) on {len(set(hosts))} host(s)"
        say(Remark(f"The preflight passed: {shape}.\n{results.timing_table(rows, exchange.world)}"))
        for warning in warnings:
            say(Remark(warning, is_warning=True))
    exchange.begin("the last barrier")
    # This barrier does not use the store, which may end with rank 0 while other ranks still read
    # it.
    dist.all_reduce(torch.zeros(1), group=device_groups[0].group)
    dist.destroy_process_group()


def measure(exchange: StoreExchange, device_group: DeviceGroup, operation: str) -> Timing:
    step = f"{operation} on {device_group.backend}"
    chunk = max(1, message_size(device_group) // 4 // exchange.world)
    size = chunk * exchange.world * 4
    if not _can_run(operation, device_group.backend, exchange.world):
        return Timing(operation, device_group.backend, size)
    try:
        latency, seconds = (
            _check_and_time(
                exchange, device_group, step, _case(operation, exchange, device_group, elements)
            )
            for elements in (1, chunk)
        )
    except RuntimeError as error:
        refused = device_group.on_cpu and _UNSUPPORTED.search(str(error))
        if not (refused or isinstance(error, NotImplementedError)):
            raise
        return Timing(operation, device_group.backend, size)
    return Timing(operation, device_group.backend, size, latency, seconds)


def check_compiled(exchange: StoreExchange, device_group: DeviceGroup) -> Timing:
    from torch.distributed import _functional_collectives as functional

    group = device_group.group or dist.group.WORLD

    def step(values: Any) -> Any:
        return functional.all_reduce(values * 2, "sum", group) + 1

    backend = {"xla": "openxla", "neuron": "neuron"}.get(device_group.backend, "inductor")
    compiled = torch.compile(step, backend=backend, fullgraph=True, dynamic=False)
    table = _values(exchange.world)
    values = table[exchange.rank].to(device_group.device)
    result = torch.empty_like(values)
    case = Case(lambda: result.copy_(compiled(values)), result, table.sum(0) * 2 + 1)
    name = f"torch.compile of an all_reduce with {backend}"
    latency = _check_and_time(exchange, device_group, name, case, least_repeats=1)
    return Timing("all_reduce, compiled", device_group.backend, _PERIOD * 4, latency)


def _can_run(operation: str, backend: str, world: int) -> bool:
    """TorchNeuron's all-to-all needs a mesh of cores, which only some numbers of them form."""
    has_mesh = world in (4, 8, 16) or world % 32 == 0
    return has_mesh or (operation, backend) != ("all_to_all", "neuron")


def _values(world: int) -> Any:
    """Return one period of each rank's test values, as one row for each rank."""
    ranks = torch.arange(world)[:, None]
    return ((torch.arange(_PERIOD) * (ranks % (_PERIOD - 1) + 1) + ranks + 1) % _PERIOD).float()


def _repeated(periods: Any, start: int, length: int) -> Any:
    """Repeat each row without end, take `length` elements from `start`, and join the rows."""
    rows = periods.reshape(-1, _PERIOD).roll(-start % _PERIOD, 1)
    return rows.repeat(1, length // _PERIOD + 1)[:, :length].flatten()


def _case(operation: str, exchange: StoreExchange, device_group: DeviceGroup, chunk: int) -> Case:
    rank, world, group = exchange.rank, exchange.world, device_group.group
    table, whole = _values(world), chunk * world
    own = _repeated(table[rank], 0, chunk if operation == "all_gather" else whole).to(
        device_group.device
    )
    if operation == "all_reduce":
        total = _repeated(table.sum(0), 0, whole)
        return Case(lambda: dist.all_reduce(own, group=group), own, total)
    if operation == "broadcast":
        sent = _repeated(table[0], 0, whole)
        return Case(lambda: dist.broadcast(own, 0, group=group), own, sent, range(1))
    if operation == "reduce_scatter":
        call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        expected, senders = _repeated(table.sum(0), rank * chunk, chunk), range(0)
    elif operation == "all_gather":
        call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        expected, senders = _repeated(table, 0, chunk), range(world)
    else:
        call = dist.all_to_all_single
        expected, senders = _repeated(table, rank * chunk, chunk), range(world)
    result = torch.full_like(expected, -1).to(device_group.device)
    return Case(lambda: call(result, own, group=group), result, expected, senders)


def _check_and_time(
    exchange: StoreExchange,
    device_group: DeviceGroup,
    step: str,
    case: Case,
    least_repeats: int = 0,
) -> float:
    """Raise if any rank gets a wrong value. Return the slowest rank's mean time for one call."""

    def timed(repeats: int) -> float:
        exchange.begin(step)
        start = time.perf_counter()
        for _ in range(repeats):
            case.run()
            device_group.finish()
        return (time.perf_counter() - start) / repeats

    device_group.finish()
    exchange.gather()
    reports = exchange.gather((timed(1), _mistakes(case)))
    if wrong := {rank: found for rank, (_, found) in enumerate(reports) if found}:
        raise results.wrong_values(step, exchange.hosts, wrong)
    first: float = max(seconds for seconds, _ in reports)
    # An accelerator's first call connects or compiles, so it is always repeated. Gloo's first call
    # is slow only if a link is, and then repeating it would take too long.
    repeats = (
        min(_MOST_REPEATS, int(_TIME_TO_REPEAT / first)) if device_group.on_cpu else _MOST_REPEATS
    )
    repeats = max(repeats, least_repeats)
    return float(max(exchange.gather(timed(repeats)))) if repeats else first


def _mistakes(case: Case) -> tuple[list[int], str] | None:
    """Return the ranks that sent wrong values and an example, or None if all values are right."""
    result = case.result.cpu()
    if torch.equal(result, case.expected):
        return None
    wrong = result != case.expected
    parts = wrong.view(len(case.senders), -1).any(1).tolist() if case.senders else []
    index = int(wrong.byte().argmax())
    example = f"got {result[index]:g} for {case.expected[index]:g} at element {index}"
    return [sender for sender, bad in zip(case.senders, parts, strict=True) if bad], example


def find_slow(exchange: StoreExchange, device_group: DeviceGroup) -> list[str]:
    """Time the hosts in changing pairs, and return a warning for each slow host or link."""
    pairs = _PairTimer(exchange, device_group)
    # A difference of fewer seconds than this is the scheduler's noise.
    margin = 0.02 if device_group.on_cpu else 0.002
    rounds = results.rounds(pairs.hosts, _MOST_ROUNDS)
    for matches in rounds:
        for _ in range(_FIRST_TRIES):
            pairs.time_round(matches)
    tries, start = 0, pairs.clock
    while suspects := results.slow_links(pairs.best, pairs.unhindered, margin):
        if tries >= _EXTRA_TRIES and pairs.clock - start > _EXTRA_SECONDS:
            break
        tries += 1
        for matches in rounds:
            if again := [pair for pair in matches if pair in suspects]:
                pairs.time_round(again)
    return results.slow_warnings(pairs.best, suspects, pairs.size)


class _PairTimer:
    def __init__(self, exchange: StoreExchange, device_group: DeviceGroup) -> None:
        self._exchange, self._device_group = exchange, device_group
        self._ranks: dict[str, list[int]] = {}
        for rank, host in enumerate(exchange.hosts):
            self._ranks.setdefault(host, []).append(rank)
        self.hosts = list(self._ranks)
        # This many ranks of a host send at once. Each GPU has its own path to the network, but CPU
        # ranks share one.
        self._width = 1 if device_group.on_cpu else min(map(len, self._ranks.values()))
        self._out = torch.zeros(message_size(device_group) // 4, device=device_group.device)
        self._in = torch.zeros_like(self._out)
        # One try sends this many bytes in each direction.
        self.size = message_size(device_group) * self._width
        # Each pair's best time, with and without its wait for a CPU.
        self.best: dict[Pair, float] = {}
        self.unhindered: dict[Pair, float] = {}
        # This is rank 0's clock, so that all ranks make the same decisions.
        self.clock = 0.0
        self._wait = _cpu_wait()

    def time_round(self, matches: list[Pair]) -> None:
        exchange = self._exchange
        partner = {a: b for pair in matches for a, b in (pair, pair[::-1])}.get(exchange.host)
        place = self._ranks[exchange.host].index(exchange.rank)
        exchange.begin(f"the test of pairs on {self._device_group.backend}")
        start = time.perf_counter()
        if partner and place < self._width:
            self._swap(self._ranks[partner][place])
        now = time.perf_counter()
        reports = exchange.gather((now - start, now, self._waited()))
        self.clock = reports[0][1]
        for pair in matches:
            ranks = [rank for host in pair for rank in self._ranks[host][: self._width]]
            seconds = max(reports[rank][0] for rank in ranks)
            self.best[pair] = min(seconds, self.best.get(pair, math.inf))
            seconds -= min(_MOST_CPU_WAIT, max(reports[rank][2] for rank in ranks))
            self.unhindered[pair] = min(seconds, self.unhindered.get(pair, math.inf))

    def _waited(self) -> float:
        """Return the wait for a CPU since the last try ended.

        The time between tries counts, since a rank that starts late holds up its partner.
        """
        before, self._wait = self._wait, _cpu_wait()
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


def message_size(device_group: DeviceGroup) -> int:
    return 2**22 if device_group.on_cpu else 2**26


def _cpu_wait() -> float:
    """Return the seconds that this process's threads have spent waiting for a CPU."""
    nanoseconds = 0
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            nanoseconds += int((thread / "schedstat").read_text().split()[1])
    return nanoseconds / 1e9


def _efa_bytes() -> int | None:
    """Count the bytes through this host's EFAs so far. None means that there are no counters."""
    counts = []
    for device in Path("/sys/class/infiniband").glob("*"):
        if (device / "device/driver").resolve().name == "efa":
            for counter in device.glob("ports/*/hw_counters/*_bytes"):
                with suppress(OSError, ValueError):
                    counts.append(int(counter.read_text()))
    return sum(counts) if counts else None
