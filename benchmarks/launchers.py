"""Runs each contender in turn on the same work, and prints medians, spread and ratios."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import public
import realistic
from contenders import ALL_REDUCE, VENVS, prepare
from harness import Cluster, dropin, sandbox
from incumbent_mpi import bake_in_ssh
from training import categories, running_out, stalls, step_cost, stragglers, traceml

from trainlaunch.bundle.build import build_bundle
from trainlaunch.diagnose.evidence import Call, RankState
from trainlaunch.diagnose.hang import explain_hang

FIRST_LINE = "import time, marks; marks.mark('reduced0', time.monotonic())"


def start_up(cluster, who, hosts, ranks):
    job = prepare(cluster, who, ALL_REDUCE, hosts, ranks)
    start = time.monotonic()
    # Not until the end: under bare torchrun, Gloo can abort a rank at exit and strand its peers.
    job.start().wait_for_marks("reduced0", hosts * ranks)
    return max(job.marks("reduced0").values()) - start


def start_by_c10d(cluster, who):
    job = dropin.prepare(cluster, ALL_REDUCE, *dropin.C10D, hosts=2)
    for host in job.hosts if who == "torchrun" else ():
        host.command[: len(dropin.OURS)] = dropin.REAL
    start = time.monotonic()
    return max(job.start().wait_for_marks("reduced0", 2).marks("reduced0").values()) - start


def from_bundle(cluster, who, runner):
    """As in AWS's images, Python writes no bytecode. Every bundle is unpacked anew."""
    script = ALL_REDUCE if runner == "torchrun" else FIRST_LINE
    job = prepare(cluster, "cold", script, ranks=2 if runner == "torchrun" else None, runner=runner)
    host = job[0]
    host.env["PYTHONDONTWRITEBYTECODE"] = "1"
    (host.root / "var-tmp").mkdir()
    host.setup.append(f"mount --bind {host.root}/var-tmp /var/tmp")
    if who == "bundle":
        (host.root / "trainlaunch.pyz").write_bytes(build_bundle())
        host.command = [sys.executable, str(host.root / "trainlaunch.pyz"), "train"]
    start = time.monotonic()
    return min(job.start().wait_for_marks("reduced0").marks("reduced0").values()) - start


def recovery(cluster):
    crash = """
    dist.barrier()
    if (marks.RANK, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (3, "0"):
        marks.mark("crashed", time.monotonic())
        raise ValueError
    dist.barrier()
    """
    job = prepare(cluster, "warm", ALL_REDUCE + crash, 2, 2, max_restarts=1).start().expect(0)
    return max(job.marks("reduced1").values()) - job.marks("crashed")[3]


def idle_memory(cluster, who):
    job = prepare(cluster, who, ALL_REDUCE + "    marks.forever()", 1, 8).start()
    processes = job.wait_for_marks("reduced0", 8)[0].processes()
    return sum(process.memory_full_info().pss for process in processes) / 2**20


def trivial_mpi(cluster, who):
    job = prepare(cluster, who, "pass", 2, runner="mpi")
    if who == "incumbent":
        bake_in_ssh(job)
    start = time.monotonic()
    job.start().expect(0)
    return time.monotonic() - start


def many_hosts(cluster, hosts):
    script = """
        import marks
        marks.mark("up")
        marks.await_marks("go") if marks.RANK == 5 else marks.forever()
        raise AssertionError
    """
    job = prepare(cluster, "cold", script, hosts, runner="mpi")
    start = time.monotonic()
    job.start().wait_for_marks("up", hosts)
    joined = time.monotonic()
    memory = job[0].processes()[0].memory_info().rss / 2**20
    job.mark("go")
    job.expect(1)
    assert all(host.reason.startswith("AssertionError") for host in job.hosts)
    return joined - start, time.monotonic() - joined, memory


def time_to_end(cluster, fault):
    script = f"""{ALL_REDUCE}
    if marks.RANK == 3:
        marks.mark("fault", time.monotonic())
        {fault}
    dist.barrier()
    """
    job = prepare(cluster, "cold", script, 2, 2, hang_timeout=10).start().expect(1)
    return time.monotonic() - job.marks("fault")[3]


def flat_out(cluster, who, statement):
    script = f"""
        import logging, sys, time, marks
        logging.basicConfig(stream=sys.stdout, level="INFO")
        logging.info("ValueError")
        start = time.monotonic()
        for step in range(200_000):
            {statement}(f"step {{step}} loss 0.1234 accuracy 0.9876 rate 0.0001")
        marks.mark("took", time.monotonic() - start)
    """
    job = prepare(cluster, who, script, runner="process")
    if who != "cold":
        job[0].command = [
            "python",
            *(["-u"] if who == "unbuffered" else []),
            "/opt/ml/code/train.py",
        ]
    # A container's stdout is a pipe.
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as log:
        return job[0].start(stdout=log.stdin).wait().job.marks("took")[0]


def supervisor_cost(cluster, **settings):
    script = (
        ALL_REDUCE
        + """
    for _ in range(2**13):
        os.write(1, (b"x" * 127 + b"\\n") * 512)
    marks.mark("up")
    marks.forever()
    """
    )
    job = prepare(cluster, "cold", script, 1, 2, **settings)
    job[0].start(stdout=subprocess.DEVNULL)
    supervisor = job.wait_for_marks("up", 2)[0].processes()[0]
    clock = ~supervisor.pid << 3 | 2
    before = time.clock_gettime(clock)
    time.sleep(30)
    return supervisor.memory_info().rss / 2**20, (time.clock_gettime(clock) - before) / 30 * 100


def step_time(cluster, who):
    script = (
        ALL_REDUCE
        + """
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
    batch, times = torch.ones(2048, 512), []
    for _ in range(200):
        start = time.perf_counter()
        model(batch).sum().backward()
        times.append(time.perf_counter() - start)
    marks.mark("step", 1000 * sum(times[50:]) / len(times[50:]))
    """
    )
    return prepare(cluster, who, script, hang_timeout=60).start().wait().marks("step")[0]


def probe_share(cluster):
    """Step times vary by more than the probe costs, so read its own thread's clock too."""
    script = (
        ALL_REDUCE
        + """
    probe = sorted(map(int, os.listdir("/proc/self/task")))[1]
    used = lambda: int(open(f"/proc/self/task/{probe}/schedstat").read().split()[0]) / 1e9
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
    before, start = used(), time.monotonic()
    while time.monotonic() < start + 10:
        model(torch.ones(2048, 512)).sum().backward()
    marks.mark("share", 100 * (used() - before) / (time.monotonic() - start))
    """
    )
    return prepare(cluster, "cold", script, hang_timeout=60).start().wait().marks("share")[0]


def helper_start(cluster, name):
    """A helper of the script's, with the bootstrap hook or in an environment that keeps it out."""
    script = f"""
    import marks, os, statistics, subprocess, sys, time
    env = dict(os.environ)
    if {name == "plain"}:
        del env["_trainlaunch_probe"]
        env["PYTHONPATH"] = os.getcwd()
    def median(command, runs):
        def once():
            start = time.perf_counter()
            subprocess.run([sys.executable, *command], env=env, check=True, capture_output=True)
            return 1000 * (time.perf_counter() - start)
        return statistics.median(once() for _ in range(runs))
    marks.mark("ms", [median(["-c", "pass"], 100), median(["-m", "pip", "--version"], 10)])
    """
    return tuple(cluster.run(script).expect(0).marks("ms")[0])


def verdict(_):
    def state(rank):
        last = 99 if rank == 7777 else 100
        calls = [Call("gloo 0", n, "all_reduce", "", "same", n == 100) for n in range(69, last + 1)]
        stack = ("train.py:9 in <module>", f"train.py:{last} in step")
        return RankState(
            rank, f"algo-{rank // 8}", stack=stack, calls=tuple(calls), reached={"gloo 0": last}
        )

    states = [state(rank) for rank in range(10_000)]
    start = time.perf_counter()
    assert explain_hang(states, "No progress").rank == 7777
    return time.perf_counter() - start


def each(measure, *names, **options):
    return {name: partial(measure, who=name, **options) for name in names}


# Name: the titles of its measures, and its contenders. Ratios are to the first of those.
LAUNCHERS = ("incumbent", "torchrun", "cold", "warm")
BENCHMARKS = {
    "start-2": (
        ["Start to first all-reduce, 1 x 2, s"],
        each(start_up, *LAUNCHERS, hosts=1, ranks=2),
    ),
    "start-default": (
        ["Start to first all-reduce, 1 x 2, default settings, s"],
        each(start_up, "torchrun", "cold", hosts=1, ranks=2),
    ),
    "dropin": (
        ["A torchrun command line to first all-reduce, 1 x 2, static, s"],
        each(start_up, "torchrun", "dropin", hosts=1, ranks=2),
    ),
    "dropin-c10d": (
        ["A torchrun command line to first all-reduce, 2 x 1, c10d, s"],
        each(start_by_c10d, "torchrun", "dropin"),
    ),
    "start-8": (
        ["Start to first all-reduce, 1 x 8, s"],
        each(start_up, *LAUNCHERS, hosts=1, ranks=8),
    ),
    "bundle-script": (
        ["Start to the script's first line, process runner, s"],
        each(from_bundle, "installed", "bundle", runner="process"),
    ),
    "bundle-torchrun": (
        ["Start to first all-reduce, 1 x 2, s"],
        each(from_bundle, "installed", "bundle", runner="torchrun"),
    ),
    "recovery": (
        ["New launch, or crash, to next all-reduce, 2 x 2, s"],
        {**each(start_up, "torchrun", hosts=2, ranks=2), "warm": recovery},
    ),
    "restart": (
        ["Crash to next all-reduce, 1 x 2, Lightning and Trainer imported, s"],
        each(realistic.restart, "cold", "warm"),
    ),
    "install": (
        ["Start to first all-reduce, 1 x 2, those imports and five packages to install, s"],
        each(realistic.install, "incumbent", "cold", "warm"),
    ),
    "ready": (
        ["2 ranks of those imports and their launcher, PSS, MiB"],
        {"no restarts": partial(realistic.memory, restarts=0), "ready": realistic.memory},
    ),
    "disturbance": (
        ["Steps that keep all cores busy, while ranks get ready, ms"],
        {name: partial(realistic.disturbance, preload=name) for name in ("none", "auto")},
    ),
    "goodput": (
        ["Time in steps, Trainer on 2 x 1, a crash a minute for 10 minutes, %", "Time lost, %"],
        each(realistic.goodput, "torchrun", "warm"),
    ),
    "memory": (
        ["8 idle ranks and their launcher, PSS, MiB"],
        each(idle_memory, "torchrun", "warm"),
    ),
    "mpi": (["Trivial MPI job, 2 hosts, s"], each(trivial_mpi, "incumbent", "cold")),
    "hosts": (
        ["Start to all ranks running, s", "Failure to all hosts ended, s", "Leader's RSS, MiB"],
        {f"{count} hosts": partial(many_hosts, hosts=count) for count in (8, 64)},
    ),
    "ending": (
        ["Fault to all hosts ended, 2 x 2, hang_timeout=10, s"],
        {
            "exception": partial(time_to_end, fault="1 / 0"),
            "hang": partial(time_to_end, fault="marks.forever()"),
        },
    ),
    "logging": (
        ["200,000 lines by logging, s"],
        each(flat_out, "python", "cold", statement="logging.info"),
    ),
    "print": (
        ["200,000 lines by print, s"],
        each(flat_out, "unbuffered", "python", "cold", statement="print"),
    ),
    "supervisor": (
        [
            "Supervisor's RSS after 1 GiB of output, MiB",
            "Its CPU when the job is quiet, % of a core",
        ],
        {"default": supervisor_cost, "hang_timeout": partial(supervisor_cost, hang_timeout=600)},
    ),
    "probe": (["DDP step, ms"], each(step_time, "torchrun", "cold")),
    "probe-cpu": (["The probe's thread, % of step time"], {"hang_timeout": probe_share}),
    "helper": (
        ["An empty Python below the script, ms", "pip --version below the script, ms"],
        {name: partial(helper_start, name=name) for name in ("plain", "trainlaunch")},
    ),
    "verdict": (["Hang verdict for 10,000 ranks, s"], {"trainlaunch": verdict}),
}
# These print their own tables, and each has its own number of runs.
TRAINING = {
    "stragglers": stragglers.slowdowns,
    "clean": stragglers.clean,
    "categories": categories.measure,
    "step_cost": step_cost.measure,
    "healthy": stalls.healthy,
    "hangs": stalls.hangs,
    "traceml": traceml.measure,
    "running_out": running_out.failures,
    "running_out-peers": running_out.peers,
    "ahead": running_out.warnings,
    "levelling_off": running_out.clean,
}
# A first run of each of these decides its contenders.
PUBLIC = {"nanogpt": public.NANOGPT, "trl": public.TRL}
RUNS = 5
ON_REQUEST = ("traceml", "running_out-peers", "goodput", *PUBLIC)


def run(titles, contenders):
    results = {name: [] for name in contenders}
    for _ in range(OPTIONS.runs or RUNS):
        for name, measure in contenders.items():
            with tempfile.TemporaryDirectory() as folder, closing(Cluster(Path(folder))) as cluster:
                result = measure(cluster)
            results[name].append(result if isinstance(result, tuple) else (result,))
    for index, title in enumerate(titles):
        print(f"{title} ({OPTIONS.runs or RUNS} runs each)")
        columns = {name: [row[index] for row in rows] for name, rows in results.items()}
        base = statistics.median(next(iter(columns.values())))
        for name, values in columns.items():
            median, spread = statistics.median(values), f"{min(values):.3g} to {max(values):.3g}"
            print(f"  {name:13}{median:9.4g}  ({spread})  x {median / base:.3f}", flush=True)


def absolute(path):
    return Path(path).absolute()


if __name__ == "__main__":
    names = [*BENCHMARKS, *TRAINING, *PUBLIC]
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="BENCHMARK", help=", ".join(names))
    parser.add_argument("--runs", type=int, help=f"or scenarios; {RUNS} for most benchmarks")
    parser.add_argument("--seed", type=int, default=0, help="of the first scenario")
    parser.add_argument("--jobs", type=int, default=3, help="scenarios that run side by side")
    parser.add_argument("--incumbent", type=absolute, default=VENVS["incumbent"])
    parser.add_argument("--traceml", type=absolute, default=".venvs/traceml")
    parser.add_argument("--public", type=absolute, default=".venvs/public")
    parser.add_argument("--ft-launcher", type=absolute, default=".venvs/ft-launcher")
    parser.add_argument("--nanogpt", type=absolute, default=os.getenv("NANOGPT", ".venvs/nanoGPT"))
    OPTIONS = parser.parse_args()
    VENVS["incumbent"] = OPTIONS.incumbent
    sandbox.enter()
    print(f"{os.cpu_count()} cores, Python {sys.version.split()[0]}")
    for name in OPTIONS.names or [name for name in names if name not in ON_REQUEST]:
        if name in TRAINING:
            TRAINING[name](OPTIONS)
        elif name in PUBLIC:
            public.compare(PUBLIC[name], run, OPTIONS)
        else:
            run(*BENCHMARKS[name])
