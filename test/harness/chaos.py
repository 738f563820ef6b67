"""Trains on 3 hosts under one seeded fault a run, and counts all that goes wrong."""

import argparse
import random
import shutil
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness import sandbox
from harness.cgroup import memory_limit
from harness.cluster import ENTRYPOINT, Cluster
from harness.waiting import wait_until

MODES = ("cold", "warm", "mpi")
# Faults that a restart must mend, with what their reason must say.
MENDABLE = {
    "exception": "ValueError: injected",
    "sigkill": "SIGKILL",
    "segfault": "SIGSEGV",
    "oom": "Out of memory: the kernel",
    "hang": "did not arrive",
    "stopped rank": "is stopped",
    "misorder": "Ranks disagree",
}

LOSSES = ("cut link", "killed supervisor", "frozen host")
FROM_OUTSIDE = (*LOSSES, "stop", "paused supervisor")
FAULTS = (*MENDABLE, "full disk", *FROM_OUTSIDE, "none")
# Where the script is. At "launch" it has not begun, and at "exit" it has left its group.
IN_GROUP = ("resume", "step", "checkpoint", "finish")
IN_SCRIPT = ("start-up", *IN_GROUP, "exit")
MOMENTS = ("launch", *IN_SCRIPT)
COUNTS = (
    *("false success", "false failure", "wrong culprit"),
    *("past its deadline", "leaked processes", "different weights"),
)
HOSTS, STEPS, DEADLINE, HOST_TIMEOUT = 3, 40, 180, 8
# PID 1 stays when the supervisor has gone, so that what it leaks can be seen.
INIT = ["sh", "-c", '"$@"; echo $? > $HOME/exit; mv $HOME/exit $HOME/code; exec tail -f /dev/null']
SCRIPT = f"""
    import ctypes, os, signal, time, marks, torch, torch.distributed as dist

    def strike(fault):
        if fault == "exception":
            raise ValueError("injected")
        if fault == "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "segfault":
            ctypes.string_at(0)
        if fault == "oom":
            hoard = [b"x" * 2**26 for _ in range(64)]
        if fault == "hang":
            time.sleep(999)
        if fault == "stopped rank":
            os.kill(os.getpid(), signal.SIGSTOP)
        if fault == "misorder":
            dist.broadcast(torch.zeros(8), 0 if marks.RANK else 1)
        if fault == "full disk":
            open("/opt/ml/output/filler", "wb").write(bytes(2**22))
        marks.mark("moment")
        marks.await_marks("struck")

    def at(moment, step=0):
        restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
        if f"{{marks.RANK}} {{moment}} {{step}} {{restarts}}" == os.environ["AT"]:
            strike(os.environ["FAULT"])

    at("launch"), at("start-up")
    dist.init_process_group("gloo")
    stop = []
    signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
    dist.barrier()
    at("resume")
    path = marks.SHARED / "checkpoint.pt"
    first, weights = torch.load(path) if path.exists() else (0, torch.zeros(8))
    dist.barrier()
    for step in range(first, {STEPS}):
        at("step", step)
        data = torch.randn(7, generator=torch.Generator().manual_seed(step * 10 + marks.RANK))
        update = torch.cat([(data - weights[:7]) / 10, torch.tensor([float(len(stop))])])
        dist.all_reduce(update)
        weights[:7] += update[:7]
        if update[7] or step % 5 == 0:
            part = path.with_suffix(f".{{marks.RANK}}")
            torch.save((step + 1, weights), part)
            at("checkpoint", step)
            if marks.RANK == 0:
                part.replace(path)
        if update[7]:
            break
    else:
        marks.mark("weights", weights.tolist())
    at("finish")
    dist.barrier()
    dist.destroy_process_group()
    at("exit")
"""


@dataclass(frozen=True)
class Trial:
    mode: str
    fault: str
    rank: int = 0
    moment: str = "never"
    step: int = 0

    @classmethod
    def of(cls, seed):
        dice = random.Random(seed)
        mode, fault = dice.choice(MODES), dice.choice(FAULTS)
        if fault == "none":
            return cls(mode, fault)
        possible = MOMENTS if fault in FROM_OUTSIDE else IN_SCRIPT
        moment = dice.choice(IN_GROUP if fault == "misorder" else possible)
        steps = {"step": range(STEPS), "checkpoint": range(0, STEPS, 5)}.get(moment, [0])
        return cls(mode, fault, dice.randrange(HOSTS), moment, dice.choice(steps))

    @property
    def words(self):
        """Once the other ranks have exited, none waits for one that hangs: its place must do."""
        alone = (self.fault, self.moment) == ("hang", "exit")
        return " in strike" if alone else MENDABLE[self.fault]


def prepare(cluster, trial):
    settings = {"max_restarts": 1, "hang_timeout": 3}
    # The script imports `marks` before torch, so its ranks are forked only with a preload.
    settings |= {"warm_start": True, "preload": "torch"} if trial.mode == "warm" else {}
    return cluster.prepare(
        SCRIPT,
        hosts=HOSTS,
        runner="mpi" if trial.mode == "mpi" else "torchrun",
        settings={**settings, "host_timeout": HOST_TIMEOUT, "stop_grace": 15},
        env={"FAULT": trial.fault, "AT": f"{trial.rank} {trial.moment} {trial.step} 0"},
        command=[*INIT, "-", *ENTRYPOINT],
    )


def outcome(job):
    """Wait for the job, and return its exit codes and the processes that it left."""
    files = [host.root / "code" for host in job.hosts]
    wait_until(lambda: all(file.exists() for file in files), job.logs, DEADLINE)
    try:
        wait_until(lambda: all(len(host.processes()) == 1 for host in job.hosts), timeout=10)
    except AssertionError:
        return [int(file.read_text()) for file in files], True
    return [int(file.read_text()) for file in files], False


def play(cluster, trial, expected_weights=None):
    """Return the counts that this trial raises, and the weights that it ends with."""
    job = prepare(cluster, trial)
    target = job[trial.rank]
    with ExitStack() as stack:
        if trial.fault == "oom":
            target.setup.append(stack.enter_context(memory_limit("1G")))
            stack.callback(job.close)
        if trial.fault == "full disk":
            target.setup.append("mount -t tmpfs -o size=1m tmpfs /opt/ml/output")
        job.start()
        try:
            if trial.fault in FROM_OUTSIDE:
                strike_from_outside(job, target, trial)
            codes, leaked = outcome(job)
        except AssertionError:
            return ["past its deadline"], None
    found = ["leaked processes"] * leaked
    if trial.fault in LOSSES:
        witnesses = [h for h in job.hosts if h is not target or trial.fault == "frozen host"]
        found += ["false success"] * (0 in codes)
        named = all(f"error: Lost the host {target.name}" in host.log for host in witnesses)
        return found + ["wrong culprit"] * (not named), None
    if trial.fault == "full disk":  # A restart would only fill it again.
        said = ("The disk at /opt/ml/output is full", f"rank {trial.rank} on {target.name}")
        ends = [host.log.rpartition("trainlaunch: error:")[2] for host in job.hosts]
        found += ["false success"] * (0 in codes)
        named = all(words in end for words in said for end in ends)
        return found + ["wrong culprit"] * (not named), None

    # Before the script has a handler, a stop leaves nothing saved, and the job must say so.
    unsaved = trial.fault == "stop" and trial.moment in ("launch", "start-up")
    found += ["false success"] * (unsaved and 0 in codes)
    found += ["false failure"] * (set(codes) != {143 if unsaved else 0})
    for host in job.hosts:
        warning, restarted, _ = host.log.partition("Restarting all ranks")
        reason = warning.rpartition("trainlaunch: warning:")[2]
        if trial.fault not in MENDABLE:
            found += ["false failure"] * bool(restarted)
        elif not restarted:
            found += ["false success"] * (not any(codes))
        elif trial.words not in reason or f"rank {trial.rank} on {target.name}" not in reason:
            found += ["wrong culprit"]
    if trial.fault == "stop" and not job.marks("weights"):
        stopped, job = job, prepare(cluster, Trial(trial.mode, "none"))
        if not unsaved:
            shutil.copy(stopped.shared / "checkpoint.pt", job.shared)
        found += ["false failure"] * any(outcome(job.start())[0])
    weights = job.marks("weights")
    found += ["different weights"] * bool(expected_weights and weights != expected_weights)
    return sorted(set(found)), weights


def strike_from_outside(job, target, trial):
    if trial.moment == "launch":
        target.wait_for_log("  command: ")
    else:
        job.wait_for_marks("moment")
    supervisor = target.processes()[0].children()[0]
    if trial.fault == "cut link":
        job.network.cut(target.name)
    elif trial.fault == "killed supervisor":
        supervisor.kill()
    elif trial.fault == "stop":
        supervisor.terminate()
        target.wait_for_log("Stopping")
        if trial.moment in ("launch", "start-up"):  # It must not race the signal to its handler.
            return
    elif trial.fault == "paused supervisor":
        with frozen([supervisor]):
            job.mark("struck")
            time.sleep(HOST_TIMEOUT / 2)  # The pause is the fault.
    else:
        others = [host.root / "code" for host in job.hosts if host is not target]
        with frozen([supervisor, *supervisor.children(recursive=True)]):
            wait_until(lambda: all(file.exists() for file in others), job.logs, DEADLINE)
    job.mark("struck")


@contextmanager
def frozen(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
    yield
    for process in reversed(processes):
        with suppress(psutil.NoSuchProcess):
            process.resume()


def undisturbed_weights(folder):
    with closing(Cluster(folder)) as cluster:
        found, weights = play(cluster, Trial("warm", "none"))
    assert not found
    assert len(weights) == HOSTS
    return weights


def main():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; each next adds 1")
    options = parser.parse_args()
    sandbox.enter()
    root = Path(tempfile.mkdtemp(prefix="trainlaunch-chaos-"))
    expected = undisturbed_weights(root / "undisturbed")
    counts = Counter()
    for seed in range(options.seed, options.seed + options.runs):
        trial, folder = Trial.of(seed), root / str(seed)
        with closing(Cluster(folder)) as cluster:
            found, _ = play(cluster, trial, expected)
        counts.update(found)
        print(seed, trial, f"{found}: see {folder}" if found else "ok", flush=True)
        if not found:
            shutil.rmtree(folder)
    print("\n".join(f"{name}: {counts[name]}" for name in COUNTS))
    if counts:
        raise SystemExit(1)
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
