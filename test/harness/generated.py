"""A synchronous job without processes. It writes what its ranks' meters would."""

import random
import statistics
from collections import deque
from dataclasses import replace

from trainlaunch.diagnose.cause import StepRange
from trainlaunch.hardware.load import Load
from trainlaunch.metrics.aggregator import Aggregator
from trainlaunch.metrics.windows import MeterReader, ReportedStep, WindowBuilder, host_metrics
from trainlaunch.probe.meter import INTERVAL, next_sample

CODE, TORCH = "/code", "/lib/site-packages/torch"
STEP = 0.05


def _loop(line, *called):
    return ((f"{CODE}/train.py", line, "main"), *called)


_FETCH = (f"{TORCH}/utils/data/fetch.py", 5, "fetch"), (f"{CODE}/data.py", 41, "decode")
_WORKER = (f"{TORCH}/utils/data/worker.py", 3, "_worker_loop")
STACKS = {
    "input": _loop(10, *_FETCH),
    "forward": _loop(11, (f"{CODE}/net.py", 20, "forward")),
    "compute": _loop(11, (f"{CODE}/net.py", 22, "forward")),
    "gc": _loop(11, (f"{CODE}/net.py", 24, "forward")),
    "io": _loop(11, (f"{CODE}/net.py", 26, "forward")),
    "wait": _loop(12, (f"{TORCH}/distributed/distributed_c10d.py", 3, "all_reduce")),
    "item": _loop(13),
    "save": _loop(14, (f"{TORCH}/serialization.py", 9, "save")),
    "evaluate": _loop(15, (f"{CODE}/train.py", 3, "evaluate"), (f"{CODE}/net.py", 20, "forward")),
    "hook": _loop(16),
    "fetching worker": _loop(10, _WORKER, *_FETCH),
    "idle worker": _loop(10, _WORKER),
}
PLACES = {
    "input": "data.py:41 in decode",
    "compute": "net.py:22 in forward",
    "gc": "net.py:24 in forward",
    "io": "net.py:26 in forward",
}
_SOURCE = {26: "log.write(x)", 13: "total += loss.item()"}
_FRAMES = list(dict.fromkeys(frame for stack in STACKS.values() for frame in stack))
_NUMBERS = {name: [_FRAMES.index(f) for f in reversed(stack)] for name, stack in STACKS.items()}


def gpu(utilization, clock=1980, slowdown=""):
    return Load(utilization > 0, True, 20 << 30, utilization, 80 << 30, clock, slowdown)


class Rank:
    def __init__(self, number, clock, seeded):
        self.clock, self.seeded = clock, seeded
        self.builder = WindowBuilder(number, "optimizer")
        self.reader = MeterReader(CODE, lambda frame: _SOURCE.get(frame.line, ""))
        self.reader.samples({"samples": [], "frames": [(n, *f) for n, f in enumerate(_FRAMES)]})
        # What a test may set: its GPU, how busy its loader's workers are, and its wait for a core.
        self.gpu, self.loader, self.queued = None, None, 0.0
        self._count = self._input = self._collected = self._evaluations = self._turn = 0
        self._durations, self._due = deque(maxlen=5), 0.0

    def step(self, start, work, end):
        """It works, and then waits until `end`."""
        samples, until = [], start
        for name, seconds in [*work.items(), ("wait", end - start - sum(work.values()))]:
            until += seconds
            while self._count and self._due < until:
                place = int(max(0, self._due - start) / INTERVAL)
                samples.append([self._count, place, 1, -1, _NUMBERS[name]])
                self._due = self._next_due(max(self._due, start), start)
        self._durations += [end - start] * bool(self._count)
        self._count += 1
        self._input += work.get("input", 0) * 1e6
        self._collected += work.get("gc", 0) * 1e6
        self._evaluations += "evaluate" in work
        sums = self._input, self._collected, self._evaluations
        steps = ["optimizer", self._count, (self.clock + end) * 1e6, *sums]
        self._read_others(int(end) - int(start))
        self.builder.add(self.reader.step({"samples": samples, "steps": steps}))

    def _next_due(self, time, start):
        self._turn += 1
        usual = statistics.median_high(self._durations or [0])
        due = next_sample(time, self._count, start, usual)
        # A thread wakes a little late.
        late = self.seeded.expovariate(5000)
        return (due or time + INTERVAL * (0.5 + self._turn * 0.618 % 1)) + late

    def _read_others(self, seconds):
        for _ in range(seconds if self.gpu else 0):
            self.builder.add_reading(self.gpu)
        for _ in range(0 if self.loader is None else 5 * seconds):
            name = "fetching worker" if self.seeded.random() < self.loader else "idle worker"
            message = {"samples": [[0, 0, 1, -1, _NUMBERS[name]]]}
            self.builder.add_worker_samples(self.reader.samples(message, in_worker=True))


def unsampled(job, steps):
    """Let a job of one rank make these steps at once, and give them as its meter would."""
    job.now += steps * job.step * job.seeded.lognormvariate(0, job.jitter)
    job.steps += steps
    return ReportedStep(steps, job.ranks[0].clock + job.now, 0.02 * steps * job.step)


class Job:
    """`extra(step, rank)` gives the seconds of a rank's work beyond its forward pass, by name."""

    def __init__(self, seed, hosts=3, ranks=1, jitter=0.03, step=STEP, collective=0.02):
        """`collective` is the time that the all-reduce itself takes, as a share of `step`."""
        self.seeded = random.Random(seed)
        self.shape, self.jitter, self.step, self.collective = (
            (hosts, ranks), jitter, step, collective * step,
        )  # fmt: skip
        self.aggregator = Aggregator()
        self.now, self.attempt, self.steps = 0.0, 0, 0
        # With the time at which each was said.
        self.lines = []

    def launch(self, first_step=None):
        """`first_step` is what the optimizer's state says."""
        hosts, ranks = self.shape
        self.first_step, self._steps_before = first_step, self.steps
        self.attempt += 1
        self.aggregator.begin_attempt(self.attempt, self.now)
        clocks = [self.seeded.uniform(1, 1e6) for _ in range(hosts)]
        self.hosts = {
            f"algo-{host + 1}": [Rank(host * ranks + i, clock, self.seeded) for i in range(ranks)]
            for host, clock in enumerate(clocks)
        }
        self.ranks = [rank for own in self.hosts.values() for rank in own]
        self._due = {host: self.now + self.seeded.random() for host in self.hosts}
        return self

    def train(self, steps, extra=lambda step, rank: {}):
        for _ in range(steps):
            works = []
            for number in range(len(self.ranks)):
                work = {"forward": self.step * self.seeded.lognormvariate(0, self.jitter)}
                for name, seconds in extra(self.steps, number).items():
                    work[name] = work.get(name, 0) + seconds
                works.append(work)
            end = self.now + max(sum(work.values()) for work in works) + self.collective
            for rank, work in zip(self.ranks, works, strict=True):
                rank.step(self.now, work, end)
            self.now, self.steps = end, self.steps + 1
            for host, due in self._due.items():
                if self.now >= due:
                    self._due[host] = self.now + 1
                    self.report(host)
        return self

    def metrics(self, host):
        ranks = self.hosts[host]
        queued = {rank.builder: rank.queued for rank in ranks}
        metrics = host_metrics(self.attempt, queued, ranks[0].clock + self.now)
        first, steps = self.first_step, self.steps - self._steps_before
        step_range = StepRange(steps, first, None if first is None else first + steps)
        return metrics and replace(metrics, step_range=step_range)

    def report(self, *hosts):
        for host in hosts or self.hosts:
            if metrics := self.metrics(host):
                said = self.aggregator.hear(host, metrics, self.now)
                self.lines += [(self.now, line.text) for line in said]

    def end(self, hung=None):
        if hung is not None:
            self.aggregator.note_halt(self.now, hung_for=30 * hung)
        self.report()
        self.lines += [(self.now, line.text) for line in self.aggregator.note_end(self.now)]
        return self

    @property
    def training(self):
        return self.aggregator.training(self.now)

    @property
    def said(self):
        return [line for _, line in self.lines]
