"""Composes training scripts from things that real ones do, and runs each under torchrun and us.

The exit status, the final weights, what each part saw and each rank's stderr must agree, but for
what the probe openly adds. The parts are in `test/jobs/scripts/habits.py`.
"""

import argparse
import difflib
import json
import random
import re
import shutil
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from harness import dropin, sandbox
from harness.cluster import Cluster
from harness.waiting import wait_until

HABITS = (Path(__file__).parents[1] / "jobs/scripts/habits.py").read_text()
PARTS = tuple(re.findall(r"(?m)^@part\ndef (\w+)", HABITS))
PLAIN = "torchrun"
# The last is there to show that a script agrees with itself.
MODES = ("dropin", "train", PLAIN)

_OWN_STDERR = """\
import os
if __name__ == "__main__":
    _log = "../model/stderr." + os.environ.get("RANK", "0")
    os.dup2(os.open(_log, os.O_CREAT | os.O_WRONLY | os.O_APPEND), 2)
"""
_GEVENT = "import gevent.monkey; gevent.monkey.patch_all()"
# Each comes before the script's imports, and so before the probe has seen torch.
OPENINGS = {
    "": "",
    "gevent before torch": _GEVENT,
    "gevent after torch": f"import torch; {_GEVENT}",
    "an early default timeout": "import socket; socket.setdefaulttimeout(0.001)",
    "an early profile of threads": (
        "import sys, threading\n"
        "def _note(frame, *_):\n"
        "    sys.setprofile(None)\n"
        "    thread = threading.current_thread()\n"
        "    if thread.daemon and thread.name != 'QueueFeederThread':\n"
        "        print('profiled', thread.name, file=sys.stderr)\n"
        "threading.setprofile(_note)"
    ),
}
# The other parts fork or count threads, which gevent changes even under plain torchrun.
_BESIDE_GEVENT = (
    "cycles_that_commit",
    "cycles_that_note_their_thread",
    "finalizers_of_locals",
    "collector_settings",
    "caught_exits",
    "failing_helpers",
    "copies",
    "mocked_clocks",
    "default_timeout_of_sockets",
    "compiled_step",
    "additions",
)
# Each has its exit code. Only rank 0 fails, so that no peer's failure cuts a traceback short.
ENDINGS = {
    "return": ("pass", 0),
    "exception": ("if RANK == 0: raise ValueError('bad shard')", 1),
    "exit": ("sys.exit(0 if RANK else 3)", 3),
    "exit with text": ("sys.exit(None if RANK else 'no data')", 1),
}
# A job is given up once rank 0 has spent so many seconds on one part.
_LONGEST_PART = 60


@dataclass(frozen=True)
class Script:
    parts: tuple[str, ...]
    opening: str = ""
    ending: str = "return"
    optimizer: str = "SGD"
    workers: int = 0
    ranks: int = 1
    distributed: bool = False
    # Then the launcher's own lines are not mixed with the script's.
    has_own_stderr: bool = True

    @classmethod
    def of(cls, seed):
        draw = random.Random(seed)
        (opening,) = draw.choices(list(OPENINGS), weights=(6, 1, 1, 1, 1))
        workers, ranks = draw.choice((0, 0, 1, 2)), draw.choice((1, 2))
        if "gevent" in opening or "timeout" in opening:
            workers = 0  # Either can break the sockets by which torch's workers send their batches.
        if "gevent" in opening:
            parts = [*draw.sample(_BESIDE_GEVENT, 4), "waiting_for_greenlets"]
        else:
            parts = draw.sample([name for name in PARTS if name != "waiting_for_greenlets"], 9)
        return cls(
            parts=tuple(draw.sample(parts, len(parts))),
            opening=opening,
            ending=draw.choice(["return", *ENDINGS]),
            optimizer=draw.choice(("SGD", "AdamW", "Descent")),
            workers=workers,
            ranks=ranks,
            distributed=ranks > 1 or draw.random() < 0.5,
        )

    @property
    def text(self):
        options = {name: getattr(self, name) for name in ("optimizer", "workers", "distributed")}
        call = f"main([{', '.join(self.parts)}], **{options})"
        ending = f'if __name__ == "__main__":\n    {call}\n    {ENDINGS[self.ending][0]}\n'
        return "\n".join(
            (_OWN_STDERR * self.has_own_stderr, OPENINGS[self.opening], HABITS, ending)
        )

    def code_under(self, mode):
        """torchrun gives 1 for any failure, where we pass on the rank's own code."""
        code = ENDINGS[self.ending][1]
        return min(code, 1) if mode == PLAIN else code

    def __str__(self):
        loop = f"{self.optimizer}, {self.ranks} rank(s), {self.workers} worker(s)"
        return ", ".join(filter(None, (loop, self.opening, *self.parts, self.ending)))


@dataclass(frozen=True)
class Outcome:
    # None if the job never ended.
    code: int | None
    # By rank: what each part saw, the weights, and the lines of stderr.
    seen: list[dict]
    log: str


def _seen_by(rank, folder):
    def text(name):
        path = folder / f"{name}.{rank}"
        return path.read_text(errors="replace") if path.exists() else ""

    return {**dict(map(json.loads, text("seen").splitlines())), "stderr": _steady(text("stderr"))}


def _steady(stderr):
    """Leave out what differs between two runs of plain torchrun: times, pids and addresses."""
    # From Python 3.12, os.fork warns of any other thread, and ours is openly there.
    stderr = re.sub(
        r"(?m)^.*DeprecationWarning: This process .* multi-threaded.*\n.*\n", "", stderr
    )
    return re.sub(r"0x[0-9a-f]+|[\d-]+ \d\d:\d\d:[\d.]+( \d+(:\d+)?)?", "#", stderr).splitlines()


def _await_end_or_hang(host):
    def progress():
        path = host.base / "model/seen.0"
        return host.code, path.exists() and path.stat().st_size

    with suppress(AssertionError):  # What the ranks have seen so far shows where they hang.
        while (before := progress())[0] is None:
            wait_until(lambda: progress() != before, timeout=_LONGEST_PART)


def run(script, folder, mode, env=None):
    """The mode may also be `process`, the cheapest, for a script that has no process group."""
    env = {"OMP_NUM_THREADS": "1", **(env or {})}
    with closing(Cluster(folder)) as cluster:
        if mode in ("train", "process"):
            runner = "torchrun" if mode == "train" else mode
            job = cluster.prepare(script.text, runner=runner, ranks=script.ranks, env=env)
        else:
            job = dropin.prepare(cluster, script.text, f"--nproc-per-node={script.ranks}", env=env)
            if mode == PLAIN:
                job[0].command[:2] = dropin.REAL
        _await_end_or_hang(host := job.start()[0])
        seen = [_seen_by(rank, host.base / "model") for rank in range(script.ranks)]
        return Outcome(host.code, seen, host.log)


def _lines(value):
    """Spread a value over lines, so that a difference shows only what differs."""
    if isinstance(value, dict):
        return [f"{name}: {line}" for name, item in value.items() for line in _lines(item)]
    if isinstance(value, list) and any(isinstance(item, (str, list)) for item in value):
        return [line for item in value for line in _lines(item)]
    return value.splitlines() if isinstance(value, str) else [json.dumps(value)]


def _without_our_additions(plain, ours):
    if "raised" in plain or "raised" in ours:
        return ours
    return {name: count - (count == plain[name] + 1) for name, count in ours.items()}


def differences(plain, ours):
    found = {}
    for rank, (expected, got) in enumerate(zip(plain.seen, ours.seen, strict=True)):
        for name, value in expected.items():
            if name not in got:
                found[f"rank {rank}, {name}"] = "It did not get through this."
                break
            seen = _without_our_additions(value, got[name]) if name == "additions" else got[name]
            if seen != value:
                lines = difflib.ndiff(_lines(value), _lines(seen))
                found[f"rank {rank}, {name}"] = " | ".join(x for x in lines if x[0] in "+-")
    return found


def _wrong_status(script, outcome, mode):
    code, expected = outcome.code, script.code_under(mode)
    how = f"{'no end' if code is None else code}, not {expected}"
    return {} if code == expected else {"exit status": how}


def _faults(script, plain):
    """A part that fails under plain torchrun would agree with anything that fails likewise."""
    found = _wrong_status(script, plain, PLAIN)
    for rank, seen in enumerate(plain.seen):
        for name in (*script.parts, "weights"):
            value = seen.get(name, {"raised": "It did not get through this."})
            if isinstance(value, dict) and "raised" in value:
                found[f"rank {rank}, {name}"] = value["raised"]
    return found


def disagreements(script, folder, modes):
    """What differs from plain torchrun, by mode and by rank and part."""
    plain = run(script, folder / "plain", PLAIN)
    found = {f"the script itself, {what}": how for what, how in _faults(script, plain).items()}
    for mode in dict.fromkeys(modes):
        outcome = run(script, folder / mode, mode)
        differing = _wrong_status(script, outcome, mode) | differences(plain, outcome)
        found |= {f"{mode}, {what}": how for what, how in differing.items()}
    return found


def report(found):
    return "\n".join(f"    {what}: {how:.400}" for what, how in found.items())


def main():
    parser = argparse.ArgumentParser(prog="scripts/invisibility", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10, help="how many")
    parser.add_argument("--seed", type=int, default=0, help="the first; each next adds 1")
    parser.add_argument(
        "--modes",
        nargs="+",
        choices=MODES,
        default=MODES[:2],
        help="default: dropin train. With torchrun, plain torchrun is compared with itself",
    )
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, metavar="PART", help="some of a seed's, to narrow it"
    )
    options = parser.parse_args()
    sandbox.enter()
    root, failed = Path(tempfile.mkdtemp(prefix="trainlaunch-invisibility-")), []
    for seed in range(options.seed, options.seed + options.seeds):
        script = Script.of(seed)
        script = replace(script, parts=tuple(options.parts or script.parts))
        found = disagreements(script, root / str(seed), options.modes)
        print(seed, "DIFFERS:" if found else "ok:", script, flush=True)
        if found:
            print(report(found), flush=True)
            failed.append(seed)
        else:
            shutil.rmtree(root / str(seed))
    print(f"{options.seeds - len(failed)} of {options.seeds} seeds agree.")
    if failed:
        raise SystemExit(f"The scripts and logs of seeds {failed} are in {root}.")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
