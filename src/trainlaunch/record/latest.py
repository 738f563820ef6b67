"""Finds a job's records when the user names no folder, or names a folder of many jobs."""

import os
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from trainlaunch.record.format import Record
from trainlaunch.record.reading import job_files, parse_record, read_start

DEFAULT_PARENT = Path("trainlaunch-output")
# `trainlaunch run` touches this file in its output folder when it starts.
RUN_MARK = Path("hosts/.trainlaunch")
# Without --log-dir, `trainlaunch torchrun` makes a temporary folder whose name begins like this.
TEMPORARY_PREFIX = "trainlaunch-"


def note_latest(folder: Path, environ: Mapping[str, str]) -> None:
    """Link to a job from the home folder, which a cluster's login node sees too."""
    with suppress(OSError):
        link = _link(environ)
        link.parent.mkdir(parents=True, exist_ok=True)
        draft = link.with_name(os.urandom(8).hex())
        draft.symlink_to(folder)
        draft.replace(link)


def latest_of_user(*others: Path) -> Path | None:
    """Find the job that this user began last. `others` are further folders that may have it."""
    folders = [_link(os.environ), *others]
    # Only Linux runs jobs, and it may have no temporary folder.
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{TEMPORARY_PREFIX}*"):
            with suppress(OSError):
                is_ours = sys.platform == "linux" and folder.lstat().st_uid == os.geteuid()
                folders += [folder] * is_ours
    latest = _latest(folders)
    return latest.resolve() if latest and latest.is_symlink() else latest


def latest_run(folder: Path) -> Path | None:
    """Find the latest run in a folder of runs. Give None for an empty folder or a job's own."""
    with suppress(OSError):
        if not is_a_job(folder):
            return _latest([*folder.iterdir(), *(folder / DEFAULT_PARENT).glob("*")])
    return None


def is_a_job(folder: Path) -> bool:
    is_marked = job_files(folder) or (folder / RUN_MARK).exists()
    return bool(is_marked or _has_record(sorted(folder.glob("*.json"))))


def _link(environ: Mapping[str, str]) -> Path:
    if not (state := environ.get("XDG_STATE_HOME")):
        state = os.path.join(environ.get("HOME") or os.devnull, ".local", "state")
    return Path(state, "trainlaunch", "latest")


def _latest(runs: list[Path]) -> Path | None:
    starts = [(start, run) for run in runs if (start := _start(run))]
    return max(starts)[1] if starts else None


def _start(run: Path) -> float | None:
    """Give a run's start. One with no record counts too, or an older run would seem the latest."""
    for path in filter(Path.is_file, job_files(run)):
        if (started := read_start(path)) is not None:
            return started
    with suppress(OSError):
        return (run / RUN_MARK).stat().st_mtime
    return None


def _has_record(files: list[Path]) -> bool:
    for path in filter(Path.is_file, files):
        with suppress(OSError), path.open("rb") as file:
            if isinstance(parse_record(file), Record):
                return True
    return False
