"""Which files count as unfinished, after real processes have ended in many ways."""

import os
import subprocess
import sys
import textwrap

import pytest
from harness.waiting import wait_until

from trainlaunch.checkpoints.folder import Folder
from trainlaunch.checkpoints.writes import Writes
from trainlaunch.inrank import unfinished
from trainlaunch.process import kills
from trainlaunch.process.writing import OpenFile

PRELUDE = """
import os, signal, sys, threading, time
from pathlib import Path
from trainlaunch.inrank import unfinished
unfinished.install()

def begin(name="half"):
    file = open(name, "wb")
    file.write(b"begun")
    file.flush()
    return file

def die(number=9):
    Path("whole").write_text("closed at the last moment")
    os.kill(os.getpid(), number)
"""


class Attempt:
    def __init__(self, folder):
        self.root, self.script = folder / "checkpoints", folder / "train.py"
        self.root.mkdir()
        self.writes = Writes(Folder(self.root), folder / "sentinels")
        self.env = {**os.environ, unfinished.VARIABLE: str(folder / "sentinels")}

    def start(self, script):
        self.script.write_text(PRELUDE + textwrap.dedent(script))
        command = [sys.executable, self.script]
        return subprocess.Popen(command, cwd=self.root, env=self.env, stdin=subprocess.PIPE)

    def end(self):
        """The files that are unfinished, and the others."""
        self.writes.close()
        scan = Folder(self.root).scan()
        half, touched = self.writes.judge(scan)
        assert touched == set(scan.files)
        return half, touched - half


@pytest.fixture
def attempt(tmp_path):
    return Attempt(tmp_path)


LEAVE_HALF = {
    "SIGKILL": "file = begin(); die()",
    "SIGTERM": "file = begin(); die(15)",
    "segfault": "import resource as r; r.setrlimit(r.RLIMIT_CORE, (0, 0)); f = begin(); die(11)",
    "_exit": "file = begin(); die(0); os._exit(1)",
    "exit": "file = begin(); file.write(b'buffered'); die(0); sys.exit(1)",
    "exception": "file = begin(); die(0); 1 / 0",
    "renamed while open": "file = begin('draft'); os.rename('draft', 'half'); die()",
    "written anew": "Path('half').write_text('whole'); file = begin(); die()",
    "where warnings are errors": r"""
        import warnings
        warnings.simplefilter("error")
        with begin() as file:
            die(0)
            raise ValueError("\d")
    """,
    "in a fork": """
        if not os.fork():
            file = begin()
            die()
        os.wait()
    """,
    "with a fork alive": """
        (over, held), (up, tell) = os.pipe(), os.pipe()
        if not os.fork():
            os.close(held)
            os.write(tell, b"up")
            os._exit(len(os.read(over, 1)))
        os.read(up, 2)
        file = begin()
        die()
    """,
    "exception in a with block": """
        for name in ("whole", "half"):
            with open(name, "w") as file, open(__file__) as other:
                file.write(str(1 / len(name.replace("half", ""))))
    """,
    "exception raised anew": """
        import gzip
        die(0)
        try:
            with open("whole") as read, gzip.open("half", "wb") as file:
                file.write(None)
        except TypeError:
            raise RuntimeError("could not save")
    """,
    "exception that multiprocessing catches": """
        def target():
            file = begin()
            1 / 0
        die(0)
        try:
            target()
        except ZeroDivisionError as error:
            unfinished.note_failure(error)
    """,
    "no room at the close": """
        import resource
        die(0)
        with open("half", "wb") as file:
            file.write(bytes(2000))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    """,
}
LEAVE_WHOLE = {
    "SIGKILL": "die()",
    "exception after a with block": """
        with open("whole", "w") as file:
            file.write("all")
        1 / 0
    """,
    "the next file does not open": """
        for name in ("whole", "missing/next"):
            with open(name, "w") as file:
                file.write("all")
    """,
    "a handler finishes it": """
        def finish(*_):
            file.write(b"the rest")
            file.close()
            os._exit(143)
        file = begin("whole")
        signal.signal(15, finish)
        os.kill(os.getpid(), 15)
    """,
    "a thread finishes it": """
        def finish():
            threading.main_thread().join()
            file.close()
        file = begin("whole")
        threading.Thread(target=finish).start()
        1 / 0
    """,
    "another process dies meanwhile": """
        file = begin("whole")
        if not os.fork():
            os.kill(os.getpid(), 9)
        os.wait()
        file.close()
        os._exit(1)
    """,
    "written again after a death": """
        if not os.fork():
            file = begin("whole")
            os.kill(os.getpid(), 9)
        os.wait()
        die()
    """,
}


@pytest.mark.parametrize("script", LEAVE_HALF.values(), ids=LEAVE_HALF)
def test_a_file_that_was_cut_short_is_told_from_one_closed_just_before(attempt, script):
    attempt.start(script).communicate()
    assert attempt.end() == ({"half"}, {"whole"})


@pytest.mark.parametrize("script", LEAVE_WHOLE.values(), ids=LEAVE_WHOLE)
def test_a_finished_file_is_whole(attempt, script):
    attempt.start(script).communicate()
    assert attempt.end() == (set(), {"whole"})


def test_folders_may_be_new_and_renamed(attempt):
    script = """
        os.chdir("..")
        os.rmdir("checkpoints")
        os.makedirs("checkpoints/draft/deep")
        os.chdir("checkpoints/draft/deep")
        file = begin()
        os.rename("../../draft", "../../step-1")
        Path(__file__).with_name("ready").touch()
        sys.stdin.read()
        die()
    """
    process = attempt.start(script)
    wait_until(attempt.script.with_name("ready").exists)
    attempt.writes.note_killed([])  # It catches up.
    process.communicate()
    assert attempt.end() == ({"step-1/deep/half"}, {"step-1/deep/whole"})


def test_a_program_that_we_kill_need_not_be_python(attempt, monkeypatch):
    monkeypatch.setattr(kills, "before_kills", [attempt.writes.note_killed])
    script = "echo all > whole; exec 3> half; echo begun >&3; read never"
    with subprocess.Popen(["sh", "-c", script], cwd=attempt.root, stdin=subprocess.PIPE) as shell:
        wait_until((attempt.root / "half").exists)
        files = [OpenFile(str(attempt.root / name), 0, False) for name in ("half", "whole")]
        kills.Kills("algo-1", str).note("sh", "it took too long", files)
        shell.kill()
    assert attempt.end() == ({"half"}, {"whole"})
