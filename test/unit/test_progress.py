import logging
import os
import pty
import re
import subprocess
import sys

from trainlaunch.source import progress

PROGRAM = """
import asyncio, sys, time
from trainlaunch.source.progress import progress, wait_showing_progress
with progress("Quick") as show:
    show(512, 1024)
with progress("Downloading") as show:
    time.sleep(0.25)
    show(512, 1024)

async def install():
    done = asyncio.Event()
    asyncio.get_running_loop().call_later(1.5, done.set)
    await wait_showing_progress("installing", done)

asyncio.run(install())
print("tqdm" in sys.modules, file=sys.stderr)
"""


def test_a_terminal_gets_bars_that_clear_themselves():
    screen, terminal = pty.openpty()
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stderr=terminal):
        os.close(terminal)
        shown = b""
        while not shown.endswith(b"\n"):
            shown += os.read(screen, 1024)
    os.close(screen)
    download = rb"\rDownloading: +50%[^\r]+ 512/1.00k[^\r]+\r +\r"
    assert re.fullmatch(download + rb"\rinstalling 00:0\d\r+ +\rTrue\r\n", shown), shown


def test_without_a_terminal_tqdm_is_not_loaded():
    assert subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True).stderr == b"False\n"


def test_a_log_gets_occasional_lines(monkeypatch, caplog, capsys):
    caplog.set_level(logging.INFO, "trainlaunch")
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    with progress.progress("Downloading") as show:
        for clock[0] in range(25):
            show(clock[0] * 2**20, 40 * 2**20)
    assert caplog.messages == ["Downloading: 25% of 40 MiB", "Downloading: 50% of 40 MiB"]
    assert not capsys.readouterr().err
