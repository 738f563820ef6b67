"""The table in the log."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    operation: str
    backend: str
    # Bytes in the larger of the operation's buffers.
    size: int
    # Seconds for one element a rank, and for `size`. None: not measured.
    latency: float | None = None
    seconds: float | None = None


def bus_bandwidth(operation: str, size: int, seconds: float, world: int) -> float:
    """Bytes a second, scaled as by nccl-tests so that it can be compared with a link's speed."""
    share = (world - 1) / world
    return size / seconds * {"all_reduce": 2 * share, "broadcast": 1}.get(operation, share)


def render(rows: Sequence[Row], world: int) -> str:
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
