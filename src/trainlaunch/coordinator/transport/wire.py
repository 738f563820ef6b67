"""What goes over a link. It is only ever data: JSON after a 4-byte length."""

import json
from dataclasses import dataclass, field
from typing import get_args

from trainlaunch.coordinator.messages import Message
from trainlaunch.serial import dump, load

HEADER_SIZE = 4
MAX_SIZE = 8 * 2**20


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


def encode(packet: Packet) -> bytes:
    body = json.dumps([type(packet).__name__, dump(packet)]).encode()
    return len(body).to_bytes(HEADER_SIZE, "big") + body


def body_size(header: bytes, limit: int = MAX_SIZE) -> int:
    size = int.from_bytes(header, "big")
    if size > limit:
        raise ProtocolError(f"a message of {size} bytes, above the limit of {limit}")
    return size


def decode(body: bytes) -> Packet:
    try:
        name, fields = json.loads(body)
        return load(_KINDS[name], fields)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ProtocolError(f"a malformed message ({type(error).__name__})") from None
