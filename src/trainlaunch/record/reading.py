"""Finds a job's records in a folder or an archive, and checks them.

A record that is damaged is named and left out, and the other hosts' records are still read.
"""

import json
import lzma
import os
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from trainlaunch import __version__
from trainlaunch.errors import JobError
from trainlaunch.record.format import FOLDER, FORMAT, Gpu, Memory, Record, Training
from trainlaunch.serial import load

_PLACES = (f"output/data/{FOLDER}", f"data/{FOLDER}", FOLDER)
_LARGEST = 64 * 2**20
# A time of more seconds than this cannot be shown as a date.
_LATEST = 2**33
_MOST_PROBLEMS = 5
# This matches control characters (not tab or newline), direction overrides, and invalid UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# Each item is a file's name, and its record or what is wrong with the file.
_Found = Iterator[tuple[str, Record | str]]


def read_records(source: Path) -> tuple[list[Record], list[str]]:
    """Give the latest job's records in host order, and say why any other files were left out."""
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
            f"torchrun, the log names the folder.{listed}"
        )
    # An output folder that is used again may still hold the records of an earlier job's hosts.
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
    """List the JSON files in the folder where a job keeps its records."""
    places = filter(os.path.isdir, (os.path.join(folder, place) for place in _PLACES))
    listings = (sorted(Path(place).glob("*.json")) for place in places)
    files: list[Path] = next(filter(None, listings), [])
    # If a local run gives each host its own disk, the records stay there until the run ends.
    on_hosts = sorted(folder.glob(f"hosts/*/output/data/{FOLDER}/*.json"))
    return list({path.name: path for path in (*on_hosts, *files)}.values())


def in_archive(packed: IO[bytes], name: str) -> _Found:
    try:
        with tarfile.open(fileobj=packed) as archive:
            for member in archive:
                path = PurePosixPath(member.name)
                wanted = str(path.parent) in _PLACES and path.suffix == ".json"
                if wanted and member.isfile() and (file := archive.extractfile(member)):
                    yield path.name, parse_record(file)
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError):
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


def read_start(path: Path) -> float | None:
    """Check only the record's size and start, as a folder may hold thousands of jobs."""
    with suppress(OSError, ValueError, RecursionError, LookupError, TypeError):
        if path.stat().st_size <= _LARGEST:
            started = json.loads(path.read_bytes())["started"]
            return float(started) if 0 <= started < _LATEST else None
    return None


def printable(text: str) -> str:
    """Escape the characters that a terminal would obey, as a record's text comes from a script."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _in_folder(source: Path) -> _Found:
    for path in job_files(source) or sorted(source.glob("*.json")):
        try:
            if path.is_file():
                with path.open("rb") as file:
                    yield path.name, parse_record(file)
        except OSError as error:
            yield path.name, f"cannot be read: {error.strerror}."


def _checked(record: Record) -> Record:
    if record.format < 1:
        raise ValueError(f"there is no format {record.format}")
    if record.host not in record.hosts:
        raise ValueError("its host is not one of the job's")
    moments = record.started, record.updated, record.stall.since if record.stall else 0
    spans = (*((0, at) for at in moments), *((phase.start, phase.end) for phase in record.phases))
    if not all(0 <= start <= end < _LATEST for start, end in spans):
        raise ValueError("its times are impossible")
    if record.training and not _possible_training(record.training):
        raise ValueError("its figures of training are impossible")
    if not all(map(_possible_memory, filter(None, (record.memory, *record.gpus)))):
        raise ValueError("its figures of memory are impossible")
    counts = [n or 0 for it in record.ranks for n in (it.rank, it.step, it.memory)]
    if not _possible(counts, [n or 0 for it in record.ranks for n in (it.stepped_at, it.gpu_load)]):
        raise ValueError("its figures of ranks are impossible")
    return record


def _possible_training(training: Training) -> bool:
    counts, times = [training.steps], [*vars(training.seconds).values()]
    times += training.recent_step_time, *(line.share for line in training.lines)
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


def _possible_memory(memory: Memory | Gpu) -> bool:
    own, limit = (memory.own, memory.limit) if isinstance(memory, Memory) else ((), 0)
    paired = len(memory.times) == len(memory.used) == len(own or memory.used)
    return paired and _possible((memory.total, limit, *memory.used, *own), memory.times)


def _possible(counts: Sequence[int], times: Sequence[float]) -> bool:
    """A time that rounding has left just below zero is no reason to lose a record."""
    are_counts = not counts or 0 <= min(counts) <= max(counts) < 2**63
    return are_counts and (not times or -1 < min(times) <= max(times) < _LATEST)
