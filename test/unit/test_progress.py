import os
import pty
import subprocess
import sys

PROGRAM = """
import asyncio, time
from trainlaunch.source.progress import progress, wait_showing_progress
with progress("Downloading") as show:
    time.sleep(0.25)
    show(512, 1024)
asyncio.run(wait_showing_progress("installing", asyncio.Event()))
"""


def test_a_terminal_gets_bars():
    screen, terminal = pty.openpty()
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stderr=terminal) as program:
        os.close(terminal)
        shown = b""
        while b" s\x1b[K" not in shown:
            shown += os.read(screen, 1024)
        program.kill()
    os.close(screen)
    assert b"\rDownloading [############            ] 50%" in shown
    assert b" ###" in shown.partition(b"50%")[2]
