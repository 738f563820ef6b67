"""Words for a host that is short of memory or disk, both before a failure and after it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.wording import capitalized, duration
from trainlaunch.hardware.disks import Disk
from trainlaunch.hardware.memory import SHARED_MEMORY, FreeMemory
from trainlaunch.job.text import readable_size

# Growth that has taken fewer seconds than this comes from a single allocation or step.
_SUDDEN = 3.0


@dataclass(frozen=True)
class ProcessMemory:
    """The memory of a rank, of all its data-loader workers, or of its children of one name."""

    # Examples are "rank 1" and "the 4 data-loader workers of rank 1".
    name: str
    rank: int
    size: int
    # It has mapped this many bytes of /dev/shm. That is read only while /dev/shm is filling.
    shared: int = 0
    # If ulimit bounds its address space, this much is left.
    room: int | None = None
    # In the last `seconds`, it has grown by this much.
    grown: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class JobMemory:
    """One reading of the job's memory on one host."""

    host: FreeMemory
    processes: tuple[ProcessMemory, ...] = ()
    has_stepped: bool = False

    @property
    def in_processes(self) -> int:
        return sum(process.size for process in self.processes)

    @property
    def used(self) -> int:
        return self.host.used_by_cgroup or self.in_processes

    @property
    def limit(self) -> str:
        whose = "the cgroup's limit" if self.host.used_by_cgroup else "the machine's memory"
        return f"{whose} of {readable_size(self.host.total)}"


@dataclass(frozen=True)
class FullDisk:
    disk: Disk
    # The rank was writing this file, as far as is known.
    file: str = ""
    # The first is false if the error is about something else, and the second if the disk has room
    # again and the error does not say that it had none.
    is_the_cause: bool = True
    is_certain: bool = True

    @property
    def stays_full(self) -> bool:
        """Shared memory that has no file is freed when the ranks end."""
        return self.disk.is_full and (self.disk.mount != SHARED_MEMORY or bool(self.file))


def pace(
    per_second: float, amount: Callable[[float], str] = readable_size, least: int = 2**20
) -> str:
    """Give a rate in the shortest unit of time in which it comes to `least`."""
    units = ((1, "a second"), (60, "a minute"), (3600, "an hour"))
    seconds, unit = next((it for it in units if per_second * it[0] >= least), units[-1])
    return f"{amount(per_second * seconds)} {unit}"


def who_has_grown(memory: JobMemory) -> str:
    """Name the process that has grown the most, with its size and rate, or give "" if none has."""
    first = max(memory.processes, key=lambda it: it.grown, default=None)
    if not (first and first.grown > 0 and first.seconds):
        return ""
    alike = sum(it.grown > first.grown / 2 for it in memory.processes) - 1
    return (
        f"{capitalized(first.name)} grew to {readable_size(first.size)} in "
        f"{duration(first.seconds)}, by {pace(first.grown / first.seconds)}."
    ) + f" So did {alike} more of the job's processes on this host." * bool(alike)


def explain_kill(memory: JobMemory) -> str:
    """Say who took the memory, from the last reading before the kernel killed a process."""
    limit = f"The job had reached {memory.limit}."
    if not memory.processes:
        return f"{limit} Use less memory, or choose a larger instance."
    first = max(memory.processes, key=lambda it: it.grown)
    grown = sum(process.grown for process in memory.processes)
    if not memory.has_stepped:
        advice = (
            "That was before the first step, so the model, the data that is loaded or the first "
            "batch is too large. Load less, or choose a larger instance."
        )
    elif grown >= memory.host.available and first.seconds >= _SUDDEN:
        advice = "That looks like a leak: look for a list or a cache there that keeps growing."
    else:
        largest = max(memory.processes, key=lambda it: it.size)
        return (
            f"{limit} Nothing had grown for long, so one batch or allocation took the rest. The "
            f"most was held by {largest.name}: {readable_size(largest.size)}. Lower the batch "
            "size or the number of data-loader workers."
        )
    return " ".join(filter(None, (limit, who_has_grown(memory), advice)))


def who_shares(memory: JobMemory) -> str:
    first = max(memory.processes, key=lambda it: it.shared, default=None)
    if not (first and first.shared):
        return ""
    return f"The most is held by {first.name}: {readable_size(first.shared)}."


def explain_full_disk(cause: Cause, full: FullDisk, memory: JobMemory) -> Cause:
    what, remedy = _what_is_full(full, cause.rank), _how_to_make_room(full, memory)
    cause = replace(cause, retry=cause.retry and not full.stays_full)
    if not full.is_the_cause:
        return replace(cause, advice=f"{cause.advice}\n{what} {remedy}".lstrip())
    return replace(cause, headline=f"{what}\nThen: {cause.headline}", advice=remedy)


def _what_is_full(full: FullDisk, rank: int | None) -> str:
    disk, size = full.disk, readable_size(full.disk.total)
    if disk.mount == SHARED_MEMORY and not full.file:
        return f"Shared memory is full: {SHARED_MEMORY} has only {size}."
    was = "was" if full.is_certain else "was probably"
    what = f"The disk at {disk.mount} {'is' if disk.is_full else was} full"
    lack = f"all {disk.inodes} inodes are used" if disk.lacks_inodes else f"it holds only {size}"
    return f"{what}: {lack}." + f" Rank {rank} was writing {full.file}." * bool(full.file)


def _how_to_make_room(full: FullDisk, memory: JobMemory) -> str:
    if full.disk.mount == SHARED_MEMORY and not full.file:
        return (
            f"{who_shares(memory)} Data-loader workers pass their batches through it. Keep no "
            "batch for later, lower num_workers or prefetch_factor, or raise it with --shm-size."
        ).lstrip()
    remedy = "Keep fewer checkpoints and other files, or use a larger volume."
    if full.disk.lacks_inodes:
        remedy = "Write fewer files, or pack small ones into archives."
    if full.stays_full:
        return f"{remedy} A job is not restarted while its disk is full."
    return (
        f"It has {readable_size(full.disk.free)} free now, so a quota applies, or the unfinished "
        f"file has been removed. {remedy}"
    )
