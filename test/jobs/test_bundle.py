"""Jobs that run from a bundle in a read-only channel, on a Python that has no trainlaunch."""

import json
import os

import pytest
from harness import mounts, wait_until
from harness.bare import make_bare_python
from harness.cases import in_full
from harness.cluster import write_files
from harness.gpus import IDLE, StandInGpus
from sources import make_wheel, offline_pip, tar_gz

from trainlaunch.bundle.build import build_bundle
from trainlaunch.job import attached

CHANNEL = "/opt/ml/input/data/trainlaunch"
SAVER = """
    import os, signal, sys, marks
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(marks.mark("saved")))
    marks.mark("up", dict(os.environ))
    marks.forever()
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return make_bare_python(tmp_path_factory.mktemp("bare"))


@pytest.fixture
def prepare(cluster, programs):
    files = {attached.BUNDLE: build_bundle(), attached.HOOK: attached.HOOK_TEXT}

    def prepare(script="", channels=(), command=(*attached.ENTRYPOINT, "train"), **options):
        given = {name: {"TrainingInputMode": "File"} for name in ("trainlaunch", *channels)}
        job = cluster.prepare(script, command=command, channels=given, **options)
        for host in job.hosts:
            write_files(host.base / "input/data/trainlaunch", files)
            host.env["PATH"] = f"{programs}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
            host.env["PYTHONDONTWRITEBYTECODE"] = "1"  # As in AWS's images.
            (host.root / "var-tmp").mkdir()
            host.setup += [f"mount -o bind,ro {CHANNEL} {CHANNEL}"]
            host.setup += [mounts.cover("/var/tmp", "--bind", host.root / "var-tmp")]
        return job

    return prepare


@pytest.mark.full
def test_the_preflight_warm_start_and_a_restart(prepare):
    script = """
        import os, marks, torch.distributed as dist
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        marks.mark(f"began{attempt}", open("/proc/self/cmdline").read().split("\\0")[2])
        dist.init_process_group("gloo")
        marks.await_marks("go")
        int(f"shard {attempt}")
    """
    settings = {"preflight": True, "warm_start": True, "preload": "torch", "max_restarts": 1}
    job = prepare(script, runner="torchrun", settings=settings).start()
    job[0].wait_for_log("ranks are ready")
    below = job[0].processes()[0].children()
    assert "zombie" not in [process.status() for process in below]
    job.mark("go")
    assert "'shard 1'\n  rank 0 on algo-1, train.py:6 in <module>" in job.expect(1)[0].reason
    assert job.marks("began0") == {0: "trainlaunch.restart.warm.fork_server_main"}
    assert job.marks("began1") == {0: "trainlaunch.restart.warm.ready_rank"}
    record = json.loads((job[0].base / "output/data/trainlaunch/algo-1.json").read_text())
    assert "preflight" in [phase["name"] for phase in record["phases"]]


def test_gpus_are_counted_with_the_carried_pynvml(prepare, tmp_path):
    env = StandInGpus(tmp_path / "driver", IDLE, IDLE, IDLE).environ
    script = "import marks, os\nmarks.mark('gpus', os.environ['SM_NUM_GPUS'])"
    job = prepare(script, files={"pynvml.py": "raise SystemExit"}, env=env)
    assert job.start().expect(0).marks("gpus") == {0: "3"}


def test_mpi_an_archive_and_a_hang_on_two_hosts(prepare):
    script = "from mpi4py import MPI\nimport time\nMPI.COMM_WORLD.barrier()\ntime.sleep(999)\n"
    given = {"sagemaker_submit_directory": "/opt/ml/input/code.tar.gz"}
    job = prepare(runner="mpi", hosts=2, hyperparameters=given, settings={"hang_timeout": 2})
    code = tar_gz({"train.py": script, "pyproject.toml": "[project]\nname = 'a'"})
    for host in job.hosts:
        write_files(host.base / "input", {"code.tar.gz": code})
    assert "train.py:4" in job.start().expect(1)[1].reason
    assert "Not installed: pyproject.toml" in job[0].log


def test_the_script_sees_nothing_of_ours(prepare, cluster):
    script = "import os, sys, marks; marks.mark('seen', [sys.argv, sys.path, dict(os.environ)])"
    options = {"hyperparameters": {"note": "a b", "empty": ""}}
    data = {"train": {"TrainingInputMode": "File"}}
    before = cluster.run(script, channels=data, **options).expect(0).marks("seen")[0]
    job = prepare(script, channels=data, settings={"max_restarts": 1}, **options).start().expect(0)
    argv, path, variables = job.marks("seen")[0]
    assert argv == before[0]
    assert not [entry for entry in path if "trainlaunch" in entry]
    contract = {name: value for name, value in before[2].items() if name.startswith("SM_")}
    assert {name: value for name, value in variables.items() if name.startswith("SM_")} == contract


@pytest.mark.parametrize(("how", "path"), [("bash", "/lib"), in_full("source", "/compat:/lib")])
def test_what_awss_entrypoint_sets_is_kept_and_a_tuners_job_gets_the_stop(prepare, how, path):
    scripts = {
        "start_with_right_hostname.sh": f"{how} /usr/local/bin/start_cuda_compat.sh\ntrain\nexit",
        "start_cuda_compat.sh": "echo older; export LD_LIBRARY_PATH=/compat:$LD_LIBRARY_PATH",
        "hf_optimizations.sh": "own=1; export FAST=${FAST:-1} SAFE=${SAFE:-1}; return",
    }
    script = "import socket, subprocess\nopen('a.sh', 'w').write('exit 7')\n"
    script += "assert subprocess.call(['bash', 'a.sh', 'train']) == 7\n"
    script += "assert socket.gethostname() == 'algo-1'\n"
    env = {"BASH_ENV": attached.HOOK_PATH, "SAFE": "0", "LD_LIBRARY_PATH": "/lib"}
    command = ["bash", "-m", "start_with_right_hostname.sh", "train"]
    job = prepare(script + SAVER.replace("\n    ", "\n"), command=command, env=env)
    write_files(job.root / "bin", scripts)
    job[0].hostname = "aws"
    layers = f"{job.root}/bin:/usr/local/bin"  # The tests' Python may be there.
    job[0].setup.append(f"mount -t overlay overlay -o lowerdir={layers} /usr/local/bin")
    variables = job.start().wait_for_marks("up").marks("up")[0]
    job.signal()
    assert job.expect(0).marks("saved") == {0: None}
    names = ("LD_LIBRARY_PATH", "FAST", "SAFE", "own", "BASH_ENV")
    assert list(map(variables.get, names)) == [path, "1", "0", None, None]


def test_a_stop_before_it_has_unpacked_is_not_lost(prepare):
    hold = """
        import os, sys, time

        def hold(event, arguments):
            if event == "os.mkdir" and "/var/tmp/trainlaunch-0-" in str(arguments[0]):
                open("/opt/ml/checkpoints/held", "w").close()
                while not os.path.exists("/opt/ml/checkpoints/go.0"):
                    time.sleep(0.01)

        sys.addaudithook(hold)
    """
    job = prepare(SAVER, files={"sitecustomize.py": hold}, env={"PYTHONPATH": "/opt/ml/code"})
    wait_until((job.start().shared / "held").exists, job.logs)
    job.signal()
    job.mark("go")
    assert job.expect(143).marks("up") == {}


def test_it_unpacks_where_it_safely_can_and_mends_what_was_removed(prepare):
    job = prepare("import os, marks; marks.mark('site', os.environ['PYTHONPATH'])")
    host = job[0]
    host.env["TMPDIR"] = "/opt/ml/model"
    [folder] = (job.start().expect(0)[0].root / "var-tmp").glob("trainlaunch-0-*")
    (folder / "trainlaunch/probe/keeper.py").write_text("")
    (folder / "trainlaunch/errors.py").unlink()
    assert f"/var/tmp/{folder.name}/" in job.start().expect(0).marks("site")[0]
    folder.chmod(0o777)
    assert f"/opt/ml/model/{folder.name}/" in job.start().expect(0).marks("site")[0]
    assert os.stat(host.base / "model" / folder.name).st_mode & 0o77 == 0


def with_drivers(job, code, distributed=(), **source):
    for host in job.hosts:
        files = {
            "sourcecode.json": json.dumps(source),
            "distributed.json": json.dumps(dict(distributed)),
        }
        write_files(host.base / "input/data/sm_drivers", files)
        write_files(host.base / "input/data/code", code)
    return job


def test_a_model_trainers_archive_requirements_and_script(prepare, tmp_path):
    make_wheel(tmp_path / "wheels", "tinydep", "1.0")
    env = {**offline_pip(tmp_path / "wheels", tmp_path / "site"), "PYTHONPATH": f"{tmp_path}/site"}
    code = {
        "bin/train.py": "import os, sys, tinydep; print(os.environ['PWD'], __spec__, sys.argv)",
        "tinydep.py": "raise SystemExit('the drivers leave the code folder off the path')",
        "env/gpu.txt": "tinydep",
        "requirements.txt": "absent",
        "setup.py": "raise SystemExit(1)",
    }
    given = {"n": 1, "amp": True, "lr": -1e-05}
    job = prepare(program=None, channels=("code", "sm_drivers"), env=env, hyperparameters=given)
    source = {"entry_script": "bin/train.py", "requirements": "env/gpu.txt", "args": ["unused"]}
    with_drivers(job, {"a.tar.gz": tar_gz(code)}, source_dir="s3://jobs/a.tar.gz", **source)
    words = ["bin/train.py", "--n", "1", "--amp", "true", "--lr", "-1e-05"]
    assert f"/opt/ml/input/data/code None {words}" in job.start().expect(0)[0].log


def test_a_model_trainers_tuner_keeps_the_toolkits_arguments_and_gains_the_rest(prepare, tmp_path):
    make_wheel(tmp_path / "wheels", "tinydep", "1.0")
    env = {**offline_pip(tmp_path / "wheels", tmp_path / "site"), "PYTHONPATH": f"{tmp_path}/site"}
    job = prepare(
        "import marks, sys, tinydep; marks.mark('argv', sys.argv[1:])",
        files={"extra.txt": "tinydep"},
        channels=("sm_drivers",),
        hyperparameters={"sagemaker_submit_directory": "/opt/ml/code", "amp": True},
        env=env,
    )
    distributed = {"process_count_per_node": 2, "mpi_additional_options": None}
    with_drivers(job, {}, distributed, source_dir="src", requirements="extra.txt")
    assert job.start().expect(0).marks("argv") == {0: ["--amp", "True"], 1: ["--amp", "True"]}


def test_a_model_trainers_ready_rank_has_the_path_of_a_new_one(prepare):
    script = """
        import os, sys, marks
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        marks.mark(f"path{attempt}", [sys.path, "ready_rank" in open("/proc/self/cmdline").read()])
        marks.await_marks("go")
        assert attempt == "1"
    """
    settings = {"warm_start": True, "max_restarts": 1}
    job = prepare(program=None, channels=("code", "sm_drivers"), settings=settings)
    code = {"a/marks.py": (job[0].base / "code/marks.py").read_text(), "a/train.py": script}
    with_drivers(job, code, source_dir="src", entry_script="a/train.py").start()
    job[0].wait_for_log("ranks are ready")
    job.mark("go")
    path, _ = job.expect(0).marks("path0")[0]
    assert job.marks("path1")[0] == [path, True]
    assert "/opt/ml/input/data/code" not in path


def test_a_model_trainers_command_runs_once_a_host_and_gets_the_stop(prepare):
    job = prepare(
        program=None,
        channels=("code", "sm_drivers"),
        hyperparameters={"epochs": 3},
        settings={"args": ["last"]},
    )
    code = {"marks.py": (job[0].base / "code/marks.py").read_text(), "train.py": SAVER}
    command = "export WORDS=$SM_HP_EPOCHS &&\n $SM_PYTHON_CMD train.py; echo"
    distributed = {"process_count_per_node": 2, "smp": None}
    with_drivers(job, code, distributed, source_dir="src", command=command, args=["a $b", 1])
    assert job.start().wait_for_marks("up").marks("up")[0]["WORDS"] == "3"
    job.signal()
    assert job.wait().marks("saved") == {0: None}, job.logs()
    assert "runner:  process" in job[0].log
    assert "bash 'a $b' 1 last" in job[0].log
