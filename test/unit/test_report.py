"""`trainlaunch report`. The samples in records/ are from real jobs. Never change or remove one.

A sample's name begins with the commit that wrote it. Those without one are older than 08332d2.
"""

import json
import os
import random
import re
import shutil
import sys
import tarfile
import time
from dataclasses import fields, is_dataclass, replace
from html.parser import HTMLParser
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

from trainlaunch.cli import main
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.evidence import Call, RankState, Registration
from trainlaunch.diagnose.tracebacks import Blame
from trainlaunch.diagnose.verdict import Verdict
from trainlaunch.errors import JobError
from trainlaunch.record.format import (
    FORMAT,
    PlanSummary,
    Record,
    StoredCall,
    StoredCause,
    StoredPhase,
    StoredRank,
    StoredVerdict,
)
from trainlaunch.record.latest import latest_run
from trainlaunch.record.reading import read_records
from trainlaunch.report.collectives import compare
from trainlaunch.report.overview import Overview
from trainlaunch.report.page import as_page
from trainlaunch.serial import dump
from trainlaunch.supervisor.record_writer import stored_rank, stored_verdict

SAMPLES = Path(__file__).parent / "records"
RESTARTS = SAMPLES / "format-1/restarts"
HOSTS = ("algo-1", "algo-2", "algo-3")
SUCCESS = StoredVerdict()


@pytest.fixture
def report(monkeypatch, capsys, tmp_path):
    """Gives what the command printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["trainlaunch", "report", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        printed = capsys.readouterr()
        assert end.value.code == code, printed
        return printed.err if code else printed.out

    return run


class Page(HTMLParser):
    def __init__(self, path="trainlaunch-report.html"):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def having(self, css):
        return [found for _, found in self.tags if css in found.get("class", "").split()]


def record(host="algo-1", verdict=SUCCESS, ranks=(), hosts=HOSTS, end=10.0, **changes):
    train = StoredPhase("train", 1.0, end if verdict else 1.0, 1, verdict, tuple(ranks))
    phases = (StoredPhase("prepare", 0.0, 1.0), train)
    whole = Record(
        FORMAT, "0.1.0", "job", host, hosts, "ml.c5.xlarge", 1.75e9, None, phases, verdict
    )
    return replace(whole, **changes)


def store(folder, *records):
    folder.mkdir(parents=True, exist_ok=True)
    for one in records:
        (folder / f"{one.host}.json").write_text(json.dumps(dump(one)))
    return folder


def pack(path, folder, name):
    with tarfile.open(path, "w:gz") as archive:
        archive.add(folder, name)
    return path


def call(number, operation="all_reduce", group="0", **changes):
    made = StoredCall(
        f"nccl {group}", number, operation, "float[4]", operation, place="train.py:9 in f"
    )
    return replace(made, **changes)


def rank(number, calls, groups=("0",), **changes):
    reached = {one.stream: one.number for one in calls}
    state = StoredRank(number, f"algo-{number // 8 + 1}", calls=tuple(calls), groups=groups)
    return replace(state, reached=reached, **changes)


def sides(comparison):
    return [[state.rank for state in column.ranks] for column in comparison.columns]


def assert_holds(loaded, stored):
    """Later releases may add fields, but lose none."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(loaded[key], value)
    elif isinstance(stored, list):
        for one, other in zip(loaded, stored, strict=True):
            assert_holds(one, other)
    else:
        assert loaded == stored


@pytest.mark.parametrize("folder", sorted(SAMPLES.glob("*/*")), ids=lambda folder: folder.name)
def test_stored_records_open_whole(folder, report):
    records, problems = read_records(folder)
    assert not problems
    for loaded, path in zip(records, sorted(folder.iterdir()), strict=True):
        assert_holds(dump(loaded), json.loads(path.read_text()))
    text = report(folder)
    report(folder, "--html")
    leader = json.loads((folder / "algo-1.json").read_text())
    verdicts = [phase["verdict"] for phase in leader["phases"] if phase["verdict"]]
    facts = [verdict["cause"]["headline"] for verdict in verdicts if verdict["cause"]]
    facts += [leader["job"], f"exit code {leader['verdict']['exit_code']}"]
    if training := leader.get("training"):
        facts.append(f"{training['steps']} steps")
        findings = filter(None, [*training["stragglers"], training["starvation"]])
        facts += [finding["place"] for finding in findings]
    for shown in (text, Page().text):
        assert [fact for fact in facts if fact not in shown] == []


@pytest.mark.parametrize("commit", ["08332d2", "f5b4500"])
@pytest.mark.parametrize(
    ("sample", "outcome"),
    [
        ("success", "succeeded (exit code 0)"),
        ("crash", "failed (exit code 1)"),
        ("hang", "hung (exit code 1)"),
        ("stop", "stopped (exit code 0)"),
        ("restarts", "succeeded (exit code 0)"),
    ],
)
def test_each_releases_records_keep_their_outcome(commit, sample, outcome, report):
    assert report(SAMPLES / f"format-1/{commit}-{sample}").startswith(f"test-job: {outcome}\n")


def test_samples_name_no_folder_of_the_machine_that_wrote_them():
    for path in SAMPLES.glob("*/*/*"):
        assert not re.findall(r"/(?:root|home|work|var/tmp)/|\.tox|pytest-of", path.read_text()), (
            path
        )


def keys_of(kind, found):
    """Collect the JSON keys of a stored type, and of every type below it."""
    if is_dataclass(kind):
        assert kind.__module__ == Record.__module__
        found[kind.__name__] = " ".join(field.name for field in fields(kind))
    for inner in get_type_hints(kind).values() if is_dataclass(kind) else get_args(kind):
        keys_of(inner, found)
    return found


def test_a_new_record_has_the_keys_of_its_format():
    """A key may be added here. To rename or remove one takes a new format."""
    assert FORMAT == 1
    assert keys_of(Record, {}) == {
        "Record": "format version job host hosts instance_type started plan phases verdict "
        "training memory gpus findings updated ranks stall",
        "PlanSummary": "runner why local_ranks world_size command engine env warnings",
        "StoredPhase": "name start end attempt verdict ranks",
        "StoredVerdict": "exit_code cause stop aftermath killed",
        "StoredCause": "headline host rank place advice detail script_reason exit_code echo retry "
        "hung timed_out unwinding gave_up finding broken on_device step",
        "StoredBlame": "advice host rank with_output",
        "StoredRank": "rank host state place stack inside calls reached groups workers refused "
        "handling overrun claim peers held_up uses_nccl connects",
        "StoredCall": "stream number operation tensors signature pending place peer",
        "StoredRegistration": "rank size address stage launcher of_agent",
        "Training": "steps seconds stragglers basis starvation stretches lateness attempts lines "
        "recent_step_time",
        "Line": "place kind share",
        "RankStatus": "rank state place step stepped_at memory gpu_load",
        "StoredStall": "since cause",
        "Seconds": "prepare startup steps input pauses stalled restart finish lost",
        "Straggler": "rank host cause place slowdown ranks now_and_then in_worker named_at "
        "last_seen_at",
        "Starvation": "share place in_worker",
        "Stretch": "start end attempt steps stepping input paused",
        "Lateness": "host ranks shares",
        "AttemptSteps": "first_step lost_steps",
        "Memory": "total times used own limit",
        "Gpu": "index total times load used",
        "Finding": "kind rank host step message",
    }


def test_inner_values_are_stored_under_their_own_keys():
    def named(kind, **nested):
        """Each field holds its own name, so that two that were swapped would show."""
        return kind(**{field.name: field.name for field in fields(kind)} | nested)

    verdict = named(Verdict, cause=named(Cause, finding=named(Blame)))
    expected = dump(verdict)
    expected["cause"]["echo"] = expected["cause"].pop("is_secondary")
    del expected["step_range"]
    assert dump(stored_verdict(verdict)) == expected
    state = named(
        RankState, calls=(named(Call),), refused=named(Call), registration=named(Registration)
    )
    expected = dump(state)
    expected["claim"] = expected.pop("registration")
    assert dump(stored_rank(state)) == expected


def test_every_format_has_samples():
    assert {path.name for path in SAMPLES.iterdir()} == {f"format-{n + 1}" for n in range(FORMAT)}


def test_the_text_has_the_plan_times_attempts_and_stacks(report):
    text = report(RESTARTS)
    assert text.startswith("test-job: succeeded (exit code 0)\n2 hosts (ml.c5.xlarge), from ")
    lines = [" ".join(line.split()) for line in text.splitlines()]
    for line in (
        "runner mpi (sagemaker_mpi_enabled is on)",
        "command /usr/local/bin/python train.py",
        "join 0.1 s 1.1 s algo-2",
        "train, attempt 1: failed after 28.3 s",
        "Rank 1 on algo-2 (failed)",
        "train, attempt 2: hung after 27.5 s",
        "Rank 1 on algo-2 (running)",
        "train, attempt 3: succeeded after 25.8 s",
    ):
        assert lines.count(line) == 1, line


def test_the_timeline_places_each_host_by_its_start(report, tmp_path):
    store(tmp_path, record(), record("algo-2", started=1.75e9 + 10))
    assert report(tmp_path, "--html", "page.html") == "Wrote page.html\n"
    page = Page("page.html")
    bars = {bar["title"]: bar["style"] for bar in page.having("bar")}
    assert bars["algo-1, train, attempt 1: 9.0 s"] == "left:5.000%;width:45.000%"
    assert bars["algo-2, train, attempt 1: 9.0 s"] == "left:55.000%;width:45.000%"
    assert "algo-3no record" in page.text


@pytest.mark.parametrize(
    "given", ["ml", "ml/output", "ml/output/data", "ml/output/data/trainlaunch"]
)
def test_records_are_found_from_any_folder_above_them(report, tmp_path, given):
    shutil.copytree(RESTARTS, tmp_path / "ml/output/data/trainlaunch")
    (tmp_path / "ml/output/data/metrics.json").write_text("{}")
    assert report(given) == report(RESTARTS)


@pytest.mark.parametrize("given", [[], ["trainlaunch-output"], ["."]])
def test_of_several_runs_the_one_that_started_last_is_taken(report, tmp_path, given):
    samples = sorted(RESTARTS.parent.iterdir(), key=lambda job: read_records(job)[0][0].started)
    runs = tmp_path / "trainlaunch-output"
    for number, sample in enumerate(reversed(samples)):  # Neither names nor file times tell.
        shutil.copytree(sample, runs / str(number) / "data/trainlaunch", copy_function=shutil.copy)
    for folder in (tmp_path, runs):
        (folder / "values.json").write_text("{}")
    assert report(*given) == report(samples[-1])

    (runs / "empty/hosts").mkdir(parents=True)
    (runs / "empty/hosts/.trainlaunch").touch()
    os.utime(runs / "empty/hosts/.trainlaunch", (2**32, 2**32))
    assert "empty has no job record" in report(*given, code=2)


def test_without_a_folder_or_a_run_it_says_what_to_name(report):
    assert "There is no run in trainlaunch-output/ here" in report(code=2)


def test_records_that_are_still_on_the_hosts_own_disks(report, tmp_path):
    for record in RESTARTS.iterdir():
        folder = tmp_path / "out/hosts" / record.stem / "output/data/trainlaunch"
        folder.mkdir(parents=True)
        shutil.copy(record, folder)
    assert report("out") == report(RESTARTS)


@pytest.mark.parametrize("name", ["trainlaunch", "./trainlaunch", "data/trainlaunch"])
def test_an_archive_is_read_without_unpacking(report, tmp_path, name):
    archive = pack(tmp_path / "output.tar.gz", RESTARTS, name)
    assert report(archive) == report(RESTARTS)
    assert list(tmp_path.iterdir()) == [archive]


def test_a_cut_archive_gives_what_it_has(report, tmp_path):
    folder = store(tmp_path / "records", record(), record("algo-2"))
    (folder / "algo-1.weights").write_bytes(random.Random(0).randbytes(200_000))
    archive = pack(tmp_path / "output.tar.gz", folder, "trainlaunch")
    archive.write_bytes(archive.read_bytes()[:100_000])
    text = report(archive)
    assert "No record from algo-2, algo-3" in text
    assert "output.tar.gz is not a whole tar archive" in text


def test_a_damaged_xz_archive_is_an_error(report, tmp_path):
    folder = store(tmp_path / "trainlaunch", record())
    (folder / "a").write_bytes(random.Random(0).randbytes(10**6))
    archive = Path(shutil.make_archive(tmp_path / "output", "xztar", tmp_path, "trainlaunch"))
    data = archive.read_bytes()
    archive.write_bytes(data[: 10**5] + bytes(10**5) + data[2 * 10**5 :])
    with pytest.raises(JobError, match="is not a whole tar archive"):
        read_records(archive)


@pytest.mark.parametrize("started", ["1e99", "NaN", '"3"', "3" + " " * 2**26], ids=len)
def test_a_record_that_cannot_be_one_does_not_make_its_job_the_latest(tmp_path, started):
    for job, text in (("whole", "2"), ("damaged", started)):
        (tmp_path / job / "trainlaunch").mkdir(parents=True)
        (tmp_path / job / "trainlaunch/algo-1.json").write_text(f'{{"started": {text}}}')
    assert latest_run(tmp_path) == tmp_path / "whole"


def test_a_source_without_records_is_an_error(report, tmp_path):
    assert "has no job record" in report(tmp_path, code=2)
    assert "Cannot read absent: No such file" in report("absent", code=2)
    assert "has no job record" in report(pack(tmp_path / "model.tar.gz", RESTARTS, "m"), code=2)
    (tmp_path / "notes").write_text("words")
    assert "notes is not a whole tar archive" in report("notes", code=2)


def test_a_page_that_cannot_be_written_is_an_error(report, tmp_path):
    assert "Cannot write absent/a.html" in report(RESTARTS, "--html", "absent/a.html", code=2)
    archive = pack(tmp_path / "output.tar.gz", RESTARTS, "trainlaunch")
    assert "is the report's source" in report(archive, "--html", archive, code=2)
    assert report(archive) == report(RESTARTS)


def changed(**changes):
    return json.dumps({**dump(record("algo-2")), **changes}).encode()


BAD = {
    "empty": (b"", "is damaged: it is not whole JSON"),
    "cut": (changed()[:90], "is damaged: it is not whole JSON"),
    "binary": (b"\x80\xff\x00", "is damaged: it is not whole JSON"),
    "deep": (b"[" * 200_000, "is damaged: it is not whole JSON"),
    "list": (b"[1]", "is not a job record"),
    "foreign": (b'{"format": "csv", "version": 1}', "is not a job record"),
    "bare": (b'{"format": 1, "version": "0.1.0"}', "is damaged"),
    "newer": (changed(format=99, version="9.0", phases=3), "has format 99, from trainlaunch 9.0"),
    "format-0": (changed(format=0), "is damaged: there is no format 0"),
    "type": (changed(phases="none"), "is damaged: expected tuple, not str"),
    "time": (changed(started=1e300), "is damaged: its times are impossible"),
    "host": (changed(host="other"), "is damaged: its host is not one of the job's"),
}


@pytest.mark.parametrize(("content", "message"), BAD.values(), ids=BAD)
def test_a_bad_record_is_explained_and_costs_only_itself(report, tmp_path, content, message):
    (tmp_path / "algo-2.json").write_bytes(content)
    assert f"algo-2.json {message}" in report(tmp_path, code=2)
    text = report(store(tmp_path, record()))
    assert f"Left out: algo-2.json {message}" in text
    assert "train, attempt 1  9.0 s" in text


def test_records_of_an_earlier_job_and_copies_are_left_out(report, tmp_path):
    old = record("algo-2", StoredVerdict(1, StoredCause("Old news", "algo-2")), started=1.7e9)
    store(tmp_path, record(hosts=("algo-1",)), old)
    shutil.copy(tmp_path / "algo-1.json", tmp_path / "copy.json")
    text = report(tmp_path)
    assert text.startswith("job: succeeded")
    assert "algo-2.json is from an earlier job" in text
    assert "copy.json is a second record of algo-1" in text


def test_success_is_not_claimed_for_missing_or_unfinished_hosts(report, tmp_path):
    assert report(store(tmp_path, record())).startswith("job: unknown\n")
    text = report(store(tmp_path, record("algo-2", None)))
    assert text.startswith("job: unknown\n")
    assert "No record from algo-3" in text
    assert "Stale record from algo-2: killed or cut off in train, attempt 1." in text


def test_hosts_that_end_apart_give_the_first_failure_that_is_no_echo(report, tmp_path):
    echo = StoredVerdict(1, StoredCause("Connection closed", "algo-2", echo=True))
    real = StoredVerdict(7, StoredCause("KeyError: 'shard'", "algo-3", exit_code=7))
    text = report(
        store(tmp_path, record(), record("algo-2", echo, end=5.0), record("algo-3", real))
    )
    assert text.startswith("job: failed (exit code 7)")
    assert "Verdict\n  KeyError: 'shard'\n" in text
    assert "Exit code 0 on algo-1.\n  Exit code 1 on algo-2.\n  Exit code 7 on algo-3." in text


@pytest.mark.parametrize(
    "phases", [(), (StoredPhase("prepare", 0.0, 0.0),)], ids=["none", "prepare"]
)
def test_a_failure_before_any_launch_has_its_detail(report, tmp_path, phases):
    verdict = StoredVerdict(
        1, StoredCause("pip failed", "algo-1", detail="No matching distribution")
    )
    store(tmp_path, record(verdict=verdict, phases=phases))
    assert "No matching distribution" in report(tmp_path)
    report(tmp_path, "--html")
    assert "No matching distribution" in Page().text


def test_the_scripts_text_stays_text(report, tmp_path):
    def write(folder, words):
        cause = StoredCause(words, words, 0, words, words, words, words)
        calls = (StoredCall(f"gloo {words}", 1, words, words, words, True, words),)
        state = StoredRank(0, words, words, words, (words,), calls=calls, workers=(words,))
        plan = PlanSummary(words, words, 1, 1, (words,), (words,), {words: words})
        phases = (StoredPhase(words, 0.0, 1.0, 1, StoredVerdict(1, cause, words, words), (state,)),)
        made = Record(
            1, words, words, words, (words,), words, 0.0, plan, phases, StoredVerdict(1, cause)
        )
        folder.mkdir()
        (folder / "host.json").write_text(json.dumps(dump(made)))
        report(folder, "--html")
        return Page(), report(folder)

    markup = '"></title></pre><script>f()</script><img src=x> &amp; <module> é'
    plain, _ = write(tmp_path / "plain", "words")
    page, text = write(tmp_path / "markup", markup + "\x1b[2J\udcff")
    assert [(tag, list(found)) for tag, found in page.tags] == [
        (tag, list(found)) for tag, found in plain.tags
    ]
    for shown in (page.text, text):
        assert markup + r"\x1b[2J\udcff" in shown
        assert "\x1b" not in shown


def test_the_page_has_no_script_and_no_outside_resource(report):
    report(RESTARTS, "--html")
    page = Page()
    assert not {tag for tag, _ in page.tags} & {"script", "link", "img", "iframe", "object"}
    attributes = {name for _, found in page.tags for name in found}
    assert not {name for name in attributes if name in ("src", "href") or name.startswith("on")}
    assert "url(" not in page.text
    assert "@import" not in page.text


@pytest.mark.parametrize(
    ("sample", "attempt", "parting", "disagree", "columns"),
    [
        ("restarts", 1, 2, False, [[0], [1]]),
        ("check-order", 0, 2, True, [[0, 2], [1]]),
    ],
)
def test_real_ranks_part_where_the_verdict_says(sample, attempt, parting, disagree, columns):
    found = Overview(*read_records(SAMPLES / "format-1" / sample), time.time()).attempts[attempt]
    assert f"#{parting}" in found.summary
    (comparison,) = compare(found.ranks)
    assert (comparison.parting, comparison.disagree) == (parting, disagree)
    assert sides(comparison) == columns


def test_a_thousand_ranks_take_two_columns(tmp_path):
    common = [call(n) for n in range(1, 40)]
    odd = [*common[:19], call(20, "broadcast"), *common[20:]]
    states = [rank(n, odd if n == 617 else common) for n in range(1000)]
    (comparison,) = compare(states)
    assert (comparison.parting, comparison.disagree) == (20, True)
    assert comparison.numbers == tuple(range(16, 26))
    failed = record(
        verdict=StoredVerdict(1, StoredCause("Ranks disagree", "algo-78")), ranks=states
    )
    (tmp_path / "page.html").write_text(as_page(Overview([failed], [], time.time())))
    page = Page(tmp_path / "page.html")
    assert "ranks 0-616, 618-999" in page.text
    assert "#20ranks disagreeall_reduce(float[4])train.py:9 in fbroadcast(float[4])" in page.text
    assert len(page.having("parting")) == 1
    assert len(page.tags) < 200


def test_the_odd_ranks_are_shown_among_many_histories():
    states = [rank(n, [call(1, place=f"train.py:{n}")]) for n in range(50)]
    states += [rank(n, [call(1, "broadcast")]) for n in (50, 51)]
    states += [rank(n, [call(1)]) for n in (52, 53, 54)]
    (comparison,) = compare(states)
    assert sides(comparison)[:2] == [[52, 53, 54], [50, 51]]
    assert (len(comparison.columns), len(comparison.hidden)) == (6, 46)


def test_each_group_is_compared_among_its_members():
    def member(number, group, count):
        return rank(
            number, [call(1), *(call(n + 1, group=group) for n in range(count))], ("0", group)
        )

    states = [member(0, "1", 3), member(1, "1", 3), member(2, "2", 1), member(3, "2", 0)]
    assert [(c.title, c.parting, sides(c)) for c in compare(states)] == [
        ("Group 2 (nccl)", 1, [[2], [3]]),
        ("The default group (nccl)", None, [[0, 1, 2, 3]]),
        ("Group 1 (nccl)", None, [[0, 1]]),
    ]


def test_of_many_groups_those_that_part_are_shown():
    states = [rank(n, [call(1, group=str(n // 2 + 1))], (str(n // 2 + 1),)) for n in range(99)]
    states.append(rank(99, [], ("50",)))
    page = as_page(Overview([record(verdict=StoredVerdict(1), ranks=states)], [], time.time()))
    assert page.index("Group 50 (nccl)") < page.index("Group 1 (nccl)")
    assert "Not shown: 47 more groups. Ranks part in 0 of them." in page


def test_uneven_splits_sends_and_short_memories_are_no_parting():
    def history(size, operation):
        split = call(2, "all_to_all", tensors=f"float[{size}]")
        return [call(1), call(1, operation, signature=""), split]

    states = [rank(0, history(3, "send")), rank(1, history(5, "recv"))]
    states.append(rank(2, history(7, "send")[2:]))
    collectives, sends = compare(states)
    assert (collectives.parting, sends.parting) == (None, None)
    assert sides(collectives) == [[0, 1], [2]]
    assert collectives.columns[0].calls[2].tensors == "various shapes"
    assert collectives.columns[1].lacks(1) == "not kept"
    assert [column.calls[-1].operation for column in sends.columns] == ["send", "recv"]


def test_a_rank_that_could_not_answer_parts_where_the_others_wait():
    silent = StoredRank(1, "algo-1", "holds the GIL")
    (comparison,) = compare([rank(0, [call(1), call(2, pending=True)]), silent])
    assert comparison.parting == 2
    assert comparison.columns[1].lacks(2) == "nothing recorded"
