"""How many ranks each host runs. Every host works it out, as it must know how many to await."""

import re

from trainlaunch.errors import JobError
from trainlaunch.job.job import Job
from trainlaunch.runners.mpi.options import Options
from trainlaunch.runners.torchrun import ranks_per_host


def place_ranks(job: Job, options: Options, total: int | None) -> dict[str, int]:
    """Give the hosts that have ranks, in rank order. With no `total`, every slot is filled."""
    slots = _slots(job, options)
    room = sum(slots.values())
    total = options.number(options.known.get("np"), "-np") or total or room
    mapping = options.known.get("map-by", "").lower()
    may_exceed = "oversubscribe" in options.known or ":oversubscribe" in mapping
    if total > room and not may_exceed:
        raise JobError(
            f"The job asks for {total} MPI processes, but its {len(slots)} host(s) have slots for "
            f"{room}. Lower sagemaker_mpi_num_processes (or -np), or raise processes_per_host."
        )
    counts = dict.fromkeys(slots, 0)
    turns = [(host, slot) for host, count in slots.items() for slot in range(count)]
    if mapping.startswith("node"):
        turns.sort(key=lambda turn: turn[1])
    hosts = list(slots)
    for rank in range(total):
        counts[turns[rank][0] if rank < room else hosts[(rank - room) % len(hosts)]] += 1
    return {host: count for host, count in counts.items() if count}


def _slots(job: Job, options: Options) -> dict[str, int]:
    pattern = re.match(r"(?i)ppr:(\w+):node", options.known.get("map-by", ""))
    each = options.number(pattern[1] if pattern else options.known.get("per-host"), "-N or ppr")
    if "host" not in options.known:
        return dict.fromkeys(job.peers, each or ranks_per_host(job))
    slots = dict.fromkeys(job.peers, 0)
    for entry in options.known["host"].split(","):
        host, colon, count = entry.partition(":")
        if host not in slots:
            raise options.fault(
                f"--host names {host!r}, which is not one of {', '.join(job.peers)}. Correct it, "
                "or take the option out."
            )
        slots[host] += options.number(count if colon else None, f"--host {host}") or 1
    if not slots[job.peers[0]]:
        raise options.fault(f"--host leaves out {job.peers[0]}, which runs rank 0. Add it.")
    return {host: each or count for host, count in slots.items() if count}
