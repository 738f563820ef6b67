"""Generated records of a job that trained, of any size and length."""

import json
import random
from dataclasses import replace
from itertools import pairwise

from trainlaunch.record.format import (
    FORMAT,
    Gpu,
    Lateness,
    Line,
    Memory,
    RankStatus,
    Record,
    Seconds,
    StoredCause,
    StoredPhase,
    StoredVerdict,
    Straggler,
    Stretch,
    Training,
)
from trainlaunch.serial import dump

GIB = 2**30
PLACE = "data.py:41 in decode"


def trained(
    hosts=2, each=1, seconds=600.0, restarts=1, slow=1, name="algo-{}", has_gpus=False, **changes
):
    """Rank `slow` is 30% late from halfway. `changes` are to the leader's `training`."""
    chance = random.Random(0)
    names = tuple(name.format(n + 1) for n in range(hosts))
    edges = [0.05, *(0.3 + 0.02 * n for n in range(restarts)), 1]
    phases, stretches = [StoredPhase("prepare", 0, 0.05 * seconds)], []
    for attempt, (start, end) in enumerate(pairwise(edges), start=1):
        verdict = (
            StoredVerdict(1, StoredCause("OSError: no shard", names[-1], 1))
            if end < 1
            else StoredVerdict()
        )
        phases.append(StoredPhase("train", start * seconds, end * seconds, attempt, verdict))
        for part in range(round(start * 400) + 12, round(end * 400) - 4):
            length, late = seconds / 400, 0.3 * (slow is not None and part > 200)
            paused = length * (0.7 if part % 50 == 0 else 1 if part % 50 == 1 else 0)
            steps = round(30 * (1 - paused / length) / (1 + late) * chance.uniform(0.96, 1.04))
            times = length - paused, 0.06 * (length - paused), paused
            stretches.append(Stretch(part * length, (part + 1) * length, attempt, steps, *times))
    lateness = []
    for n, host in enumerate(names):
        ranks = tuple(range(n * each, (n + 1) * each))
        shares = tuple(0.3 if rank == slow else chance.gauss(0, 0.01) for rank in ranks)
        lateness.append(Lateness(host, ranks, shares))
    steps = sum(stretch.steps for stretch in stretches)
    named = {"named_at": steps * 6 // 10, "last_seen_at": steps}
    training = Training(
        steps,
        Seconds(*(share * seconds for share in (0.05, 0.03, 0.78, 0.05, 0.04, 0, 0.04, 0.01))),
        ()
        if slow is None
        else (Straggler(slow, names[slow // each], "input", PLACE, 0.3, **named),),
        stretches=tuple(stretches),
        lateness=tuple(lateness) if hosts * each > 1 else (),
    )
    records = []
    for host in names:
        base, leak = chance.uniform(18, 26), 0.17 * (host == names[-1])
        used = tuple(int(GIB * min(2 + 2 * n, base + leak * n)) for n in range(200))
        times = tuple(seconds * (n + 1) / 200 for n in range(200))
        memory = Memory(96 * GIB, times, tuple(it + 8 * GIB for it in used), used, 64 * GIB)
        gpus = tuple(Gpu(n, 80 * GIB, times, (0.9,) * 200, used) for n in range(each * has_gpus))
        facts = FORMAT, "0.1.0", "job", host, names, "ml.c5.9xlarge", 1.75e9
        record = Record(*facts, None, tuple(phases), StoredVerdict())
        records.append(replace(record, memory=memory, gpus=gpus))
    return [replace(records[0], training=replace(training, **changes)), *records[1:]]


def running(hosts, each, stuck=None, **options):
    """The job still trains, but rank `stuck` has made no step for 100 s."""
    chance, records = random.Random(0), []
    lines = (Line("train.py:58 in train", "compute", 0.6), Line("", "wait", 0.25))
    for n, record in enumerate(trained(hosts, each, lines=lines, **options)):
        now, ranks = record.seconds, []
        for rank in range(n * each, (n + 1) * each):
            place = f"model.py:{chance.randrange(40)} in forward"
            own = (
                (PLACE, 900, now - 100)
                if rank == stuck
                else (place, 1000 + n % 5, now - chance.random())
            )
            ranks.append(RankStatus(rank, "running", *own, 4 * GIB, 0.9))
        phases = (*record.phases[:-1], replace(record.phases[-1], verdict=None))
        live = {"updated": record.started + now, "ranks": tuple(ranks)}
        records.append(replace(record, phases=phases, verdict=None, **live))
    return records


def stored(folder, records):
    folder.mkdir(parents=True, exist_ok=True)
    for number, record in enumerate(records, start=1):
        (folder / f"algo-{number}.json").write_text(json.dumps(dump(record)))
    return folder
