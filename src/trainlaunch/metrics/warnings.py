"""The findings that each host makes for itself: memory and disks that will run out, and NaN."""

from collections.abc import Iterator

from trainlaunch.diagnose.shortage import explain_kill, pace, who_has_grown, who_shares
from trainlaunch.diagnose.wording import duration
from trainlaunch.hardware.memory import SHARED_MEMORY
from trainlaunch.job.text import readable_size
from trainlaunch.metrics.growth import DiskHistory, Forecast, HostHistory, Trend

# A rule yields a subject, a rank if it is about one, and a message. Each subject is told once.
Warnings = Iterator[tuple[str, int | None, str]]


def memory_growth(history: HostHistory) -> Warnings:
    if history.killed_at:
        killed = (
            f"The kernel has killed a process on {history.host} for memory, and the job runs on."
        )
        yield "kill", None, f"{killed} {explain_kill(history.killed_at)}"
    if (memory := history.memory) and memory.processes:
        first = max(memory.processes, key=lambda process: process.grown)
        if soon := _forecast(history, history.used, memory.host.available):
            is_explained = sum(process.grown for process in memory.processes) >= soon.grown / 2
            who = who_has_grown(memory) if is_explained else "None of its processes grows so fast."
            yield (
                _subject("host", soon),
                first.rank if is_explained else None,
                f"The job on {history.host} will run out of memory {_when(soon)}. It uses "
                f"{readable_size(memory.used)} of {memory.limit}, and grows by "
                f"{pace(soon.rate)}. {who}",
            )
        for process, trend in zip(memory.processes, history.processes.values(), strict=True):
            if process.room is not None and (soon := _forecast(history, trend, process.room)):
                yield (
                    _subject("ulimit", soon),
                    process.rank,
                    f"The address space (ulimit) of {process.name} on {history.host} will run out "
                    f"{_when(soon)}. Its memory has grown to {readable_size(process.size)}, by "
                    f"{pace(soon.rate)}.",
                )
    for index, gpu in history.gpus.items():
        if soon := _forecast(history, gpu.used, gpu.free):
            whose = "" if gpu.rank is None else f", of rank {gpu.rank},"
            yield (
                _subject("gpu", soon),
                gpu.rank,
                f"GPU {index} on {history.host}{whose} will run out of memory {_when(soon)}. It "
                f"has {readable_size(gpu.free)} left of {readable_size(gpu.total)}, and its use "
                f"grows by {pace(soon.rate)}.",
            )


def disk_filling(history: HostHistory) -> Warnings:
    # Several mounts may show one disk. Its size is the subject, and its own mount comes first.
    for mount in sorted(history.disks, key=lambda mount: mount not in history.own_mounts):
        for subject, amount, message in _disk_warnings(history, history.disks[mount]):
            # A disk is the job's if it had a file open there, or wrote enough to explain this.
            if mount in history.own_mounts or history.written >= amount / 2:
                yield f"{history.disks[mount].latest.total} {subject}", None, message


def nan(history: HostHistory) -> Warnings:
    if not (spell := history.nan):
        return
    when = f"by step {spell.broken}"
    if spell.finite:
        when = f"between steps {spell.finite} and {spell.broken}"
    yield str(spell.number), None, f"The weights became NaN or infinite {when}."
    if spell.healed:
        again = f"The weights were finite again by step {spell.healed}, after a NaN {when}."
        yield f"{spell.number} healed", None, again


def _disk_warnings(history: HostHistory, own: DiskHistory) -> Iterator[tuple[str, float, str]]:
    disk, is_shared_memory = own.latest, own.latest.mount == SHARED_MEMORY
    name = f"The disk at {disk.mount} on {history.host}"
    left = f"It has {readable_size(disk.free)} left of {readable_size(disk.total)}"
    holder = ""
    if is_shared_memory:
        name = f"Shared memory ({disk.mount}) on {history.host}"
        holder = who_shares(history.memory) if history.memory else ""
    if (soon := _forecast(history, own.used, disk.free)) and not own.may_rotate(soon.grown):
        message = f"{name} will be full {_when(soon)}. {left}, and fills by {pace(soon.rate)}."
        yield _subject("bytes", soon), soon.grown, f"{message} {holder}".rstrip()
    if disk.inodes and (soon := _forecast(history, own.inodes, disk.free_inodes)):
        yield (
            _subject("inodes", soon),
            soon.grown,
            f"{name} will run out of inodes {_when(soon)}. It has {disk.free_inodes} left, and "
            f"gains {pace(soon.rate, '{:.0f} files'.format, least=10)}.",
        )
    if history.has_stepped and not is_shared_memory and disk.free < (save := own.usual_save):
        yield (
            "save",
            save,
            f"{name} has no room for the next save, unless that replaces an older one. {left}, "
            f"and a save takes {readable_size(save)}.",
        )


def _forecast(history: HostHistory, trend: Trend, room: int) -> Forecast | None:
    """Before the first step, growth is most likely a download or a load, and will soon end."""
    soon = trend.forecast(room)
    return soon if soon and (history.has_stepped or soon.is_urgent) else None


def _subject(what: str, soon: Forecast) -> str:
    return f"{what}, urgently" if soon.is_urgent else what


def _when(soon: Forecast) -> str:
    return f"in {'only' if soon.is_urgent else 'about'} {duration(soon.seconds)} at this rate"
