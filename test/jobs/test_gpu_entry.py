"""`scripts/test gpu` where it cannot run, and the hosts that it falls back on."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest import SkipTest

import psutil
import pytest
from harness.cluster import Cluster, write_files

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[2]
CPU_TORCH = "import types\n__version__ = '2.9.0+cpu'\nversion = types.SimpleNamespace(cuda=None)"


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ("No devices found.", "needs an NVIDIA GPU"),
        ("GPU 0: stand-in", "its torch 2.9.0+cpu was built without CUDA"),
    ],
    ids=["no-gpu", "cpu-torch"],
)
def test_it_fails_before_it_installs_anything(tmp_path, listing, message):
    files = {"nvidia-smi": f"#!/bin/sh\necho '{listing}'", "torch/__init__.py": CPU_TORCH}
    write_files(tmp_path, files)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "PYTHON": sys.executable, "PYTHONPATH": tmp_path}
    done = subprocess.run([ROOT / "scripts/test", "gpu"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr


def test_plain_hosts_run_a_job_and_leave_nothing_behind(tmp_path):
    script = """
        import marks, os
        marks.mark("up", [os.getpid(), os.getppid()])
        marks.forever()
    """
    with closing(Cluster(tmp_path, plain=True)) as cluster:
        job = cluster.start(script, hosts=2).wait_for_marks("up", 2)
        left = [psutil.Process(pid) for pids in job.marks("up").values() for pid in pids]
        assert job[1].only_rank() in left
        for process in left:  # Now the keepers cannot end their ranks.
            process.suspend()
        with pytest.raises(SkipTest, match="namespaces"):
            job.network.cut("algo-2")
    assert not psutil.wait_procs(left, timeout=30)[1]
