"""Says where each rank of a running job is, for `trainlaunch status`. This disturbs no rank."""

import asyncio
from collections.abc import Callable, Sequence

from trainlaunch.diagnose.shortage import JobMemory
from trainlaunch.diagnose.tracebacks import place
from trainlaunch.ranks.meters import Meters
from trainlaunch.ranks.probes import ANSWER_TIMEOUT, is_in_a_collective
from trainlaunch.ranks.rank import Rank
from trainlaunch.record.format import RankStatus


async def ask_for_places(ranks: Sequence[Rank]) -> None:
    probes = (rank.main_probe for rank in ranks if rank.running)
    await asyncio.gather(*(probe.read_counters(ANSWER_TIMEOUT) for probe in probes if probe))


def status_of(
    rank: Rank,
    meters: Meters | None,
    memory: JobMemory | None,
    code: str,
    clock: Callable[[float], float],
) -> RankStatus:
    """`clock` turns a monotonic time into one of the record's."""
    number, probe = rank.number, rank.main_probe
    stack = probe.counters.stack if probe and rank.running else ()
    if rank.crash:
        state, stack = "failed", rank.crash.frames
    elif not rank.running:
        state = "failed" if rank.has_failed else "exited"
    elif probe and probe.is_silent:
        state = "not answering"
    else:
        state = "waiting" if probe and is_in_a_collective(probe.counters) else "running"
    processes = memory.processes if memory and rank.running else ()
    stepped = meters and meters.cadence.ends.get(number)
    return RankStatus(
        number,
        state,
        place(stack, code),
        step=meters.step_of(number) if meters and stepped else None,
        stepped_at=clock(stepped) if stepped else None,
        memory=sum(it.size for it in processes if it.rank == number) or None,
        gpu_load=meters.gpu_loads.get(number) if meters and rank.running else None,
    )
