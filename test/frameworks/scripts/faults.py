"""Disturbs each attempt as TEST_FAULTS says: "crash,hang" leaves the third one alone."""

import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

MARKS = Path("/opt/ml/marks")
# The second step after the attempt's first checkpoint.
FAULTY_STEP = 6

_steps = 0
_kept = []


def strike():
    """Call it once in each step, and multiply by the result.

    It counts the steps in `steps.RANK`, a line for each attempt.
    """
    global _steps
    _steps += 1
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    tally = MARKS / f"steps.{rank}"
    with tally.open("a") as file:
        file.write("\n." if _steps == 1 else ".")
    attempt = len(tally.read_text().split())
    planned = os.environ["TEST_FAULTS"].split(",")[attempt - 1 : attempt]
    if _steps != FAULTY_STEP:
        return 1
    while planned == ["awaited_crash"] and not (MARKS / "crash.0").exists():
        time.sleep(0.05)
    if planned in (["crash"], ["awaited_crash"]) and rank == last:
        raise ValueError("shard 17 is corrupt")
    if planned == ["hang"] and rank == last:
        time.sleep(3600)
    if planned in (["stop"], ["uneven_stop"]):
        received = _record_signals(rank)
        # In an uneven stop the others wait in a collective, and run their handlers only after it.
        # The slow rank is its host's first, which gets the signal even if it passes none on.
        if planned == ["stop"] or rank == dist.get_world_size() // 2:
            _await_sigterm(received)
    if planned == ["leak"] and rank == last:
        _kept.extend(torch.ones(2**22) for _ in range(20))
        torch.empty(2**45)
    return float("nan") if planned == ["nan"] and rank == last else 1


def _record_signals(rank):
    """Python writes each signal that it handles to `signals.RANK`. No handler is touched."""
    received = MARKS / f"signals.{rank}"
    signal.set_wakeup_fd(os.open(received, os.O_CREAT | os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK))
    (MARKS / f"draft-{rank}").write_text("null")
    (MARKS / f"draft-{rank}").rename(MARKS / f"stoppable.{rank}")
    return received


def _await_sigterm(received):
    while signal.SIGTERM not in received.read_bytes():
        time.sleep(0.05)
    # Trainer acts on a timer, and these steps are so short that it would have finished by then.
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.join()
