"""Tells the host of a one-host run which of its output streams go to the user's terminal."""

import os
from dataclasses import replace

from trainlaunch.job.placement import Placement


def with_terminal(placement: Placement, hosts: int) -> Placement:
    terminals = tuple(fd for fd in (1, 2) if os.isatty(fd))
    if hosts > 1 or not terminals:
        return placement
    return replace(placement, terminals=terminals, window=tuple(os.get_terminal_size(terminals[0])))
