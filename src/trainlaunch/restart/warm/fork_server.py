"""`ForkServer` is defined in `standby.py`."""

from trainlaunch.restart.warm.standby import ForkServer

__all__ = ["ForkServer"]
