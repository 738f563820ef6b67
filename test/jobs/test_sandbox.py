"""The sandbox that all tests run in, seen from outside a second pytest."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from harness import cgroup, needs, sandbox, wait_until
from harness.cluster import write_files

pytestmark = pytest.mark.full

TESTS = Path(__file__).parents[1]
PRELUDE = """\
import json, os, pytest, subprocess, sys, tempfile, time
from pathlib import Path

def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)

def pause():
    Path("ready").touch()
    wait_for("go")
"""
PAUSE = "def test(): pause()"


class Inner:
    """pytest, in a checkout of its own that lies in /tmp."""

    def __init__(self, root):
        self.root = root
        self.token = secrets.token_hex(8)
        self.process = None
        shutil.copytree(TESTS / "harness", root / "test/harness")
        shutil.copy(TESTS / "conftest.py", root / "test")

    def start(self, tests, *options, **env):
        files = {"test/test_it.py": PRELUDE + textwrap.dedent(tests), "pytest.ini": ""}
        write_files(self.root, files)
        with (self.root / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "pytest", *options],
                cwd=self.root,
                env={
                    "PATH": os.environ["PATH"],
                    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
                    "TOKEN": self.token,
                    **env,
                },
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    @property
    def log(self):
        return (self.root / "log").read_text()

    def paused(self):
        ready = self.root / "ready"
        wait_until(lambda: ready.exists() or self.process.poll() is not None, lambda: self.log)
        assert ready.exists(), self.log
        (self.warden,) = psutil.Process(self.process.pid).children()
        self.family = self.warden.children(recursive=True)
        held = [Path(fd).resolve() for fd in Path(f"/proc/{self.warden.pid}/fd").iterdir()]
        (scratch,) = [path for path in held if (path / "cgroups").exists()]
        self.folders = [scratch, *map(Path, (scratch / "cgroups").read_text().splitlines())]
        return self

    def expect(self, code):
        assert self.process.wait() == code, self.log
        return self

    def wait_until_all_is_gone(self):
        wait_until(lambda: not any(map(alive, self.family)), lambda: self.family)
        wait_until(lambda: not any(map(Path.exists, self.folders)), lambda: self.folders)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def inner():
    needs.check(sandbox.has_namespaces(), "the right to make namespaces")
    # Not tmp_path, as the second pytest wants its own /tmp/pytest-of-USER.
    inner = Inner(Path(tempfile.mkdtemp(dir="/tmp")))
    yield inner
    if inner.process:
        inner.process.kill()
        inner.process.wait()


@pytest.fixture
def _caps():
    group = cgroup.Group()
    group.close()
    needs.check(group.caps_memory and group.caps_processes, "the right to make cgroups")


def runaway(*before):
    return f"""
        def test(cluster):
            cluster.start("import marks; marks.mark('up'); marks.forever()").wait_for_marks("up")
            subprocess.run([*{before}, "setsid", "--fork", "sleep", "999"], check=True)
            pause()
    """


@pytest.mark.parametrize("options", [(), ("-p", "xdist", "-n1")], ids=["alone", "xdist"])
@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_hosts_and_daemons_die_with_a_killed_pytest(inner, kill, options):
    needs.hosts()
    needs.networks()
    inner.start(runaway(), *options).paused()

    def programs():
        return {Path(word).name for p in inner.family if alive(p) for word in p.cmdline()[:2]}

    wait_until(lambda: {"sleep", "trainlaunch"} <= programs())
    kill(inner.process.pid, signal.SIGKILL)
    inner.wait_until_all_is_gone()


@pytest.mark.needs_root
@pytest.mark.parametrize("victim", ["front", "warden"])
def test_another_users_daemon_dies_too(inner, victim):
    needs.hosts()
    needs.networks()
    inner.start(runaway("setpriv", "--reuid=4321")).paused()
    assert any(alive(process) and process.uids().real == 4321 for process in inner.family)
    (inner.process if victim == "front" else inner.warden).kill()
    inner.process.wait()
    if victim == "warden":
        inner.start("def test(): pass").expect(0)  # The next run clears up.
    inner.wait_until_all_is_gone()


def test_without_namespaces_daemons_still_die_and_ci_refuses(inner):
    write_files(inner.root, {"bin/unshare": "#!/bin/sh\nexit 1"})
    path = f"{inner.root}/bin:{os.environ['PATH']}"
    assert "right to make namespaces" in inner.start(PAUSE, PATH=path, CI="true").expect(4).log
    inner.start("def test(): os.system('setsid --fork sleep 999'); pause()", PATH=path).paused()
    assert "sandbox: no namespaces" in inner.log
    inner.process.kill()
    inner.wait_until_all_is_gone()


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_ctrl_c_arrives_once_and_lets_fixtures_end(inner, kill):
    tests = """
        @pytest.fixture
        def slow():
            yield
            Path("ending").touch()
            wait_for("end")
            Path("ended").touch()

        def test(slow): pause()
    """
    inner.start(tests).paused()
    kill(inner.process.pid, signal.SIGINT)
    wait_until((inner.root / "ending").exists, lambda: inner.log)
    (inner.root / "end").touch()
    assert "KeyboardInterrupt" in inner.expect(2).log
    assert (inner.root / "ended").exists()


def test_ctrl_z_stops_the_tests_until_they_are_continued(inner):
    inner.start(PAUSE).paused()
    inner.process.send_signal(signal.SIGTSTP)
    stopped = (psutil.Process(inner.process.pid), inner.family[-1])
    wait_until(lambda: {process.status() for process in stopped} == {psutil.STATUS_STOPPED})
    (inner.root / "go").touch()
    inner.process.send_signal(signal.SIGCONT)
    inner.expect(0)


@pytest.mark.parametrize(
    ("body", "code"), [("assert 0", 1), ("os._exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)]
)
def test_the_exit_code_comes_through(inner, body, code):
    inner.start(f"def test(): {body}").expect(code)


def test_a_run_leaves_only_the_report_that_it_was_asked_for(inner):
    tests = """
        def test():
            for folder in ("/tmp", "/dev/shm"):
                Path(folder, os.environ["TOKEN"]).touch()
            pause()
    """
    report = Path(f"/tmp/report-{inner.token}.xml")
    inner.start(tests, f"--junitxml={report}").paused()
    (inner.root / "go").touch()
    inner.expect(0)
    litter = [Path(folder, inner.token) for folder in ("/tmp", "/dev/shm")]
    assert not any(map(Path.exists, [*litter, *inner.folders, inner.root / ".failed"]))
    assert 'tests="1"' in report.read_text()


def test_the_failed_tests_of_the_last_three_runs_keep_their_files(inner):
    tests = """
        def test_good(tmp_path): (tmp_path / "log").write_text("good")
        def test_bad(tmp_path): (tmp_path / "log").write_text("bad"); assert 0
    """
    write_files(inner.root / ".failed", {f"{year}/log": "" for year in (2001, 2002, 2003)})
    kept = Path(inner.start(tests).expect(1).log.rpartition("is kept in ")[2].strip())
    assert [path.read_text() for path in kept.rglob("log")] == ["bad"]
    assert sorted(os.listdir(inner.root / ".failed")) == ["2002", "2003", kept.name]


@pytest.mark.usefixtures("_caps")
def test_the_caps_hold(inner):
    tests = """
        def test():
            hoarder = subprocess.run([sys.executable, "-c", "b'x' * 2**29"])
            sleepers = []
            with pytest.raises(BlockingIOError):
                for _ in range(40):
                    sleepers.append(subprocess.Popen(["sleep", "999"]))
            Path("seen").write_text(json.dumps([hoarder.returncode, len(sleepers)]))
    """
    inner.start(tests, TEST_MAX_MEMORY="256M", TEST_MAX_PROCESSES="30").expect(0)
    code, sleepers = json.loads((inner.root / "seen").read_text())
    assert code == -signal.SIGKILL
    assert 20 < sleepers < 30


def test_a_memory_limit_kills_only_what_joined_it():
    command = [sys.executable, "-uc", "hoard = b'x' * 2**28; print(); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bigger:
        bigger.stdout.readline()
        with cgroup.memory_limit("64M") as join:
            script = f'{join}\nexec "$0" -c "b\'x\' * 2**27"'
            assert subprocess.run(["sh", "-ec", script, sys.executable]).returncode == -9
        bigger.communicate(b"\n")
    assert bigger.returncode == 0


def test_what_is_missing_is_listed_and_fails_ci(inner):
    tests = "@pytest.mark.needs_programs('no-such-program')\ndef test(): pass"
    inner.start(tests, LEFT_OUT="left-out", TOX_ENV_NAME="test").expect(0)
    assert (inner.root / "left-out").read_text() == "test: 1 test, for lack of no-such-program\n"
    assert "for lack of no-such-program" in inner.start(tests, CI="true").expect(1).log
