"""Finds a job's records in a folder or an archive. A bad one costs only itself."""

import json
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from trainlaunch import __version__
from trainlaunch.diagnose.training import Memory, Training
from trainlaunch.errors import JobError
from trainlaunch.record.format import FOLDER, FORMAT, Record
from trainlaunch.report.words import printable
from trainlaunch.serial import load

_PLACES = (f"output/data/{FOLDER}", f"data/{FOLDER}", FOLDER)
_LARGEST = 64 * 2**20
_LATEST = 2**33  # In seconds. Beyond it, dates cannot be shown.
_MOST_PROBLEMS = 5

# A file's name, and its record or what is wrong with it.
_Found = Iterator[tuple[str, Record | str]]


def read_records(source: Path) -> tuple[list[Record], list[str]]:
    """The latest job's records in the order of its hosts, and why other files were left out."""
    try:
        if source.is_dir():
            return latest_job(list(_in_folder(source)), str(source))
        with source.open("rb") as packed:
            return latest_job(list(in_archive(packed, source.name)), str(source))
    except OSError as error:
        raise JobError(
            f"Cannot read {source}: {error.strerror or error}. Give the job's output folder or "
            "its output.tar.gz, on this machine or as an s3:// URL."
        ) from None


def latest_job(
    found: Sequence[tuple[str, Record | str]], source: str
) -> tuple[list[Record], list[str]]:
    problems = [f"{name} {what}" for name, what in found if isinstance(what, str)]
    readable = [(name, what) for name, what in found if isinstance(what, Record)]
    if not readable:
        listed = "".join(f"\n  {printable(problem)}" for problem in problems[:_MOST_PROBLEMS])
        raise JobError(
            f"{source} has no job record that can be read. Each host writes one to "
            f"output/data/{FOLDER}/, which SageMaker packs into output.tar.gz. Under trainlaunch "
            f"torchrun, the log names the folder once the hosts have met.{listed}"
        )
    # An output folder that is used again may keep the records of hosts that are no more.
    readable.sort(key=lambda pair: -pair[1].started)
    latest = readable[0][1]
    by_host: dict[str, Record] = {}
    for name, record in readable:
        if (record.job, record.hosts) != (latest.job, latest.hosts):
            problems.append(f"{name} is from an earlier job ({record.job}).")
        elif by_host.setdefault(record.host, record) is not record:
            problems.append(f"{name} is a second record of {record.host}.")
    return [by_host[host] for host in latest.hosts if host in by_host], problems


def job_files(folder: Path) -> list[Path]:
    """The files in the place where a job keeps its records."""
    listings = (sorted((folder / place).glob("*.json")) for place in _PLACES)
    files: list[Path] = next(filter(None, listings), [])
    # With separate disks, they are on the hosts alone until the run has ended.
    on_hosts = sorted(folder.glob(f"hosts/*/output/data/{FOLDER}/*.json"))
    return list({path.name: path for path in (*on_hosts, *files)}.values())


def _in_folder(source: Path) -> _Found:
    for path in job_files(source) or sorted(source.glob("*.json")):
        try:
            if path.is_file():
                with path.open("rb") as file:
                    yield path.name, parse_record(file)
        except OSError as error:
            yield path.name, f"cannot be read: {error.strerror}."


def in_archive(packed: IO[bytes], name: str) -> _Found:
    try:
        with tarfile.open(fileobj=packed) as archive:
            for member in archive:
                path = PurePosixPath(member.name)
                wanted = str(path.parent) in _PLACES and path.suffix == ".json"
                if wanted and member.isfile() and (file := archive.extractfile(member)):
                    yield path.name, parse_record(file)
    except (tarfile.TarError, EOFError, zlib.error, OSError):
        yield name, "is not a whole tar archive. Download it again, or give a folder."


def parse_record(file: IO[bytes]) -> Record | str:
    content = file.read(_LARGEST + 1)
    if len(content) > _LARGEST:
        return "is too large to be a job record."
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        return "is damaged: it is not whole JSON."
    if not (isinstance(data, dict) and type(data.get("format")) is int and "version" in data):
        return "is not a job record."
    if data["format"] > FORMAT:
        return (
            f"has format {data['format']}, from trainlaunch {data['version']!s:.40}, and "
            f"trainlaunch {__version__} reads up to format {FORMAT}. Upgrade trainlaunch."
        )
    try:
        return _checked(load(Record, data))
    except ValueError as error:
        return f"is damaged: {error}."


def _checked(record: Record) -> Record:
    if record.format < 1:
        raise ValueError(f"there is no format {record.format}")
    if record.host not in record.hosts:
        raise ValueError("its host is not one of the job's")
    spans = ((0, record.started), *((phase.start, phase.end) for phase in record.phases))
    if not all(0 <= start <= end < _LATEST for start, end in spans):
        raise ValueError("its times are impossible")
    if record.training and not _possible_training(record.training):
        raise ValueError("its figures of training are impossible")
    if record.memory and not _possible_memory(record.memory):
        raise ValueError("its figures of memory are impossible")
    return record


def _possible_training(training: Training) -> bool:
    counts, times = [training.steps], [*vars(training.seconds).values()]
    shares = [training.starvation.share] if training.starvation else []
    for stretch in training.stretches:
        counts.append(stretch.steps)
        times += stretch.start, stretch.end, stretch.stepping, stretch.input, stretch.paused
    for straggler in training.stragglers:
        counts += straggler.rank, straggler.named_at, straggler.last_seen_at, *straggler.ranks
        shares.append(straggler.slowdown)
    for host in training.lateness:
        counts += host.ranks
        shares += host.shares
    return (
        _possible(counts, times)
        and all(abs(share) < _LATEST for share in shares)
        and all(len(host.ranks) == len(host.shares) for host in training.lateness)
    )


def _possible_memory(memory: Memory) -> bool:
    paired = len(memory.times) == len(memory.used)
    return paired and _possible((memory.total, *memory.used), memory.times)


def _possible(counts: Sequence[int], times: Sequence[float]) -> bool:
    """A time that rounding has left just below zero is no reason to lose a record."""
    return all(0 <= n < 2**63 for n in counts) and all(-1 < time < _LATEST for time in times)


# JOINED: Finds the latest run in a folder of runs.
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
