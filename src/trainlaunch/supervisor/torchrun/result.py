"""What torchrun has made of its command line, and whom it has met at its rendezvous."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ChannelInfo:
    """How to reach the leader. Each host makes one, as none knows yet whether it will lead."""

    job: str
    port: int
    token: str = field(repr=False)


@dataclass(frozen=True)
class TorchrunOptions:
    """Those of torchrun's options that concern the supervisor."""

    log_dir: str
    max_restarts: int
    shutdown_timeout: int | None
    # torchrun ends the job on each of these signals.
    signals: tuple[str, ...]
    # Some rank's output may go to a file.
    redirects: bool
    # The ranks are bound to cores.
    binds: bool


@dataclass(frozen=True)
class RendezvousResult:
    # torchrun's command line.
    arguments: tuple[str, ...]
    options: TorchrunOptions
    channel: ChannelInfo
    # These are in the order of the node ranks. If there are no addresses, `no_channel` says why.
    hosts: tuple[str, ...]
    addresses: tuple[str, ...]
    no_channel: str
    node_rank: int

    master_addr: str
    master_port: int
    run_id: str
    world_size: int
    # This host's ranks are numbered from here on. Their commands may differ by `${local_rank}`.
    first_rank: int
    commands: tuple[tuple[str, ...], ...]
