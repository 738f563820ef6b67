"""What a seed stands for: a job, what its script does, and what goes wrong around it."""

import random
from dataclasses import dataclass, replace

from trainlaunch.coordinator.phases import END_ATTEMPT, SHARE, Outline
from trainlaunch.job.settings import Settings

HOST_TIMEOUT = 8.0
# A kill closes the host's links. After a power cut they only go silent.
MISHAPS = ("kill", "power cut", "freeze", "partition", "stop")
# What the ranks do in a launch, and how often.
SCRIPTS = {"succeed": 5, "crash": 4, "crash for good": 1, "lose a peer": 1, "hang": 1, "stall": 1}
# Which groups the ranks join, where the script starts them itself, and how often.
WORLDS = {"one": 8, "one each": 2, "rank 0 everywhere": 1, "none": 1}


@dataclass(frozen=True)
class Mishap:
    kind: str
    host: int
    # It strikes before the event of this number, so it can fall between any two.
    moment: int
    seconds: float


@dataclass(frozen=True)
class Scenario:
    seed: int
    hosts: int
    shares_fate: bool
    exits_together: bool
    settings: Settings
    launches: tuple[Outline, ...]
    # For each launch of the job in turn: what happens, and on which host.
    scripts: tuple[tuple[str, int], ...]
    # The ranks wait for each other in collectives.
    coupled: bool
    # The task, if any, at which a host fails, and that host.
    failing_task: tuple[str, int] | None
    mishaps: tuple[Mishap, ...]
    longest_delay: float
    world: str = "none"
    # A rank takes at most so many seconds to register.
    latest_registration: float = 1.0

    @classmethod
    def with_rendezvous(cls, seed, hosts=None):
        """The job of this seed, with ranks that register, as under the process runner."""
        job, dice = cls.of(seed, hosts), random.Random(f"rendezvous {seed}")
        shares_fate = job.hosts == 1 or dice.random() < 0.5
        world = dice.choices(list(WORLDS), list(WORLDS.values()))[0]
        *stages, training = job.launches
        return replace(
            job,
            shares_fate=shares_fate,
            settings=job.settings if shares_fate else _alone(job.settings),
            launches=(*stages, replace(training, restartable=shares_fate)),
            world=world,
            coupled=world == "one" and dice.random() < 0.5,
            latest_registration=dice.choice((0.1, 0.1, 8.0, 40.0)),
        )

    @classmethod
    def of(cls, seed, hosts=None):
        dice = random.Random(seed)
        most = dice.choices((4, 12, 100, 1000), (900, 90, 9, 1))[0]
        hosts = hosts or dice.randint(1 + most // 10, most)
        shares_fate = dice.random() < 0.85 or hosts == 1
        settings = Settings(
            max_restarts=dice.choice((0, 1, 3)),
            hang_timeout=dice.choice((None, 20.0)),
            host_timeout=HOST_TIMEOUT,
            join_timeout=dice.choice((5.0, 600.0)),
            linger=30.0,
        )
        ssh = ("make keys", "open tunnels") * (shares_fate and dice.random() < 0.3)
        stages = (
            Outline("preflight", is_training=False, before=ssh),
            Outline("trial run", is_training=False, before=("save", *ssh), after=("roll back",)),
        )
        launches = (
            *(stage for stage in stages if dice.random() < 0.15),
            Outline(
                "train",
                restartable=shares_fate,
                before=ssh,
                shares_checkpoints=seed % 2 == 1,
            ),
        )
        tasks = ("join", "prepare", *(task for outline in launches for task in outline.phases))
        tasks += (END_ATTEMPT, SHARE) * launches[-1].shares_checkpoints

        def any_host():
            return 0 if dice.random() < 0.3 else dice.randrange(hosts)

        def any_script():
            return dice.choices(list(SCRIPTS), list(SCRIPTS.values()))[0], any_host()

        def any_mishap():
            events = hosts * 3 * len(tasks) * dice.choice((1, 1, 2, 4))
            # Around the time-out is where the two ends of a link disagree.
            seconds = HOST_TIMEOUT * dice.choice((dice.random(), dice.uniform(0.9, 1.2), 3, 100))
            return Mishap(dice.choice(MISHAPS), any_host(), dice.randrange(events), seconds)

        return cls(
            seed=seed,
            hosts=hosts,
            shares_fate=shares_fate,
            exits_together=dice.random() < 0.3,
            settings=settings if shares_fate else _alone(settings),
            launches=launches,
            scripts=(
                *[("succeed", 0)] * dice.randrange(len(launches)),
                *(any_script() for _ in range(6)),
            ),
            coupled=shares_fate and dice.random() < 0.6,
            failing_task=(dice.choice(tasks), any_host()) if dice.random() < 0.08 else None,
            mishaps=tuple(any_mishap() for _ in range(dice.choice((0, 1, 1, 1, 2, 2, 3, 5)))),
            longest_delay=dice.choice((0.001, 0.1, 3.0)),
        )


def _alone(settings):
    """With either of these settings, the hosts would share their fate."""
    return replace(settings, max_restarts=0, hang_timeout=None)
