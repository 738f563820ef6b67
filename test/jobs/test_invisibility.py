"""A script cannot notice the probe: the cases that one once did, and `scripts/invisibility`."""

import ast
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from harness import invisibility, needs, wait_until
from harness.cases import in_full
from harness.invisibility import OPENINGS, PARTS, PLAIN, Script, disagreements, report
from harness.waiting import PATIENCE

from trainlaunch.probe import bootstrap

# They share one job, as each import of torch takes seconds. Those that may hang it come last.
KNOWN_CASES = Script(
    (
        "cycles_that_commit",
        "cloudpickle_for_a_plain_python",
        "compiled_step_in_a_checkpoint",
        "thread_dumps",
        "mocked_clocks",
        "additions",
        "alarms_by_timer",
        "alarms_at_every_call",
    )
)
# The first is for the default run. Together they have every part and every opening.
SEEDS = (36938, 3929, 17644, 69, 2, 6)
EXPLAINED_SOONER = (
    "from trainlaunch import cli; from trainlaunch.job import settings; settings.{} = 2; cli.main()"
)
HEAVY_MODULES = {
    *("collections", "ctypes", "dataclasses", "enum", "inspect", "json", "logging", "re"),
    *("socket", "subprocess", "threading", "traceback", "typing"),
}


# Plain torchrun shows that what is expected here is what a script sees without us.
@pytest.fixture(scope="module", params=["process", in_full(PLAIN)])
def seen(request, tmp_path_factory):
    outcome = invisibility.run(KNOWN_CASES, tmp_path_factory.mktemp("known"), request.param)

    def seen(part):
        assert part in outcome.seen[0], f"It did not get through {part}.\n{outcome.log}"
        return outcome.seen[0][part]

    return seen


def test_finalizers_of_cycles_run_in_the_scripts_thread(seen):
    assert seen("cycles_that_commit") == {"failures": [], "lost": 0}


def test_an_optimizer_of_the_scripts_own_class_is_pickled_for_a_plain_python(seen):
    assert seen("cloudpickle_for_a_plain_python") == "0.625 KeyError('shard') {}\n"


@pytest.mark.parametrize("part", ["alarms_by_timer", "alarms_at_every_call"])
def test_nothing_that_a_signal_handler_raises_is_swallowed(seen, part):
    assert seen(part) == {"each rang": True, "swallowed": {}}


def test_a_step_inside_an_activation_checkpoint_compiles_as_one_graph(seen):
    compiled = seen("compiled_step_in_a_checkpoint")
    assert compiled.get("weight") == [0.625, 0.625], compiled
    assert sum("tag_activation_checkpoint(" in graph for graph in compiled["graphs"]) == 1


def test_our_thread_is_listed_as_a_daemon(seen):
    expected = {"unlisted": 0, "listed but not running": 0, "not daemons": ["MainThread"]}
    assert seen("thread_dumps") == expected


def test_a_mocked_clock_is_not_used_up(seen):
    clocks = ("monotonic", "time", "perf_counter", "sleep")
    assert seen("mocked_clocks") == {name: [1.0, 2.0, 1] for name in clocks}


def test_the_probe_adds_at_most_one_thread_descriptor_variable_and_gc_callback(seen):
    assert set(seen("additions").values()) <= {0, 1}, seen("additions")


@pytest.mark.parametrize("opening", ["gevent before torch", in_full("gevent after torch")])
def test_gevent_does_not_wait_for_our_thread(tmp_path, opening):
    outcome = invisibility.run(Script(("waiting_for_greenlets",), opening), tmp_path, "process")
    expected = {"all have ended": True, "result": "uploaded"}
    assert outcome.seen[0].get("waiting_for_greenlets") == expected, outcome.log
    assert outcome.code == 0, outcome.log


def test_gevent_may_patch_from_a_module_that_is_being_imported(cluster):
    patches = "from gevent import monkey\nmonkey.patch_all()"
    cluster.run("import patches", files={"patches.py": patches}).expect(0)


@pytest.mark.parametrize(
    ("constant", "steps"),
    [("_EXPLAIN_AFTER", 0), in_full("_SOONEST_EXPLAINED", 25)],
    ids=["before any step", "after steps"],
)
def test_a_stall_warning_does_not_cut_short_a_native_sleep_that_holds_the_gil(
    cluster, constant, steps
):
    script = f"""
        import ctypes, marks, signal
        if {steps}:
            import torch
            optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
            for _ in range({steps}):
                optimizer.step()
        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append("the test"))
        ctypes.PyDLL(None).sleep(600)
        marks.mark("woken by", heard)
    """
    command = [sys.executable, "-c", EXPLAINED_SOONER.format(constant), "train"]
    job = cluster.start(script, command=command)
    wait_until(
        lambda: job.marks("woken by") or re.search("warning: No (visible )?progress", job[0].log),
        job.logs,
    )
    job.signal(signal.SIGUSR1)
    assert job.wait().marks("woken by") == {0: ["the test"]}, job.logs()
    job.expect(0)


def python_3_7():
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    found = [*map(str, pyenv.glob("versions/3.7*/bin/python")), shutil.which("python3.7")]
    working = [python for python in found if python and needs.works(python, "-c", "")]
    needs.check(working, "Python 3.7, on PATH or under pyenv")
    return working[0]


def run_helper(cluster, python, helper):
    """Return its status and stderr as a rank's child: with the rank's variables, and with none."""
    script = f"""
        import marks, subprocess
        command = [*{python}, "helper.py"]
        runs = [subprocess.run(command, env=env, capture_output=True) for env in (None, {{}})]
        marks.mark("runs", [[run.returncode, run.stderr.decode()] for run in runs])
    """
    return cluster.run(script, files={"helper.py": helper}).expect(0).marks("runs")[0]


def test_what_any_python_loads_has_the_oldest_syntax():
    ast.parse(Path(bootstrap.SITE, "sitecustomize.py").read_text(), feature_version=(3, 4))
    assert "->" not in re.sub("#.*", "", Path(bootstrap.SITE, "sitecustomize.py").read_text())


@pytest.mark.full
@pytest.mark.parametrize("helper", ["import subprocess", "raise KeyError('shard')"])
def test_a_helper_in_an_old_python_prints_nothing_of_ours(cluster, helper):
    ours, plain = run_helper(cluster, [python_3_7()], helper)
    assert ours == plain


def test_a_python_child_that_raises_loads_no_heavy_module_for_our_sake(cluster):
    runs = run_helper(cluster, [sys.executable, "-X", "importtime"], "raise KeyError('shard')")
    assert all(status == 1 and "KeyError: 'shard'" in stderr for status, stderr in runs)
    ours, plain = (set(re.findall(r"(?m)^import time:.*\| +(\S+)$", stderr)) for _, stderr in runs)
    assert "site" in plain
    assert (ours - plain) & HEAVY_MODULES == set()


def test_with_the_probe_off_nothing_of_ours_is_in_the_script_and_stderr_gives_the_reason(tmp_path):
    script = Script(("inventory",), ending="exception", distributed=True, has_own_stderr=False)
    plain, ours = (
        invisibility.run(script, tmp_path / mode, mode, env={"TRAINLAUNCH_PROBE": "false"})
        for mode in (PLAIN, "dropin")
    )
    assert "modules" in plain.seen[0]["inventory"], plain.log
    found = invisibility.differences(plain, ours)
    assert not found, f"{report(found)}\n{ours.log}"
    assert ours.code == 1
    assert "trainlaunch: error: ValueError: bad shard\n" in ours.log


def test_with_the_probe_off_sagemaker_is_given_the_exception(cluster):
    script = """
        import marks, os, sys
        marks.mark("ours", [name for name in (*sys.modules, *os.environ) if "trainlaunch" in name])
        raise ValueError("bad shard")
    """
    job = cluster.run(script, settings={"probe": False}).expect(1)
    assert job[0].reason.startswith("ValueError: bad shard\n")
    assert job.marks("ours") == {0: []}


@pytest.mark.timeout(3 * PATIENCE)  # It runs up to three long jobs, one after another.
@pytest.mark.parametrize(
    ("seed", "modes"),
    [(SEEDS[0], "dropin"), *(in_full(seed, "dropin train") for seed in SEEDS[1:])],
)
def test_a_composed_script_sees_the_same_as_under_torchrun(tmp_path, seed, modes):
    found = disagreements(script := Script.of(seed), tmp_path, modes.split())
    assert not found, f"Seed {seed}: {script}\n{report(found)}"


def test_the_seeds_have_every_part_and_opening():
    """A change to the generator gives every seed a new script."""
    scripts = [Script.of(seed) for seed in SEEDS]
    assert {name for script in scripts for name in script.parts} == set(PARTS)
    assert {script.opening for script in scripts} == set(OPENINGS)
