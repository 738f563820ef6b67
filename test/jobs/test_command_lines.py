"""`trainlaunch torchrun` against the real one. `scripts/test torchrun` tries 120 command lines."""

import os
from pathlib import Path

import pytest
from harness import command_lines, dropin
from harness.cases import in_full

SEEDS = int(os.environ.get("TEST_COMMAND_LINES", 5))


@pytest.mark.parametrize("seed", [0, *map(in_full, range(1, SEEDS))])
def test_ranks_get_what_torchrun_gives_them(cluster, seed):
    commands = command_lines.generate(seed)
    jobs = [command_lines.start(cluster, way, commands) for way in (dropin.REAL, dropin.OURS)]
    real, ours = map(command_lines.observe, jobs)
    assert ours["ranks"][0]["stdin"] == "from the caller\n"
    if commands[0].runs_path:  # There, torchrun gives its ranks no input.
        ours["ranks"][0]["stdin"] = ""
    assert ours == real, commands
    for host in jobs[1].hosts:
        assert "trainlaunch: The job succeeded" in host.log
        assert "trainlaunch: warning" not in host.log


def test_the_manual_lists_the_differences():
    page = (Path(__file__).parents[2] / "docs/torchrun.md").read_text()
    assert [name for name in command_lines.DIFFERENCES if f"`{name}`" not in page] == []
