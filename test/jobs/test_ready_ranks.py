"""The next attempt's ranks do their imports ahead. The differential test has how they behave."""

import re
import signal
from pathlib import Path

import pytest
from harness import cgroup
from harness.cases import in_full
from harness.cluster import write_files
from harness.waiting import PATIENCE, wait_until

# Ready ranks yield to the other tests' jobs, and a test may wait for them in three attempts.
pytestmark = pytest.mark.timeout(3 * PATIENCE)

READY = "The next attempt's ranks are ready"
# Each notes whether it was loaded before its attempt began.
LIBRARY = """
    import os, sys
    rank, attempt = os.environ.get("RANK"), os.environ["TORCHELASTIC_RESTART_COUNT"]
    is_ahead = open("/proc/self/oom_score_adj").read() == "1000\\n"
"""
BEGIN = """
    import os, sys, marks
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
    """The script's first line has its opening imports."""
    opening, _, rest = script.lstrip("\n").partition("\n")
    settings = {"warm_start": True, "max_restarts": 1, **(settings or {})}
    job = cluster.prepare(opening + BEGIN + rest + END, settings=settings, **options)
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
        if "trainlaunch.restart.warm.ready_rank" in process.cmdline()
    ]
    return [process for process in ranks if score(process) == 1000]


def score(process):
    return int(Path(f"/proc/{process.pid}/oom_score_adj").read_text())


def stops(host):
    return re.findall(r"Ready ranks stop before `import (\S+)`: (.*)\.\n", host.log)


@pytest.mark.any_backend
def test_each_rank_of_each_restart_is_ready_under_its_own_variables(cluster):
    script = """
    import framework
    import backend, torch, torch.distributed as dist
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
    assert not stops(job[0])


@pytest.mark.full
def test_on_trainium_the_launcher_is_ready_too(cluster):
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


@pytest.mark.parametrize(
    ("library", "why"),
    [
        ("if is_ahead: raise RuntimeError('not now')", "it raises RuntimeError: not now"),
        ("is_ahead and os.abort()", "it ends the process"),
        ("import mine", "it imports mine, which is the job's own code"),
        ("device = open('/dev/neuron0')", "it opens /dev/neuron0"),
        in_full("import torch; is_ahead and torch.ones(1).cuda()", "it starts CUDA"),
        in_full(
            "import torch.distributed as dist; dist.init_process_group('gloo')",
            "it joins the process group",
        ),
    ],
)
def test_they_stop_before_an_import_that_must_not_be_done_ahead(cluster, library, why):
    libraries = {"early": "    print('early', attempt)", "odd": f"    {library}", "late": ""}
    mine = {"mine.py": "import os\nprint('mine', os.environ['TORCHELASTIC_RESTART_COUNT'])"}
    runner = "torchrun" if "torch" in library else "process"
    job = prepare(cluster, "    import early, odd, late", libraries, files=mine, runner=runner)
    job[0].setup += [
        f"mkdir {job.root}/dev; cp -a /dev/null /dev/urandom {job.root}/dev",
        f"mkdir {job.root}/dev/shm; touch {job.root}/dev/neuron0; mount --bind {job.root}/dev /dev",
    ]
    restart(job.start()).expect(0)
    assert job.marks("ahead1") == {0: ["early"]}
    assert stops(job[0]) == [("odd", why)]
    lines = "early {0}\n" + "mine {0}\n" * ("mine" in library)
    assert job[0].stdout.decode() == lines.format(0) + lines.format(1)


def test_a_patch_between_two_imports_takes_effect_in_every_attempt(cluster):
    script = """
    import liba
    liba.scale = lambda: 2
    import libb
    print(libb.scale())
    """
    libraries = {"liba": "    def scale(): return 1", "libb": "    from liba import scale"}
    job = restart(prepare(cluster, script, libraries).start()).expect(0)
    assert (job[0].stdout, job.marks("ahead1")) == (b"2\n2\n", {0: ["liba"]})


def test_what_a_late_library_does_as_it_is_imported_comes_at_its_place(cluster):
    script = """
    import torch
    import multiprocessing
    multiprocessing.set_start_method("spawn")
    torch.manual_seed(1)
    print(torch.rand(1).item())
    import library
    print(torch.rand(1).item(), multiprocessing.get_start_method())
    """
    library = "    import multiprocessing, torch\n    multiprocessing.Lock(), torch.manual_seed(0)"
    job = prepare(cluster, script, {"library": library}, runner="torchrun")
    out = restart(job.start()).expect(0)[0].stdout.decode()
    assert re.fullmatch(r"(0\.7576\d+\n0\.4962\d+ spawn\n){2}", out)


def test_the_suggested_preload_is_imported_ahead(cluster):
    libraries = {"early": "", "slow": "    import time\n    time.sleep(1.5)", "quick": ""}
    script = "    import early\n    import quick, slow"
    first = restart(prepare(cluster, script, libraries).start()).expect(0)
    assert first.marks("ahead1") == {0: ["early"]}
    assert re.findall(r"preload=(\S+)", first[0].log) == ["early,slow"]
    second = prepare(cluster, script, libraries, {"preload": "early,slow"})
    assert restart(second.start()).expect(0).marks("ahead1") == {0: ["early", "slow"]}
    assert "preload=" not in second[0].log


def test_a_ready_rank_has_the_restart_args(cluster):
    library = "    print(sys.argv[1:])"
    job = prepare(cluster, "    import library", {"library": library}, {"restart_args": "--resume"})
    assert restart(job.start()).expect(0)[0].stdout == b"[]\n['--resume']\n"


def test_a_script_that_is_edited_meanwhile_is_run_as_it_is_now(cluster):
    job = prepare(cluster, "    import old", {"old": "    print('old')", "new": "    print('new')"})
    job.start()[0].wait_for_log(READY)
    script = job[0].base / "code/train.py"
    script.write_text(script.read_text().replace("import old", "import new"))
    assert restart(job).expect(0)[0].stdout == b"old\nnew\n"


def test_a_package_that_is_installed_meanwhile_is_seen(cluster):
    optional = "    import importlib.util\n    has_extra = bool(importlib.util.find_spec('extra'))"
    script = "    import library\n    marks.mark(f'extra{attempt}', library.has_extra)"
    job = prepare(cluster, script, {"library": optional}).start()
    job[0].wait_for_log(READY)
    (job.root / "site-packages/extra.py").touch()
    restart(job).expect(0)
    assert (job.marks("extra0"), job.marks("extra1")) == ({0: False}, {0: True})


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


def test_a_stop_ends_them_unused(cluster):
    library = "    print('loaded')"
    job = prepare(cluster, "    import library\n    print('ran')", {"library": library}).start()
    job[0].wait_for_log(READY)
    job.signal()
    assert job.expect(128 + signal.SIGTERM)[0].stdout == b"loaded\nran\n"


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
    script = "    import os\n    if not attempt:\n        import library\n        raise ValueError"
    job = prepare(cluster, script, {"library": f"    {library}"})
    job[0].env["LEFT"] = str(path := job.root / "left")
    job.start().expect(0)
    assert (str(path.readlink()) if path.is_symlink() else path.read_text()) == left


def test_a_failed_rank_skips_the_freeing_of_its_objects(cluster):
    script = """
    import gc, library
    def tell(phase, _, ends=sys.is_finalizing, kept=gc.get_freeze_count, put=os.write, n=attempt):
        phase == "stop" and ends() and put(1, b"%d:%d " % (n, kept() > 1000))
    gc.callbacks.append(tell)
    assert attempt
    """
    library = "    class D:\n        def __del__(self, put=os.write): put(1, b'del ')\n    x = D()"
    words = prepare(cluster, script, {"library": library}).start().expect(0)[0].stdout.split()
    assert (set(words), words.count(b"del")) == ({b"0:1", b"1:0", b"del"}, 2)


def test_a_failed_rank_still_flushes_a_stream_of_its_own(cluster):
    script = """
    import os
    class Log:
        stream = open(1, "w", closefd=False)
    Log.stream.write("last words")
    assert attempt
    """
    assert prepare(cluster, script, {}).start().expect(0)[0].stdout.count(b"last words") == 2
