"""What can be said of a host from its instance type alone."""

from trainlaunch.hardware import devices

_WITHOUT_TABLE = ("local", "ml.c", "ml.m", "ml.r", "ml.t3")


def is_known(instance_type: str) -> bool:
    return instance_type in devices.table() or instance_type.startswith(_WITHOUT_TABLE)


def usual_ranks(instance_type: str) -> int:
    """Return the default number of ranks on a host of this type, which is one for each device."""
    listed = devices.lookup(instance_type)
    return listed.gpus or listed.neuron_cores or 1
