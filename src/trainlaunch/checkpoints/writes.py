"""Follows the writes to a checkpoint folder in one attempt, to know which files are unfinished.

The kernel closes a dying process's files, and inotify reports that like any other close. So each
Python of the script holds sentinels (see `inrank/unfinished.py`), whose closes come in the same
queue, before and after those of its files. No clock is involved.
"""

import os
import select
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainlaunch.checkpoints import inotify
from trainlaunch.checkpoints.folder import Folder
from trainlaunch.checkpoints.ledger import Scan
from trainlaunch.inrank.unfinished import NOTE

_APPEARS = inotify.CREATE | inotify.MOVED_TO
_CHANGES = _APPEARS | inotify.MODIFY | inotify.CLOSE_WRITE | inotify.MOVED_FROM | inotify.DELETE
# In a long run of writes, a rest lets the kernel merge their events. At any other time, a new
# folder must be watched at once.
_LONG_RUN, _REST = 100, 0.01

# A folder's inode and a name in it. Unlike a path, it outlasts the renaming of a folder.
Key = tuple[int, str]


@dataclass(slots=True)
class Written:
    """A file that the attempt has written to."""

    # The number of the event of its last write.
    at: int
    is_open: bool = True
    unfinished: bool = False


class Writes:
    def __init__(self, folder: Folder, sentinels: Path) -> None:
        # Why some writes may have gone unseen.
        self.blind = ""
        self._folder = folder
        self._sentinels = sentinels
        self._folders: dict[int, tuple[Path, int]] = {}
        self._files: dict[Key, Written] = {}
        # By process that has closed one sentinel of its two: the number of that event.
        self._deaths: dict[str, int] = {}
        self._moving: tuple[int, Written | None] = (0, None)
        self._count = 0
        self._lock = threading.Lock()
        self._inotify: inotify.Inotify | None = None
        try:
            self._inotify = inotify.Inotify()
            sentinels.mkdir(exist_ok=True)
            news = inotify.CREATE | inotify.CLOSE_NOWRITE
            self._sentinel_watch = self._inotify.watch(sentinels, news)
        except OSError as error:
            self.blind = f"inotify: {error.strerror}"
            if self._inotify:
                os.close(self._inotify.descriptor)
            self._inotify = None
            return
        self._parent_watch = None
        with suppress(OSError):  # The script may make the folder, or make it anew.
            self._parent_watch = self._inotify.watch(folder.root.parent, _APPEARS)
        self._watch_tree(folder.root, is_new=False)
        woken, self._waker = os.pipe()
        threading.Thread(target=self._follow, args=(self._inotify, woken), daemon=True).start()

    def note_killed(self, paths: Iterable[str]) -> None:
        """These files are open in a process that is about to be killed."""
        with self._lock:
            self._catch_up()
            for file in self._find(paths):
                file.unfinished |= file.is_open

    def close(self) -> None:
        with self._lock:
            self._catch_up()
            if self._inotify:
                self._inotify = None
                os.close(self._waker)

    def judge(self, scan: Scan) -> tuple[set[str], set[str] | None]:
        """Once closed: the files that are unfinished, and all that were written, if known."""
        found = {}
        for name in scan.files:
            folder, base = os.path.split(name)
            if file := self._files.get((scan.folders[folder].inode, base)):
                found[name] = file
        unfinished = {name for name, file in found.items() if file.unfinished}
        return unfinished, None if self.blind else set(found)

    def _follow(self, source: inotify.Inotify, woken: int) -> None:
        poll = select.poll()
        for descriptor in (source.descriptor, woken):
            poll.register(descriptor, select.POLLIN)
        run = 0
        while woken not in dict(poll.poll()):
            with self._lock:
                run = run + 1 if self._catch_up() else 0
            if run > _LONG_RUN:
                time.sleep(_REST)
        os.close(woken)
        os.close(source.descriptor)

    def _catch_up(self) -> bool:
        """Say whether there was nothing but writes."""
        only_writes = True
        for event in self._inotify.read() if self._inotify else ():
            self._count += 1
            only_writes &= event.mask == inotify.MODIFY
            if event.mask & inotify.OVERFLOW:
                self.blind = "files were written faster than they could be followed"
                self._deaths.clear()
                self._watch_tree(self._folder.root)
            elif event.mask & inotify.IGNORED:
                self._folders.pop(event.watch, None)
            elif event.watch == self._sentinel_watch:
                self._hear_of_process(event)
            elif event.watch in self._folders:
                self._hear_of_file(event)
            elif event.watch == self._parent_watch and event.name == self._folder.root.name:
                self._watch_tree(self._folder.root)
        return only_writes

    def _hear_of_file(self, event: inotify.Event) -> None:
        folder, inode = self._folders[event.watch]
        key, mask = (inode, event.name), event.mask
        file = self._files.get(key)
        if mask & inotify.IS_FOLDER:
            if mask & _APPEARS:
                self._watch_tree(folder / event.name)
        elif mask & (inotify.DELETE | inotify.MOVED_FROM):
            self._moving = event.cookie, self._files.pop(key, None)
        elif mask & inotify.MOVED_TO:
            cookie, moved = self._moving
            file = moved if cookie == event.cookie else None
            self._files[key] = file or Written(self._count, is_open=False)
        elif mask & inotify.CLOSE_WRITE:
            if file and file.is_open:
                file.is_open = False
                # A write after a death began is the work of a process that lives.
                file.unfinished |= any(began > file.at for began in self._deaths.values())
        elif file and file.is_open and mask & inotify.MODIFY:
            file.at = self._count
        else:
            self._files[key] = Written(self._count)

    def _hear_of_process(self, event: inotify.Event) -> None:
        process, _, part = event.name.partition(".")
        if part == NOTE:
            with suppress(OSError):
                note = self._sentinels / event.name
                for file in self._find([os.readlink(note)]):
                    file.unfinished = True
                note.unlink()
        elif event.mask & inotify.CLOSE_NOWRITE and not self._deaths.pop(process, None):
            self._deaths[process] = self._count

    def _find(self, paths: Iterable[str]) -> list[Written]:
        keys = []
        for folder, base in map(os.path.split, paths):
            with suppress(OSError):
                if Path(folder).is_relative_to(self._folder.root):
                    keys.append((os.stat(folder).st_ino, base))
        return [self._files[key] for key in keys if key in self._files]

    def _watch_tree(self, top: Path, *, is_new: bool = True) -> None:
        """In a new folder, files may have been opened before the watch began."""
        assert self._inotify
        pending = [top]
        while pending:
            folder = pending.pop()
            if os.path.relpath(folder, self._folder.root) in self._folder.skipped:
                continue
            try:
                watch = self._inotify.watch(folder, _CHANGES)
                is_unseen, inode = is_new and watch not in self._folders, folder.stat().st_ino
                self._folders[watch] = folder, inode
                with os.scandir(folder) as items:
                    for item in items:
                        if item.is_dir(follow_symlinks=False):
                            pending.append(Path(item))
                        elif is_unseen:
                            self._files[inode, item.name] = Written(self._count)
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                pass
            except OSError as error:
                self.blind = f"inotify: {error.strerror}; see fs.inotify.max_user_watches"
