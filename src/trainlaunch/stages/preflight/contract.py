"""What the plan tells the preflight's programs, and what they tell the supervisor."""

import atexit
import json
import os
import sys
from dataclasses import asdict, dataclass
from typing import NoReturn


@dataclass(frozen=True)
class Order:
    # In rank order.
    hosts: list[str]
    # "cpu", "cuda", "neuron" or "xla".
    device: str
    timeout: float
    compile: bool = False

    def to_argument(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_arguments(cls) -> "Order":
        return cls(**json.loads(sys.argv[1]))


class Finding(Exception):
    """A fault, and who is at fault, which need not be who raises it.

    `diagnose.stages` reads the message back.
    """

    def __init__(self, what: str, advice: str, host: str, rank: int | None = None) -> None:
        who = f"on {host}" if rank is None else f"rank {rank} on {host}"
        super().__init__(f"{who}: {' '.join(what.split())}\n{advice}")


class Breakdown(Finding):
    """A finding whose traceback and output are worth reading."""


def fail(finding: BaseException) -> NoReturn:
    sys.excepthook = lambda *_: None  # The supervisor words it, once.
    # Python's own exit would wait for, or abort on, a thread that is stuck in a collective.
    atexit.register(os._exit, 1)
    raise finding


def say(text: str) -> None:
    sys.stderr.write(f"trainlaunch: {text}\n")
    sys.stderr.flush()


def listed(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
