"""Lets a script's background children finish, for as long as they hold its output."""

import logging
from collections.abc import Sequence

from trainlaunch.background import all_of
from trainlaunch.supervise import signals
from trainlaunch.supervise.rank import Rank

log = logging.getLogger("trainlaunch")

# Python's own helpers outlive a script by a moment, and are not worth a line in the log.
_QUIET = 0.5


async def linger(ranks: Sequence[Rank], seconds: float) -> None:
    processes = [rank.process for rank in ranks if rank.exit_code == 0]
    relays = [relay for process in processes for relay in process.relays]
    drained = [relay.drained for relay in relays]
    if await all_of(*drained, timeout=min(seconds, _QUIET)):
        return

    def holders() -> str:
        inodes = {relay.inode for relay in relays}
        return ", ".join(name for p in processes for name in signals.holders(p.keeper_pid, inodes))

    if names := holders():
        log.info("Waiting up to %g s (linger) for background processes: %s", seconds, names)
        await all_of(*drained, timeout=max(0, seconds - _QUIET))
        if names := holders():
            log.warning("The linger time is over. Killing: %s", names)
