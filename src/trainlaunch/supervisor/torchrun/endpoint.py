"""Says what one host can find out alone about a rendezvous that does not complete."""

import errno
import socket
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address

# TCP sends a lost SYN again after 1 and 3 s.
_PATIENCE = 4.0


@dataclass(frozen=True)
class Meeting:
    """Where the hosts are to meet, as this host's torchrun has understood it."""

    host: str
    port: int
    nodes: int
    is_static: bool
    # Whether torchrun means to open the store here, and whether that port was in use before.
    opens_store: bool
    was_taken: bool
    log_dir: str

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Reading:
    text: str
    # False if a host that is merely early sees the same.
    is_amiss: bool = True
    # True once the store has answered, after which there is no more to find out.
    is_final: bool = False


def is_listening(host: str, port: int) -> bool:
    with suppress(OSError, UnicodeError), socket.create_connection((host, port), _PATIENCE):
        return True
    return False


def taken(meeting: Meeting) -> str:
    option = "--master-port" if meeting.is_static else "port in --rdzv-endpoint"
    return (
        f"Port {meeting.port} of this host was in use before this job began, as by another job. "
        f"Unless that is another part of this one, give all hosts another {option}."
    )


def read_endpoint(meeting: Meeting) -> Reading:
    """This blocks for some seconds if the name server or the endpoint is silent."""
    host, port = meeting.host, meeting.port
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return Reading(
            f"The name {host} does not resolve on this host. Check its spelling, or give its IP "
            "address. A new host's name may take a while to appear."
        )
    addresses = [str(it[4][0]) for it in found]
    try:
        socket.create_connection((host, port), _PATIENCE / len(addresses)).close()
    except OSError as error:
        return _without_store(meeting, addresses, error)
    if meeting.was_taken:
        return Reading(taken(meeting), is_final=True)
    if meeting.nodes == 1:
        text = "This host has not been let in. A job with the same --rdzv-id may still run there."
        return Reading("" if meeting.opens_store else text, is_amiss=False, is_final=True)
    if advice := _about_loopback(host, addresses):
        return Reading(advice, is_amiss=False, is_final=True)
    text = "The port is open, and not all hosts have come. All need the same --nnodes"
    text += "." if meeting.is_static else " and --rdzv-id."
    text += "" if meeting.opens_store else f" Check too that no other job or program has {meeting}."
    return Reading(text, is_amiss=False, is_final=True)


def _without_store(meeting: Meeting, addresses: list[str], error: OSError) -> Reading:
    host, port = meeting.host, meeting.port
    if error.errno != errno.ECONNREFUSED:
        why = error.strerror or "no answer"
        return Reading(
            f"This host cannot reach {addresses[0]} ({why}). Check the address, that its host is "
            f"up, and that the firewall or security group lets TCP port {port} through."
        )
    if not any(map(_is_own, addresses)) or meeting.opens_store:
        return Reading(
            f"{host} refuses the connection, so its torchrun has not started yet, has ended, or "
            f"uses another port than {port}.",
            is_amiss=False,
        )
    if meeting.is_static and (advice := _about_loopback(host, addresses)):
        # Several nodes on one machine meet like this, and any of them may start first.
        return Reading(f"No torchrun with --node-rank=0 runs here yet. {advice}", is_amiss=False)
    remedy = (
        "Give --node-rank=0 to the host that --master-addr names, unless it is yet to start here."
    )
    if not meeting.is_static:
        remedy = (
            f"torchrun does not know {host} as its own. Use the name {socket.gethostname()} in "
            "--rdzv-endpoint, or add --rdzv-conf is_host=1 on this host alone."
        )
    return Reading(f"{host} is this host itself, but nobody here has opened the store. {remedy}")


def _about_loopback(host: str, addresses: list[str]) -> str:
    if host == socket.gethostname() or not all(ip_address(it).is_loopback for it in addresses):
        return ""
    return (
        f"{host} is a loopback address, which leads each machine to itself. For a job on "
        "several machines, give all the name or address of one of them."
    )


def _is_own(address: str) -> bool:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with suppress(OSError), socket.socket(family) as probe:
        probe.bind((address, 0))
        return True
    return False
