"""The type behind which every stage stands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from trainlaunch.runners.chores import Chores
from trainlaunch.runners.plan import Plan, Planner, Request


@dataclass(frozen=True)
class Stage:
    # Given the training's plan and the job's runner: the launches to come first.
    plans: Callable[[Request, Plan, Planner], list[Plan]]
    # By launch, for those that do not run the user's script: what a reason calls their program.
    programs: Mapping[str, str] = field(default_factory=dict)
    # Whether its launches are all that the job is to do.
    replaces_training: Callable[[Request, Plan], bool] = lambda *_: False
    chores: Callable[[Plan], Chores] = lambda _: Chores()
    # What to say beside the training's plan.
    warnings: Callable[[Request], tuple[str, ...]] = lambda _: ()
