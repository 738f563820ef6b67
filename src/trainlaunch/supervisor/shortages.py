"""Follows this host's memory and disks through one launch.

That gives the warnings ahead of time, and the evidence when a rank is killed or cannot write.
"""

import asyncio
import os
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count

from trainlaunch.background import briefly, in_background
from trainlaunch.diagnose.shortage import FullDisk, JobMemory
from trainlaunch.diagnose.tracebacks import Crash
from trainlaunch.hardware.disks import LOCAL, list_mounts, mount_of, read_disks
from trainlaunch.hardware.load import Load
from trainlaunch.hardware.memory import SHARED_MEMORY, read_free_memory
from trainlaunch.metrics.findings import host_findings
from trainlaunch.metrics.growth import GpuHistory, HostHistory
from trainlaunch.metrics.reports import HostFinding
from trainlaunch.ranks.full_disk import find_full_disk
from trainlaunch.ranks.meters import Meters
from trainlaunch.ranks.process_tree import ProcessTree
from trainlaunch.ranks.sizes import Known, SizeReader

# Memory is read more often while it is running out within seconds.
_INTERVAL, _SHORTEST_INTERVAL = 1.0, 0.2
# A remote disk is read in one of this many turns, as a large job's hosts all ask the same server.
_REMOTE_TURNS = 10
# A rank may take this many readings to notice that its worker has been killed.
_KEPT = 15
# Ranks that run on for this many seconds after a kill for memory have outlived it.
_OUTLIVED = 5.0
# Who holds shared memory is read once this share of it is in use.
_FILLING = 0.2
# A file that has changed within this many seconds of a failure was being written.
_LATELY = 60.0


class Shortages:
    def __init__(
        self,
        host: str,
        folder: str,
        trees: Sequence[ProcessTree],
        meters: Meters | None,
        oom_kills: Callable[[], int | None],
    ) -> None:
        """`folder` is the ranks' working directory. The launch adds to `trees` as they start."""
        self._trees = trees
        self._history = HostHistory(host, own_mounts={SHARED_MEMORY})
        self._folder = folder
        self._meters = meters
        self._launched = time.time()
        self._sizes = SizeReader()
        self._readings: deque[JobMemory] = deque(maxlen=_KEPT)
        # These are the files that the ranks had open for writing, when they last had any.
        self._open_files: list[str] = []
        self._oom_kills = oom_kills
        # The kernel had counted these kills at the launch, at the last reading, and when the ranks
        # were last seen to have outlived one.
        self._earlier_kills = self._kills = self._outlived_kills = oom_kills()
        # These are the time of the latest kill for memory, and the reading from just before it.
        self._kill: tuple[float, JobMemory] | None = None
        self._found: set[tuple[str, str]] = set()

    @property
    def latest(self) -> JobMemory | None:
        return self._readings[-1] if self._readings else None

    async def follow_memory(self, on_reading: Callable[[], None]) -> None:
        while True:
            shared = self._history.disks.get(SHARED_MEMORY)
            is_filling = bool(shared and shared.latest.free < (1 - _FILLING) * shared.latest.total)
            read = partial(self._sizes.read, Known.of(self._trees), with_shared=is_filling)
            sizes, history = await in_background(read), self._current_history()
            before = history.memory
            history.add_memory(time.monotonic(), JobMemory(read_free_memory()), sizes)
            history.written = self._sizes.written
            assert history.memory
            self._readings.append(history.memory)
            self._look_for_a_kill(history)
            on_reading()
            taken = history.memory.used - before.used if before else 0
            is_near = history.memory.host.available < 5 * taken
            await asyncio.sleep(_SHORTEST_INTERVAL if is_near else _INTERVAL)

    async def follow_disks(self) -> None:
        """This is a task of its own, so that a stalled disk holds up nothing else."""
        mounts = await in_background(_distinct_mounts)
        for turn in count():
            history = self._current_history()
            probes = [probe for tree in self._trees for probe in tree.probes]
            files = [file for it in probes if not it.closed.is_set() for file in it.writes.files]
            self._open_files = files or self._open_files
            history.own_mounts |= {mount_of(file, mounts) for file in files}
            # A quick save is seldom seen open, and may well go to the working directory.
            likely = {*history.own_mounts, mount_of(self._folder, mounts)}
            remote = likely if turn % _REMOTE_TURNS == 0 else ()
            due = {it: kind for it, kind in mounts.items() if kind in LOCAL or it in remote}
            for disk in await in_background(partial(read_disks, due)):
                history.add_disk(time.monotonic(), disk)
            await asyncio.sleep(_INTERVAL)

    def note_gpus(self, loads: Sequence[Load], ranks: Mapping[int, int]) -> None:
        """`ranks` has the rank that uses a GPU, by the GPU's index."""
        for load in loads:
            if load.used and load.total:
                gpu = self._current_history().gpus.setdefault(load.index, GpuHistory(load.total))
                gpu.add(time.monotonic(), load.used, ranks.get(load.index))

    def memory_at_peak(self, *, of_shared: bool = False) -> JobMemory:
        """The fullest of the last readings. A later one may lack the process that was killed."""

        def fullness(memory: JobMemory) -> int:
            return sum(it.shared for it in memory.processes) if of_shared else memory.used

        readings = [*reversed(self._readings), *(self._kill[1:] if self._kill else ())]
        return max(readings, key=fullness, default=JobMemory(read_free_memory()))

    def has_had_a_kill(self) -> bool | None:
        """Whether the cgroup has counted a kill for memory in this launch. None means unknown."""
        kills = self._oom_kills()
        return None if kills is None else kills != self._earlier_kills

    def has_outlived_kill(self) -> bool:
        return self._oom_kills() == self._outlived_kills

    def step_of(self, rank: int) -> int:
        return self._meters.step_of(rank) if self._meters else 0

    def full_disk(self, error: Crash | None, stderr: str) -> FullDisk | None:
        """Find the disk that a rank has failed to write to, if there is one."""
        since = max(self._launched, time.time() - _LATELY)
        find = partial(find_full_disk, error, stderr, self._open_files, self._folder, since)
        return briefly(find, None)

    def new_findings(self, attempt: int) -> list[HostFinding]:
        new = []
        for found in host_findings(self._current_history(), attempt):
            if (found.kind, found.subject) not in self._found:
                self._found.add((found.kind, found.subject))
                new.append(found)
        return new

    def _look_for_a_kill(self, history: HostHistory) -> None:
        """A kill that ends the launch is in its reason. One that the ranks outlive is a finding."""
        if (kills := self._oom_kills()) != self._kills:
            self._kills = kills
            self._kill = time.monotonic(), max(self._readings, key=lambda it: it.used)
        elif self._kill and time.monotonic() > self._kill[0] + _OUTLIVED and not self._is_halted():
            self._outlived_kills, before, now = kills, self._kill[1], self._readings[-1]
            # The cgroup may have other jobs, whose kills free nothing of ours.
            if now.in_processes < 0.9 * before.in_processes:
                history.killed_at = before

    def _is_halted(self) -> bool:
        return any(tree.entry.has_failed or not tree.entry.running for tree in self._trees)

    def _current_history(self) -> HostHistory:
        old, meters = self._history, self._meters
        if meters and meters.step_range.steps and not old.has_stepped:
            self._history = HostHistory(old.host, has_stepped=True, own_mounts=old.own_mounts)
        self._history.nan = meters.nan if meters else None
        return self._history


def _distinct_mounts() -> dict[str, str]:
    """Leave out the single files that Docker mounts, such as /etc/hosts."""
    mounts = list_mounts()
    return {it: kind for it, kind in mounts.items() if kind not in LOCAL or os.path.isdir(it)}
