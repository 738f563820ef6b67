"""For jobs that use `jobs/scripts/stall_kinds.py`."""

import ast
import runpy
import shlex
import shutil
import sys
from pathlib import Path

PATH = Path(__file__).parents[1] / "jobs/scripts/stall_kinds.py"
WORKS, HANGS, SPINS, TICKERS = (
    sorted(table)
    for table in map(runpy.run_path(str(PATH)).get, ["WORKS", "HANGS", "SPINS", "TICKERS"])
)


def sooner(busy=6):
    """A supervisor whose limits of 30 s and 5 minutes come sooner. `busy` is for a busy rank."""
    limits = "s._SOONEST_EXPLAINED, s._EXPLAIN_AFTER, s._SOONEST_ENDED, s._EXPLAIN_BUSY_AFTER"
    imports = "from trainlaunch import cli; from trainlaunch.job import settings as s"
    return [sys.executable, "-c", f"{imports}; {limits} = 2, 6, 6, {busy}; cli.main()", "train"]


def with_server(job):
    """It runs on each host, outside the ranks."""
    for host in job.hosts:
        shutil.copy(PATH, host.base / "code")
        host.setup.append(
            f"{shlex.quote(sys.executable)} -S /opt/ml/code/{PATH.name} >/dev/null 2>&1"
        )
    return job


def places(name, path=PATH):
    """The lines at which a hang may be found."""
    source = path.read_text()
    function = next(node for node in ast.parse(source).body if getattr(node, "name", "") == name)
    lines = source.splitlines()
    numbers = range(function.lineno, function.end_lineno + 1)
    return [f"{path.name}:{n} in {name}" for n in numbers if lines[n - 1].endswith("# here")]
