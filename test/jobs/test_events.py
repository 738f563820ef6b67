"""The `on_event` command. The chat service and SNS are stand-ins on loopback."""

import json
import os
import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs

import pytest
from harness.cluster import BIN
from harness.manual import ROOT
from harness.waiting import wait_until

COLLECT = "cat >> /opt/ml/checkpoints/events"
FAILS_ONCE = """
    import os
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise ValueError(f"$(touch /opt/ml/model/ran) `id` '\\"; {os.environ['HF_TOKEN']}")
"""
SECRET = {"HF_TOKEN": "hf_wJalrXUtnFEMIK7MDENG"}


def events(job):
    path = job.shared / "events"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def names(job):
    return [event["event"] for event in events(job)]


def test_a_slow_command_gets_each_event_once_in_order_and_masked(cluster):
    settings = {"max_restarts": 1, "on_event": f"sleep 1; {COLLECT}"}
    job = cluster.run(FAILS_ONCE, hosts=2, settings=settings, env=SECRET).expect(0)
    assert names(job) == ["started", "restarting", "succeeded"]
    _, restarting, succeeded = events(job)
    assert restarting["message"].startswith("ValueError: $(touch /opt/ml/model/ran) `id` '\"; ***")
    assert (restarting["place"], restarting["attempt"]) == ("train.py:3 in <module>", 1)
    assert (succeeded["exit_code"], succeeded["attempt"]) == (0, 2)
    assert not (job[0].base / "model/ran").exists()


def test_a_finding_a_stall_and_a_failure(cluster):
    script = """
        import time, torch
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        for step in range(30):
            (weight * (float("nan") if step else 1)).backward()
            optimizer.step()
            time.sleep(0.05)
        time.sleep(3600)
    """
    job = cluster.run(script, settings={"hang_timeout": 3, "on_event": COLLECT}).expect(1)
    assert names(job) == ["started", "finding", "stalled", "failed"]
    _, finding, stalled, failed = events(job)
    assert finding["kind"] == "nan"
    assert (failed["exit_code"], failed["step"], stalled["step"]) == (1, 30, 30)
    assert finding["message"] in failed["message"]


@pytest.mark.full
def test_a_straggler_is_a_finding(cluster):
    script = """
        import time, torch, torch.distributed as dist, marks
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters())
        while not time.sleep(0.05 + 0.1 * marks.RANK):
            model(torch.ones(8)).backward()
            optimizer.step()
    """
    job = cluster.start(script, hosts=2, runner="torchrun", settings={"on_event": COLLECT})
    wait_until(lambda: "finding" in names(job), job.logs)
    assert (events(job)[1]["kind"], events(job)[1]["rank"]) == ("straggler", 1)


def test_a_stop_and_a_command_from_the_jobs_code(cluster):
    script = "import marks; marks.mark('up'); marks.forever()"
    files = {"notify.sh": f"#!/bin/sh\n{COLLECT}"}
    job = cluster.start(script, files=files, settings={"on_event": "./notify.sh"})
    job.wait_for_marks("up").signal()
    assert names(job.expect(143)) == ["started", "stopped"]


def test_the_next_host_tells_when_the_leader_is_lost(cluster):
    script = "import marks; marks.mark('up'); marks.forever()"
    job = cluster.start(script, hosts=3, settings={"on_event": COLLECT, "max_restarts": 1})
    job.wait_for_marks("up", 3)
    wait_until(lambda: names(job), job.logs)
    job[0].kill()
    assert names(job.wait()) == ["started", "failed"]
    assert events(job)[-1]["message"].startswith("Lost the host algo-1")


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("echo refused $HF_TOKEN; exit 7", "failed with status 7.\n  refused ***\n"),
        ("no-such-program", "failed with status 127."),
        ("echo http://127.0.0.1/hooks/T0/Xq81kd02Lm; false", "\n  http://127.0.0.1/***\n"),
        ("yes", "was cut off, as it flooded its output."),
    ],
)
def test_a_bad_command_is_logged_and_harms_nothing(cluster, command, complaint):
    settings = {"max_restarts": 1, "on_event": command}
    log = cluster.run(FAILS_ONCE, settings=settings, env=SECRET).expect(0)[0].log
    assert log.count(complaint) == 3
    assert len(log) < 5000


def test_after_a_stop_the_last_event_does_not_wait_for_a_command_that_hangs(cluster):
    hangs = "tee -a /opt/ml/checkpoints/events | grep -q started && sleep 3600; true"
    job = cluster.start("import marks; marks.forever()", settings={"on_event": hangs})
    wait_until(lambda: names(job), job.logs)
    job.signal()
    assert names(job.wait()) == ["started", "stopped"]
    assert "cut off, to leave time for the last event." in job[0].log


def test_a_command_that_hangs_delays_no_restart_and_the_last_event_still_comes(cluster):
    hangs = "tee -a /opt/ml/checkpoints/events | grep -q started && setsid sleep 3600; true"
    job = cluster.run(FAILS_ONCE, settings={"max_restarts": 1, "on_event": hangs}, env=SECRET)
    log = job.expect(0)[0].log
    assert log.index("The job succeeded.") < log.index("`started` was cut off after 15 s.")
    assert names(job)[-1] == "succeeded"


@contextmanager
def stand_in(answer):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer)

    bodies = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


def run_the_manuals(program, tmp_path, *options, **variables):
    manual = (ROOT / "docs/watching.md").read_text()
    (command,) = re.findall(rf"TRAINLAUNCH_ON_EVENT='({program} .*)'", manual)
    command = " ".join((command, *options))
    (tmp_path / "train.py").write_text("raise ValueError('a \"quoted\" $word')")
    env = {"PATH": f"{BIN}:{os.environ['PATH']}", "HOME": str(tmp_path), **variables}
    run = [BIN / "trainlaunch", "run", "train.py", "--env", f"TRAINLAUNCH_ON_EVENT={command}"]
    done = subprocess.run(run, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, "on_event" in done.stderr) == (1, False), done.stderr


@pytest.mark.needs_programs("curl")
def test_the_manuals_webhook(tmp_path):
    with stand_in(b"ok") as (url, bodies):
        run_the_manuals("curl", tmp_path, WEBHOOK_URL=f"{url}/hook")
    started, failed = (json.loads(body)["text"] for body in bodies)
    assert started == "local: The job has started."
    assert failed.startswith('local failed: ValueError: a "quoted" $word\n  rank 0 on algo-1')


@pytest.mark.needs_programs("aws")
def test_the_manuals_sns_topic(tmp_path):
    answer = b"<PublishResponse><PublishResult/></PublishResponse>"
    topic = "arn:aws:sns:us-east-1:111122223333:jobs"
    with stand_in(answer) as (url, bodies):
        aws = {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}
        aws |= {"ACCESS_KEY_ID": "testing", "SECRET_ACCESS_KEY": "testing"}
        variables = {f"AWS_{name}": value for name, value in aws.items()}
        # Debian 12's CLI ignores AWS_ENDPOINT_URL, and would call the real service.
        run_the_manuals("aws", tmp_path, "--endpoint-url", url, TOPIC_ARN=topic, **variables)
    sent = [parse_qs(body) for body in bodies]
    assert [it["TopicArn"] for it in sent] == [[topic]] * 2
    assert [json.loads(it["Message"][0])["event"] for it in sent] == ["started", "failed"]
