"""What goes over a link. It is only ever data: JSON after a 4-byte length."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar, get_args

from trainlaunch.coordinator.messages import Message
from trainlaunch.serial import dump, load

HEADER_SIZE = 4
MAX_SIZE = 8 * 2**20

T = TypeVar("T")


class ProtocolError(Exception):
    pass


@dataclass(frozen=True)
class Hello:
    job: str
    host: str
    # Only for a side link. The first host has given it out on the control link.
    ticket: str = ""
    # Where hosts are not known by their addresses, this admits them.
    token: str = field(default="", repr=False)


@dataclass(frozen=True)
class Beat:
    pass


@dataclass(frozen=True)
class Goodbye:
    pass


Packet = Hello | Beat | Goodbye | Message
_KINDS: dict[str, type[Packet]] = {kind.__name__: kind for kind in get_args(Packet)}


def encode(packet: object) -> bytes:
    body = json.dumps([type(packet).__name__, dump(packet)]).encode()
    return len(body).to_bytes(HEADER_SIZE, "big") + body


def body_size(header: bytes, limit: int = MAX_SIZE) -> int:
    size = int.from_bytes(header, "big")
    if size > limit:
        raise ProtocolError(f"a message of {size} bytes, above the limit of {limit}")
    return size


def decode(body: bytes) -> Packet:
    return decode_one_of(_KINDS, body)


def decode_one_of(kinds: Mapping[str, type[T]], body: bytes) -> T:
    try:
        name, fields = json.loads(body)
        return load(kinds[name], fields)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ProtocolError(f"a malformed message ({type(error).__name__})") from None
