"""The status of generated jobs, large and long ones among them, and `--set`."""

import json
from dataclasses import replace

import pytest
from harness import generated
from pages.jobs import running, trained

from trainlaunch.diagnose.wording import step_time
from trainlaunch.errors import JobError
from trainlaunch.record.format import Memory
from trainlaunch.report.data import status_json
from trainlaunch.report.overview import Overview
from trainlaunch.report.page import as_page
from trainlaunch.report.text import status_text
from trainlaunch.serial import dump
from trainlaunch.supervisor.resources import Series
from trainlaunch.supervisor.torchrun.own_options import take_settings


def seen(records, age=1):
    return Overview(records, [], records[0].written_at + age)


def test_a_thousand_ranks_fit_one_screen_and_the_odd_one_comes_first():
    lines = status_text(seen(running(125, 8, stuck=617))).splitlines()
    heading = next(n for n, line in enumerate(lines) if line.startswith("Rank "))
    odd, others = (" ".join(line.split()) for line in lines[heading + 1 : heading + 3])
    assert odd == "617 algo-78 no step 900 1 min 41 s ago 4 GiB 90% data.py:41 in decode"
    assert others.startswith("0-616, 618-999 125 hosts training 1000-1004 ")
    assert len(lines) <= 24


def test_ranks_that_all_stand_elsewhere_still_fit():
    records = [
        replace(it, ranks=tuple(replace(rank, stepped_at=1.0) for rank in it.ranks))
        for it in running(125, 8)
    ]
    assert len(status_text(seen(records)).splitlines()) <= 24


def test_stale_records_are_said_to_be_so():
    records = running(3, 1)
    assert seen(records, age=29).state == "running"
    assert seen(records, age=31).state == "unknown"
    assert "The records have gone stale" in status_text(seen(records, age=31))
    records[2] = replace(records[2], updated=records[2].updated - 60)
    status = json.loads(status_json(seen(records)))
    assert status["state"] == "running"
    assert [rank["state"] for rank in status["ranks"]] == ["training", "training", "unknown"]
    assert status["warnings"] == [
        "Stale record from algo-3: killed or cut off in train, attempt 2."
    ]


def test_a_ranks_place_cannot_drive_the_terminal():
    leader, other = running(2, 1)
    leader = replace(leader, ranks=(replace(leader.ranks[0], place="\x1b[2J<b>"),))
    assert "\\x1b[2J<b>" in status_text(seen([leader, other]))
    assert "\\x1b[2J&lt;b&gt;" in as_page(seen([leader, other]))


def test_a_straggler_has_one_figure_on_the_page():
    leader, *others = trained(4)
    (slow,) = leader.training.stragglers
    twice = (replace(slow, slowdown=0.28), replace(slow, slowdown=0.4))
    page = as_page(
        seen([replace(leader, training=replace(leader.training, stragglers=twice)), *others])
    )
    assert "each step 40% longer" in page
    assert ">+40%<" in page
    assert "step 28%" not in page
    assert "+30%" not in page.partition('<div class="named">')[2]


def test_the_lines_follow_what_a_job_does_now():
    job = generated.Job(0, hosts=2, step=0.5).launch()
    job.train(600, lambda *_: {"input": 1.5})
    first = job.training.lines[0]
    assert (first.kind, first.share) == ("input", pytest.approx(0.73, abs=0.05))
    job.train(1500)
    assert job.training.lines[0].kind == "compute"
    assert job.training.pace == pytest.approx(0.52, abs=0.03)


def test_three_days_take_no_more_room_than_three_hours():
    def size(hours):
        job, memory = generated.Job(0, hosts=1, step=0.5).launch(), Series()
        while job.now < hours * 3600:
            job.ranks[0].builder.add(generated.unsampled(job, steps=60))
            job.report()
            memory.add(job.now, 2**34)
        record = replace(
            trained(1, slow=None)[0],
            training=job.training,
            memory=Memory(2**36, memory.times, memory.peaks, memory.peaks),
        )
        return len(json.dumps(dump(record)))

    assert size(72) <= size(3)


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (0.0075, "7.5 ms"),
        (0.00001234, "0.0123 ms"),
        (0.5206, "521 ms"),
        (0.9999, "1 s"),
        (75, "1 min 15 s"),
    ],
)
def test_a_steps_time_reads_like_a_persons(seconds, words):
    assert step_time(seconds) == words


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("--set on_nan=fail train.py --set lr=1", "train.py --set lr=1"),
        (
            "--nnodes 1 --set=on-nan=fail --standalone a.py --set x",
            "--nnodes 1 --standalone a.py --set x",
        ),
        ("--set on_nan=warn --no_python --set ON_NAN=fail sh --set", "--no_python sh --set"),
        ("--set on_nan=fail -m pkg --set a=b", "-m pkg --set a=b"),
        ("-t3 --set on_nan=fail -- a.py --set a=b", "-t3 -- a.py --set a=b"),
    ],
)
def test_set_is_ours_only_before_the_script(line, kept):
    assert take_settings(line.split()) == (kept.split(), {"TRAINLAUNCH_ON_NAN": "fail"})


@pytest.mark.parametrize(
    ("pair", "message"),
    [("hang_timout=1", "Is it hang_timeout?"), ("on_nan=1", "one of warn"), ("a.py", "NAME=VALUE")],
)
def test_a_bad_setting_is_refused(pair, message):
    with pytest.raises(JobError, match=message):
        take_settings(["--set", pair, "train.py"])


@pytest.mark.parametrize(
    "line", ["--server_port=8080", "--rdzv-backend hyperpod", "--inprocess-restart"]
)
def test_hyperpodruns_options_are_named_as_not_supported(line):
    with pytest.raises(JobError, match="hyperpodrun, which is not supported"):
        take_settings(["--nnodes", "2", *line.split(), "train.py"])
