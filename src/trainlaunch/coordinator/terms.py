"""What a coordinator knows of its job from the start."""

from dataclasses import dataclass

from trainlaunch.job.settings import Settings


@dataclass(frozen=True)
class Terms:
    host: str
    # The hosts on the control channel, in rank order. All others connect to the first.
    hosts: tuple[str, ...]
    settings: Settings
    # If not, each host runs the job by itself, and the channel only spreads the first cause.
    shares_fate: bool = True
    # The platform ends all hosts when one exits, so one that has succeeded waits for the others.
    exits_together: bool = False
    # Hosts that do not share their fate come to share it, once their ranks show one world.
    may_unite: bool = False

    @property
    def is_first(self) -> bool:
        return self.host == self.hosts[0]


def beat_interval(host_timeout: float) -> float:
    return min(host_timeout / 8, 5)
