"""A forked rank matches a fresh one. `scripts/test warm` runs the other suites in this mode too."""

import pytest
from harness.cases import in_full
from harness.cluster import write_files

WARM = {"runner": "torchrun", "settings": {"warm_start": True}}
FORKED = "b'warm.fork_server' in open('/proc/self/cmdline', 'rb').read()"
OBSERVER = f"""
    import atexit, os, random, signal, sys, threading
    import numpy, torch
    from torch.utils.data import DataLoader
    import marks
    marks.mark("forked", {FORKED})
    marks.mark("random", [random.random(), numpy.random.rand(), torch.rand(1).item()])
    own = ("HOME", "TORCHELASTIC_ERROR_FILE", "SM_FRAMEWORK_PARAMS", "SM_TRAINING_ENV")
    os.environ["_trainlaunch_probe"] = "each job has its own"
    marks.mark("seen", {{
        "main": sys.modules["__mp_main__"] is sys.modules["__main__"],
        "env": {{name: value for name, value in os.environ.items() if name not in own}},
        "names": [__name__, __file__, __package__, sorted(globals()), sys.argv, sys.path],
        "cwd": os.getcwd(),
        "threads": [torch.get_num_threads(), threading.active_count()],
        "signals": [str(signal.getsignal(n)) for n in range(1, 32)],
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "leader": os.getsid(0) == os.getpid(),
        "batches": len(list(DataLoader(range(4), num_workers=1))),
    }})
    atexit.register(marks.mark, "atexit")
    sys.exit()
"""


@pytest.mark.parametrize(
    "settings", [{}, in_full({"module": "pkg.train"})], ids=["script", "module"]
)
def test_a_forked_rank_matches_a_fresh_one(cluster, settings):
    def observe(warm):
        options = {"program": "pkg/train.py", "ranks": 2, "hyperparameters": {"lr": 1}}
        given = {**settings, "warm_start": warm}
        job = cluster.run(OBSERVER, runner="torchrun", settings=given, **options).expect(0)
        assert job.marks("forked") == {0: warm, 1: warm}
        assert len(job.marks("atexit")) == 2
        assert "RuntimeWarning" not in job[0].log
        assert all(a != b for a, b in zip(*job.marks("random").values(), strict=True))
        return job.marks("seen")

    forked, fresh = observe(True), observe(False)
    for rank in (0, 1):
        assert forked[rank].pop("env") == fresh[rank].pop("env")
        assert forked[rank] == fresh[rank]


@pytest.mark.any_backend
def test_tracebacks_causes_and_restarts(cluster):
    script = """
        import os, torch.distributed as dist, backend, marks
        assert b"trainlaunch.restart.warm." in open("/proc/self/cmdline", "rb").read()
        dist.init_process_group(backend.NAME)
        dist.barrier()
        if marks.RANK == 3 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise ValueError("once")
        dist.all_reduce(backend.ones(1))
        dist.barrier()
        raise SystemExit(42 * (marks.RANK == 1))
    """
    settings = {"warm_start": True, "max_restarts": 1}
    job = cluster.run(script, runner="torchrun", hosts=2, ranks=2, settings=settings).expect(42)
    assert "Attempt 1: ValueError: once (rank 3 on algo-2, train.py:6" in job[0].reason
    assert f'call last):\n[rank3]:   File "{job[1].seen_base}/code/train.py", line 6' in job[1].log


THREADS = "import os\nprint('once')\nos.environ['OMP_NUM_THREADS'] = '1'"


@pytest.mark.parametrize(
    ("top", "preload", "forked", "out"),
    [
        (THREADS, "auto", False, "once\n1\n"),
        ("import library", "auto", False, "once\n1\n"),
        in_full("import own", "auto", False, "once\n1\n"),
        in_full("", "library", False, "once\n1\n"),
        in_full("import json, numpy, only_imports, library", "auto", True, "once\n2\n"),
        (THREADS, "torch", True, "once\n2\n"),
    ],
    ids=["a line", "a library", "a module", "a preload", "torch first", "torch preloaded"],
)
def test_a_rank_is_forked_only_if_torch_comes_first(cluster, top, preload, forked, out):
    script = f"{top}\nimport torch\nprint(torch.get_num_threads())\nassert ({FORKED}) == {forked}"
    files = {"own.py": THREADS, "only_imports.py": "import torch.nn"}
    settings = {"warm_start": True, "preload": preload}
    job = cluster.prepare(script, files=files, runner="torchrun", settings=settings)
    write_files(job.root / "site-packages", {"library.py": THREADS})
    job[0].env |= {"PYTHONPATH": str(job.root / "site-packages"), "OMP_NUM_THREADS": "2"}
    assert job.start().expect(0)[0].stdout.decode() == out
    assert job[0].log.count("Starting cold: the script runs other code before") == (not forked)


@pytest.mark.parametrize("settings", [{}, {"module": "train"}], ids=["script", "module"])
def test_preloads_come_first_in_a_cold_rank_too(cluster, settings):
    script = """
        import sys
        print(sys.argv[1:], sys.path[0], __name__, __file__)
        import subprocess
        subprocess.run([sys.executable, "-c", "pass"])
    """
    options = {"files": {"first.py": "print('first')"}, "hyperparameters": {"lr": 1}}
    plain, preloaded = (
        cluster.run(script, settings=settings | more, **options).expect(0)[0].stdout
        for more in ({}, {"preload": "first"})
    )
    assert preloaded == b"first\n" + plain


def test_a_preload_that_is_missing_is_named(cluster):
    host = cluster.run("pass", settings={"preload": "lighting", "max_restarts": 1}).expect(1)[0]
    assert "'lighting' (for lighting, which the preload setting names)" in host.reason
    assert "(attempt 1 of 2)" in host.reason


def test_a_shell_entry_point_starts_cold(cluster):
    log = cluster.run("#!/bin/sh\ntrue", program="run.sh", **WARM).expect(0)[0].log
    assert "Starting cold: the entry point is not Python." in log


def test_a_module_of_the_codes_own_is_not_hidden_by_a_loaded_one(cluster):
    job = cluster.run("import numpy\nprint(numpy.OWN)", files={"numpy.py": "OWN = 1"}, **WARM)
    assert job.expect(0)[0].stdout == b"1\n"


def test_a_template_that_dies_leaves_a_cold_start(cluster):
    site = "import os, sys\nif 'fork_server' in str(sys.orig_argv):\n    os._exit(9)"
    env = {"PYTHONPATH": "/opt/ml/code/image"}
    job = cluster.run("pass", files={"image/sitecustomize.py": site}, env=env, **WARM).expect(0)
    assert "Starting cold: the process that imports torch has ended." in job[0].log


def test_the_early_launcher_gives_a_back_end_all_of_torch(cluster):
    files = {
        "image/device.py": "def load():\n    from torch._meta_registrations import register_meta",
        "image/device-1.dist-info/METADATA": "Name: device\nVersion: 1",
        "image/device-1.dist-info/entry_points.txt": "[torch.backends]\ndevice = device:load",
    }
    env = {"PYTHONPATH": "/opt/ml/code/image"}
    job = cluster.run("print('ran')", runner="torchrun", files=files, env=env).expect(0)
    assert (job[0].stdout, "Traceback" in job[0].log) == (b"ran\n", False)
