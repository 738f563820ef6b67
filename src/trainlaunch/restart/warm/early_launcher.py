"""`EarlyLauncher` is defined in `standby.py`."""

from trainlaunch.restart.warm.standby import EarlyLauncher

__all__ = ["EarlyLauncher"]
