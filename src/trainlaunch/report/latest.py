"""Finds the latest run in a folder of runs."""

from contextlib import suppress
from pathlib import Path

from trainlaunch.diagnose.record import Record
from trainlaunch.report.reading import job_files, parse_record

DEFAULT_PARENT = Path("trainlaunch-output")
# In a run's folder. Each run touches it as it starts.
RUN_MARK = Path("hosts/.trainlaunch")


def latest_run(folder: Path) -> Path | None:
    """None if `folder` is a job's own, or has no runs in it."""
    with suppress(OSError):
        is_a_job = job_files(folder) or (folder / RUN_MARK).exists()
        if not (is_a_job or _first_record(sorted(folder.glob("*.json")))):
            inside = [*folder.iterdir(), *(folder / DEFAULT_PARENT).glob("*")]
            starts = [(start, run) for run in inside if (start := _start(run))]
            return max(starts)[1] if starts else None
    return None


def _start(run: Path) -> float | None:
    """A run that left no record counts too, lest an older one be taken for it."""
    with suppress(OSError):
        record = _first_record(job_files(run))
        return record.started if record else (run / RUN_MARK).stat().st_mtime
    return None


def _first_record(files: list[Path]) -> Record | None:
    for path in filter(Path.is_file, files):
        with suppress(OSError), path.open("rb") as file:
            if isinstance(found := parse_record(file), Record):
                return found
    return None
