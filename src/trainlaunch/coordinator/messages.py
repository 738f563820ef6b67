"""All that supervisors say to each other. It is only ever data: JSON after a 4-byte length."""

import json
from dataclasses import asdict, dataclass, field
from typing import get_args

from trainlaunch.diagnose.cause import Cause, RankExit
from trainlaunch.diagnose.evidence import RankState
from trainlaunch.diagnose.verdict import Verdict
from trainlaunch.serial import load

HEADER_SIZE = 4
MAX_SIZE = 8 * 2**20


class ProtocolError(Exception):
    pass


@dataclass(frozen=True)
class Hello:
    job: str
    host: str


@dataclass(frozen=True)
class Beat:
    pass


@dataclass(frozen=True)
class Goodbye:
    pass


@dataclass(frozen=True)
class Stop:
    by: str


@dataclass(frozen=True)
class Trouble:
    cause: Cause


@dataclass(frozen=True)
class Halt:
    """The leader's order to end the current step, because of `cause`."""

    cause: Cause


@dataclass(frozen=True)
class Done:
    """A host has ended its part of a step."""

    # Public facts for the other hosts, such as a port or a public key.
    facts: dict[str, str] = field(default_factory=dict)
    exits: tuple[RankExit, ...] = ()
    # Fuller versions of the causes that it sent as Trouble.
    causes: tuple[Cause, ...] = ()
    # Where its ranks stood before they were ended.
    states: tuple[RankState, ...] = ()
    # What it killed. And after a stop, whether its model or checkpoint folder has changed.
    killed: tuple[str, ...] = ()
    wrote: bool = False


@dataclass(frozen=True)
class Gone:
    """Ranks that will enter no more collectives. The leader passes it on once it has halted."""

    ended: tuple[int, ...] = ()
    # The rank at fault, once it is itself blocked in a collective.
    blocked: tuple[int, ...] = ()
    host_lost: bool = False

    def __or__(self, other: "Gone") -> "Gone":
        lost = self.host_lost or other.host_lost
        return Gone(self.ended + other.ended, self.blocked + other.blocked, lost)


@dataclass(frozen=True)
class Result:
    """Every host has ended the step. The leader gets all facts, the others the leader's."""

    verdict: Verdict
    facts: dict[str, dict[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Stalled:
    """A host's level of `Stall` has changed."""

    stall: int


@dataclass(frozen=True)
class Inquiry:
    pass


@dataclass(frozen=True)
class Evidence:
    stall: int
    states: tuple[RankState, ...]


@dataclass(frozen=True)
class Notice:
    """A warning for every host's log."""

    text: str


Message = (
    Hello
    | Beat
    | Goodbye
    | Stop
    | Trouble
    | Halt
    | Done
    | Gone
    | Result
    | Stalled
    | Inquiry
    | Evidence
    | Notice
)
_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    body = json.dumps([type(message).__name__, asdict(message)]).encode()
    return len(body).to_bytes(HEADER_SIZE, "big") + body


def body_size(header: bytes, limit: int = MAX_SIZE) -> int:
    size = int.from_bytes(header, "big")
    if size > limit:
        raise ProtocolError(f"a message of {size} bytes, above the limit of {limit}")
    return size


def decode(body: bytes) -> Message:
    try:
        name, fields = json.loads(body)
        return load(_KINDS[name], fields)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ProtocolError(f"a malformed message ({type(error).__name__})") from None
