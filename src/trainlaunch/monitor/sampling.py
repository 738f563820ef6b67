"""Takes the samples of this host's ranks from which their activity is judged."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from trainlaunch.background import in_background
from trainlaunch.diagnose.activity import Insight, Pulse, Sample, Stance
from trainlaunch.hardware.activity import Census
from trainlaunch.hardware.network import read_traffic
from trainlaunch.inrank.probe import INSIGHT, INSIGHT_WITH_TRAFFIC
from trainlaunch.monitor.family import Family
from trainlaunch.monitor.probes import ProbeLink
from trainlaunch.monitor.rank import Rank
from trainlaunch.monitor.stance import stance_of

ANSWER_TIMEOUT = 0.25
# Where the kernel has a thread that waits for a child, or for its output.
_CHILD_WAITS = ("do_wait", "pipe_read", "pipe_wait")


async def take_samples(
    families: Sequence[Family], counted: Sequence[Rank], store_port: str, *, has_gpu: bool
) -> dict[Rank, Sample]:
    """In the `counted` ranks, the probe counts what Python's sockets move."""
    probes = {
        rank: _trainer(family, rank) for family in families for rank in family.ranks if rank.running
    }

    async def has_answered(rank: Rank) -> bool:
        question = INSIGHT_WITH_TRAFFIC if rank in counted else INSIGHT
        return bool((probe := probes[rank]) and await probe.ask(question, ANSWER_TIMEOUT))

    answered = dict(zip(probes, await asyncio.gather(*map(has_answered, probes)), strict=True))
    # NCCL polls the store on its port all the time.
    addresses = (claim.address for family in families for claim in family.claims)
    ports = (store_port, *(address.rpartition(":")[2] for address in addresses))
    traffic = read_traffic({int(port) for port in ports if port.isdecimal()})
    census = Census()
    shares = {r: s for f in families for r, s in _shares(f, census).items() if r in probes}
    logged = {rank: sum(relay.total for relay in rank.process.relays) for rank in shares}
    now = time.monotonic()
    # A GPU host has a thousand threads to read.
    usages = await in_background(
        lambda: {r: census.usage(s, traffic.heeded) for r, s in shares.items()}
    )
    samples = {}
    for rank, usage in usages.items():
        probe, own = probes[rank], rank.main_probe
        main, insight = (
            (probe.process.pid, probe.insight) if probe else (rank.process.pid, Insight())
        )
        stances = {it.thread: stance_of(it.stack) for it in insight.strands}
        if not answered[rank]:
            stances = dict.fromkeys((main, *stances), Stance.SILENT)
        awaited = {*_awaited(insight, main, stances, census)}
        if not (probe and stances.keys() & usage.threads) or _leaves_work_to_others(probe):
            stances, awaited = {}, set(usage.processes)
        pulse, log = own.pulse if own else Pulse(), logged[rank]
        samples[rank] = Sample(
            now, usage, main, pulse, insight, stances, awaited, log, traffic, has_gpu
        )
    return samples


def awaited_child(family: Family, parent: ProbeLink) -> ProbeLink | None:
    """The nearest Python that it waits for."""
    return min(_awaited_pythons(family, parent), key=lambda it: len(it.ancestors), default=None)


def _awaited_pythons(family: Family, parent: ProbeLink) -> list[ProbeLink]:
    live = [p for p in reversed(family.probes) if p.listens and not p.closed.is_set()]
    below = [probe for probe in live if parent.process.pid in probe.ancestors]
    pid, stack = parent.process.pid, parent.snapshot.stack[-3:]
    in_library = any(frame.file.endswith("/subprocess.py") for frame in stack)
    return below if below and (in_library or _awaits_child(pid, pid)) else []


def _awaits_child(pid: int, thread: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/task/{thread}/wchan").read_text().endswith(_CHILD_WAITS)
    return False


def _trainer(family: Family, rank: Rank) -> ProbeLink | None:
    """A script that only waits for one other says less than that one."""
    probe = rank.main_probe
    while probe and not probe.claim and len(below := _awaited_pythons(family, probe)) == 1:
        probe = below[0]
    return probe


def _leaves_work_to_others(probe: ProbeLink) -> bool:
    """Its script has ended, or its shell does not wait for it."""
    return probe.leaving or probe.closed.is_set() or probe.began_in_background


def _awaited(insight: Insight, main: int, threads: Iterable[int], census: Census) -> Iterator[int]:
    for child in insight.awaited_children:
        yield from (child, *census.below(child))
    # As in `os.system`, which has no frame.
    if not insight.awaited_children and any(_awaits_child(main, thread) for thread in threads):
        yield from census.below(main)


def _shares(family: Family, census: Census) -> dict[Rank, list[int]]:
    """Each running rank's processes. What belongs to none counts for the first, as it may wait."""
    ranks = [rank for rank in family.ranks if rank.running]
    # A launcher keeps polling its store.
    taken = {probe.process.pid for probe in family.launchers}
    shares = {}
    for rank in reversed(ranks):  # Children come after their parents.
        top = family.entry.process.keeper.pid if rank is ranks[0] else rank.process.pid
        tree = dict.fromkeys((rank.process.pid, *census.below(top)))
        shares[rank] = [pid for pid in tree if pid not in taken]
        taken.update(shares[rank])
    return shares
