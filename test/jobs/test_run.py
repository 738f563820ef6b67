"""`trainlaunch run`, and the package as users install it."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import psutil
import pytest
from harness import wait_until
from harness.cases import in_full
from harness.cluster import BIN, write_files
from harness.network import Namespace

from trainlaunch.record.reading import read_records

ROOT = Path(__file__).parents[2]
ALL_REDUCE = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    print("sum", int(total), "as", os.getuid())
    dist.destroy_process_group()
"""
WAIT = "import time\nprint('up')\ntime.sleep(999)"


def start(folder, *arguments, command=(BIN / "trainlaunch",)):
    return subprocess.Popen(
        [*command, "run", *arguments],
        cwd=folder,
        env={"PATH": "/usr/bin:/bin", "HOME": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def own_lines(out):
    """torch 2.9 prints a banner as the script joins its group."""
    return [line for line in out.splitlines() if "[Gloo] Rank" not in line]


@pytest.mark.needs_root
def test_two_runs_side_by_side_as_an_ordinary_user_with_loopback_alone():
    namespace = Namespace()
    namespace.ip("link set lo up")
    # It may read all that root can, as Python may be installed in root's home.
    user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    user += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_files(folder, {"train.py": ALL_REDUCE})
        shutil.chown(folder, 65534)
        command = [*namespace.enter, *user, BIN / "trainlaunch"]
        runs = [start(folder, "train.py", "--hosts", "2", command=command) for _ in range(2)]
        for run in runs:
            out, err = run.communicate()
            assert run.returncode == 0, err
            assert sorted(own_lines(out)) == [f"algo-{n} | sum 2 as 65534" for n in (1, 2)]
    namespace.close()


def test_channels_settings_arguments_and_outputs(tmp_path):
    script = '#!/bin/sh\ncp "$SM_CHANNEL_TRAIN/a" "$SM_MODEL_DIR"; which python; echo "$@"; exit 3'
    write_files(tmp_path, {"code/run.sh": script, "data/a": "rows"})
    options = ["--channel", "train=data", "--set", "log_prefix=yes", "--output", "out"]
    run = start(tmp_path, "code/run.sh", *options, "--", "--hosts", "--")
    out, err = run.communicate()
    assert run.returncode == 3
    assert out == f"[algo-1 rank 0] {BIN}/python\n[algo-1 rank 0] --hosts --\n"
    assert (tmp_path / "out/model/a").read_text() == "rows"
    assert Path(err.rpartition("reason:")[2].split()[0]).read_text().startswith("The script exited")


def test_variables_reach_every_host_as_they_are_and_secrets_are_masked(tmp_path):
    script = '#!/bin/sh\nprintf "%s|" "$NOTE" "${EMPTY-unset}" "$HOME" "$HF_TOKEN" > "$0.$RANK"'
    write_files(tmp_path, {"run.sh": script + '\necho "error: refused $HF_TOKEN" >&2; exit 3'})
    given = ["NOTE=no", "NOTE=a=$b 'é'\n", "EMPTY=", "HOME", "HF_TOKEN=hunter2", "RANK=7"]
    given.append("TRAINLAUNCH_RUNNER=process")
    run = start(tmp_path, "run.sh", "--hosts=2", "--output=out", *(f"--env={v}" for v in given))
    err = run.communicate()[1]
    assert (run.returncode, "The same on SageMaker" in err) == (3, False), err
    assert (tmp_path / "run.sh.7").read_text() == f"a=$b 'é'\n||{tmp_path}|hunter2|"
    ours = [path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert "refused ***" in "".join(ours)
    assert "hunter2" not in "".join(ours)


def test_separate_disks_are_gathered_and_the_next_run_starts_as_after_a_spot_interruption(tmp_path):
    script = """
        #!/bin/sh
        cd "$SM_MODEL_DIR/.."
        echo $(ls checkpoints) / $(ls model)
        for folder in checkpoints model output/data; do touch $folder/$1-$SM_CURRENT_HOST; done
        test $SM_CURRENT_HOST = algo-2 || rm -f checkpoints/a-algo-1
    """
    write_files(tmp_path, {"code/run.sh": script})
    out = tmp_path / "out"

    def run(name, *options):
        job = start(
            tmp_path, "code/run.sh", "--output=out", "--runner=process", *options, "--", name
        )
        seen, err = job.communicate()
        assert (job.returncode, "warning" in err) == (0, False), err
        assert (f"each host's: {out}/hosts\n" in err) == bool(options)
        return sorted(seen.splitlines())

    separate = ("--separate-disks", "--hosts=2")
    assert run("a", *separate) == ["algo-1 | /", "algo-2 | /"]
    assert os.listdir(out / "hosts/algo-2/model") == ["a-algo-2"]
    assert run("b", *separate) == ["algo-1 | a-algo-2 /", "algo-2 | a-algo-2 /"]
    assert [record.host for record in read_records(out)[0]] == ["algo-1", "algo-2"]
    assert set(os.listdir(out / "data")) - set(os.listdir(out / "model")) == {"trainlaunch"}
    assert run("c") == ["a-algo-2 b-algo-1 b-algo-2 / a-algo-1 a-algo-2 b-algo-1 b-algo-2"]


@pytest.mark.parametrize(("share", "found"), [("true", "step-8"), in_full("false", "nothing")])
def test_separate_disks_rehearse_the_sharing_of_checkpoints(tmp_path, share, found):
    script = """
        #!/bin/sh
        cd "$SM_MODEL_DIR/../checkpoints"
        case $TORCHELASTIC_RESTART_COUNT-$RANK in
            0-0) echo step-8 > last; exit 1;;
            0-1) exec sleep 999;;
            *) echo "resumes from $(cat last || echo nothing)";;
        esac
    """
    write_files(tmp_path, {"code/run.sh": script})
    options = ["--hosts=2", "--separate-disks", "--output=out", "--set=max_restarts=1"]
    run = start(tmp_path, "code/run.sh", *options, f"--set=share_checkpoints={share}")
    out, err = run.communicate()
    assert (run.returncode, "stay on their hosts" in err) == (0, False), err
    expected = ["algo-1 | resumes from step-8", f"algo-2 | resumes from {found}"]
    assert sorted(out.splitlines()) == expected
    assert os.listdir(tmp_path / "out/checkpoints") == ["last"]


def test_a_second_run_in_one_folder_replaces_only_our_files(tmp_path):
    script = '#!/bin/sh\necho "$1" > "$SM_OUTPUT_DIR/wrote-$1"; exit "$1"'
    write_files(tmp_path, {"code/run.sh": script, "rows/a": ""})
    out = tmp_path / "out"

    def run(code, *options):
        job = start(
            tmp_path, "code/run.sh", "--output=out", "--runner=process", *options, "--", code
        )
        err = job.communicate()[1]
        assert job.returncode == int(code), err

    run("3", "--hosts=4", "--channel=old=rows")
    (out / "hosts/algo-4/output/wrote-3").unlink()
    foreign = ["hosts/notes", "hosts/algo-1/notes", "hosts/algo-1/input/data/notes"]
    foreign += ["data/trainlaunch/notes", "data/trainlaunch/algo-9.json"]
    write_files(out, dict.fromkeys(foreign, "{}"))
    shutil.copy(out / "data/trainlaunch/algo-2.json", out / "data/trainlaunch/copy.json")
    run("0")

    assert all((out / name).read_text() == "{}" for name in foreign)
    assert (tmp_path / "rows/a").exists()
    listings = {
        "data/trainlaunch": {"algo-1.json", "algo-9.json", "copy.json", "notes"},
        "hosts": {".trainlaunch", "algo-1", "algo-2", "algo-3", "notes"},
        "hosts/algo-1/input/data": {"notes"},
        "hosts/algo-1/output": {"data", "success", "wrote-0", "wrote-3"},
        "hosts/algo-2": {"output"},
        "hosts/algo-2/output": {"wrote-3"},
    }
    assert {name: set(os.listdir(out / name)) for name in listings} == listings
    (record,) = read_records(out)[0]
    assert (record.hosts, record.verdict.exit_code) == (("algo-1",), 0)
    run("4")
    assert not (out / "hosts/algo-1/output/success").exists()


def test_a_folder_that_the_script_put_in_place_of_our_link_is_kept(tmp_path):
    script = (
        '#!/bin/sh\nrm -rf "$SM_MODEL_DIR"; mkdir "$SM_MODEL_DIR"; echo "$1" > "$SM_MODEL_DIR/w"'
    )
    write_files(tmp_path, {"code/run.sh": script})
    for weights in ("first", "second"):
        run = start(tmp_path, "code/run.sh", "--output=out", "--", weights)
        err = run.communicate()[1]
        assert run.returncode == 0, err
    (kept,) = tmp_path.glob("out/hosts/algo-1/earlier-*/model")
    assert (kept / "w").read_text() == "first\n"
    assert f"What was there is now {kept}." in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_no_process_is_left_behind(tmp_path, number):
    write_files(tmp_path, {"train.py": WAIT})
    run = start(tmp_path, "train.py", "--hosts", "2")
    assert [run.stdout.readline()[-3:] for _ in range(2)] == ["up\n", "up\n"]
    family = psutil.Process(run.pid).children(recursive=True)
    os.killpg(run.pid, number)
    run.communicate()
    assert run.returncode == (143 if number == signal.SIGINT else -9)

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(alive, family)))


def test_under_nohup_a_hang_up_stops_nothing(tmp_path):
    script = "import signal\nsignal.signal(signal.SIGUSR1, lambda *_: exit())\n" + WAIT
    write_files(tmp_path, {"train.py": script})
    run = start(tmp_path, "train.py", command=["nohup", BIN / "trainlaunch"])
    assert run.stdout.readline() == "up\n"
    run.send_signal(signal.SIGHUP)
    run.send_signal(signal.SIGUSR1)
    assert "Stopping" not in run.communicate()[1]
    assert run.returncode == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["trian.py"], "train.py"),
        (["train.py", "--set", "lingr=1"], ", linger,"),
    ],
)
def test_bad_input_makes_nothing(tmp_path, arguments, words):
    write_files(tmp_path, {"train.py": ""})
    run = start(tmp_path, *arguments)
    err = run.communicate()[1]
    assert (run.returncode, os.listdir(tmp_path)) == (2, ["train.py"])
    assert words in err


@pytest.mark.parametrize(
    "source",
    ["wheel", pytest.param("git", marks=[pytest.mark.full, pytest.mark.needs_programs("git")])],
)
def test_the_installed_package_trains(tmp_path, source):
    def run(*command, **options):
        subprocess.run(command, check=True, capture_output=True, **options)

    checkout, env = tmp_path / "checkout", tmp_path / "env"
    shutil.copytree(ROOT / "src", checkout / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.rst"):
        shutil.copy(ROOT / name, checkout)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)
        (target,) = checkout.glob("dist/*-py3-none-any.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        write_files(checkout, {"build/lib/trainlaunch/from_an_earlier_build.py": ""})
        for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
            run(*git, *step, cwd=checkout)
        target = f"git+file://{checkout}"
    # The new environment borrows its dependencies, and puts its own packages first.
    run(sys.executable, "-m", "venv", "--without-pip", env)
    packages = Path(sysconfig.get_path("purelib", vars={"base": env}))
    borrowed = [entry for entry in sys.path if entry.endswith("site-packages")]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    pip = [env / "bin/python", "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    run(*pip, "--no-deps", "--ignore-installed", target)
    shutil.rmtree(checkout)
    assert not (packages / "trainlaunch/from_an_earlier_build.py").exists()
    assert (packages / "trainlaunch.pth").exists()

    write_files(
        tmp_path, {"code/train.py": ALL_REDUCE + "    import trainlaunch; print(trainlaunch)"}
    )
    job = start(tmp_path, "code/train.py", "--runner=torchrun", command=[env / "bin/trainlaunch"])
    out, err = job.communicate()
    assert job.returncode == 0, err
    assert own_lines(out)[0].startswith("sum 1")
    assert str(packages) in out


def test_with_separate_disks_each_host_has_its_own_code(tmp_path):
    script = """
        import os, time, helper
        if os.environ["SM_CURRENT_HOST"] == "algo-1":
            open("model.pt", "w").close()
            open(f"{os.environ['TEST_FOLDER']}/saved", "w").close()
        while not os.path.exists(f"{os.environ['TEST_FOLDER']}/saved"):
            time.sleep(0.05)
        print(*sorted(set(os.listdir()) - {"__pycache__"}))
    """
    code = tmp_path / "code"
    write_files(code, {"train.py": script, "helper.py": "", ".venv/pyvenv.cfg": ""})
    options = ["--hosts=2", "--runner=process", "--separate-disks", "--output=code/out"]
    for _ in range(2):
        run = start(tmp_path, "code/train.py", *options, f"--env=TEST_FOLDER={tmp_path}")
        out, err = run.communicate()
        assert sorted(out.splitlines()) == [
            "algo-1 | helper.py model.pt train.py",
            "algo-2 | helper.py train.py",
        ], err
        assert sorted(os.listdir(code)) == [".venv", "helper.py", "out", "train.py"]
        assert f"a copy of {code} (2 files, " in err
        assert "), without .venv/, out/.\n" in err
        assert f"beside the code:\n  {code}/out/hosts/algo-1/code/model.pt\n" in err
        assert "The model folder is empty, so SageMaker would keep no model." in err
        assert not list(code.glob("out/**/train.py"))


def test_the_hosts_get_their_own_cores_and_a_model_gets_no_warning(tmp_path):
    script = """
        import os
        print(*os.sched_getaffinity(0))
        open(f"{os.environ['SM_MODEL_DIR']}/model.pt", "w").close()
    """
    write_files(tmp_path, {"train.py": script})
    out, err = start(tmp_path, "train.py", "--hosts=2", "--runner=process").communicate()
    first, second = (set(line.partition("| ")[2].split()) for line in out.splitlines())
    cores = len(os.sched_getaffinity(0))
    assert len(first) == len(second) == max(1, cores // 2)
    assert first.isdisjoint(second) or cores == 1
    assert "warning" not in err
