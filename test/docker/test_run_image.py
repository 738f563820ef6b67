"""`trainlaunch run --image`, on a real engine."""

import json
import signal
import sys

import pytest
import torch
from harness import wait_until
from harness.gpus import IDLE, StandInGpus

pytestmark = pytest.mark.full

SAVES_WHEN_STOPPED = """
    import signal, sys
    from marks import *

    def save(*_):
        mark("saved", HOST)
        sys.exit()

    signal.signal(signal.SIGTERM, save)
    mark("ready")
    forever()
"""
AWKWARD = "a $HOME ${X:?} $$ 'b' \"c\" `d` \\n\n#: é \U0001f600"
# Another user, who may still reach the tests' Python and the engine's socket.
STRANGER = (
    *("setpriv", "--reuid=4242", "--regid=4343", "--clear-groups"),
    *("--inh-caps=+dac_override", "--ambient-caps=+dac_override"),
)


def owners(folder):
    return {(path.lstat().st_uid, path.lstat().st_gid) for path in folder.rglob("*")}


@pytest.mark.parametrize("runner", ["torchrun", "mpi"])
def test_two_hosts_train_together(runs, runner):
    run = runs.start("line.py", "--hosts=2", f"--runner={runner}", "--", "--steps=10").expect(0)
    assert f"algo-2 |   runner:  {runner}" in run.log
    assert torch.load(run.output / "model/model.pt")["weight"].item() == pytest.approx(1.5)


def test_any_text_arrives_unchanged_and_the_users_folders_stay_as_they_were(runs, code, tmp_path):
    channel = tmp_path / "in $HOME: 'a', \"b\" é"
    channel.mkdir()
    (channel / "sample").write_text("seven")
    (code / ".venv").mkdir()
    (code / ".venv/pyvenv.cfg").touch()
    (code / "setup.py").write_text("import setuptools; setuptools.setup(name='own', py_modules=[])")
    (tmp_path / "values.json").write_text(json.dumps({"note": AWKWARD}))
    script = runs.script("""
        import importlib.metadata, os, shutil, sys
        from marks import *

        channel = Path(os.environ["SM_CHANNEL_TRAIN"])
        Path("scribble").touch()
        print("no end of line", end="")
        mark("seen", {
            "argv": sys.argv[1:],
            "variable": os.environ["TRAINLAUNCH_ARGS"],
            "env": [os.environ[name] for name in ("NOTE", "OFF", "EMPTY", "DOCKER_HOST", "KEY")],
            "sample": (channel / "sample").read_text(),
            "writable": os.access(channel, os.W_OK),
            "installed": importlib.metadata.version("own"),
            "copied": [str(path) for path in Path().glob("[.o]*/*") if "egg" not in str(path)],
            "small shm": shutil.disk_usage("/dev/shm").total < 2**28,
        })
    """)
    before = set(code.iterdir())
    run = runs.start(
        script,
        *(f"--channel=train={channel}", f"--hyperparameters={tmp_path}/values.json"),
        *(f"--env=NOTE={AWKWARD}", "--env=OFF=no", "--env=EMPTY=", "--env=KEY"),
        f"--env=DOCKER_HOST=unix://{tmp_path}/none",
        *("--", AWKWARD, ""),
        output=code / "out ${put}",
        env={"TRAINLAUNCH_ARGS": json.dumps([AWKWARD], ensure_ascii=False) + "\n", "KEY": "hush"},
    ).expect(0)
    assert run.marks("seen") == [
        {
            "argv": ["--note", AWKWARD, AWKWARD, ""],
            "variable": json.dumps([AWKWARD], ensure_ascii=False) + "\n",
            "env": [AWKWARD, "no", "", f"unix://{tmp_path}/none", "hush"],
            "sample": "seven",
            "writable": False,
            "installed": "0.0.0",
            "copied": [],
            "small shm": False,
        }
    ]
    assert run.stdout == "no end of line"
    assert "hush" not in (run.output / "hosts/compose.yaml").read_text()
    assert set(code.iterdir()) == before | {run.output}


def test_a_failure_gives_its_exit_code_and_outputs_that_the_user_owns(runs):
    script = runs.script("""
        import sys
        from marks import *

        Path(os.environ["SM_MODEL_DIR"], HOST).mkdir(mode=0o700)
        mark("ready")
        await_marks("ready", 3)
        sys.exit(42) if RANK == 2 else forever()
    """)
    run = runs.start(script, "--hosts=3", before=STRANGER).expect(42)
    assert "rank 2 on algo-3" in run.reason("algo-1")
    assert len(list(run.output.glob("model/algo-?"))) == 3
    assert owners(run.output) == {(4242, 4343)}


def test_separate_disks_start_with_the_checkpoints_and_are_gathered(runs, tmp_path):
    script = runs.script("""
        from marks import *

        mark("seen", os.listdir(SHARED))
        Path(os.environ["SM_MODEL_DIR"], HOST).touch(mode=0o600)
    """)
    output = tmp_path / "spot"
    (output / "checkpoints").mkdir(parents=True)
    (output / "checkpoints/earlier").touch()
    options = ("--hosts=2", "--runner=process", "--separate-disks")
    run = runs.start(script, *options, output=output, before=STRANGER).expect(0)
    assert run.marks("seen") == [["earlier"], ["earlier"]]
    assert sorted(path.name for path in output.glob("model/*")) == ["algo-1", "algo-2"]
    assert [path.name for path in output.glob("hosts/algo-2/model/*")] == ["algo-2"]
    assert len(list(output.glob("data/trainlaunch/*.json"))) == 2
    assert owners(output / "model") == {(4242, 4343)}


def test_one_rank_gets_a_terminal_of_the_users_size(runs):
    script = runs.script("""
        from marks import *

        mark("seen", [os.environ["TERM"], *os.get_terminal_size(1), *os.get_terminal_size(2)])
    """)
    on_a_terminal = (
        *(sys.executable, "-c", "import pty, sys; sys.exit(bool(pty.spawn(sys.argv[1:])))"),
        *("sh", "-c", 'stty cols 101 rows 30; exec "$@"', "sh"),
    )
    run = runs.start(script, before=on_a_terminal, env={"TERM": "vt100"}).expect(0)
    assert run.marks("seen") == [["vt100", 101, 30, 101, 30]]


def test_an_image_with_a_user_of_its_own_runs_mpi(runs, engine, image):
    lines = ("RUN useradd --uid 1234 trainer", "USER trainer")
    unprivileged = engine.derive(image, "trainlaunch-test:user", *lines)
    script = runs.script("""
        from mpi4py import MPI
        from marks import *

        mark("seen", [os.getuid(), MPI.COMM_WORLD.allgather(MPI.Get_processor_name())])
    """)
    run = runs.start(script, "--hosts=2", "--runner=mpi", image=unprivileged, before=STRANGER)
    assert run.expect(0).marks("seen") == 2 * [[1234, ["algo-1", "algo-2"]]]
    assert owners(run.output) == {(4242, 4343)}


def test_independent_hosts_end_on_their_own_and_keep_their_names(runs, engine):
    script = runs.script("""
        import socket
        from marks import *

        if RANK == 1:
            await_marks("leader-gone")
            mark("found", socket.gethostbyname("algo-1"))
    """)
    run = runs.start(script, "--hosts=2", "--runner=process")
    run.wait_for(lambda: (run.output / "hosts/algo-1/output/success").exists())
    assert engine.docker("wait", f"{run.project}-algo-1", timeout=60) == "0"
    (run.output / "checkpoints/leader-gone.0").touch()
    assert len(run.expect(0).marks("found")) == 1


@pytest.mark.parametrize("stop", ["ctrl-c", "docker stop"])
def test_every_rank_saves_when_the_job_is_stopped(runs, engine, stop):
    run = runs.start(runs.script(SAVES_WHEN_STOPPED), "--hosts=2", "--processes-per-host=2")
    run.wait_for(lambda: len(run.marks("ready")) == 4)
    if stop == "ctrl-c":
        run.press_ctrl_c()
    else:
        engine.docker("stop", "-t", "120", *(f"{run.project}-algo-{n}" for n in (1, 2)))
    assert run.expect(0).marks("saved") == ["algo-1", "algo-1", "algo-2", "algo-2"]


def test_a_second_ctrl_c_does_not_wait_for_the_grace(runs):
    script = runs.script("""
        import signal
        from marks import *

        signal.signal(signal.SIGTERM, lambda *_: mark("asked"))
        mark("ready")
        forever()
    """)
    run = runs.start(script, "--set=stop_grace=3600")
    for name in ("ready", "asked"):
        run.wait_for(lambda name=name: run.marks(name))
        run.press_ctrl_c()
    assert "stopped" in run.expect(137).reason("algo-1")


def test_ctrl_c_while_the_containers_are_made_leaves_none(runs):
    run = runs.start(runs.script(SAVES_WHEN_STOPPED), "--hosts=2")
    run.wait_for(lambda: run.project)
    run.press_ctrl_c()
    assert not run.expect(130).marks("ready")


def test_a_killed_run_still_stops_its_job_and_removes_it(runs):
    run = runs.start(runs.script(SAVES_WHEN_STOPPED))
    run.wait_for(lambda: run.marks("ready"))
    assert run.leftovers()
    (run.output / "hosts/compose.yaml").unlink()
    run.process.send_signal(signal.SIGKILL)
    wait_until(lambda: not run.leftovers())
    assert run.marks("saved") == ["algo-1"]


def test_a_host_that_cannot_start_stops_the_others(runs, engine, image):
    start = 'test $(cat /etc/hostname) != algo-2 || exit 9; exec trainlaunch "$0"'
    entrypoint = f"ENTRYPOINT {json.dumps(['sh', '-c', start])}"
    broken = engine.derive(image, "trainlaunch-test:broken", entrypoint)
    run = runs.start(runs.script(SAVES_WHEN_STOPPED), "--hosts=2", image=broken).expect(9)
    assert "algo-2 ended with exit code 9 and left no reason" in run.log


def test_gpus_are_asked_of_the_engine(runs, tmp_path):
    """A stand-in driver lists a GPU that no engine has, so the engine must refuse it."""
    env = StandInGpus(tmp_path / "driver", IDLE).environ | {"CUDA_VISIBLE_DEVICES": "GPU-none"}
    run = runs.start(runs.script(""), "--gpus", env=env).expect(1)
    assert "nvidia" in run.log
    assert "GPU-none" in (run.output / "hosts/compose.yaml").read_text()


def test_a_missing_image_or_engine_is_refused_before_anything_is_made(runs, tmp_path):
    for options, message in (
        ({"image": "trainlaunch-test:none"}, "no image named 'trainlaunch-test:none'"),
        ({"env": {"DOCKER_HOST": f"unix://{tmp_path}/none"}}, "No Docker Engine answers"),
    ):
        run = runs.start("line.py", **options).expect(2)
        assert message in run.log
        assert not run.output.exists()
