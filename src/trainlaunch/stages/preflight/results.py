"""Turns the preflight's measurements into a table, warnings, or the host or rank at fault.

These are pure functions, and need no torch.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from trainlaunch.stages.preflight.contract import PreflightError, listed

T = TypeVar("T", bound=Hashable)
Pair = tuple[str, str]

_NETWORK_ADVICE = "Check that the security group or firewall allows all traffic among the hosts."
_HARDWARE_ADVICE = (
    "Start the job again to get other hardware. If it recurs, check the image's libraries."
)
_SLOW_FACTOR = 3


@dataclass(frozen=True)
class Timing:
    """One row of the table in the log."""

    operation: str
    backend: str
    # The size of the operation's larger buffer, in bytes.
    size: int
    # The seconds that a call takes with one element for each rank, and with `size` bytes. None
    # means that it was not measured.
    latency: float | None = None
    seconds: float | None = None


def timing_table(rows: Sequence[Timing], world: int) -> str:
    lines = [("operation", "back end", "latency", "size", "bus bandwidth")]
    for row in rows:
        latency = "not supported" if row.latency is None else f"{row.latency * 1e6:,.0f} us"
        size = bandwidth = "-"
        if row.seconds and world > 1:
            size = f"{row.size / 2**20:.0f} MiB"
            speed = bus_bandwidth(row.operation, row.size, row.seconds, world)
            bandwidth = f"{speed / 1e9:.3f} GB/s"
        lines.append((row.operation, row.backend, latency, size, bandwidth))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "".join(
            f"  {cell:{side}{width}}"
            for cell, side, width in zip(line, "<<>>>", widths, strict=True)
        )
        for line in lines
    )


def bus_bandwidth(operation: str, size: int, seconds: float, world: int) -> float:
    """Return bytes a second, scaled as in nccl-tests to be comparable with a link's speed."""
    share = (world - 1) / world
    return size / seconds * {"all_reduce": 2 * share, "broadcast": 1}.get(operation, share)


def absent_hosts(
    hosts: Sequence[str], absent: list[str], port: int, seconds: float
) -> PreflightError:
    """Blame the hosts that did not reach the leader, or the leader if none of several did."""
    leader, others = hosts[0], list(hosts[1:])
    target = f"{leader} on MASTER_PORT {port} within {seconds:g} s"
    if absent == others and len(others) > 1:
        return PreflightError(f"No other host reached {target}.", _NETWORK_ADVICE, leader)
    return PreflightError(f"{listed(absent)} did not reach {target}.", _NETWORK_ADVICE, absent[0])


def broken_links(errors: Mapping[Pair, str]) -> PreflightError:
    """Blame the host that all broken links share. The keys of `errors` are (caller, called)."""
    (source, target), error = next(iter(errors.items()))
    example = f"({source} to {target}: {error})"
    links = sorted({(min(pair), max(pair)) for pair in errors})
    if culprit := common(links):
        others = [host for link in links for host in link if host != culprit]
        return PreflightError(
            f"{culprit} is cut off from {listed(others)} {example}.", _NETWORK_ADVICE, culprit
        )
    named = listed([f"{a} and {b}" for a, b in links])
    busiest = Counter(host for link in links for host in link).most_common(1)[0][0]
    return PreflightError(f"There is no link between {named} {example}.", _NETWORK_ADVICE, busiest)


def wrong_values(
    step: str, hosts: Sequence[str], wrong: Mapping[int, tuple[list[int], str]]
) -> PreflightError:
    """Blame the sender, receiver or host that all wrong values share.

    `hosts` has each rank's host. For each rank that received wrong values, `wrong` has the ranks
    that sent them, if those are known, and an example.
    """
    receiver, (_, example) = next(iter(wrong.items()))
    what = f"{step} gave wrong values (rank {receiver} {example})"
    senders = sorted({sender for found, _ in wrong.values() for sender in found})
    if len(senders) == 1 and len(wrong) > 1:
        rank = senders[0]
        what += f". All of them came from rank {rank}."
        return PreflightError(what, _HARDWARE_ADVICE, hosts[rank], rank)
    if len(wrong) == 1:
        what += f" from rank {senders[0]} on {hosts[senders[0]]}" * (len(senders) == 1)
        return PreflightError(f"{what}.", _HARDWARE_ADVICE, hosts[receiver], receiver)
    links = [
        (hosts[sender], hosts[rank])
        for rank, (found, _) in wrong.items()
        for sender in found or [rank]
    ]
    if host := common(links):
        return PreflightError(
            f"{what}. All of them were to or from {host}.", _HARDWARE_ADVICE, host
        )
    what += f" on {len(wrong)} of {len(hosts)} ranks, and no one host explains it."
    return PreflightError(what, "Check the image's collective library.", hosts[receiver])


def laggards(
    timeout: float, hosts: Sequence[str], steps: Sequence[tuple[int, str]]
) -> PreflightError:
    """Blame the ranks that are furthest behind. `steps` has each one's step number and name."""
    number, name = min(steps)
    behind = [rank for rank, step in enumerate(steps) if step[0] == number]
    what = f"preflight_timeout ({timeout:g} s) ran out."
    advice = "Look in that host's log. If it is only slow, raise preflight_timeout."
    if len(behind) == len(steps):
        advice = "No host is behind the others. Set NCCL_DEBUG=INFO, or raise preflight_timeout."
        return PreflightError(f"{what} All ranks are still at: {name}.", advice, hosts[0])
    named = listed([f"rank {rank} on {hosts[rank]}" for rank in behind])
    rank = behind[0] if len(behind) == 1 else None
    return PreflightError(f"{what} Still at {name}: {named}.", advice, hosts[behind[0]], rank)


def rounds(hosts: Sequence[str], most: int) -> list[list[Pair]]:
    """Pair the hosts as in a round-robin tournament, for up to `most` rounds."""
    ring = [*hosts, *[""] * (len(hosts) % 2)]
    played = []
    for _ in range(min(most, len(ring) - 1)):
        pairs = zip(ring[: len(ring) // 2], reversed(ring), strict=False)
        played.append([(a, b) for a, b in pairs if a and b])
        ring.insert(1, ring.pop())
    return played


def slow_links(
    seconds: Mapping[Pair, float], unhindered: Mapping[Pair, float], margin: float
) -> list[Pair]:
    """List the pairs that are slow even without their wait for a CPU, which `unhindered` omits."""
    normal = usual(seconds.values())
    limit = max(normal * _SLOW_FACTOR, normal + margin)
    return [pair for pair, taken in unhindered.items() if taken > limit]


def slow_warnings(seconds: Mapping[Pair, float], slow: list[Pair], size: int) -> list[str]:
    """Name each slow host, and then each slow link that no slow host explains.

    A host is slow if most of its links are, and at least two.
    """
    normal = f"where other pairs reach {size / usual(seconds.values()) / 1e9:.3g} GB/s"
    tested = Counter(host for pair in seconds for host in pair)
    warnings = []
    for host, _ in Counter(host for pair in slow for host in pair).most_common():
        own = [pair for pair in slow if host in pair]
        if len(own) >= 2 and len(own) * 2 > tested[host]:
            best = size / min(seconds[pair] for pair in own) / 1e9
            warnings.append(
                f"The host {host} is slow: at most {best:.3g} GB/s with {len(own)} of the "
                f"{tested[host]} hosts it was paired with, {normal}."
            )
            slow = [pair for pair in slow if host not in pair]
    return warnings + [
        f"The link between {a} and {b} is slow: {size / seconds[a, b] / 1e9:.3g} GB/s, {normal}."
        for a, b in slow
    ]


def unused_efa_warnings(idle: Mapping[str, bool], backend: str) -> list[str]:
    """Warn about the hosts whose EFA was `idle` during the collectives."""
    hosts = [host for host, unused in idle.items() if unused]
    if not hosts:
        return []
    advice = {
        "gloo": "Gloo cannot use it; MPI can.",
        "nccl": "Run `trainlaunch doctor` to check aws-ofi-nccl. NCCL_DEBUG=INFO shows the cause.",
    }.get(backend, "Install EFA's and Neuron's collective libraries in the image.")
    return [f"EFA is present but unused on {listed(hosts)}: no bytes went through it. {advice}"]


def common(pairs: Sequence[tuple[T, T]]) -> T | None:
    """Return the member that is in every pair, if there is exactly one."""
    shared = set(pairs[0]).intersection(*pairs[1:])
    return shared.pop() if len(shared) == 1 else None


def usual(seconds: Collection[float]) -> float:
    """Return the lower quartile.

    The median would not do, since one slow host among three slows two of the three links.
    """
    return sorted(seconds)[(len(seconds) - 1) // 4]
