"""Hosts that each have a checkpoint folder, and share over real sockets in this process."""

import os
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import product

from trainlaunch.coordinator.transport.side_links import LinkClosed, SideLink
from trainlaunch.restart.checkpoints.exchange import lead, take_part
from trainlaunch.restart.checkpoints.folder import Folder
from trainlaunch.restart.checkpoints.ledger import Ledger


def tick():
    """Wait until the kernel's clock for files has moved on."""
    with tempfile.TemporaryFile() as file:
        start = os.fstat(file.fileno()).st_ctime_ns
        while os.fstat(file.fileno()).st_ctime_ns < start + 2000:
            os.utime(file.fileno())


class Disk:
    def __init__(self, name, root):
        self.name, self.root = name, root
        self.ledger = Ledger(name, Folder(root))

    def write(self, name, text, mtime=None):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if mtime:
            os.utime(path, ns=(mtime, mtime))
        tick()
        return path

    @property
    def files(self):
        found = (path for path in self.root.rglob("*") if path.is_file())
        return {str(path.relative_to(self.root)): path.read_text() for path in found}


class SeparateDisks(list):
    def __init__(self, folder, count, at_start=(), roots=None):
        """`at_start` is a dict of files, or a function that fills the disks."""
        roots = roots or range(count)
        super().__init__(Disk(f"algo-{n + 1}", folder / f"disk-{roots[n]}") for n in range(count))
        self.attempt = 0
        if callable(at_start):
            at_start(self)
        else:
            for disk, name in product(self, at_start):
                disk.write(name, at_start[name])
        for disk in self:
            disk.ledger.note_start()

    def restart(self, last_host=None, leader=lead, patience=30):
        """Return what each host did, or raise the first cause.

        `last_host` plays that host on its link, and `leader` plays the leader on all of them.
        """
        self.attempt += 1
        tick()
        near, far = [], []
        for disk in self:
            one, other = socket.socketpair()
            one.settimeout(patience)
            near.append(SideLink(disk.name, one))
            far.append(SideLink(self[0].name, other))

        def as_leader():
            with ExitStack() as stack:
                leader([stack.enter_context(closing(link)) for link in near])

        def as_host(number):
            with closing(far[number]) as link:
                if last_host and number == len(self) - 1:
                    with suppress(ConnectionError):
                        return last_host(link)
                    return None
                marks = [f"{self.attempt}-{n}" for n in range(number + 1)]
                return take_part(self[number].ledger, self.attempt, link, marks)

        with ThreadPoolExecutor(len(self) + 1) as pool:
            parts = [pool.submit(as_leader), *(pool.submit(as_host, n) for n in range(len(self)))]
        tick()
        if errors := [error for part in parts if (error := part.exception())]:
            raise min(errors, key=lambda error: isinstance(error, LinkClosed))
        return [part.result() for part in parts[1:]]
