"""Reads the user's mpirun options, and works out from them how many ranks each host runs.

Every host does this for itself, since each must know how many ranks to wait for.
"""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from trainlaunch.errors import JobError
from trainlaunch.job import settings
from trainlaunch.job.job import Job
from trainlaunch.runners.torchrun import ranks_per_host

# mpirun takes any option with one dash or two.
_SYNONYMS = {
    **dict.fromkeys(("n", "c"), "np"),
    **dict.fromkeys(("N", "npernode"), "per-host"),
    **dict.fromkeys(("gmca", "omca", "gomca", "prtemca"), "mca"),
    "wd": "wdir",
    "H": "host",
}
_WITH_VALUE = ("np", "per-host", "host", "x", "NCCL_DEBUG", "map-by", "rank-by", "bind-to", "wdir")
_PLACING = ("hostfile", "machinefile", "default-hostfile", "rankfile", "rf", "app", "nolocal")
_OUTPUT = ("tag-output", "timestamp-output", "output-filename", "merge-stderr-to-stdout")

_SSH_PARAMETER = re.compile(r"(plm_[rs]sh|[op]rte_[rs]sh)_(agent|args|no_tree_spawn)")


@dataclass
class MpirunOptions:
    """The user's options, sorted into those that we act on and those that mpirun gets."""

    # The name of the hyperparameter that the options came from.
    source: str
    # The options that we act on, by name without dashes. One that takes no value has "".
    known: dict[str, str] = field(default_factory=dict)
    # The names of the MCA parameters that the user has set.
    mca: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    # These words go to mpirun as they were given.
    rest: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def fault(self, problem: str) -> JobError:
        return JobError(f"Bad options in the hyperparameter {self.source}: {problem}")

    def number(self, text: str | None, option: str) -> int | None:
        try:
            return None if text is None else settings.whole_number(1)(text)
        except ValueError as wanted:
            raise self.fault(f"{option} has {text!r}. Set it to {wanted}.") from None


def read_options(platform: Mapping[str, object], key: str) -> MpirunOptions:
    options = MpirunOptions(f"sagemaker_{key}")
    words = _split(platform.get(key), options)

    def take(option: str) -> str:
        if not words:
            raise options.fault(f"{option} lacks a value. Add it, or take the option out.")
        return words.pop(0)

    while words:
        word = words.pop(0)
        name, equals, value = word.lstrip("-").partition("=")
        name = _SYNONYMS.get(name, name) if word.startswith("-") else ""
        if name in _PLACING or word == ":":
            raise options.fault(
                f"{word} takes the choice of hosts or programs from the job. Take it out, and "
                "place ranks with -np, -N, --host or --map-by."
            )
        if name == "mca":
            parameter = value if equals else take(word)
            _note_parameter(options, word.partition("=")[0], parameter, take(f"{word} {parameter}"))
        elif name in _WITH_VALUE:
            _note(options, name, value if equals else take(word))
        elif name == "pernode":
            options.known["per-host"] = "1"
        elif name in ("oversubscribe", "allow-run-as-root"):
            options.known[name] = ""
        else:
            options.rest.append(word)
            if name in _OUTPUT:
                options.warnings.append(
                    f"{word} has no effect: each rank's output goes to its own host's log, not "
                    "through mpirun. To name the rank on each line, set log_prefix."
                )
    return options


def place_ranks(job: Job, options: MpirunOptions, total: int | None) -> dict[str, int]:
    """Count the ranks of each host that has any, in rank order.

    Without a `total`, every slot is filled.
    """
    slots = _slots(job, options)
    room = sum(slots.values())
    total = options.number(options.known.get("np"), "-np") or total or room
    mapping = options.known.get("map-by", "").lower()
    may_exceed = "oversubscribe" in options.known or ":oversubscribe" in mapping
    if total > room and not may_exceed:
        raise JobError(
            f"The job asks for {total} MPI processes, but its {len(slots)} host(s) have slots for "
            f"{room}. Lower sagemaker_mpi_num_processes (or -np), or raise processes_per_host."
        )
    counts = dict.fromkeys(slots, 0)
    turns = [(host, slot) for host, count in slots.items() for slot in range(count)]
    if mapping.startswith("node"):
        turns.sort(key=lambda turn: turn[1])
    hosts = list(slots)
    for rank in range(total):
        counts[turns[rank][0] if rank < room else hosts[(rank - room) % len(hosts)]] += 1
    return {host: count for host, count in counts.items() if count}


def _split(given: object, options: MpirunOptions) -> list[str]:
    if isinstance(given, list):
        return [str(word) for word in given]
    try:
        return shlex.split("" if given is None else str(given))
    except ValueError as error:
        raise options.fault(f"{str(error).lower()}. Quote them as in a shell.") from None


def _note_parameter(options: MpirunOptions, flag: str, name: str, value: str) -> None:
    if not _SSH_PARAMETER.fullmatch(name):
        options.mca.append(name)
        options.rest += [flag, name, value]
    elif (name, value) != ("plm_rsh_no_tree_spawn", "1"):
        options.warnings.append(f"{flag} {name} has no effect: the job makes its own ssh links.")


def _note(options: MpirunOptions, name: str, value: str) -> None:
    if name == "NCCL_DEBUG":
        options.variables[name] = value
    elif name == "x":
        variable, equals, content = value.partition("=")
        if not variable or variable.startswith("-"):
            raise options.fault("-x lacks a variable's name. Write -x NAME=VALUE.")
        # `-x NAME` needs no action, since every rank gets its host's whole environment.
        if equals:
            options.variables[variable] = content
    else:
        options.known[name] = value


def _slots(job: Job, options: MpirunOptions) -> dict[str, int]:
    pattern = re.match(r"(?i)ppr:(\w+):node", options.known.get("map-by", ""))
    each = options.number(pattern[1] if pattern else options.known.get("per-host"), "-N or ppr")
    if "host" not in options.known:
        return dict.fromkeys(job.peers, each or ranks_per_host(job))
    slots = dict.fromkeys(job.peers, 0)
    for entry in options.known["host"].split(","):
        host, colon, count = entry.partition(":")
        if host not in slots:
            raise options.fault(
                f"--host names {host!r}, which is not one of {', '.join(job.peers)}. Correct it, "
                "or take the option out."
            )
        slots[host] += options.number(count if colon else None, f"--host {host}") or 1
    if not slots[job.peers[0]]:
        raise options.fault(f"--host leaves out {job.peers[0]}, which runs rank 0. Add it.")
    return {host: each or count for host, count in slots.items() if count}
