"""Things that real training scripts do, and by which one might notice the probe.

`harness.invisibility` puts an opening before this text and a call of `main` after it. Each part
returns what it saw, which must be the same in every run under plain torchrun.
"""

import atexit
import contextlib
import copy
import cProfile
import faulthandler
import gc
import itertools
import json
import multiprocessing
import os
import pickle
import random
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

RANK = int(os.environ.get("RANK", 0))
RESULTS = Path(__file__).resolve().parent.parent / "model"
# The probe's thread wakes about 20 times in so many seconds.
RACE = 1.5
# What plain Python does at once has failed if it takes so many seconds.
PATIENCE = 15


def part(function):
    """Mark a function for the seeds to choose from. The harness looks for this in the text."""
    return function


class Descent(torch.optim.Optimizer):
    """cloudpickle takes a class of the script's by value, with all that its `step` refers to."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.125})

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.data.sub_(parameter.grad * group["lr"])


class Training:
    def __init__(self, optimizer, workers, distributed):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(4, 1)
        if distributed:
            dist.init_process_group("gloo")
            self.model = torch.nn.parallel.DistributedDataParallel(self.model)
        kind = Descent if optimizer == "Descent" else getattr(torch.optim, optimizer)
        self.optimizer = kind(self.model.parameters())
        self.data = list(torch.randn(2, 16, 4)[RANK])
        self.loader = DataLoader(self.data, batch_size=4, shuffle=True, num_workers=workers)
        # It has no generator in it, which an alarm would end for good.
        self._batches = iter(DataLoader(self.data, batch_sampler=itertools.repeat([0])))

    def epoch(self):
        for batch in self.loader:
            self.model(batch).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            feeders = [t for t in threading.enumerate() if t.name == "QueueFeederThread"]
        for feeder in feeders:  # Else it would be a matter of chance whether a part sees them.
            feeder.join()

    def fetch(self):
        return next(self._batches)

    def step(self):
        """With no gradient and no collective, so that a part may take any number of these."""
        self.fetch()
        self.optimizer.step()

    def race(self, seconds=RACE, rest=0.005, clock=time.monotonic, sleep=time.sleep):
        """Step and yield for a while. The defaults are the real functions, whatever is mocked."""
        end = clock() + seconds
        while clock() < end:
            self.step()
            yield
            sleep(rest)

    def go_on(self, seconds):
        for _ in self.race(seconds):
            pass


def in_main_thread():
    return threading.get_native_id() == os.getpid()


def is_ours(frame):
    return frame.f_globals.get("__name__", "").lstrip("_").startswith("trainlaunch")


def soon(condition):
    end = time.monotonic() + PATIENCE
    while not condition() and time.monotonic() < end:
        time.sleep(0.001)
    return condition()


# The collector


@part
def cycles_that_commit(training):
    database, failures = sqlite3.connect(":memory:"), set()
    database.execute("create table losses (loss)")

    class Record:
        def __init__(self):
            self.owner = self

        def __del__(self):
            try:
                with database:
                    database.execute("insert into losses values (0.5)")
            except sqlite3.Error as error:
                failures.add(str(error).partition(".")[0])

    made = 0
    for _ in training.race(rest=0.05):
        # A collection is then due during the rest, and falls to whichever thread allocates next.
        gc.disable()
        made += len([Record() for _ in range(10)])
        training.activations = [[] for _ in range(5000)]
        gc.enable()
    gc.collect()
    (rows,) = database.execute("select count(*) from losses").fetchone()
    database.close()
    return {"failures": sorted(failures), "lost": made - rows}


@part
def cycles_that_note_their_thread(training):
    places, thresholds = set(), gc.get_threshold()

    class Node:
        def __del__(self):
            places.add(("finalizer", in_main_thread()))

    def on_collection(*_):
        places.add(("callback", in_main_thread()))

    gc.set_threshold(1)
    gc.callbacks.append(on_collection)
    for _ in training.race():
        node = Node()
        node.parent = node
        del node
    gc.callbacks.remove(on_collection)
    gc.set_threshold(*thresholds)
    gc.collect()
    return sorted(places)


@part
def finalizers_of_locals(training):
    freed, outcomes = [], set()

    class Buffer:
        def __del__(self):
            freed.append(in_main_thread())

    def forward(depth):
        buffer = Buffer()
        if depth:
            forward(depth - 1)
        else:
            training.step()
        return id(buffer)

    for _ in training.race(rest=0):
        forward(30)
        outcomes.add("late" if len(freed) != 31 else "at once" if all(freed) else "elsewhere")
        freed.clear()
    return sorted(outcomes)


@part
def collector_settings(training):
    thresholds, wrong = gc.get_threshold(), set()
    for number, _ in enumerate(training.race(rest=0)):
        is_on, wanted = bool(number % 2), (500 + number % 97, 11, 12)
        (gc.enable if is_on else gc.disable)()
        gc.set_threshold(*wanted)
        gc.freeze()
        training.step()
        checks = {
            "switch": gc.isenabled() == is_on,
            # The probe may raise the first one for a moment, but must leave the script's behind.
            "threshold": "threshold" in wrong or soon(lambda w=wanted: gc.get_threshold() == w),
            "interval": round(sys.getswitchinterval(), 4) in (0.005, 0.001),
        }
        wrong |= {name for name, holds in checks.items() if not holds}
    is_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    gc.enable()
    gc.set_threshold(*thresholds)
    return {"wrong": sorted(wrong), "frozen": is_frozen}


# Signals


class Alarms:
    """Counts what a handler of SIGALRM raises against what the script catches."""

    def __init__(self, training):
        self.works = {
            "subprocess": lambda: subprocess.run(["true"]),
            "failing subprocess": lambda: subprocess.run(["false"]),
            "step": training.optimizer.step,
            "batch": training.fetch,
        }
        self.raised = dict.fromkeys(self.works, 0)
        self.swallowed = dict.fromkeys(self.works, 0)
        self._is_armed = False

    def __enter__(self):
        signal.signal(signal.SIGALRM, self._ring)
        sys.unraisablehook = self._excuse
        return self

    def __exit__(self, *_):
        gc.collect()
        sys.unraisablehook = sys.__unraisablehook__
        signal.signal(signal.SIGALRM, signal.SIG_DFL)

    def attempt(self, name, arm, disarm):
        """Return whether the alarm rang."""
        self._name, before = name, self.raised[name]
        try:
            self._is_armed = True
            arm()
            self.works[name]()
            disarm()
            self._is_armed = False
        except Exception:  # Of any type, as an interrupted library may fail in its clean-up.
            if self.raised[name] == before:
                raise
            self.swallowed[name] -= 1
        torch.set_grad_enabled(True)  # An interrupted step may leave it off.
        return self.raised[name] > before

    def result(self):
        swallowed = {name: count for name, count in self.swallowed.items() if count}
        return {"each rang": all(self.raised.values()), "swallowed": swallowed}

    def _ring(self, *_):
        if not self._is_armed:  # A signal that lands in one of torch's threads may come late.
            return
        self._is_armed = False
        self.raised[self._name] += 1
        self.swallowed[self._name] += 1
        raise RuntimeError("time is up")

    def _excuse(self, lost):
        """Plain Python also drops what is raised in a library's finalizer, such as Popen's."""
        frame = lost.exc_traceback.tb_frame
        if str(lost.exc_value) == "time is up" and frame.f_globals is not globals():
            self.swallowed[self._name] -= not is_ours(frame)


@part
def alarms_by_timer(training):
    draw = random.Random(0)

    def set_timer(seconds=0):
        signal.setitimer(signal.ITIMER_REAL, seconds)

    with Alarms(training) as alarms:
        for _ in training.race(rest=0.001):
            for name in alarms.works:
                delay = draw.uniform(1e-6, 2e-3 if "subprocess" in name else 1e-4)
                alarms.attempt(name, lambda delay=delay: set_timer(delay), set_timer)
    return alarms.result()


@part
def alarms_at_every_call(training):
    """Python runs handlers as a function begins and after a native call. Each gets its turn."""

    def ring_at(turn):
        turns = itertools.count()

        def profile(frame, event, _):
            # A generator that is being closed also counts as called, but runs no handler.
            begins = event == "call" and not frame.f_code.co_flags & 0x20
            if (begins or event == "c_return") and next(turns) == turn:
                signal.raise_signal(signal.SIGALRM)

        return lambda: sys.setprofile(profile)

    training.step()
    with Alarms(training) as alarms:
        for name in alarms.works:
            for turn in itertools.count():
                if not alarms.attempt(name, ring_at(turn), lambda: sys.setprofile(None)):
                    break
    return alarms.result()


# Children and exits


def evaluate(results):
    weight = torch.ones(1, requires_grad=True)
    weight.sum().backward()
    Descent([weight]).step()
    results.send([weight.item(), [t.name for t in threading.enumerate() if not t.daemon]])
    sys.exit(3)


def in_a_process(method):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=evaluate, args=[theirs])
    child.start()
    theirs.close()
    result = ours.recv()
    child.join()
    return [result, child.exitcode]


@part
def forked_process(training):
    return in_a_process("fork")


@part
def spawned_process(training):
    return in_a_process("spawn")


@part
def forks(training):
    """A child would hang on any lock that the probe's thread held at the fork."""
    statuses = set()
    for _ in training.race(rest=0.07):
        if not (child := os.fork()):
            signal.alarm(PATIENCE)
            training.step()
            os._exit(7 if threading.active_count() == 1 else 8)
        statuses.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    return sorted(statuses)


@part
def caught_exits(training):
    seen = []
    for arguments in [(), (0,), (2,), ("no data",), ((1, 2),)]:
        try:
            sys.exit(*arguments)
        except SystemExit as error:
            training.step()
            frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
            seen.append([repr(error.code), repr(error.args), frames, sorted(vars(error))])
            error.code = 5
            seen.append(error.code)
    return seen


@part
def exit_in_a_thread(training):
    thread = threading.Thread(target=sys.exit, args=[4])
    thread.start()
    thread.join()
    training.go_on(0.2)
    return thread.is_alive()


@part
def failing_helpers(training):
    sources = ["raise KeyError('shard')", "import os; os._exit(9)", "import sys; sys.exit('no')"]
    return [subprocess.run([sys.executable, "-c", source]).returncode for source in sources]


# Pickles

LOAD_AND_USE = """
import pickle, sys
sys.modules["trainlaunch"] = None
optimizer, loader, error = pickle.load(sys.stdin.buffer)
(weight,) = optimizer.param_groups[0]["params"]
for batch in loader:
    weight.grad = batch.float()
    optimizer.step()
print(weight.item(), repr(error), vars(error))
"""


def things_to_pickle(training):
    weight = torch.ones(1, requires_grad=True)
    optimizer, loader = Descent([weight]), DataLoader([1, 2])
    try:
        raise KeyError("shard")
    except KeyError as error:
        for _ in loader:
            training.step()
            optimizer.step()
        return optimizer, loader, error


@part
def copies(training):
    seen = []
    for duplicate in (copy.deepcopy, lambda things: pickle.loads(pickle.dumps(things))):
        optimizer, loader, error = duplicate(things_to_pickle(training))
        optimizer.step()
        seen.append([sorted(vars(thing)) for thing in (optimizer, loader, error)])
        seen.append([batch.item() for batch in loader])
    return seen


@part
def cloudpickle_for_a_plain_python(training):
    import cloudpickle

    data = cloudpickle.dumps(things_to_pickle(training))
    if RANK:  # One import of torch is enough.
        return None
    command = [sys.executable, "-c", LOAD_AND_USE]
    return subprocess.run(command, input=data, env={}, stdout=subprocess.PIPE).stdout.decode()


# Threads


@part
def thread_dumps(training):
    training.go_on(0.2)
    threads = {thread.ident: thread for thread in threading.enumerate()}
    running = sys._current_frames().keys()
    with tempfile.TemporaryFile("w+") as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        dumped = {int(line.split("0x")[1].split()[0], 16) for line in file if "hread 0x" in line}
    return {
        "unlisted": len((running | dumped) - threads.keys()),
        "listed but not running": len(threads.keys() - running),
        "not daemons": [thread.name for thread in threads.values() if not thread.daemon],
    }


def start_uploads():
    uploaded = []
    for number in range(3):
        threading.Thread(target=uploaded.append, args=[number]).start()
    return uploaded


@part
def joining_every_thread(training):
    training.step()
    uploaded, start = start_uploads(), time.monotonic()
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join(PATIENCE)
    return {"uploaded": sorted(uploaded), "in time": time.monotonic() - start < PATIENCE}


@part
def waiting_to_be_the_only_thread(training):
    training.step()
    uploaded = start_uploads()
    return {"alone": soon(lambda: threading.active_count() == 1), "uploaded": sorted(uploaded)}


@part
def names_of_threads(training):
    training.step()
    return [threading.Thread().name, threading.Thread(target=print).name]


# Profilers


@part
def tracing(training):
    places = set()

    def note(*_):
        places.add(in_main_thread())

    setters = (threading.settrace, threading.setprofile, sys.settrace, sys.setprofile)
    for setter in setters:
        setter(note)
    training.go_on(RACE)
    is_kept = sys.gettrace() is note and sys.getprofile() is note
    for setter in setters:
        setter(None)
    return {"in the main thread": sorted(places), "kept": is_kept}


@part
def c_profile(training):
    with cProfile.Profile() as profile:
        for _ in range(50):
            training.step()
            time.sleep(0.01)
    calls = [(getattr(e.code, "co_filename", ""), e) for e in profile.getstats()]
    return sorted([e.code.co_name, e.callcount] for file, e in calls if file == __file__)


@part
def torch_profiler(training):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(20):
            training.step()
            time.sleep(0.01)
    return sorted([event.key, event.count] for event in profile.key_averages())


# Changes to the standard library


@part
def mocked_clocks(training):
    seen = {}
    for name in ("monotonic", "time", "perf_counter", "sleep"):
        with mock.patch(f"time.{name}", side_effect=[1.0, 2.0]) as fake:
            first = fake()
            with contextlib.suppress(RuntimeError):  # A mock that is used up ends `race` so.
                training.go_on(RACE / 3)
            seen[name] = [first, next(fake.side_effect, "used up"), fake.call_count]
    return seen


@part
def default_timeout_of_sockets(training):
    socket.setdefaulttimeout(0.001)
    training.go_on(0.5)
    status = subprocess.run([sys.executable, "-c", "raise OSError('no disk')"]).returncode
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    return [status, timeout]


@part
def warnings_as_errors(training):
    gc.collect()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        training.go_on(0.5)
        command = [sys.executable, "-X", "dev", "-W", "error", "-c", "raise OSError('no disk')"]
        status = subprocess.run(command).returncode
        gc.collect()
    return status


@part
def waiting_for_greenlets(training):
    import gevent

    training.go_on(0.3)
    upload = gevent.spawn(lambda: time.sleep(0.01) or "uploaded")
    return {"all have ended": bool(gevent.wait(timeout=PATIENCE)), "result": upload.value}


# torch.compile


def graphs_of(function, *arguments, **options):
    graphs = []

    def backend(graph, _):
        modules = [each for each in graph.modules() if isinstance(each, torch.fx.GraphModule)]
        graphs.extend(module.code for module in modules)
        return graph.forward

    compiled = torch.compile(function, backend=backend, **options)
    for _ in range(3):
        compiled(*arguments)
    return graphs


def weight_with_a_gradient():
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.ones(2)
    return weight


@part
def compiled_model(training):
    model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.ReLU())
    return graphs_of(model, training.fetch(), fullgraph=True)


@part
def compiled_step(training):
    weight = weight_with_a_gradient()
    optimizer = torch.optim.SGD([weight], lr=0.125)
    return {"graphs": graphs_of(lambda: optimizer.step()), "weight": weight.tolist()}


@part
def compiled_step_in_a_checkpoint(training):
    weight = weight_with_a_gradient()
    optimizer = Descent([weight])

    def block(batch):
        optimizer.step()
        return batch.sin()

    def forward(batch):
        return checkpoint(block, batch, use_reentrant=False)

    graphs = graphs_of(forward, training.fetch(), fullgraph=True)
    return {"graphs": graphs, "weight": weight.tolist()}


# What is in the process


def descriptors():
    return [int(name) for name in os.listdir("/proc/self/fd")]


@part
def additions(training):
    """The probe may add one to each of these."""
    training.go_on(0.2)
    stacks = [traceback.walk_stack(frame) for frame in sys._current_frames().values()]
    return {
        "threads": sum(any(is_ours(frame) for frame, _ in stack) for stack in stacks),
        "high descriptors": sum(number > 900 for number in descriptors()),
        "variables": sum("trainlaunch" in name.lower() for name in os.environ),
        "gc.callbacks": len(gc.callbacks),
    }


def inventory(training):
    """This is no part for a seed to choose, as it holds only with the probe off."""

    def source(function):
        return getattr(getattr(function, "__code__", None), "co_filename", type(function).__name__)

    training.go_on(0.2)
    optimizers, loaders = sys.modules["torch.optim.optimizer"], torch.utils.data.dataloader
    functions = [sys.exit, os._exit, sys.excepthook, threading.excepthook, threading.active_count]
    functions += [DataLoader.__iter__, loaders._BaseDataLoaderIter.__next__]
    functions += [multiprocessing.process.BaseProcess._bootstrap, dist.init_process_group]
    status = Path("/proc/self/status").read_text().splitlines()
    return {
        "modules": sorted(sys.modules),
        "threads": [thread.name for thread in threading.enumerate()],
        "kernel": [line for line in status if line.startswith(("Threads", "SigCgt", "SigBlk"))],
        "descriptors": descriptors(),
        # torch 2.9 adds a temporary folder of a random name.
        "sys.path": [re.sub(r"^/tmp/tmp\w{8}$", "/tmp/tmp", folder) for folder in sys.path],
        "finders": [getattr(each, "__name__", type(each).__name__) for each in sys.meta_path],
        # The plan sets this for torch, with or without a probe.
        "variables": sorted(os.environ.keys() - {"TORCH_FR_BUFFER_SIZE"}),
        "PYTHONPATH": os.environ.get("PYTHONPATH"),
        "functions": [source(function) for function in functions],
        "classes": [sorted(vars(kind)) for kind in (subprocess.Popen, socket.socket)],
        "SystemExit.code": type(vars(SystemExit)["code"]).__name__,
        "optimizer hooks": [
            len(optimizers._global_optimizer_pre_hooks),
            len(optimizers._global_optimizer_post_hooks),
        ],
        "gc.callbacks": len(gc.callbacks),
        "exit functions": [atexit._ncallbacks(), len(threading._threading_atexits)],
        "faulthandler": faulthandler.is_enabled(),
    }


def record(name, value):
    with open(RESULTS / f"seen.{RANK}", "a") as file:
        print(json.dumps([name, value]), file=file)


def main(parts, **options):
    training = Training(**options)
    for function in parts:
        try:
            record(function.__name__, function(training))
        except Exception as error:
            traceback.print_exc()
            record(function.__name__, {"raised": f"{type(error).__name__}: {error}"[:300]})
        training.epoch()
    record("weights", [parameter.tolist() for parameter in training.model.parameters()])
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
