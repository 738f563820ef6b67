"""Decides from two samples of a rank what it got done in between.

What counts is its own work: that of the training thread, and of the threads and children that this
waits for. The rest is background, which counts only by its amount.
"""

from collections.abc import Collection, Mapping, Sequence

from trainlaunch.diagnose.activity import Activity, Pulse, Sample, Stance, Work
from trainlaunch.hardware.activity import Counts, Thread
from trainlaunch.hardware.load import Load

# A rank's own work: this share of a core. And the bytes a second of a download or a checkpoint.
_COMPUTES, _BULK = 0.02, 2**20
# The most that keep-alives, trackers and monitors take, in the same units: through sockets or to
# files; in the reads of their threads; and in all, as the programs that they run read much more.
_TICKS_CPU, _TICKS_MOVED, _TICKS_READ, _TICKS_ANY = 0.15, 2**11, 2**13, 2**15
_SPINS = 0.5
# An idle data-loader worker wakes every 5 s.
_IDLE_WAKES = 0.25
# On CUDA, these run the backward pass for the training thread.
_AUTOGRAD = "pt_autograd"
_MAY_WORK = Stance.FREE, Stance.SILENT, Stance.LOOKS


def judge_activity(before: Sample, now: Sample) -> Activity:
    if has_advanced(before.pulse, now.pulse):
        return Activity(Work.HEADWAY)
    change = _Change(before, now)
    return Activity(change.work(), change.background())


def has_advanced(before: Pulse, now: Pulse) -> bool:
    return (now.completed, now.batches) != (before.completed, before.batches)


def judge_devices(loads: Sequence[Load] | None, waiters: int) -> Work:
    """Each rank that waits in NCCL keeps a GPU busy, though with no traffic to its memory."""
    if loads is None:
        return Work.DOUBTFUL
    busy = [load for load in loads if load.busy]
    if any(load.moves_memory for load in busy):
        return Work.BUSY
    if len(busy) <= waiters:
        return Work.NONE
    # Under CUDA graphs a rank waits with no record.
    return Work.BUSY if any(load.moves_memory is None for load in busy) else Work.DOUBTFUL


class _Change:
    def __init__(self, before: Sample, now: Sample) -> None:
        self._before, self._now = before, now
        self._seconds = now.time - before.time
        self._logged = now.logged - before.logged
        self._moved = now.insight.position != before.insight.position
        was, usage = before.usage, now.usage
        self._threads = {n: _since(it, was.threads.get(n)) for n, it in usage.threads.items()}
        self._processes = {n: _less(it, was.processes.get(n)) for n, it in usage.processes.items()}
        self._sockets = _growth(was.sockets, usage.sockets)
        self._stances = {n: self._stance(n) for n in now.stances if n in self._threads}

    def work(self) -> Work:
        seconds = self._seconds
        moved, read = self._own_bytes()
        moved -= self._logged
        if moved + read > _BULK * seconds:
            return Work.HEADWAY
        meets = Stance.MEETS in self._stances.values()
        # A rank that waits in NCCL spins, in one place. One that waits in Gloo sleeps.
        excused = meets or (self._now.waits_in_nccl and not self._moved)
        computes = self._strands_cpu() > _COMPUTES * seconds and not excused
        # What seems to be awaited may be a monitor, so it takes more than ticking to be sure.
        delegated = self._awaited_cpu()
        transfers = moved > _TICKS_MOVED * seconds or read > _TICKS_ANY * seconds
        delegates = self._stances and delegated > _TICKS_CPU * seconds
        if transfers or delegates or (computes and self._moved):
            return Work.BUSY
        stirs = computes or delegated > _COMPUTES * seconds or self._stirs()
        return Work.DOUBTFUL if stirs else Work.NONE

    def background(self) -> float:
        before, now = self._before, self._now
        was, monitors = before.usage, now.insight.monitors
        lasting = {n: it for n, it in self._threads.items() if n in was.threads}
        written = sum(it.counts.written for it in lasting.values()) - self._logged
        passed = sum(abs(at - was.offsets.get(name, at)) for name, at in now.usage.offsets.items())
        moved = max(written, passed) + max(sum(self._sockets.values()), self._python_bytes())
        reads = {n: it.counts.called - it.counts.written for n, it in lasting.items()}
        read = sum(reads.get(n, 0) for n in now.insight.python_threads if n not in monitors)
        anything = sum(it.called + it.paged for it in self._processes.values()) - self._logged
        anything += now.traffic.rdma - before.traffic.rdma - sum(reads.get(n, 0) for n in monitors)
        if self._children_woke(now.usage.processes):
            anything += self._unplaced_bytes()
        waits = any(it.in_disk_wait and was.threads[n].in_disk_wait for n, it in lasting.items())
        return max(
            moved / _TICKS_MOVED,
            read / _TICKS_READ,
            anything / _TICKS_ANY,
            self._background_cpu() / _TICKS_CPU,
            2 * self._seconds * waits,
        )

    def _stance(self, strand: int) -> Stance:
        """That which it has had all the while."""
        thread, stance = self._threads[strand], self._now.stances[strand]
        spins = thread.counts.cpu + thread.queued > _SPINS * self._seconds and not self._moved
        if spins and self._now.pulse.pending == "nccl":
            return Stance.AWAITS_RANKS  # At whichever line needs the GPU's result.
        return stance if self._before.stances.get(strand) is stance else Stance.FREE

    def _stirs(self) -> bool:
        stances, awaited = self._stances.values(), self._now.awaited
        # Without a recorder, it may have gone from one collective to the next.
        if self._moved and (Stance.FREE in stances or Stance.AWAITS_RANKS in stances):
            return True
        own = [it for n, it in self._threads.items() if n in self._stances or it.pid in awaited]
        if any(thread.in_disk_wait for thread in own) or self._strands_woke():
            return True
        if Stance.LOOKS in stances and self._anything_runs():
            return True
        others = set(awaited) != set(self._before.awaited)
        return others or any(self._own_bytes()) or self._children_woke(awaited)

    def _anything_runs(self) -> bool:
        """It may be what a loop is looking for. NCCL's keep-alive, in a native thread, is not."""
        now = self._now
        others = [
            thread
            for n, thread in self._threads.items()
            if n not in self._stances
            and (thread.pid != now.main or n in now.insight.python_threads)
        ]
        return any(thread.counts.cpu for thread in others) or self._python_bytes() > 0

    def _strands_woke(self) -> bool:
        return any(thread.sleeps for thread in self._strands(Stance.FREE))

    def _strands(self, *stances: Stance) -> list[Thread]:
        return [self._threads[n] for n, stance in self._stances.items() if stance in stances]

    def _children_woke(self, pids: Collection[int]) -> bool:
        now, idle = self._now, 1 + _IDLE_WAKES * self._seconds
        return any(
            thread.sleeps > (0 if thread.pid in now.insight.awaited_children else idle)
            for thread in self._threads.values()
            if thread.pid != now.main and thread.pid in pids
        )

    def _own_bytes(self) -> tuple[int, int]:
        """Through sockets or written, and read. A strand that has woken is given all sockets."""
        now = self._now
        counts = [thread.counts for thread in self._strands(*_MAY_WORK)]
        counts += [it for pid, it in self._processes.items() if pid in now.awaited]
        holders = {*now.awaited, *([now.main] if self._strands_woke() else [])}
        sent = sum(n for name, n in self._sockets.items() if now.usage.holders[name] in holders)
        if self._strands_woke():
            sent = max(sent + self._unplaced_bytes(), self._python_bytes())
        written = sum(it.written for it in counts)
        return sent + written, sum(it.called for it in counts) - written

    def _python_bytes(self) -> int:
        before, now = self._before.insight.socket_bytes, self._now.insight.socket_bytes
        return 0 if before is None or now is None else max(0, now - before)

    def _unplaced_bytes(self) -> int:
        """The host's traffic outside its open TCP sockets: UDP, and short connections."""
        before, now = self._before.traffic, self._now.traffic
        placed = sum(_growth(before.sockets, now.sockets).values())
        return max(0, now.total - before.total - placed)

    def _strands_cpu(self) -> float:
        return sum(it.counts.cpu for n, it in self._threads.items() if self._is_strand(n))

    def _awaited_cpu(self) -> float:
        cpu = sum(it.cpu for pid, it in self._processes.items() if pid in self._now.awaited)
        return cpu - self._our_cpu() if self._now.main in self._now.awaited else cpu

    def _background_cpu(self) -> float:
        now = self._now
        cpu = sum(counts.cpu for counts in self._processes.values()) - self._strands_cpu()
        ours = self._our_cpu()
        for number, thread in self._threads.items():
            if self._is_strand(number):
                continue
            if thread.pid == now.main and number not in now.insight.python_threads:
                # NCCL's proxy spins while a peer is missing. Our threads are among these.
                cpu -= thread.counts.cpu * now.waits_in_nccl
            elif (
                thread.counts.cpu > _COMPUTES * self._seconds and number not in now.insight.monitors
            ):
                cpu += thread.queued  # A crowded host keeps it from more.
        return cpu if now.waits_in_nccl else cpu - ours

    def _our_cpu(self) -> float:
        return self._now.insight.our_cpu - self._before.insight.our_cpu

    def _is_strand(self, number: int) -> bool:
        return number in self._stances or self._threads[number].name.startswith(_AUTOGRAD)


def _since(now: Thread, before: Thread | None) -> Thread:
    before = before or Thread(now.pid)
    queued, sleeps = now.queued - before.queued, now.sleeps - before.sleeps
    counts = _less(now.counts, before.counts)
    return Thread(now.pid, now.name, counts, queued, sleeps, now.in_disk_wait)


def _less(now: Counts, before: Counts | None) -> Counts:
    before = before or Counts()
    called, paged = now.called - before.called, now.paged - before.paged
    return Counts(now.cpu - before.cpu, called, now.written - before.written, paged)


def _growth(before: Mapping[str, int], now: Mapping[str, int]) -> dict[str, int]:
    return {name: count - before.get(name, 0) for name, count in now.items()}
