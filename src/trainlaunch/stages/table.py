"""The stages, in the order in which they run."""

from trainlaunch.stages.precompile import output_rollback
from trainlaunch.stages.precompile import planner as precompile
from trainlaunch.stages.preflight import planner as preflight
from trainlaunch.stages.stage import Stage

STAGES = (
    Stage(preflight.plans, preflight.PROGRAMS),
    Stage(
        precompile.plans,
        precompile.PROGRAMS,
        replaces_training=precompile.only_compiles,
        chores=output_rollback.chores,
        warnings=precompile.warnings,
    ),
)
