"""The job's time by category."""

from dataclasses import dataclass

from trainlaunch.diagnose.training import Seconds

_MEANINGS = {
    "prepare": "join, download, install",
    "startup": "until the first step",
    "steps": "training",
    "input": "waiting for batches",
    "pauses": "evaluation, checkpoints",
    "stalled": "no progress",
    "restart": "between attempts",
    "finish": "after the last step",
    "lost": "steps that were done again",
}


@dataclass(frozen=True)
class Category:
    name: str
    meaning: str
    seconds: float
    share: float


def categories(seconds: Seconds) -> list[Category]:
    return [
        Category(name, _MEANINGS.get(name, ""), getattr(seconds, name), share)
        for name, share in seconds.shares().items()
    ]
