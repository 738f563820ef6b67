"""What the plan tells the preflight's programs, and what they tell the supervisor."""

import atexit
import json
import os
import sys
from dataclasses import dataclass
from typing import NoReturn

from trainlaunch.diagnose.tracebacks import Blame
from trainlaunch.probe.raised import EVIDENCE
from trainlaunch.serial import dump, load

# `doctor` sets this variable to a file, which then gets each Remark as a line of JSON.
REMARKS_VARIABLE = "_TRAINLAUNCH_REMARKS"


@dataclass(frozen=True)
class PreflightConfig:
    """What both programs are given, as JSON in their one argument."""

    host: str
    # The job's hosts in rank order, and the address of each.
    hosts: tuple[str, ...]
    addresses: tuple[str, ...]
    # "cpu", "cuda", "neuron" or "xla".
    device: str
    timeout: float
    compile: bool = False

    def to_argument(self) -> str:
        return json.dumps(dump(self))

    @classmethod
    def from_arguments(cls) -> "PreflightConfig":
        return load(cls, json.loads(sys.argv[1]))


class PreflightError(Exception):
    """Says what is wrong and which host or rank is at fault. Another rank may be the one to raise
    it.
    """

    with_output = False

    def __init__(self, what: str, advice: str, host: str, rank: int | None = None) -> None:
        super().__init__(" ".join(what.split()))
        self.finding = Blame(advice, host, rank, self.with_output)
        setattr(self, EVIDENCE, {"finding": dump(self.finding)})


class PreflightCrash(PreflightError):
    """An unexpected exception in the preflight. Its traceback and output are worth showing."""

    with_output = True


@dataclass(frozen=True)
class Remark:
    """A line for the log, which rank 0 writes about a preflight that passes."""

    text: str
    is_warning: bool = False


def fail(fault: BaseException) -> NoReturn:
    """End this process with `fault`, which the probe reports to the supervisor."""
    sys.excepthook = lambda *_: None  # The supervisor prints the reason, so Python need not.
    # Python's own exit would wait for, or abort on, a thread that is stuck in a collective.
    atexit.register(os._exit, 1)
    raise fault


def say(remark: Remark) -> None:
    sys.stderr.write(f"trainlaunch: {'warning: ' * remark.is_warning}{remark.text}\n")
    sys.stderr.flush()
    if path := os.environ.get(REMARKS_VARIABLE):
        with open(path, "a") as file:
            print(json.dumps(dump(remark)), file=file)


def listed(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
