"""The next attempt's ranks do their imports ahead. The differential test has how they behave."""

import re
import signal
from pathlib import Path

import pytest
from harness import cgroup
from harness.cluster import write_files
from harness.waiting import wait_until

READY = "The next attempt's ranks are ready"
# Each notes whether it was loaded before the script began, which then sets this.
LIBRARY = """
    import os, sys
    is_ahead = not hasattr(sys, "script_has_begun")
    rank, attempt = os.environ.get("RANK"), os.environ["TORCHELASTIC_RESTART_COUNT"]
"""
BEGIN = """
    import os, sys, marks
    sys.script_has_begun = True
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
"""
END = """
    ahead = [name for name, m in list(sys.modules.items()) if vars(m).get("is_ahead")]
    marks.mark(f"ahead{attempt}", sorted(ahead))
    if attempt < int(os.environ["TORCHELASTIC_MAX_RESTARTS"]):
        marks.await_marks(f"crash{attempt}")
        os.kill(os.getpid(), 9)
"""


def prepare(cluster, script, libraries, settings=None, **options):
    settings = {"warm_start": True, "max_restarts": 1, **(settings or {})}
    job = cluster.prepare(BEGIN + script + END, settings=settings, **options)
    modules = {f"{name}.py": LIBRARY + text for name, text in libraries.items()}
    write_files(job.root / "site-packages", modules)
    for host in job.hosts:
        host.env["PYTHONPATH"] = str(job.root / "site-packages")
    return job


def restart(job, attempt=0):
    for host in job.hosts:
        wait_until(lambda h=host: h.log.count(READY) > attempt or h.code is not None, job.logs)
    job.mark(f"crash{attempt}")
    return job


def ready_ranks(host):
    ranks = [
        process
        for process in host.processes()
        if "trainlaunch.warm.ready_rank" in process.cmdline()
    ]
    return [process for process in ranks if score(process) == 1000]


def score(process):
    return int(Path(f"/proc/{process.pid}/oom_score_adj").read_text())


def left_out(host):
    return dict(re.findall(r"Ready ranks leave (\S+) out: (.*)\.\n", host.log))


@pytest.mark.any_backend
def test_each_rank_of_each_restart_is_ready_under_its_own_variables(cluster):
    script = """
    os.environ["RUN_ID"] = str(os.getpid())
    import framework, backend, torch, torch.distributed as dist
    dist.init_process_group(backend.NAME)
    total = backend.ones(1)
    dist.all_reduce(total)
    adjusted = open("/proc/self/oom_score_adj").read() == "1000\\n"
    marks.mark(f"seen{attempt}", [framework.rank, framework.attempt, total.item(), adjusted])
    marks.await_marks(f"seen{attempt}", 2)
    """
    framework = "    import torch, tqdm, fsspec\n    torch.cuda.is_available()"
    options = {"runner": "torchrun", "ranks": 2}
    job = prepare(cluster, script, {"framework": framework}, {"max_restarts": 2}, **options)
    job.start()[0].wait_for_log(READY)
    assert len(ready_ranks(job[0])) == 2
    restart(restart(job), 1).expect(0)
    for attempt in range(3):
        seen = {rank: [str(rank), str(attempt), 2, False] for rank in (0, 1)}
        assert job.marks(f"seen{attempt}") == seen
        assert job.marks(f"ahead{attempt}")[1] == ["framework"] * (attempt > 0)
    assert job[0].log.count(READY) == 2
    assert re.search(f"{READY}, with framework imported. They take [0-9.]+ [MG]iB", job[0].log)
    assert not left_out(job[0])


@pytest.mark.full
def test_on_trainium_the_engine_is_ready_too(cluster):
    trainium = {"runner": "torchrun", "resources": {"current_instance_type": "ml.trn1.2xlarge"}}
    script = """
    import torch_neuronx
    marks.mark(f"rank{attempt}", torch_neuronx.rank)
    """
    job = prepare(cluster, script, {"torch_neuronx": ""}, **trainium).start()
    job[0].wait_for_log(READY)
    assert "under the neuron runner, only restarts are warm" in job[0].log
    assert sum("torch.distributed.run" in line for line in job[0].commands()) == 2
    restart(job).expect(0)
    assert job.marks("rank1") == {0: "0", 1: "1"}
    assert job.marks("ahead1") == {0: ["torch_neuronx"], 1: ["torch_neuronx"]}


def test_what_cannot_be_loaded_ahead_is_left_out_with_one_line(cluster):
    only_ahead = "    if is_ahead:\n        "
    libraries = {
        "raises": only_ahead + "raise RuntimeError('not now')",
        "dies": only_ahead + "os.abort()",
        "threaded": "    import threading, time\n"
        "    threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
        "forks": "    import subprocess\n    child = subprocess.Popen(['sleep', '0'])",
        "plugin": "    import mine",
        "needs_threaded": "    import threaded, dependency",
        "dependency": "",
        "computed": "    os.environ.get('RUN_ID')",
        "fine": "    os.environ.get('CACHE')",
    }
    script = """
    import raises, dies, threaded, forks, plugin, needs_threaded
    os.environ["RUN_ID"] = str(os.getpid())
    os.environ["CACHE"] = os.path.join(os.environ["SM_MODEL_DIR"], "cache")
    import computed, fine
    """
    mine = {"mine.py": "import os\nprint('mine in', os.environ['TORCHELASTIC_RESTART_COUNT'])"}
    job = restart(prepare(cluster, script, libraries, files=mine).start()).expect(0)
    assert job.marks("ahead1") == {0: ["dependency", "fine"]}
    assert left_out(job[0]) == {
        "raises": "its import raises RuntimeError: not now",
        "dies": "its import ends the process",
        "threaded": "it starts a thread",
        "forks": "it starts a process",
        "plugin": "it imports mine, which is the job's own code",
        "computed": "it depends on RUN_ID, which the script may set differently next time",
    }
    assert job[0].stdout == b"mine in 0\nmine in 1\n"


@pytest.mark.full
def test_neither_a_device_nor_the_running_group_is_touched(cluster):
    libraries = {
        "on_gpu": "    import torch\n    is_ahead and torch._C._cuda_init()",
        "neuron": "    device = open('/dev/neuron0')",
        "joins": "    import torch.distributed as dist\n    dist.init_process_group('gloo')",
        "late": "",
    }
    job = prepare(cluster, "    import neuron, on_gpu, joins, late", libraries, runner="torchrun")
    job[0].setup += [
        f"mkdir {job.root}/dev; cp -a /dev/null /dev/urandom {job.root}/dev",
        f"mkdir {job.root}/dev/shm; touch {job.root}/dev/neuron0; mount --bind {job.root}/dev /dev",
    ]
    restart(job.start()).expect(0)
    assert job.marks("ahead1") == {0: []}
    assert left_out(job[0]) == {
        "neuron": "it opens /dev/neuron0",
        "on_gpu": "it starts CUDA",
        "joins": "it joins the process group",
        "late": "it is imported after torch has been set up, and may read that",
    }


def test_preload_names_the_modules(cluster):
    libraries = {"named": "", "other": "    import inner", "inner": "", "spare": ""}
    settings = {"preload": "named, inner spare,missing,marks"}
    job = prepare(cluster, "    import other, named", libraries, settings).start()
    restart(job).expect(0)
    assert "ready, with inner, named, torch, spare imported" in job[0].log
    assert job.marks("ahead1") == {0: ["inner", "named"]}
    assert left_out(job[0]) == {
        "missing": "it is not installed",
        "marks": "it is the job's own code",
    }


def test_a_package_that_is_installed_meanwhile_is_seen(cluster):
    optional = "    import importlib.util\n    has_extra = bool(importlib.util.find_spec('extra'))"
    script = "    import library\n    marks.mark(f'extra{attempt}', library.has_extra)"
    job = prepare(cluster, script, {"library": optional}).start()
    job[0].wait_for_log(READY)
    (job.root / "site-packages/extra.py").touch()
    restart(job).expect(0)
    assert (job.marks("extra0"), job.marks("extra1")) == ({0: False}, {0: True})


def test_a_change_that_comes_too_late_for_native_code_is_told_and_then_foreseen(cluster):
    script = """
    exec("if attempt: os.environ['OPENBLAS_NUM_THREADS'] = str(attempt)")
    import library
    print("once")
    """
    job = prepare(cluster, script, {"library": "    import numpy"}, {"max_restarts": 2}).start()
    restart(restart(job), 1).expect(0)
    assert job[0].log.count("has now changed OPENBLAS_NUM_THREADS as it did not before") == 1
    assert job.marks("ahead2") == {0: []}
    assert job[0].stdout == b"once\n" * 3


def test_a_ready_rank_that_dies_or_sticks_fails_nothing(cluster):
    sticks = "    import time\n    is_ahead and (open(os.environ['STUCK'], 'w'), time.sleep(999))"
    killed = prepare(cluster, "    import library", {"library": ""}).start()
    stuck = prepare(cluster, "    import library", {"library": sticks})
    stuck[0].env["STUCK"] = str(stuck.root / "stuck")
    stuck.start()
    killed[0].wait_for_log(READY)
    ready_ranks(killed[0])[0].kill()
    killed[0].wait_for_log("Dropped the next attempt's ready ranks: one was killed.")
    wait_until((stuck.root / "stuck").exists, stuck.logs)
    for job in (killed, stuck):
        job.mark("crash0")
    for job in (killed, stuck):
        assert job.expect(0).marks("ahead1") == {0: []}


def test_threads_that_import_at_once_load_nothing_twice(cluster):
    libraries = {f"part{n}": "    sys.loads = getattr(sys, 'loads', 0) + 1" for n in range(40)}
    libraries["whole"] = f"    import {', '.join(libraries)}"
    script = """
    from concurrent.futures import ThreadPoolExecutor
    sys.setswitchinterval(1e-6)
    names = [*(f"part{n}" for n in range(40)), "whole"] if attempt else []
    modules = list(ThreadPoolExecutor(41).map(__import__, names))
    import whole
    assert modules == [sys.modules[name] for name in names]
    marks.mark(f"loads{attempt}", sys.loads)
    """
    job = restart(prepare(cluster, script, libraries).start()).expect(0)
    assert (job.marks("loads1"), len(job.marks("ahead1")[0])) == ({0: 40}, 41)


def test_only_a_seed_that_comes_first_keeps_a_module_from_drawing_ahead(cluster):
    libraries = dict.fromkeys(("early", "late"), "    import random\n    random.random()")
    script = "    import early, random\n    random.seed(1)\n    import late"
    job = restart(prepare(cluster, script, libraries).start()).expect(0)
    assert job.marks("ahead1") == {0: ["early"]}


def test_a_stop_ends_them_unused(cluster):
    job = prepare(cluster, "    import library\n    print('ran')", {"library": ""}).start()
    job[0].wait_for_log(READY)
    job.signal()
    assert job.expect(128 + signal.SIGTERM)[0].stdout == b"ran\n"


GROW = """
    import library
    marks.await_marks("grow")
    hoard = attempt or b"x" * int(os.environ["HOARD"])
    marks.mark("grown")
"""


def limited(cluster, join, hoard=0, library=""):
    job = prepare(cluster, GROW, {"library": library}, env={"HOARD": str(hoard * 2**20)})
    job[0].setup.append(join)
    return job.start()


def test_they_do_not_start_where_memory_is_short(cluster):
    with cgroup.memory_limit(400 * 2**20) as join:
        job = limited(cluster, join)
        job[0].wait_for_log("are not made ready while memory is short")
        assert not ready_ranks(job[0])
        job.mark("grow")
        job.mark("crash0")
        assert job.expect(0).marks("ahead1") == {0: []}


def test_they_are_dropped_under_pressure(cluster):
    with cgroup.memory_limit(2**30) as join:
        job = limited(cluster, join, hoard=880)
        job[0].wait_for_log(READY)
        job.mark("grow")
        job[0].wait_for_log("Dropped the next attempt's ready ranks: only")
        wait_until(lambda: not any("ready_rank" in line for line in job[0].commands()))
        job.mark("crash0")
        job.expect(0)


def test_the_kernel_kills_them_first_and_no_rank_is_blamed_for_it(cluster):
    with cgroup.memory_limit(2**30) as join:
        job = limited(
            cluster, join, hoard=750, library="    bulk = is_ahead and b'x' * 300 * 2**20"
        )
        job[0].wait_for_log(READY)
        (rank,) = ready_ranks(job[0])
        job[0].signal(signal.SIGSTOP)  # So that the kernel is the quicker.
        job.mark("grow")
        job.wait_for_marks("grown")
        wait_until(lambda: not rank.is_running())
        job[0].signal(signal.SIGCONT)
        job[0].wait_for_log("Dropped the next attempt's ready ranks")
        job.mark("crash0")
        job.expect(0)
    assert "It was killed from outside" in job[0].log


@pytest.mark.parametrize(
    ("library", "left"),
    [
        ("class Log:\n        file = open(os.environ['LEFT'], 'w')\n    Log.file.write('x')", "x"),
        (
            "class Run:\n        def __del__(self, o=os.symlink, n=os.environ['LEFT']): o('y', n)\n"
            "    Run.current = Run()",
            "y",
        ),
    ],
    ids=["an unclosed file", "a finalizer"],
)
def test_a_failed_rank_still_finalizes_what_a_library_holds(cluster, library, left):
    script = "    if not attempt:\n        import library\n        raise ValueError"
    job = prepare(cluster, script, {"library": f"    {library}"})
    job[0].env["LEFT"] = str(path := job.root / "left")
    job.start().expect(0)
    assert (str(path.readlink()) if path.is_symlink() else path.read_text()) == left


def test_a_failed_rank_still_flushes_a_stream_of_its_own(cluster):
    script = """
    class Log:
        stream = open(1, "w", closefd=False)
    Log.stream.write("last words")
    assert attempt
    """
    assert prepare(cluster, script, {}).start().expect(0)[0].stdout.count(b"last words") == 2
