"""A forked rank matches a fresh one. `scripts/test warm` runs the other suites in this mode too."""

import pytest
from harness.cases import in_full

WARM = {"runner": "torchrun", "settings": {"warm_start": True}}
FORKED = "b'warm.fork_server' in open('/proc/self/cmdline', 'rb').read()"
OBSERVER = f"""
    import atexit, os, random, signal, sys, threading
    import marks
    loaded = "torch" in sys.modules
    import numpy, torch
    from torch.utils.data import DataLoader
    marks.mark("forked", {FORKED})
    marks.mark("random", [random.random(), numpy.random.rand(), torch.rand(1).item()])
    own = ("HOME", "TORCHELASTIC_ERROR_FILE", "SM_FRAMEWORK_PARAMS", "SM_TRAINING_ENV")
    os.environ["_trainlaunch_probe"] = "each job has its own"
    marks.mark("seen", {{
        "loaded": loaded,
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
    script = f"""
        import backend, os, marks, torch.distributed as dist
        assert {FORKED}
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


def test_a_variable_that_torch_reads_at_import_starts_the_rank_cold(cluster):
    script = f"""
        import os, marks
        if marks.RANK:
            os.environ["OMP_NUM_THREADS"] = "2"
        from torch.nn import Linear
        import torch
        marks.mark("seen", [{FORKED}, torch.get_num_threads()])
    """
    job = cluster.run(script, ranks=2, **WARM).expect(0)
    assert job.marks("seen") == {0: [True, 1], 1: [False, 2]}
    assert "Rank 1 starts cold: torch reads OMP_NUM_THREADS" in job[0].log


def test_a_variable_that_the_source_shows_runs_no_line_twice(cluster):
    script = """
        import os, threads
        print("once")
        import torch
        print(torch.get_num_threads())
    """
    setup = "import os\nos.environ['OMP_NUM_THREADS'] = '1'"
    job = cluster.run(script, files={"threads.py": setup}, **WARM).expect(0)
    assert job[0].stdout == b"once\n1\n"


def test_what_lightning_sets_before_torch_keeps_the_rank_warm(cluster):
    script = f"""
        import os
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        import torch
        assert {FORKED}
    """
    cluster.run(script, **WARM).expect(0)


def test_a_shell_entry_point_starts_cold(cluster):
    log = cluster.run("#!/bin/sh\ntrue", program="run.sh", **WARM).expect(0)[0].log
    assert "Starting cold: the entry point is not Python." in log


def test_a_module_of_the_codes_own_is_not_hidden_by_a_loaded_one(cluster):
    job = cluster.run("import numpy\nprint(numpy.OWN)", files={"numpy.py": "OWN = 1"}, **WARM)
    assert job.expect(0)[0].stdout == b"1\n"


def test_a_template_that_dies_leaves_a_cold_start(cluster):
    site = "import os, sys\nif 'trainlaunch.warm.fork_server' in sys.orig_argv:\n    os._exit(9)"
    env = {"PYTHONPATH": "/opt/ml/code/image"}
    job = cluster.run("pass", files={"image/sitecustomize.py": site}, env=env, **WARM).expect(0)
    assert "Starting cold: the process that imports torch has ended." in job[0].log


def test_the_early_engine_gives_a_back_end_all_of_torch(cluster):
    files = {
        "image/device.py": "def load():\n    from torch._meta_registrations import register_meta",
        "image/device-1.dist-info/METADATA": "Name: device\nVersion: 1",
        "image/device-1.dist-info/entry_points.txt": "[torch.backends]\ndevice = device:load",
    }
    env = {"PYTHONPATH": "/opt/ml/code/image"}
    job = cluster.run("print('ran')", runner="torchrun", files=files, env=env).expect(0)
    assert (job[0].stdout, "Traceback" in job[0].log) == (b"ran\n", False)
