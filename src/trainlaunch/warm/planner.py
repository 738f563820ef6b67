"""Decides whether a plan's ranks may be forked."""

from dataclasses import replace

from trainlaunch.runners.plan import Plan, Request

_UNSAFE = {
    "neuron": "torch-neuronx reads each rank's variables as it is imported",
    "xla": "torch_xla reads each rank's variables as it is imported",
}


def warmed(plan: Plan, request: Request) -> Plan:
    if not request.job.settings.warm_start:
        return plan
    if plan.runner != "torchrun":
        why = _UNSAFE.get(plan.runner, "warm_start works only under the torchrun runner")
    elif request.entry.python_args is None:
        why = "the entry point is not Python"
    else:
        return replace(plan, warm=True)
    return replace(plan, warnings=(*plan.warnings, f"Starting cold: {why}."))
