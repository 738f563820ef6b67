"""What torchrun has made of its command line, and whom it has met at its rendezvous."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Invitation:
    """The first host's word to the others. Each host makes one, as none knows its place yet."""

    job: str
    # Of the control channel, and what admits a host to it.
    port: int
    token: str = field(repr=False)


@dataclass(frozen=True)
class Options:
    """Those of torchrun's options that concern the supervisor."""

    log_dir: str
    max_restarts: int
    shutdown_timeout: int | None
    # By name. torchrun ends the job on each of them.
    signals: tuple[str, ...]
    # Some rank's output may go to a file. And ranks are bound to cores.
    redirects: bool
    binds: bool


@dataclass(frozen=True)
class Gathering:
    # torchrun's command line.
    arguments: tuple[str, ...]
    options: Options
    invitation: Invitation
    # By node rank. Without a control channel there are no addresses, and `apart` says why.
    hosts: tuple[str, ...]
    addresses: tuple[str, ...]
    apart: str
    node_rank: int

    master_addr: str
    master_port: int
    run_id: str
    world_size: int
    # This host's ranks are numbered from here on. Their commands may differ by `${local_rank}`.
    first_rank: int
    commands: tuple[tuple[str, ...], ...]
