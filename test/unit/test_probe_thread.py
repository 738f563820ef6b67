"""The probe's thread, woken far more often than in a job, beside a script that makes garbage."""

import subprocess
import sys

SCRIPT = """
import gc, os, threading, time
from gc import get_threshold
from trainlaunch.probe import threads

finalized_in, turns, kept = set(), [], []

class Finalized:
    def __del__(self):
        finalized_in.add(threading.get_ident())

def work(_):
    turns.append(threads.main_stack()["position"])
    return 0.0002

def step():
    local, cycle = Finalized(), Finalized()
    cycle.itself = cycle
    kept.extend([[], [], [], [], [], [], []])
    time.sleep(0.0003)

gc.set_threshold(100, 2, 2)
thread = threads.OwnThread(os.pipe()[0], work, 0)
while len(turns) < 2000:
    step()
    assert gc.isenabled() and gc.get_threshold()[0] == 100
thread.stop()
while threading.enumerate()[1:] or get_threshold()[0] != 100:
    time.sleep(0.001)
assert finalized_in == {threading.get_ident()}
"""


def test_no_finalizer_runs_in_it_and_the_collector_is_left_as_it_was():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
