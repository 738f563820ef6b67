"""Composes scripts from ways to end and to clean up, and runs each under plain Python and under us.

Exit code, files and output must agree, but for what DELIBERATE lists. A script may also wait for a
SIGINT, which goes to plain Python or to our supervisor. In the modes of RESTARTED, a script gets a
beginning, crashes after it, and is run again: by a ready rank, or by a new Python. Under torchrun,
its first attempt is forked if it begins with torch.
"""

import argparse
import difflib
import hashlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from harness import sandbox
from harness.beginnings import LIBRARIES, OWN, TORCH_LIBRARIES, beginning
from harness.cluster import ENVIRONMENT, Cluster, write_files
from harness.waiting import PATIENCE, wait_until

MODES = {
    "process": {"runner": "process", "settings": {"warm_start": False}},
    "torchrun": {"runner": "torchrun", "ranks": 2, "settings": {"warm_start": False}},
    "warm": {
        "runner": "torchrun",
        "ranks": 2,
        "settings": {"warm_start": True, "preload": "torch"},
    },
}
RESTARTED = {"ready": "process", "ready-torchrun": "torchrun"}

# Threads and children act only at a known point of the script, so nothing depends on timing.
PRELUDE = """\
import atexit, ctypes, faulthandler, os, queue, resource, signal, subprocess, sys, threading, time

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
SCRIPT = os.getpid()

def path(name):
    return os.path.join(os.environ["SM_MODEL_DIR"], name)

def save(name, seconds=0):
    with open(path(name), "ab", buffering=0) as file:
        file.write(b"first half, ")
        time.sleep(seconds)
        file.write(b"second half\\n")

def outlive(or_until=lambda: False):
    while os.getppid() == SCRIPT and not or_until():
        time.sleep(0.01)

def in_thread(work):
    go, done = queue.SimpleQueue(), queue.SimpleQueue()
    threading.Thread(target=lambda: (go.get(), work(), done.put(None))).start()
    go.put(None)
    done.get(timeout=5)  # If a fatal signal is held up, the script runs on and shows it.

def mark(name):
    os.mkdir(os.environ["SM_MODEL_DIR"] + "." + name)

heard = []

def await_sigint(work=lambda: None):
    try:
        work()
        mark("waiting")
        for _ in range(200):  # If the signal is held up, the script runs on and shows it.
            if heard:
                return
            time.sleep(0.1)
            work()
        print("no SIGINT came")
    except BaseException as error:
        raise error.with_traceback(None)  # The line that the signal came at is a matter of chance.

if __name__ == "__main__":
    # Rank 1 only waits for rank 0, as a rank that has peers is supervised more closely.
    first = os.environ["SM_MODEL_DIR"] + ".rank-0"
    if os.environ.get("RANK") == "1":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        mark("rank-1")
        while os.path.exists(first) or not os.path.islink(first):
            time.sleep(0.02)
        os._exit(0)
    os.symlink(f"/proc/{SCRIPT}", first)
"""
ORDERLY = {
    "return": "pass",
    "exit": "sys.exit($code)",
    "exit with text": "sys.exit('no data')",
    "exit with None": "sys.exit(None)",
    "exit out of range": "sys.exit($large)",
    "exception": "raise ValueError('bad shard')",
    "chained exception": """
        try:
            {}["key"]
        except KeyError as error:
            raise RuntimeError("training failed") from error
    """,
    "KeyboardInterrupt": "raise KeyboardInterrupt",
}
ABRUPT = {
    "abort": "os.abort()",
    "abort without the GIL": "ctypes.CDLL(None).abort()",
    "segfault": "ctypes.string_at(0)",
    "SIGABRT": "signal.raise_signal(signal.SIGABRT)",
    "SIGBUS": "signal.raise_signal(signal.SIGBUS)",
    "SIGTERM": "os.kill(os.getpid(), signal.SIGTERM)",
    "SIGKILL": "os.kill(os.getpid(), signal.SIGKILL)",
    "os._exit": "os._exit($code)",
}
# The harness sends SIGINT once the script is at one of these, in place of another ending.
INTERRUPTED = {
    "SIGINT": "await_sigint()",
    "SIGINT while a file trickles": """
        with open(path("losses.json"), "w") as losses:
            try:
                await_sigint(lambda: (losses.write("a loss\\n"), losses.flush()))
            finally:
                losses.write("still in the buffer\\n")
    """,
}
SIGINT_HANDLER = """
    def on_sigint(number, _):
        print("handling", number)
        save("on-sigint", $seconds)
        heard.append(number)
        $then
    signal.signal(signal.SIGINT, on_sigint)
"""
SIGINT_CLAUSE = """
    except KeyboardInterrupt:
        print("interrupted")
        save("interrupted", $seconds)
        $then
"""
# How a piece of clean-up itself ends, at `$then`.
THEN = {
    "": "pass",
    " that fails": "raise OSError('cannot clean up')",
    " that exits": "sys.exit($code)",
    " that calls os._exit": "os._exit($code)",
    " that aborts": "os.abort()",
}
# One of these may come first, before the script has descriptors or children of its own.
OPENINGS = {
    "closerange": "os.closerange(3, 999)",
    "reused descriptors": """
        os.closerange(3, 999)
        reused = [os.open(path("reused"), os.O_CREAT | os.O_WRONLY) for _ in range(30)]
    """,
    "stderr to a file": "os.dup2(os.open(path('stderr'), os.O_CREAT | os.O_WRONLY), 2)",
    "setsid": "os.setsid()",
    "setpgrp": "os.setpgrp()",
}
HOOKS = {
    "atexit": """
        @atexit.register
        def at_exit():
            print("atexit")
            save("atexit", $seconds)
            $then
    """,
    "excepthook": """
        def hook(*error):
            sys.__excepthook__(*error)
            save("excepthook", $seconds)
            $then
        sys.excepthook = hook
    """,
    "__del__": """
        class Writer:
            def __del__(self, write=os.write, sleep=time.sleep):
                sleep($seconds)
                write(1, b"__del__\\n")
        writer = Writer()
    """,
    "unclosed file": """
        unclosed = open(path("unclosed"), "wb")
        unclosed.write(b"still in the buffer")
    """,
    "signal handlers": """
        def handler(number, _):
            print("handling", number)
            save("handler", $seconds)
            $then
        signal.signal(signal.SIGTERM, handler)
        signal.signal(signal.SIGABRT, handler)
    """,
    "faulthandler.enable": "faulthandler.enable()",
    "faulthandler.disable": "faulthandler.disable()",
    "faulthandler.register": """
        faulthandler.register(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR1)
    """,
}
AWAITED_CHILDREN = {
    "fork": """
        if not (child := os.fork()):
            save("fork")
            $then
            sys.exit()
        print("fork", os.waitpid(child, 0)[1])
    """,
    "subprocess": """
        child = subprocess.run([sys.executable, "-c", "import os, sys; print('child'); $then"])
        print("subprocess", child.returncode)
    """,
    "spawned process": """
        import multiprocessing
        child = multiprocessing.get_context("spawn").Process(target=save, args=["spawned"])
        child.start()
        child.join()
        print("spawned", child.exitcode)
    """,
}
# They act after the script's end. Only one of them prints.
LASTING_CHILDREN = {
    "background fork": """
        if not os.fork():
            outlive()
            save("orphan-fork", $seconds)
            print("orphan")
            os._exit(0)
    """,
    "background shell": """
        command = f"read end; sleep $seconds; echo uploaded > {path('orphan-shell')}"
        subprocess.Popen(command, shell=True, stdin=os.pipe()[0])
    """,
    "unjoined process": """
        import multiprocessing
        def upload():
            outlive(or_until=lambda: os.path.exists(path("ending")))
            save("orphan-process", $seconds)
        multiprocessing.get_context("fork").Process(target=upload).start()
        threading._register_atexit(save, "ending")
    """,
    "daemon process": """
        import multiprocessing
        own = signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Python ends the child with it.
        multiprocessing.get_context("fork").Process(target=outlive, daemon=True).start()
        signal.signal(signal.SIGTERM, own)
    """,
}
# It holds none of our output. It writes 400 kB a second, from before the script's end until well
# after it. What it wrote before the end is taken back, so that the file's size is known.
DETACHED_CHILD = """
    exporter = '''if True:
        import os, sys, time
        def write(number):
            file.write(bytes([number]) * 8192)
            time.sleep(0.02)
        with open(sys.argv[1], "ab", buffering=0) as file:
            while os.getppid() == int(sys.argv[2]):
                write(0)
            file.truncate(0)
            for number in range(100):
                write(number)
        os.mkdir(os.environ["SM_MODEL_DIR"] + ".exported")
    '''
    subprocess.Popen(
        [sys.executable, "-c", exporter, path("export"), str(SCRIPT)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    while not os.path.exists(path("export")):
        time.sleep(0.01)
"""
THREADS = {
    "thread": """
        def checkpoint():
            threading.main_thread().join()
            save("thread", $seconds)
            print("thread")
            $then
        threading.Thread(target=checkpoint, name="checkpoint").start()
    """,
    "daemon thread": "threading.Thread(target=threading.Event().wait, daemon=True).start()",
    "executor": """
        from concurrent.futures import ThreadPoolExecutor
        pool, ending = ThreadPoolExecutor(1), threading.Event()
        threading._register_atexit(ending.set)
        pool.submit(ending.wait)
        pool.submit(save, "executor", $seconds)
    """,
    "threading.excepthook": """
        def thread_hook(failure):
            print("thread failed:", failure.exc_value, file=sys.stderr)
            $then
        threading.excepthook = thread_hook
        failing = threading.Thread(target=int, args=["x"], name="failing")
        failing.start()
        failing.join()
    """,
}
# Each goes around the ending.
CLAUSES = {
    "finally": """
        finally:
            print("finally")
            save("finally", $seconds)
            $then
    """,
    "except that raises again": """
        except BaseException:
            save("except", $seconds)
            raise
    """,
    "except": """
        except Exception as caught:
            print("caught", repr(caught))
            $then
    """,
}
SLOW = 2.5


@dataclass(frozen=True)
class Script:
    parts: tuple[str, ...]
    text: str
    preload: tuple[str, ...] = ()

    @classmethod
    def of(cls, seed):
        draw, parts = random.Random(seed), []
        outside = random.Random(f"{seed} harness")  # For the parts that the harness has a hand in.

        def some(table, chance):
            names = [name for name in table if draw.random() < chance]
            return [(name, table[name]) for name in draw.sample(names, len(names))]

        def fill(name, text):
            if "$then" in text:
                (how,) = draw.choices(list(THEN), weights=(10, 3, 4, 1, 1))
                name, text = name + how, text.replace("$then", THEN[how])
            slow = "$seconds" in text and draw.random() < 0.07
            parts.append(f"slow {name}" if slow else name)
            text = text.replace("$seconds", str(SLOW if slow else 0))
            text = text.replace("$code", str(draw.choice((0, 0, 1, 2, 42, 137, 143, 255))))
            text = text.replace("$large", str(draw.choice((-1, 256, 257, 2**40, 2**70))))
            return textwrap.dedent(text).strip()

        steps = some(OPENINGS, 0.08)[:1] + some(HOOKS, 0.25)
        # Children are forked before there are threads, which they would lack.
        steps += some(AWAITED_CHILDREN, 0.1) + some(LASTING_CHILDREN, 0.1)
        if outside.random() < 0.08:
            steps.append(("detached child", DETACHED_CHILD))
        steps += some(THREADS, 0.2)
        body = [fill(*step) for step in steps]
        clauses = []
        if outside.random() < 0.2:
            name, ending = outside.choice(list(INTERRUPTED.items()))
            # With a handler for SIGTERM alone, the script would get that signal, and save.
            if "signal handlers" in dict(steps) or outside.random() < 0.2:
                body.append(fill("SIGINT handler", SIGINT_HANDLER))
            elif outside.random() < 0.4:
                clauses.append(("except KeyboardInterrupt", SIGINT_CLAUSE))
            if outside.random() < 0.3:
                clauses.append(("finally", CLAUSES["finally"]))
        else:
            abrupt = draw.random() < 0.4
            name, ending = draw.choice(list((ABRUPT if abrupt else ORDERLY).items()))
            if abrupt and draw.random() < 0.5:
                name, ending = f"{name} in a thread", f"in_thread(lambda: {ending})"
        ending = fill(name, ending)
        for clause in clauses + some(CLAUSES, 0.15):
            ending = f"try:\n{textwrap.indent(ending, '    ')}\n{fill(*clause)}"
        body += ["print('training')", "print('a warning', file=sys.stderr)", ending]
        text = "\n".join((*body, "print('the last line', end='')"))
        return cls(tuple(parts), PRELUDE + textwrap.indent(text, "    ") + "\n")

    @property
    def awaits_sigint(self):
        return any(part in INTERRUPTED for part in self.parts)

    def begun(self, seed, mode):
        top = beginning(seed, with_torch=RESTARTED[mode] == "torchrun")
        return Script((*top.parts, *self.parts), top.text + self.text, top.preload)

    def __str__(self):
        return ", ".join(self.parts)


@dataclass(frozen=True)
class Outcome:
    code: int
    # What was written, by the name of the file or stream.
    written: dict[str, str]
    was_interrupted: bool

    @classmethod
    def of(cls, code, stdout, stderr, model, folder):
        files = {f"file {path.name}": _content(path) for path in sorted(model.iterdir())}
        written = {"stdout": stdout, "stderr": stderr, **files}
        texts = {name: data.decode("latin-1") for name, data in written.items()}
        outcome = cls(code, texts, _is_marked(model, "waiting"))
        return outcome.edited(lambda text: _steady(text.replace(str(folder), "")))

    def edited(self, edit):
        """Tracebacks go to stderr, wherever the script has pointed it."""
        errors = {name: edit(text) for name, text in self.written.items() if "stderr" in name}
        return replace(self, written=self.written | errors)


def _is_marked(model, name):
    return model.with_suffix(f".{name}").exists()


def _content(path):
    """How many lines trickle out is a matter of chance, and a large file is slow to compare."""
    data = re.sub(rb"(a loss\n)+", b"losses\n", path.read_bytes())
    if len(data) > 2**16:
        return f"{len(data)} bytes, {hashlib.sha256(data).hexdigest()[:8]}".encode()
    return data


def _steady(text):
    """Leave out what differs between two runs of plain Python: addresses, and idle threads."""
    text = re.sub(r"(?m)^Thread 0x\w+ \(most recent call first\):\n(  .*\n)*\n?", "", text)
    text = re.sub(r"(?m)^(Current thread .*\n(  .*\n)*)\n*", r"\1", text)
    return re.sub(r"0x[0-9a-f]+|(?<=started )\d+", "0x", text)


def _unsaved_stop(outcome):
    died_of_it = outcome.was_interrupted and outcome.code == -signal.SIGINT
    return replace(outcome, code=143) if died_of_it else outcome


def _signal_as_code(outcome):
    return replace(outcome, code=128 - outcome.code) if outcome.code < 0 else outcome


def _without_our_frames(outcome):
    frame = r'  File ".*(/trainlaunch/|runpy).*", line \d+ in .*'
    ours = rf"(?m)^({frame}|Extension modules: .*)\n"
    return outcome.edited(lambda text: re.sub(ours, "", text))


def _without_the_fork_warning(outcome):
    warning = r"(?m)^.*DeprecationWarning: This process \(pid=\d+\) is multi-threaded.*\n.*\n"
    return outcome.edited(lambda text: re.sub(warning, "", text))


def _without_our_log(outcome):
    return outcome.edited(lambda text: re.sub(r"(?m)^trainlaunch: .*\n", "", text))


# What differs on purpose, and why. Each edit is made to both outcomes before they are compared.
DELIBERATE = {
    "A script that dies of a Ctrl-C is exit code 143, as after any unsaved stop": _unsaved_stop,
    "Death by a signal is exit code 128 + signal: PID 1 cannot die of one": _signal_as_code,
    "A faulthandler dump also shows our thread, and a warm rank's template": _without_our_frames,
    "From Python 3.12, os.fork warns of our thread": _without_the_fork_warning,
    "Our own log is on stderr too": _without_our_log,
    # So plain Python is run with that variable too.
    "PYTHONUNBUFFERED is 1, so that a crash loses no output": lambda outcome: outcome,
}


def _run_python(script, cwd, env):
    """Return once the script's children have ended too."""
    model = Path(env["SM_MODEL_DIR"])
    # A shell starts its background jobs with SIGINT ignored, and Python would leave it so.
    command = ["env", "--default-signal=INT", sys.executable, "train.py"]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=cwd, env=env, **streams) as python:
        try:
            if script.awaits_sigint:
                wait_until(lambda: _is_marked(model, "waiting") or python.poll() is not None)
                python.send_signal(signal.SIGINT)
            # Every child holds the pipes, but for a detached one.
            stdout, stderr = python.communicate(timeout=PATIENCE)
        finally:
            python.kill()
    wait_until(lambda: _is_marked(model, "exported") or not (model / "export").exists())
    return subprocess.CompletedProcess(command, python.returncode, stdout, stderr)


def _see_out(script, job, ranks=1):
    """Return the job's only host, once it has ended."""
    (host,) = job.hosts
    if script.awaits_sigint:
        marks = ("waiting", "rank-1")[:ranks]
        model = host.base / "model"
        wait_until(
            lambda: all(_is_marked(model, mark) for mark in marks) or host.code is not None,
            job.logs,
        )
        if host.code is None:
            job.signal(signal.SIGINT)
    return host.wait()


def under_python(script, folder):
    write_files(folder, {"train.py": script.text})
    (model := folder / "model").mkdir()
    env = {**ENVIRONMENT, "SM_MODEL_DIR": str(model), "PYTHONUNBUFFERED": "1"}
    done = _run_python(script, folder, env)
    return Outcome.of(done.returncode, done.stdout, done.stderr, model, folder.resolve())


def under_us(script, folder, mode):
    # From warnings up, each of our messages is one line, but for the reason.
    quiet = {"sagemaker_container_log_level": 30}
    with closing(Cluster(folder)) as cluster:
        job = cluster.start(script.text, hyperparameters=quiet, **MODES[mode])
        host = _see_out(script, job, MODES[mode].get("ranks", 1))
    assert not re.search("start(s|ing) cold", host.log, re.IGNORECASE), host.log
    stderr = _without_our_ending(host.stderr)
    return Outcome.of(host.code, host.stdout, stderr, host.base / "model", "/opt/ml/code")


def _without_our_ending(stderr):
    details = rb"(?ms)^trainlaunch: (warning: )?The details of the failure:.*?(?=^trainlaunch: )"
    last_lines = rb"(?m)^trainlaunch: .*\n((?!trainlaunch: ).*\n)*.*For more, run: .*\n"
    return re.sub(last_lines, b"", re.sub(details, b"", stderr))


def _with_libraries(folder):
    write_files(folder / "site-packages", LIBRARIES | TORCH_LIBRARIES)
    return {"PYTHONPATH": str(folder / "site-packages"), "CRASH": str(folder / "crash")}


def twice_under_python(script, folder):
    # A process that the script spawns does not get the preloads.
    preloads = f"if __name__ == '__main__': import {', '.join(('os', *script.preload))}  "
    write_files(code := folder / "code", {"train.py": preloads + script.text, **OWN})
    (model := folder / "model").mkdir()
    env = {**ENVIRONMENT, **_with_libraries(folder), "PYTHONUNBUFFERED": "1"}
    Path(env["CRASH"]).touch()
    first, last = (
        _run_python(
            script, code, {**env, "SM_MODEL_DIR": str(model), "TORCHELASTIC_RESTART_COUNT": count}
        )
        for count in "01"
    )
    assert first.returncode == 9, first.stderr
    stdout, stderr = first.stdout + last.stdout, first.stderr + last.stderr
    return Outcome.of(last.returncode, stdout, stderr, model, code.resolve())


def restarted_by_us(script, folder, mode):
    env = _with_libraries(folder)
    settings = {"warm_start": True, "max_restarts": 1, "preload": list(script.preload) or "auto"}
    with closing(Cluster(folder)) as cluster:
        job = cluster.start(
            script.text, runner=RESTARTED[mode], files=OWN, settings=settings, env=env
        )
        job[0].wait_for_log("ranks are ready")
        Path(env["CRASH"]).touch()
        host = _see_out(script, job)
    assert "Dropped" not in host.log, host.log
    stderr = _without_our_ending(host.stderr)
    stderr = re.sub(rb"(?m)^trainlaunch: Job .*\n(  .*\n)*", b"", stderr)
    stderr = re.sub(rb"(?m)^trainlaunch: warning: .*\n(  .*\n)*  Restarting.*\n", b"", stderr)
    return Outcome.of(host.code, host.stdout, stderr, host.base / "model", "/opt/ml/code")


def differences(expected, got):
    for edit in DELIBERATE.values():
        expected, got = edit(expected), edit(got)
    found = {}
    if expected.code != got.code:
        found["code"] = f"{got.code}, not {expected.code}"
    for name in expected.written | got.written:
        sides = [side.written.get(name, "(no file)").split("\n") for side in (expected, got)]
        if lines := [line for line in difflib.ndiff(*sides) if line[0] in "+-"]:
            found[name] = " | ".join(lines)
    return found


def disagreements(seed, folder, modes):
    """What differs from plain Python, by mode and by exit code, stream or file."""
    found, outcomes = {}, {}
    for mode in modes:
        script, plain, ours = Script.of(seed), under_python, under_us
        if mode in RESTARTED:
            script, plain, ours = script.begun(seed, mode), twice_under_python, restarted_by_us
        if script not in outcomes:
            outcomes[script] = plain(script, folder / f"{mode}-python")
        try:
            differing = differences(outcomes[script], ours(script, folder / mode, mode))
        except AssertionError as error:  # It never ended, or did not run as asked.
            differing = {"run": str(error)}
        found |= {(mode, what): how for what, how in differing.items()}
        if differing:
            again = differences(outcomes[script], plain(script, folder / f"{mode}-again"))
            found |= {("python twice", what): how for what, how in again.items()}
    return found


def main():
    parser = argparse.ArgumentParser(prog="scripts/differential", description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="how many")
    parser.add_argument("--seed", type=int, default=0, help="the first; each next adds 1")
    modes = [*MODES, *RESTARTED]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes, help="default: all")
    # More than the cores, as a slow clean-up needs none.
    parser.add_argument("--jobs", type=int, default=2 * len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    sandbox.enter()
    root = Path(tempfile.mkdtemp(prefix="trainlaunch-differential-"))
    seeds = range(options.seed, options.seed + options.seeds)
    counts, failed = Counter(), []
    with ThreadPoolExecutor(options.jobs) as pool:
        results = pool.map(lambda seed: disagreements(seed, root / str(seed), options.modes), seeds)
        for seed, found in zip(seeds, results, strict=True):
            print(seed, "DIFFERS:" if found else "ok:", Script.of(seed), flush=True)
            for (mode, what), how in found.items():
                print(f"    {mode}, {what}: {how:.300}", flush=True)
            counts.update({f"{mode}, {what.partition(' ')[0]}" for mode, what in found})
            if found:
                failed.append(seed)
            else:
                shutil.rmtree(root / str(seed))
    print(f"{len(seeds) - len(failed)} of {len(seeds)} seeds agree.")
    if failed:
        print("\n".join(f"  {kind}: {count}" for kind, count in sorted(counts.items())))
        raise SystemExit(f"The scripts and logs of seeds {failed} are in {root}.")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
