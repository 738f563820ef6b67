"""The sequence of `neuron_precompile`, with a stand-in for `neuron_parallel_compile`."""

import json

import pytest
from harness.cluster import ENVIRONMENT, write_files

# Like the real one, `collect` runs a command in extraction mode, and `compile` works on the cache.
COMPILER = """
    #!/usr/bin/env python
    import os, subprocess, sys
    from pathlib import Path
    _, flag, command, *trial = sys.argv
    assert flag == "--command"
    if command == "collect":
        sys.exit(subprocess.call(trial, env={**os.environ, "NEURON_EXTRACT_GRAPHS_ONLY": "1"}))
    assert command == "compile" and not trial
    import marks
    cache = Path(os.environ["NEURON_COMPILE_CACHE_URL"])
    marks.mark("compiling", sorted(graph.name for graph in cache.glob("*.hlo")))
    exec(os.environ.get("WHILE_COMPILING", ""))
    (cache / f"{marks.HOST}.neff").touch()
"""
SCRIPT = """
    import argparse, json, os, signal, sys
    from pathlib import Path
    import marks
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int)
    parser.add_argument("--save_to")
    options = parser.parse_args()
    cache = Path(os.environ["NEURON_COMPILE_CACHE_URL"])
    run = "trial" if os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY") else "real"
    found = {
        "steps": options.steps,
        "compiled": sorted(graph.name for graph in cache.glob("*.neff")),
        "model": os.listdir("/opt/ml/model"),
        "resumed": Path("/opt/ml/checkpoints/last/weights").read_text(),
    }
    print(run, json.dumps(found))
    Path(os.environ["SM_MODEL_DIR"], f"{run}.pt").touch()
    Path(options.save_to, f"{run}-{marks.RANK}.pt").touch()
    if run == "trial":
        (cache / f"{marks.RANK}.hlo").touch()
        exec(Path("in_trial.py").read_text())
"""
# What a script does that has the folders' names written into it.
SPOIL = """
import shutil
os.makedirs("/opt/ml/model/epoch/1")
Path("/opt/ml/model/epoch/1/junk").touch()
Path("/opt/ml/checkpoints/last/weights").write_text("zeros")
shutil.rmtree("/opt/ml/checkpoints/first", ignore_errors=True)
"""
CHECKPOINTS = {"first/weights": "epoch 1", "last/weights": "epoch 2"}


@pytest.fixture
def prepare(cluster):
    def prepare(hosts=1, runner="process", precompile=True, in_trial="", **env):
        job = cluster.prepare(
            SCRIPT,
            hosts=hosts,
            ranks=1,
            runner=runner,
            files={"bin/neuron_parallel_compile": COMPILER, "in_trial.py": in_trial},
            hyperparameters={"steps": 1000, "save_to": "/opt/ml/checkpoints"},
            settings={"neuron_precompile": precompile, "neuron_precompile_args": "--steps 10"},
            resources={"current_instance_type": "ml.trn1.2xlarge"},
            env={
                "PATH": f"/opt/ml/code/bin:{ENVIRONMENT['PATH']}",
                "NEURON_COMPILE_CACHE_URL": "/opt/ml/checkpoints/cache",
                **env,
            },
        )
        write_files(job.shared, CHECKPOINTS)
        (job.shared / "cache").mkdir()
        return job

    return prepare


def runs(host):
    lines = (line.partition(" ") for line in host.stdout.decode().splitlines())
    return {run: json.loads(found) for run, _, found in lines}


def names(folder, pattern="*"):
    return sorted(path.name for path in folder.glob(pattern))


def assert_untouched(job):
    assert {name: (job.shared / name).read_text() for name in CHECKPOINTS} == CHECKPOINTS
    assert not any(names(host.base / "model") for host in job.hosts)
    assert not names(job.shared, "*.pt")


def test_all_hosts_collect_then_compile_then_train(prepare):
    job = prepare(hosts=2, runner="torchrun", in_trial=SPOIL)
    job[1].env["WHILE_COMPILING"] = "marks.await_marks('go')"
    job.start().wait_for_marks("compiling", 2)
    assert list(job.marks("compiling").values()) == [["0.hlo", "1.hlo"]] * 2
    assert_untouched(job)
    job.mark("go")
    job.expect(0)
    for host in job.hosts:
        assert runs(host)["trial"]["steps"] == 10
        assert runs(host)["real"] == {
            "steps": 1000,
            "compiled": ["algo-1.neff", "algo-2.neff"],
            "model": [],
            "resumed": "epoch 2",
        }
        assert names(host.base / "model") == ["real.pt"]
        assert "warning: Undid the trial run's changes" in host.log
    assert names(job.shared, "*.pt") == ["real-0.pt", "real-1.pt"]


def test_a_script_that_heeds_its_variables_and_arguments_leaves_nothing_to_undo(prepare):
    host = prepare().start().expect(0)[0]
    assert list(runs(host)) == ["trial", "real"]
    assert "Undid" not in host.log


def test_a_failed_trial_is_undone_and_named(prepare):
    job = prepare(in_trial=f"{SPOIL}raise ValueError('loss is zero')").start().expect(1)
    assert job[0].reason.startswith("The trial run failed. ValueError: loss is zero\n  rank 0")
    assert_untouched(job)


def test_a_trial_that_saves_on_a_stop_is_no_success(prepare):
    save = f"def save(*_):\n    exec({SPOIL!r}); sys.exit(0)\nsignal.signal(signal.SIGTERM, save)"
    job = prepare(in_trial=f"{save}\nprint('in', file=sys.stderr); marks.forever()").start()
    job[0].wait_for_log("\nin\n")
    job.signal()
    assert "during the trial run. Training had not begun." in job.expect(143)[0].reason
    assert "Undid" in job[0].log
    assert_untouched(job)


def test_a_failed_compilation_fails_the_job(prepare):
    host = prepare(WHILE_COMPILING="sys.exit('2 graphs failed')").start().expect(1)[0]
    assert host.reason.startswith(
        "The compilation failed. neuron_parallel_compile exited with code 1. Its last line: 2 "
    )
    assert list(runs(host)) == ["trial"]


def test_the_old_variable_compiles_and_does_not_train(prepare):
    job = prepare(runner="torchrun", precompile=False, RUN_NEURON_PARALLEL_COMPILE="1")
    host = job.start().expect(0)[0]
    assert list(runs(host)) == ["trial"]
    assert names(job.shared / "cache") == ["0.hlo", "algo-1.neff"]
    assert "this job only compiles" in host.log
