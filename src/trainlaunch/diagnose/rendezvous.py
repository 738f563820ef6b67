"""Reads the ranks' claims: whether they form one world, and why they cannot meet."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from trainlaunch.diagnose.evidence import Registration
from trainlaunch.diagnose.wording import name_hosts, name_missing, name_ranks

_LOOPBACK = ("localhost", "127.", "0.0.0.0:", "::1:", "[::1]:", ":::", "[::]:")
_MOST_PARTIES = 3
_HOST_INDEX = "its number (on SageMaker, the index of SM_CURRENT_HOST in the JSON list SM_HOSTS)"
_OR_TORCHRUN = "Or take RANK from torchrun, which on SageMaker is runner=torchrun."
_TO_NUMBER_HOSTS = {
    "Lightning": f"Set NODE_RANK on each host to {_HOST_INDEX}, and give the Trainer num_nodes, "
    f"the number of hosts. {_OR_TORCHRUN}",
    "torchrun": f"Give torchrun on each host its own --node-rank (for accelerate launch, "
    f"--machine_rank): {_HOST_INDEX}. --nnodes must be the number of hosts, and the script must "
    "join with RANK, not LOCAL_RANK.",
    "DeepSpeed": f"Give deepspeed on each host its own --node_rank: {_HOST_INDEX}. {_OR_TORCHRUN}",
    "": f"Count each host's ranks on from those of the hosts before it, by {_HOST_INDEX}. "
    f"{_OR_TORCHRUN}",
}
_LIGHTNING_STARTS_NONE = (
    "Lightning starts no processes where LOCAL_RANK is set, as under the mpi and torchrun runners. "
    "There, set processes_per_host (or torchrun's --nproc-per-node) to the Trainer's devices, or "
    "set runner=process. num_nodes must be the number of hosts."
)


class Seat(NamedTuple):
    """A claim, and the host that makes it."""

    host: str
    claim: Registration

    @property
    def waits(self) -> bool:
        # An agent that has reached the store waits there for the others, until it starts ranks.
        return self.claim.stage == "waiting" or self.claim.of_agent


class Kind(Enum):
    CLAIMED_TWICE = "claimed twice"
    OTHER_SIZES = "other sizes"
    OTHER_ADDRESSES = "other addresses"
    MISSING = "missing"


@dataclass(frozen=True)
class Obstacle:
    """What keeps the ranks of a group from meeting."""

    kind: Kind
    # It opens in lower case and has no full stop, so that it can follow a lead.
    finding: str
    advice: str = ""

    @property
    def text(self) -> str:
        return f"{self.finding[:1].upper()}{self.finding[1:]}. {self.advice}".strip()


class _Store(NamedTuple):
    """Where a group meets. A loopback address is another place on each `host`."""

    address: str
    host: str
    of_agents: bool


_Groups = dict[tuple[_Store, int], list[Seat]]


def reaches_beyond(host: str, claims: Iterable[Registration]) -> bool:
    """This host's ranks belong to a group that they do not fill."""
    return not all(map(_is_full, _groups(Seat(host, claim) for claim in claims).values()))


def is_one_world(seats: Collection[Seat], hosts: int, *, overdue: bool) -> bool:
    """One group has ranks on every host. `overdue`: some have waited long for the others."""
    alike: dict[tuple[int, bool], list[Seat]] = defaultdict(list)
    for (store, size), group in _groups(seats).items():
        if store.address and len(_hosts(group)) == hosts:
            return True
        if not store.address or not _is_full(group):
            alike[size, store.of_agents] += group
    # Where each host starts a world of its own, the first ranks to come can fit together by chance.
    return any(
        len(_hosts(group)) == hosts
        and _is_full(group)
        and not _claimed_by_several_hosts(group)
        and (overdue or any(seat.claim.stage == "joined" for seat in group))
        for group in alike.values()
    )


def find_obstacles(seats: Collection[Seat], *, overdue: bool) -> list[Obstacle]:
    """One of each kind at most. Until ranks are `overdue`, only what no late rank could mend."""
    groups = _groups(seat for seat in seats if seat.claim.stage != "assigned")
    found = [*_claimed_twice(groups, overdue), *_other_sizes(groups, overdue)]
    if overdue:
        found += _unfilled(groups, seats, is_explained=bool(found))
    first = {obstacle.kind: obstacle for obstacle in reversed(found)}
    return [first[kind] for kind in Kind if kind in first]


def find_stranded(seats: Collection[Seat], first_host: str) -> list[Obstacle]:
    """All that a host can say of its own waiting ranks, without news of the others."""
    for group in _groups(seats).values():
        if (waiting := [seat for seat in group if seat.waits]) and not _is_full(group):
            claim = group[0].claim
            finding = (
                f"{_who(waiting)} still {'waits' if len(waiting) == 1 else 'wait'} for the rest of "
                f"{claim.size} {_unit(claim)}s{_at(claim)}, and {first_host} has ended or cannot "
                "be reached"
            )
            return [Obstacle(Kind.MISSING, finding, "Look in that host's log.")]
    return []


def _groups(seats: Iterable[Seat]) -> _Groups:
    """A world of one needs nobody, and torch itself refuses a rank outside its world."""
    groups: _Groups = defaultdict(list)
    for seat in seats:
        claim = seat.claim
        if claim.size > 1 and 0 <= claim.rank < claim.size:
            host = seat.host if _is_loopback(claim.address) else ""
            groups[_Store(claim.address, host, claim.of_agent), claim.size].append(seat)
    return groups


def _is_loopback(address: str) -> bool:
    return address.lower().startswith(_LOOPBACK)


def _ranks(group: Iterable[Seat]) -> set[int]:
    return {seat.claim.rank for seat in group}


def _hosts(group: Iterable[Seat]) -> list[str]:
    return list(dict.fromkeys(seat.host for seat in group))


def _is_full(group: Sequence[Seat]) -> bool:
    return len(_ranks(group)) == group[0].claim.size


def _by_rank(group: Iterable[Seat]) -> list[list[Seat]]:
    rivals: dict[int, list[Seat]] = defaultdict(list)
    for seat in group:
        rivals[seat.claim.rank].append(seat)
    return [rivals[rank] for rank in sorted(rivals)]


def _claimed_by_several_hosts(group: Iterable[Seat]) -> list[Seat]:
    return next((rivals for rivals in _by_rank(group) if len(_hosts(rivals)) > 1), [])


def _claimed_twice(groups: _Groups, overdue: bool) -> Iterator[Obstacle]:
    for (store, size), group in groups.items():
        # Without an address, these may be several groups.
        if not (store.address or (overdue and not _is_full(group))):
            continue
        # A host may run one group after another, so its own processes clash only while they wait.
        waiting = _by_rank(seat for seat in group if seat.waits)
        if rivals := _claimed_by_several_hosts(group):
            hosts, claim = _hosts(rivals), rivals[0].claim
            who = f"{len(hosts)} hosts ({name_hosts(hosts, most=4)})"
            launcher = "torchrun" if claim.of_agent else claim.launcher
            advice = _TO_NUMBER_HOSTS.get(launcher, _TO_NUMBER_HOSTS[""])
        elif rivals := next((same for same in waiting if len(same) > 1), []):
            claim, who = rivals[0].claim, f"{len(rivals)} processes on {rivals[0].host}"
            advice = "Give each process a rank of its own, and each group a port of its own."
        else:
            continue
        finding = f"{who} claim {_prefix(claim)}rank {claim.rank} of {size}{_at(claim)}"
        yield Obstacle(Kind.CLAIMED_TWICE, finding, advice)


def _other_sizes(groups: _Groups, overdue: bool) -> Iterator[Obstacle]:
    at_store: dict[_Store, list[list[Seat]]] = defaultdict(list)
    for (store, _), group in groups.items():
        # One whose ranks have all joined may be an earlier group at the same address.
        if store.address and (_any_waits(group) or (overdue and not _is_full(group))):
            at_store[store].append(group)
    for parties in at_store.values():
        if len(parties) > 1 and any(map(_any_waits, parties)):
            claim = parties[0][0].claim
            views = (f"{party[0].claim.size} for {_who(party)}" for party in parties)
            finding = f"the ranks disagree on the world's size{_at(claim)}. It is {_list(views)}"
            what = "torchrun the same --nnodes" if claim.of_agent else "rank the same world size"
            yield Obstacle(Kind.OTHER_SIZES, finding, f"Give every {what}.")


def _unfilled(groups: _Groups, seats: Collection[Seat], is_explained: bool) -> Iterator[Obstacle]:
    alike: dict[tuple[int, bool], list[list[Seat]]] = defaultdict(list)
    for (store, size), group in groups.items():
        if not _is_full(group):
            alike[size, store.of_agents].append(group)
    for parties in alike.values():
        merged = [seat for party in parties for seat in party]
        # One store can have several names. Parties that share no rank are taken for one group.
        if sum(len(_ranks(party)) for party in parties) > len(_ranks(merged)):
            merged = next(filter(_any_waits, parties), [])
        if not _any_waits(merged):
            continue
        if _is_full(merged):
            yield _other_addresses(parties)
        else:
            yield _missing(merged, seats, is_explained)


def _other_addresses(parties: Sequence[Sequence[Seat]]) -> Obstacle:
    views = (f"{party[0].claim.address or 'a file'} for {_who(party)}" for party in parties)
    advice = "Give all the same one, such as the MASTER_ADDR and MASTER_PORT that the job sets."
    if any(_is_loopback(party[0].claim.address) for party in parties):
        advice = f"A loopback address leads each host to itself. {advice}"
    finding = f"the ranks disagree on the address to meet at. It is {_list(views)}"
    return Obstacle(Kind.OTHER_ADDRESSES, finding, advice)


def _missing(group: Sequence[Seat], seats: Collection[Seat], is_explained: bool) -> Obstacle:
    claim, came = group[0].claim, _ranks(group)
    waiting = [seat for seat in group if seat.waits]
    finding = (
        f"{len(came)} of {claim.size} {_unit(claim)}s came to the rendezvous{_at(claim)}. "
        f"It lacks {_prefix(claim)}{name_missing(came, claim.size)}, and {_who(waiting)} "
        f"{'waits' if len(waiting) == 1 else 'wait'}"
    )
    started = [
        Seat(host, other)
        for host, other in seats
        if other.stage == "assigned"
        and (other.size, other.address, other.of_agent) == (claim.size, claim.address, False)
        and other.rank not in came
    ]
    if is_explained:
        advice = ""
    elif started:
        advice = f"There is no call of init_process_group yet from {_who(started)}."
    elif claim.of_agent:
        advice = "Every host must start torchrun, and --nnodes must be the number of hosts."
    elif claim.launcher == "Lightning":
        advice = _LIGHTNING_STARTS_NONE
    else:
        advice = "The world's size must be the number of processes that call init_process_group."
    return Obstacle(Kind.MISSING, finding, advice)


def _any_waits(group: Iterable[Seat]) -> bool:
    return any(seat.waits for seat in group)


def _who(group: Sequence[Seat]) -> str:
    ranks = name_ranks(sorted(_ranks(group)), most=4)
    return f"{_prefix(group[0].claim)}{ranks} on {name_hosts(_hosts(group), most=4)}"


def _prefix(claim: Registration) -> str:
    return "node " if claim.of_agent else ""


def _unit(claim: Registration) -> str:
    return "torchrun node" if claim.of_agent else "rank"


def _at(claim: Registration) -> str:
    return f" at {claim.address}" if claim.address else ""


def _list(views: Iterable[str]) -> str:
    every = list(views)
    rest = len(every) - _MOST_PARTIES
    return "; ".join(every[:_MOST_PARTIES]) + (f"; and {rest} more" if rest > 0 else "")
