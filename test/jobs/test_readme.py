"""The README's first commands print what it shows."""

import os
import re
import socket
import subprocess

from harness.cluster import BIN
from harness.manual import ROOT, quick_start


def test_the_quick_start_works_as_written(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    install, *steps = quick_start()
    assert install == ("pip install .", [])  # The tests run on an installed package.
    for (command, shown), code in zip(steps, (1, 0), strict=True):
        done = subprocess.run(
            command,
            shell=True,
            cwd=tmp_path,
            env={**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == code, done.stdout
        assert shown
        for line in shown:
            # The host's name and the times differ from run to run.
            line = line.replace(" on vm,", f" on {socket.gethostname()},")
            assert re.sub(r"^[\d-]+ [\d:]+ |, at [\d.]+ ms a step.*", "", line) in done.stdout
