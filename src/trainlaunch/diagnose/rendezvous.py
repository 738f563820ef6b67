"""Works out from the ranks' registrations why a rendezvous cannot complete."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from trainlaunch.diagnose.evidence import Registration
from trainlaunch.diagnose.wording import capitalized, name_hosts, name_missing, name_ranks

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


class Member(NamedTuple):
    """A process on some host, and its place in a process group."""

    host: str
    place: Registration

    @property
    def waits(self) -> bool:
        # torchrun's agent waits at the store for the other agents, until it starts its ranks.
        return self.place.stage == "waiting" or self.place.of_agent


class ObstacleKind(Enum):
    TAKEN_TWICE = "taken twice"
    OTHER_SIZES = "other sizes"
    OTHER_ADDRESSES = "other addresses"
    MISSING = "missing"


@dataclass(frozen=True)
class Obstacle:
    """What keeps the ranks of a group from meeting."""

    kind: ObstacleKind
    # It opens in lower case and has no full stop, so that it can follow a lead.
    finding: str
    advice: str = ""

    @property
    def text(self) -> str:
        return f"{capitalized(self.finding)}. {self.advice}".strip()


class _Store(NamedTuple):
    """Where a group meets. A loopback address is a different store on each `host`."""

    address: str
    host: str
    of_agents: bool


_Groups = dict[tuple[_Store, int], list[Member]]


def find_obstacles(members: Collection[Member], *, overdue: bool) -> list[Obstacle]:
    """Find one of each kind at most. Unless ranks are `overdue`, skip what a late one may mend."""
    groups = _groups(member for member in members if member.place.stage != "assigned")
    found = [*_taken_twice(groups, overdue), *_other_sizes(groups, overdue)]
    if overdue:
        found += _unfilled(groups, members, is_explained=bool(found))
    first = {obstacle.kind: obstacle for obstacle in reversed(found)}
    return [first[kind] for kind in ObstacleKind if kind in first]


def find_stranded(members: Collection[Member], first_host: str) -> list[Obstacle]:
    """Say what a host can tell of its own waiting ranks when it has no news of the others."""
    for group in _groups(members).values():
        if (waiting := [member for member in group if member.waits]) and not _is_full(group):
            place = group[0].place
            finding = (
                f"{_who(waiting)} still {'waits' if len(waiting) == 1 else 'wait'} for the rest of "
                f"{place.size} {_unit(place)}s{_at(place)}, and {first_host} has ended or cannot "
                "be reached"
            )
            return [Obstacle(ObstacleKind.MISSING, finding, "Look in that host's log.")]
    return []


def hosts_training_alone(members: Collection[Member]) -> set[str]:
    """Return the hosts whose ranks have joined only process groups that are all on that host."""
    alone = {member.host for member in members}
    for group in _groups(members).values():
        if len(_hosts(group)) > 1 or not _is_full(group):
            alone -= set(_hosts(group))
    return alone - {member.host for member in members if member.place.stage != "joined"}


def _groups(members: Iterable[Member]) -> _Groups:
    """Sort members by store and world size. torch itself refuses a rank outside its world."""
    groups: _Groups = defaultdict(list)
    for member in members:
        place = member.place
        if place.size > 1 and 0 <= place.rank < place.size:
            host = member.host if _is_loopback(place.address) else ""
            groups[_Store(place.address, host, place.of_agent), place.size].append(member)
    return groups


def _is_loopback(address: str) -> bool:
    return address.lower().startswith(_LOOPBACK)


def _ranks(group: Iterable[Member]) -> set[int]:
    return {member.place.rank for member in group}


def _hosts(group: Iterable[Member]) -> list[str]:
    return list(dict.fromkeys(member.host for member in group))


def _is_full(group: Sequence[Member]) -> bool:
    return len(_ranks(group)) == group[0].place.size


def _by_rank(group: Iterable[Member]) -> list[list[Member]]:
    rivals: dict[int, list[Member]] = defaultdict(list)
    for member in group:
        rivals[member.place.rank].append(member)
    return [rivals[rank] for rank in sorted(rivals)]


def _taken_by_several_hosts(group: Iterable[Member]) -> list[Member]:
    return next((rivals for rivals in _by_rank(group) if len(_hosts(rivals)) > 1), [])


def _taken_twice(groups: _Groups, overdue: bool) -> Iterator[Obstacle]:
    for (store, size), group in groups.items():
        # Without an address, these may be several groups.
        if not (store.address or (overdue and not _is_full(group))):
            continue
        # A host may run one group after another, so its own processes clash only while they wait.
        waiting = _by_rank(member for member in group if member.waits)
        if rivals := _taken_by_several_hosts(group):
            hosts, place = _hosts(rivals), rivals[0].place
            who = f"{len(hosts)} hosts ({name_hosts(hosts, most=4)})"
            launcher = "torchrun" if place.of_agent else place.launcher
            advice = _TO_NUMBER_HOSTS.get(launcher, _TO_NUMBER_HOSTS[""])
        elif rivals := next((same for same in waiting if len(same) > 1), []):
            place, who = rivals[0].place, f"{len(rivals)} processes on {rivals[0].host}"
            advice = "Give each process a rank of its own, and each group a port of its own."
        else:
            continue
        finding = f"{who} claim {_prefix(place)}rank {place.rank} of {size}{_at(place)}"
        yield Obstacle(ObstacleKind.TAKEN_TWICE, finding, advice)


def _other_sizes(groups: _Groups, overdue: bool) -> Iterator[Obstacle]:
    at_store: dict[_Store, list[list[Member]]] = defaultdict(list)
    for (store, _), group in groups.items():
        # A group whose ranks have all joined may be an earlier group at the same address.
        if store.address and (_any_waits(group) or (overdue and not _is_full(group))):
            at_store[store].append(group)
    for parties in at_store.values():
        if len(parties) > 1 and any(map(_any_waits, parties)):
            place = parties[0][0].place
            views = (f"{party[0].place.size} for {_who(party)}" for party in parties)
            finding = f"the ranks disagree on the world's size{_at(place)}. It is {_list(views)}"
            what = "torchrun the same --nnodes" if place.of_agent else "rank the same world size"
            yield Obstacle(ObstacleKind.OTHER_SIZES, finding, f"Give every {what}.")


def _unfilled(
    groups: _Groups, members: Collection[Member], is_explained: bool
) -> Iterator[Obstacle]:
    alike: dict[tuple[int, bool], list[list[Member]]] = defaultdict(list)
    for (store, size), group in groups.items():
        if not _is_full(group):
            alike[size, store.of_agents].append(group)
    for parties in alike.values():
        merged = [member for party in parties for member in party]
        # One store can have several names. Parties that share no rank are taken for one group.
        if sum(len(_ranks(party)) for party in parties) > len(_ranks(merged)):
            merged = next(filter(_any_waits, parties), [])
        if not _any_waits(merged):
            continue
        if _is_full(merged):
            yield _other_addresses(parties)
        else:
            yield _missing(merged, members, is_explained)


def _other_addresses(parties: Sequence[Sequence[Member]]) -> Obstacle:
    views = (f"{party[0].place.address or 'a file'} for {_who(party)}" for party in parties)
    advice = "Give all the same one, such as the MASTER_ADDR and MASTER_PORT that the job sets."
    if any(_is_loopback(party[0].place.address) for party in parties):
        advice = f"A loopback address leads each host to itself. {advice}"
    finding = f"the ranks disagree on the address to meet at. It is {_list(views)}"
    return Obstacle(ObstacleKind.OTHER_ADDRESSES, finding, advice)


def _missing(group: Sequence[Member], members: Collection[Member], is_explained: bool) -> Obstacle:
    place, came = group[0].place, _ranks(group)
    waiting = [member for member in group if member.waits]
    finding = (
        f"{len(came)} of {place.size} {_unit(place)}s came to the rendezvous{_at(place)}. "
        f"It lacks {_prefix(place)}{name_missing(came, place.size)}, and {_who(waiting)} "
        f"{'waits' if len(waiting) == 1 else 'wait'}"
    )
    started = [
        Member(host, other)
        for host, other in members
        if other.stage == "assigned"
        and (other.size, other.address, other.of_agent) == (place.size, place.address, False)
        and other.rank not in came
    ]
    if is_explained:
        advice = ""
    elif started:
        advice = f"There is no call of init_process_group yet from {_who(started)}."
    elif place.of_agent:
        advice = "Every host must start torchrun, and --nnodes must be the number of hosts."
    elif place.launcher == "Lightning":
        advice = _LIGHTNING_STARTS_NONE
    else:
        advice = "The world's size must be the number of processes that call init_process_group."
    return Obstacle(ObstacleKind.MISSING, finding, advice)


def _any_waits(group: Iterable[Member]) -> bool:
    return any(member.waits for member in group)


def _who(group: Sequence[Member]) -> str:
    ranks = name_ranks(sorted(_ranks(group)), most=4)
    return f"{_prefix(group[0].place)}{ranks} on {name_hosts(_hosts(group), most=4)}"


def _prefix(place: Registration) -> str:
    return "node " if place.of_agent else ""


def _unit(place: Registration) -> str:
    return "torchrun node" if place.of_agent else "rank"


def _at(place: Registration) -> str:
    return f" at {place.address}" if place.address else ""


def _list(views: Iterable[str]) -> str:
    every = list(views)
    rest = len(every) - _MOST_PARTIES
    return "; ".join(every[:_MOST_PARTIES]) + (f"; and {rest} more" if rest > 0 else "")
