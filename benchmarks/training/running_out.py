"""Seeded jobs that run out of memory or disk: who is named, and how early the warning comes."""

import json
import re
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness import dropin, shortages

from training.jobs import Jobs

# What TraceML's README asks of a plain PyTorch loop.
TRACED = {
    "import numpy": 'import traceml_ai as traceml\ntraceml.init(mode="auto")\nimport numpy',
    "        output = model(batch)\n"
    "        loss = output.square().mean()\n"
    "        optimizer.zero_grad()\n"
    "        loss.backward()\n"
    "        optimizer.step()\n": "        with traceml.trace_step(model):\n"
    "            output = model(batch)\n"
    "            loss = output.square().mean()\n"
    "            optimizer.zero_grad()\n"
    "            loss.backward()\n"
    "            optimizer.step()\n",
}
# A peer has other words than ours, so it gets credit for any that point the right way.
IN_ANY_WORDS = {
    "tensor leak": (r"(?i)leak|creep|grow", None),
    "large model": (r"(?i)model is too|parameters|weights|optimizer state", ""),
    "large batch": (r"(?i)batch size|activations", ""),
    "worker leak": (r"(?i)leak|creep|grow|out of memory", r"(?i)worker"),
    "rank leak": (r"(?i)leak|creep|grow|out of memory", r"(?i)rank\W*0"),
    "child leak": (r"(?i)leak|creep|grow|out of memory", r"(?i)child of|uploader"),
    "shared memory": (r"(?i)shared memory", r"(?i)held by"),
    "disk": (r"(?i)no space left|disk is full", None),
    "inodes": (r"(?i)inode", None),
}
WARNING = re.compile(r"will (run out|be full)|no room for the next save")


def _run(scenario, command=None, script=None):
    """Give a peer's output. Of ours, give the exit, reason, record and seconds after a warning."""
    with Jobs() as jobs:
        job = jobs.cluster.prepare(script or scenario.script)
        host, warned = job[0], None
        if command:
            host.command, host.cwd = command, "/opt/ml/code"
            host.env["PATH"] = f"{command[0].rpartition('/')[0]}:{host.env['PATH']}"
        with scenario.limiting(job):
            job.start()
            start = time.monotonic()
            while host.code is None and time.monotonic() < start + 600:
                time.sleep(0.2)
                if not warned and WARNING.search(host.log):
                    warned = time.monotonic()
            left = time.monotonic() - warned if warned else 0
            if command:
                return host.log + "".join(p.read_text() for p in host.base.rglob("*summary.txt"))
            record = json.loads((host.base / "output/data/trainlaunch/algo-1.json").read_text())
            return host.code, host.reason if host.code else "", record, left


def _each(make, options, runs, run=_run):
    todo = [make(options.seed + n) for n in range(options.runs or runs)]
    with ThreadPoolExecutor(options.jobs) as pool:
        yield from zip(todo, pool.map(run, todo), strict=True)


def _print_scores(who, results):
    runs, right = Counter(name for name, _ in results), Counter(name for name, ok in results if ok)
    by_kind = ", ".join(f"{name} {right[name]}/{count}" for name, count in runs.items())
    print(f"{who} named the kind and the owner in {right.total()} of {runs.total()}: {by_kind}")


def failures(options):
    results = []
    for scenario, (_, reason, _, _) in _each(shortages.failure, options, 60):
        summary = reason.partition("\n\n")[0]
        results.append((scenario.name, scenario.is_explained_by(summary)))
        if not results[-1][1]:
            print(scenario, summary, sep="\n", flush=True)
    _print_scores("trainlaunch", results)


def peers(options):
    def traced(scenario):
        script = scenario.script
        for old, new in TRACED.items():
            assert script.count(old) == 1, old
            script = script.replace(old, new)
        return _run(scenario, [str(options.traceml / "bin/traceml"), "run", "train.py"], script)

    def plain(scenario):
        return _run(scenario, [*dropin.REAL, "--master-addr=127.0.0.1", "train.py"])

    for who, run in (("torchrun", plain), ("TraceML, with the script edited,", traced)):
        results = []
        for scenario, log in _each(shortages.failure, options, 60, run):
            kind, owner = IN_ANY_WORDS[scenario.name]
            # The lines of the script that a traceback quotes are no diagnosis.
            said = re.sub(r'(?m)^ +File ".*\n( {4}.*\n)*', "", log)
            owner = scenario.owner.replace("`", r"\b") if owner is None else owner
            results.append((scenario.name, bool(re.search(kind, said) and re.search(owner, said))))
        _print_scores(who, results)


def warnings(options):
    shares = []
    for scenario, (_, _, record, left) in _each(shortages.steady, options, 30):
        stretches = record["training"]["stretches"]
        shares.append(left / (stretches[-1]["end"] - stretches[0]["start"]))
        if shares[-1] < 1 / 3:
            print(f"{shares[-1]:.0%} left: {scenario}", flush=True)
    early = sum(share >= 1 / 3 for share in shares)
    print(f"{early} of {len(shares)} were warned of with a third of the time left.")
    print(f"The median had {statistics.median(shares):.0%} left, and the worst {min(shares):.0%}.")


def clean(options):
    tally = Counter()
    for scenario, (code, reason, record, _) in _each(shortages.clean, options, 100):
        outcome = "FAILED" if code else "with a finding" if record["findings"] else "left alone"
        tally[outcome] += 1
        if code or record["findings"]:
            print(scenario, reason, record["findings"], sep="\n", flush=True)
    print(f"Clean jobs: {dict(tally)}")
