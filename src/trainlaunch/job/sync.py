"""The name under which the supervisor starts `toolkit.main`."""

from trainlaunch.job.toolkit import main

__all__ = ["main"]
