"""`trainlaunch run` on a terminal."""

import fcntl
import os
import select
import struct
import subprocess
import termios
from contextlib import suppress

import pytest
from harness import wait_until
from harness.cluster import BIN, write_files

LOOKS = "import os; print('terminal:', os.isatty(1), os.isatty(2))"


class Terminal:
    """The run's controlling terminal, so that keys and resizing become signals."""

    def __init__(self, folder, script, *options, **streams):
        write_files(folder, {"train.py": script})
        self.fd, theirs = os.openpty()
        self.resize(30, 101)
        self.shown = b""
        self.run = subprocess.Popen(
            ["setsid", "--ctty", BIN / "trainlaunch", "run", "train.py", "--output=out", *options],
            cwd=folder,
            env={"PATH": "/usr/bin:/bin", "HOME": str(folder), "TERM": "xterm"},
            **{"stdin": theirs, "stdout": theirs, "stderr": theirs, **streams},
        )
        os.close(theirs)

    def resize(self, rows, columns):
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def read(self):
        with suppress(OSError):
            while select.select([self.fd], [], [], 0)[0]:
                self.shown += os.read(self.fd, 2**16)
        return self.shown.decode()

    def wait_for(self, text):
        wait_until(lambda: text in self.read(), self.read)

    def expect(self, code):
        wait_until(lambda: self.read() and self.run.poll() is not None, self.read)
        assert self.run.returncode == code, self.read()
        return self.read()


@pytest.fixture
def terminal(tmp_path):
    opened = []

    def start(*arguments, **streams):
        opened.append(Terminal(tmp_path, *arguments, **streams))
        return opened[-1]

    yield start
    for one in opened:
        one.run.kill()
        one.run.wait()
        os.close(one.fd)


def test_one_rank_has_the_window_the_keys_and_a_stop_that_saves(terminal):
    script = """
        import os, signal, sys, time
        size = lambda *_: print("size", *os.get_terminal_size(1), *os.get_terminal_size(2))
        signal.signal(signal.SIGWINCH, size)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
        for n in range(200):
            os.write(1 + n % 2, b"%d," % n)
        print("got", input("name? "))
        size()
        time.sleep(999)
    """
    screen = terminal(script)
    screen.wait_for("".join(f"{n}," for n in range(200)) + "name? ")
    os.write(screen.fd, b"Ada\n")
    screen.wait_for("got Ada\r\nsize 101 30 101 30\r\n")
    screen.resize(20, 60)
    screen.wait_for("size 60 20 60 20")
    os.write(screen.fd, b"\x03")
    assert "saved" in screen.expect(0)


def test_the_reason_has_the_last_output_without_its_colours(terminal, tmp_path):
    script = r"""
        import os
        print("filler\n" * 20_000 + "\x1b[31merror: shard 17 is gone\x1b[0m")
        os._exit(3)
    """
    assert terminal(script).expect(3).count("filler") >= 20_000
    reason = (tmp_path / "out/hosts/algo-1/output/failure").read_text()
    assert "error: shard 17 is gone" in reason.splitlines()[0]
    assert "[31m" not in reason


def test_a_redirected_stream_stays_a_pipe(terminal, tmp_path):
    with (tmp_path / "log").open("w") as log:
        terminal(LOOKS, stdout=log).expect(0)
    assert (tmp_path / "log").read_text() == "terminal: False True\n"


@pytest.mark.parametrize(
    "options",
    [["--hosts=2", "--runner=process"], ["--processes-per-host=2"]],
    ids=["hosts", "ranks"],
)
def test_several_ranks_get_pipes(terminal, options):
    assert terminal(LOOKS, *options).expect(0).count("terminal: False False") == 2


def test_a_background_child_that_holds_the_terminal_is_awaited(terminal, tmp_path):
    upload = "until test -e go; do sleep 0.01; done; echo uploaded"
    screen = terminal(f"import subprocess; subprocess.Popen({upload!r}, shell=True)")
    wait_until(lambda: "Waiting up to" in screen.read() or "Killing" in screen.read(), screen.read)
    (tmp_path / "go").touch()
    assert "uploaded\r\n" in screen.expect(0)
