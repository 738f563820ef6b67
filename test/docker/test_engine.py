"""The tests' own Docker Engine."""

from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.full


def groups(pid):
    lines = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
    return {line.split(":")[1]: Path(line.split(":", 2)[2]) for line in lines}


def test_containers_are_in_the_sandboxs_pid_namespace_and_cgroups(engine, base):
    name = engine.docker("run", "--detach", base, "sleep", "999")[-64:]
    try:
        pid = int(engine.docker("inspect", "--format={{.State.Pid}}", name))
        assert psutil.Process(pid).cmdline() == ["sleep", "999"]
        theirs = groups(pid)
    finally:
        engine.docker("rm", "--force", name)
    ours = {kind: path.parent for kind, path in groups("self").items() if path.name == "leaf"}
    assert ours
    for kind, sandbox in ours.items():
        assert theirs[kind].is_relative_to(sandbox)
