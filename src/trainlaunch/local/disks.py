"""Gives each host its own output folders under `--separate-disks`, and merges them afterwards.

The run's folders play the part of S3. Each host starts with a copy of the code and checkpoints.
What the hosts wrote is gathered at the end or, if `run` was killed, at the start of the next run.
"""

import filecmp
import json
import logging
import os
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainlaunch.diagnose.wording import counted
from trainlaunch.errors import JobError
from trainlaunch.folders import Snapshot, snapshot, walk
from trainlaunch.job.paths import Paths
from trainlaunch.job.text import readable_size
from trainlaunch.serial import dump, load
from trainlaunch.source.fetch import copy_folder

log = logging.getLogger("trainlaunch")

_MOST_NAMED = 5
_MUCH_CODE = 100 * 2**20
_BYTECODE = re.compile(r"/__pycache__/[^/]+\.pyc$")


@dataclass
class _Manifest:
    """What is saved about a run, so that even the next run can gather its files."""

    hosts: tuple[str, ...]
    # The files below `hosts/` that are only copies of what the run's folders have or had.
    duplicates: Snapshot = field(default_factory=dict)
    is_gathered: bool = False


@dataclass(frozen=True)
class Disks:
    hosts: Path
    # This maps each folder's path inside a host to the run's folder that it is gathered into.
    folders: Mapping[Path, Path]
    checkpoints: Path

    def set_up(self, hosts: Sequence[str], code: Path | None, not_code: set[Path]) -> None:
        manifest = _Manifest(tuple(hosts))
        (place,) = (place for place, folder in self.folders.items() if folder == self.checkpoints)
        made = []
        try:
            for own, _ in self._own_folders(hosts):
                own.mkdir(parents=True)
                made.append(own)
            if code:
                _announce_copy(code, not_code)
                for own in self._code_folders(hosts):
                    made.append(own)
                    copy_folder(code, own, not_code)
                    manifest.duplicates |= self._listing(own)
            for name in snapshot(self.checkpoints):
                for copy in (self.hosts / host / place / name for host in hosts):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(self.checkpoints / name, copy, follow_symlinks=False)
                    manifest.duplicates[self._key(copy)] = _stamp(copy)
            # The manifest is saved last, so that half a copy is never taken for a host's work.
            self._save(manifest)
        except BaseException as error:
            for own in made:
                shutil.rmtree(own, ignore_errors=True)
            if not isinstance(error, OSError):
                raise
            raise JobError(
                f"Cannot give each host a copy of the code and of {self.checkpoints}: {error}. "
                "Make room or correct the permissions, or leave out --separate-disks."
            ) from None

    def gather(self, *, deletions: bool = True) -> None:
        """Merge the hosts' files into the run's folders. The log names those that must stay."""
        manifest = self._load()
        if manifest is None or manifest.is_gathered:
            return
        began = self._manifest_file.stat().st_mtime_ns
        written: dict[Path, list[Path]] = defaultdict(list)
        for own, folder in self._own_folders(manifest.hosts):
            present = snapshot(own)
            for name, stamp in present.items():
                if manifest.duplicates.get(self._key(own / name)) != stamp:
                    written[folder / name].append(own / name)
            if deletions and own.is_dir():
                self._pass_deletions_on(manifest, own, folder, present)
        left = []
        for target, files in written.items():
            for file, fault in _gather_one(target, files, began):
                if fault:
                    left.append(f"\n  {file}: {fault}")
                else:
                    manifest.duplicates[self._key(file)] = _stamp(file)
        manifest.is_gathered = True
        with suppress(OSError):  # Then the next run gathers again.
            self._save(manifest)
        if left:
            log.warning("These stay on their hosts alone:%s", _few(left))

    def clear(self) -> None:
        """Remove the last run's duplicates from the hosts, and nothing else."""
        # If the last run was killed, a missing file may have been deleted by the user since then.
        self.gather(deletions=False)
        if manifest := self._load():
            owns = [own for own, _ in self._own_folders(manifest.hosts)]
            self._remove_duplicates(manifest, [*owns, *self._code_folders(manifest.hosts)])
            self._manifest_file.unlink()

    def remove_code(self) -> None:
        """Remove the hosts' copies of the code, and name what the script has written among them."""
        if not (manifest := self._load()):
            return
        copies = self._code_folders(manifest.hosts)
        with suppress(OSError):  # Then the next run removes them.
            self._remove_duplicates(manifest, copies)
        if left := [f"\n  {own / name}" for own in copies for name in snapshot(own)]:
            log.warning("SageMaker would not keep these, which are beside the code:%s", _few(left))

    def _remove_duplicates(self, manifest: _Manifest, folders: Sequence[Path]) -> None:
        for own in folders:
            for key, stamp in self._listing(own).items():
                if manifest.duplicates.get(key) == stamp or _BYTECODE.search(key):
                    os.unlink(os.path.join(self.hosts, key))
            for folder, _, _ in os.walk(own, topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)

    def _code_folders(self, hosts: Sequence[str]) -> list[Path]:
        folders = (Paths(self.hosts / host).code for host in hosts)
        return [folder for folder in folders if not folder.is_symlink()]

    def _pass_deletions_on(
        self, manifest: _Manifest, own: Path, folder: Path, present: Snapshot
    ) -> None:
        """Delete from the run's folder each file whose copy this host has deleted."""
        for name, stamp in snapshot(folder).items():
            if name not in present and manifest.duplicates.get(self._key(own / name)) == stamp:
                with suppress(OSError):
                    (folder / name).unlink()
                    # An empty checkpoint-8/ would pass for a checkpoint.
                    for parent in Path(name).parents[:-1]:
                        (folder / parent).rmdir()

    def _own_folders(self, hosts: Sequence[str]) -> Iterator[tuple[Path, Path]]:
        for host in hosts:
            for place, folder in self.folders.items():
                if not (self.hosts / host / place).is_symlink():
                    yield self.hosts / host / place, folder

    def _listing(self, own: Path) -> Snapshot:
        prefix = self._key(own)
        return {f"{prefix}/{name}": stamp for name, stamp in snapshot(own).items()}

    def _key(self, file: Path) -> str:
        return str(file.relative_to(self.hosts))

    @property
    def _manifest_file(self) -> Path:
        return self.hosts / ".disks.json"

    def _load(self) -> _Manifest | None:
        with suppress(OSError, ValueError):
            return load(_Manifest, json.loads(self._manifest_file.read_text()))
        return None

    def _save(self, manifest: _Manifest) -> None:
        draft = self._manifest_file.with_suffix(".part")
        draft.write_text(json.dumps(dump(manifest)))
        draft.replace(self._manifest_file)


def _announce_copy(code: Path, not_code: set[Path]) -> None:
    left_out = sorted(str(folder.relative_to(code)) for folder in not_code)
    found = walk(code, lambda name: name not in left_out)
    sizes = [status.st_size for _, status in found if stat.S_ISREG(status.st_mode)]
    log.info(
        "Each host gets a copy of %s (%s, %s)%s.%s",
        *(code, counted(len(sizes), "file"), readable_size(sum(sizes))),
        f", without {', '.join(f'{name}/' for name in left_out)}" * bool(left_out),
        " Data belongs in a --channel, which is not copied." * (sum(sizes) > _MUCH_CODE),
    )


def _few(lines: Sequence[str]) -> str:
    more = f"\n  and {len(lines) - _MOST_NAMED:,} more" * (len(lines) > _MOST_NAMED)
    return "".join(lines[:_MOST_NAMED]) + more


def _gather_one(target: Path, files: list[Path], began: int) -> Iterator[tuple[Path, str]]:
    """Put the newest of the hosts' `files` at `target`.

    Yield each file with the reason why `target` differs from it, which is empty if they are equal.
    """
    done = set()
    try:
        newest = max(files, key=lambda file: file.lstat().st_mtime_ns)
        is_changed = os.path.lexists(target) and target.lstat().st_mtime_ns > began
        if is_changed and target.lstat().st_mtime_ns > newest.lstat().st_mtime_ns:
            why = f"{target} is newer"
        else:
            why = f"the newer {newest} has its name"
            _put(newest, target)
        for file in files:
            yield file, "" if _is_same(file, target) else why
            done.add(file)
    except OSError as error:
        fault = f"cannot write {target}: {error.strerror}"
        yield from ((file, fault) for file in files if file not in done)


def _put(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".trainlaunch-{os.getpid()}.part")
    try:
        try:
            os.link(file, draft, follow_symlinks=False)  # A hard link takes no room or time.
        except OSError:
            shutil.copy2(file, draft, follow_symlinks=False)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _is_same(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and one.readlink() == other.readlink()
    return one.samefile(other) or filecmp.cmp(one, other, shallow=False)


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.lstat()
    return status.st_size, status.st_mtime_ns
