"""The hooks in real torch, with a list in place of the supervisor. One Python runs every case."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).parent / "scripts/step_cases.py"


def run_cases(*arguments):
    done = subprocess.run([sys.executable, CASES, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def test_one_step_is_one_update_and_the_script_cannot_tell():
    hooked, complaints = run_cases("hooked")
    plain, own_complaints = run_cases()
    counts = {name: case.pop("counted") for name, case in hooked.items()}
    waits = {name: case.pop("waited") for name, case in hooked.items()}
    news = {name: case.pop("news") for name, case in hooked.items()}
    ranges = {name: case.pop("range") for name, case in hooked.items()}
    # Such a case is named for the step that it begins from, and the one that it comes to.
    named = {name: re.match(r"from_(\d+)_to_(\d+)", name) for name in hooked}
    expected = {name: list(map(int, found.groups())) for name, found in named.items() if found}
    assert {name: ranges[name] for name in expected} == expected != {}
    assert ranges["sgd_has_no_number"] == [None, None]
    assert counts == {name: case["expected"] for name, case in hooked.items()}
    # The log says that a compiled step is not counted, unless the updates are counted after all.
    for name in (name for name in hooked if "compiled" in name):
        assert news[name].get("compiled", False) == (set(counts[name]) != {"optimizer"}), name
    # The weights, the compiled graphs and the tracebacks.
    assert hooked == plain
    assert all(hooked[name]["graphs"] for name in hooked if "compiled" in name)
    assert complaints.count("\n") == own_complaints.count("\n"), complaints
    # Its data set moves a stand-in clock by a second for each sample.
    assert waits["evaluation_is_no_input"] == pytest.approx(12, abs=0.5)
    assert waits["evaluation_of_any_shape_is_no_input"] == pytest.approx(12, abs=0.5)
    assert waits["the_end_of_a_pass_is_input"] == pytest.approx(5, abs=0.5)
    assert waits["prefetching_is_no_input"] == 0
