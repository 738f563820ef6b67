"""`trainlaunch torchrun`: supervision where there is no SageMaker."""

import json
import os
import re
import shlex
import signal
import subprocess

import pytest
from harness import command_lines, dropin, wait_until
from harness.cases import in_full
from harness.cluster import BIN
from harness.dropin import C10D, last_words

STATIC = ["--master-addr=algo-1", "--master-port=2345"]


def with_node_ranks(job):
    for index, host in enumerate(job.hosts):
        host.env["PET_NODE_RANK"] = str(index)
    return job


def listed_signal():
    """One that PET_SIGNALS_TO_HANDLE makes a stop. An older torchrun has only its usual ones."""
    has_option = "signals-to-handle" in command_lines.installed_options()
    return signal.SIGUSR1 if has_option else signal.SIGHUP


def report(folder):
    command = [BIN / "trainlaunch", "report", folder]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def in_a_pod(host):
    """Kubernetes mounts an empty file in /dev. Return where the test finds it."""
    (host.root / "termination-log").touch()
    (host.root / "dev").mkdir()
    host.setup += [
        f"mount --rbind /dev {host.root}/dev",
        "mount -t tmpfs tmpfs /dev",
        f"ln -s {host.root}/dev/* {host.root}/termination-log /dev",
    ]
    return host.root / "termination-log"


@pytest.mark.any_backend
def test_a_crash_and_a_hang_restart_three_hosts_and_all_give_the_last_cause(cluster):
    script = """
        import backend, os, sys, time, marks, torch.distributed as dist
        count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        dist.init_process_group(backend.NAME)
        dist.all_reduce(backend.ones(1)), backend.finish()
        marks.mark(f"attempt{count}", os.environ["GROUP_RANK"])
        if (count, marks.RANK) == (0, 1):
            raise ValueError("shard 17 is corrupt")
        if (count, marks.RANK) == (1, 2):
            time.sleep(999)
        if (count, marks.RANK) == (2, 2):
            sys.exit(7)
        dist.all_reduce(backend.ones(1)), backend.finish()
    """
    options = [*C10D, "--max-restarts=2", "--log-dir=/opt/ml/checkpoints/logs"]
    job = dropin.prepare(cluster, script, *options, hosts=3, env={"TRAINLAUNCH_HANG_TIMEOUT": "3"})
    for host in reversed(job.hosts):
        host.start()
    job.expect(7)
    assert job.marks("attempt0") == job.marks("attempt2") == {0: "0", 1: "1", 2: "2"}
    (reason,) = {last_words(host) for host in job.hosts}
    assert re.match(
        r"The script exited with code 7\n  rank 2 on algo-3.*\(attempt 3 of 3\)", reason
    )
    assert "Attempt 1: ValueError: shard 17 is corrupt (rank 1 on algo-2, train.py:7 in" in reason
    assert re.search(r"Attempt 2: .*\(rank 2 on algo-3, train.py:9 in", reason)
    shown = report(job.shared / "logs")
    assert "hosts, from" in shown.partition("3 ")[2]
    assert "failed (exit code 7)" in shown
    assert "train, attempt 2: hung" in shown
    assert not any(any((host.base / "output/data").iterdir()) for host in job.hosts)


def test_the_launchers_error_file_has_the_cause_in_the_form_that_torch_reads(cluster):
    from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

    script = "import os\nraise ValueError(f'shard 17 is corrupt at {os.environ[\"HF_TOKEN\"]}')"
    env = {
        "TORCHELASTIC_ERROR_FILE": "/opt/ml/checkpoints/error.json",
        "HF_TOKEN": "hf_abcdefgh1234",
    }
    job = dropin.prepare(cluster, script, *STATIC, env=env).start().expect(1)
    path = job.shared / "error.json"
    message = ProcessFailure(0, 0, 1, str(path)).message
    assert message["message"].startswith("ValueError: shard 17 is corrupt at")
    assert message["errorCode"] == 1
    assert "train.py:2 in <module>" in message["extraInfo"]["py_callstack"]
    assert env["HF_TOKEN"] not in path.read_text()


@pytest.mark.full
def test_a_straggler_is_named_and_a_stop_lets_all_save(cluster):
    script = """
        import signal, time, marks, torch, torch.distributed as dist
        signals = []
        signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
        dist.init_process_group("gloo")
        net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        over = torch.zeros(1)
        while not over:
            time.sleep(0.05)
            if marks.RANK == 2:
                time.sleep(0.15)
            net(torch.ones(4)).sum().backward()
            optimizer.step()
            over += len(signals)
            dist.all_reduce(over)
        marks.mark("saving")
        marks.await_marks("go")
        marks.mark("saved", len(signals))
        dist.barrier()
        del net
        dist.destroy_process_group()
    """
    job = dropin.prepare(cluster, script, *C10D, hosts=3, env={"TRAINLAUNCH_PROGRESS": "1"})
    told = in_a_pod(job[0])
    job.start()[0].wait_for_log("at train.py:11 in <module>")
    assert re.search(r"Rank 2 on algo-3 makes each step \d+% longer", job[0].log)
    job[1].signal()
    job.wait_for_marks("saving", 3).mark("go")
    assert job.expect(143).marks("saved") == {0: 1, 1: 1, 2: 1}
    reason = "The job was stopped (SIGTERM on algo-2).\n  Ranks 0-2 ended cleanly.\n"
    assert last_words(job[1]) == last_words(job[2]) == reason
    assert last_words(job[0]).startswith(f"{reason}  Found while it ran:\n    Rank 2 on algo-3")
    assert told.read_text() == reason
    assert "stopped (exit code 143)" in report(re.search("records: (.*)", job[0].log)[1])


@pytest.mark.full
def test_a_stalled_log_disk_loses_no_host(cluster):
    script = "import marks, time\nmarks.mark('up'), marks.await_marks('go'), time.sleep(13)"
    options, env = [*C10D, "--log-dir=logs"], {"TRAINLAUNCH_HOST_TIMEOUT": "5"}
    job = dropin.prepare(cluster, script, *options, hosts=2, env=env).start()
    job.wait_for_marks("up", 2)
    (record,) = job[1].base.glob("code/logs/*/trainlaunch/algo-2.json")
    # The next record is due within 10 s. Opening its draft blocks, as nobody reads that pipe.
    os.mkfifo(record.with_suffix(".part"))
    job.mark("go")
    assert "The job's record or its reason may be missing" in job.expect(0)[1].log


def test_two_jobs_of_two_hosts_share_a_machine(cluster):
    script = """
        import os, sys, marks
        name = os.environ["TORCHELASTIC_RUN_ID"]
        marks.mark(name)
        marks.await_marks("a", 2), marks.await_marks("b", 2)
        if (name, marks.RANK) == ("a", 1):
            raise KeyError("x" * 9000)
        marks.await_marks("go") if name == "b" else marks.forever()
    """
    job = dropin.prepare(cluster, script, env={"KUBERNETES_SERVICE_HOST": "x"})
    host, told = job[0], in_a_pod(job[0])
    # They also share the c10d store, and the folder for their logs.
    ours = shlex.join([*dropin.OURS, "--nnodes=2", "--rdzv-backend=c10d", "--log-dir=logs"])
    each = f"{ours} --rdzv-endpoint=algo-1 --rdzv-id=${{n%?}} train.py 2> $n; echo $? > $n.code"
    host.command = ["bash", "-c", f"for n in a0 b0 a1 b1; do ({each}) & done; wait"]
    code = host.base / "code"
    job.start()
    wait_until(lambda: len(list(code.glob("a?.code"))) == 2, job.logs)
    job.mark("go")
    job.expect(0)
    assert [path.read_text() for path in sorted(code.glob("*.code"))] == ["1\n"] * 2 + ["0\n"] * 2
    for name in ("a0", "a1"):
        assert "\n  rank 1 on algo-1#1, train.py:6 in <module>" in (code / name).read_text()
    assert told.read_text().startswith("KeyError: 'xxx")
    assert told.stat().st_size == 4096
    records = [json.loads(path.read_text()) for path in code.glob("logs/*/trainlaunch/*.json")]
    ends = sorted((record["verdict"]["exit_code"], record["host"]) for record in records)
    assert ends == [(0, "algo-1#0"), (0, "algo-1#1"), (1, "algo-1#0"), (1, "algo-1#1")]
    written = [
        path.read_text() for path in code.rglob("*") if path.is_file() and path.suffix != ".pyc"
    ]
    assert not re.search("[0-9a-f]{64}", "".join(written)), "The token has been written down."


@pytest.mark.parametrize(
    "why", ["trainlaunch .* does not run on node-1", in_full("algo-2 cannot reach")]
)
def test_without_a_channel_each_host_is_supervised_alone(cluster, why):
    script = "import marks\nmarks.mark('up')\nmarks.RANK and marks.await_marks('go')"
    job = with_node_ranks(dropin.prepare(cluster, script, *STATIC, "--max-restarts=1", hosts=2))
    if "reach" in why:
        rules = "add table t; add chain t c { type filter hook input priority 0; }; "
        job[0].namespace.run("nft", rules + "add rule t c iif eth0 tcp dport != 2345 drop")
    else:
        job[1].command[:2] = dropin.REAL
    job.start().wait_for_marks("up", 2)
    # The first host's rank has ended, and its store must outlast the other's.
    wait_until(lambda: not any("python -u" in line for line in job[0].commands()), job.logs)
    assert job[0].code is None
    job.mark("go")
    job.expect(0)
    for host in job.hosts if "reach" in why else job.hosts[:1]:
        assert re.search(
            f"warning: This host is supervised alone, as {why}.*max_restarts", host.log
        )
    assert "Traceback" not in job[0].log


@pytest.mark.full
def test_preflight_and_ready_ranks_work_with_torchruns_logs(cluster):
    script = """
        import os, sys, marks, torch.distributed as dist
        count = os.environ["TORCHELASTIC_RESTART_COUNT"]
        # torchrun's tee would put its prefix between the parts of a line.
        sys.stdout.write(f"attempt {count} {sys.argv[1]}\\n")
        marks.mark("parent" + count, open("/proc/self/cmdline").read())
        dist.init_process_group("gloo")
        marks.await_marks("go")
        if (count, marks.RANK) == ("0", 1):
            raise ValueError
        dist.barrier()
        dist.destroy_process_group()
    """
    env = {"TRAINLAUNCH_PREFLIGHT": "true", "TRAINLAUNCH_WARM_START": "true"}
    env |= {"TRAINLAUNCH_MAX_RESTARTS": "1", "TRAINLAUNCH_RUNNER": "mpi"}
    job = dropin.prepare(cluster, script, *C10D, "--tee=1", "--log-dir=logs", hosts=2, env=env)
    for host in job.hosts:
        host.command.append("device=${local_rank}")
        host.start()
    for host in job.hosts:
        host.wait_for_log("The next attempt's ranks are ready")
    job.mark("go")
    job.expect(0)
    assert all("ready_rank" in command for command in job.marks("parent1").values())
    for host in job.hosts:
        assert "Starting the preflight" in host.log
        assert "no effect under trainlaunch torchrun: runner." in host.log
        assert "restarted once, after:\n    Attempt 1: ValueError" in host.log
        for count in (0, 1):
            (file,) = host.base.glob(f"code/logs/4711_*/attempt_{count}/0/stdout.log")
            assert f"attempt {count} device=0\n" in file.read_text()
            assert host.stdout.count(f"[default0]:attempt {count} device=0\n".encode()) == 1


@pytest.mark.parametrize("name", [in_full("SIGINT"), "SIGUSR1"])
def test_ranks_get_the_signal_that_torchrun_would_pass_on(cluster, name):
    name = name if name == "SIGINT" else listed_signal().name
    script = f"""
        import signal, marks
        if marks.RANK == 0:
            signal.signal(signal.{name}, signal.default_int_handler)
            try:
                marks.mark("up")
                marks.forever()
            except KeyboardInterrupt:
                marks.mark("saved")
        else:
            marks.mark("up")
            marks.forever()
    """
    env = {"PET_SIGNALS_TO_HANDLE": "SIGTERM,SIGUSR1"}
    job = dropin.prepare(cluster, script, "--nproc-per-node=2", "--max-restarts=3", env=env).start()
    job.wait_for_marks("up", 2).signal(signal.Signals[name])
    assert job.expect(143).marks("saved") == {0: None}
    assert (
        last_words(job[0]) == f"The job was stopped ({name} on algo-1).\n  Rank 0 ended cleanly.\n"
    )


@pytest.mark.full
def test_a_job_that_is_started_twice_waits_until_it_is_stopped(cluster):
    """Its hosts' heartbeats keep a second copy out."""
    beats = "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=5"
    script = "import marks\nmarks.mark(marks.os.uname().nodename)\nmarks.forever()"
    env = {"PET_SIGNALS_TO_HANDLE": "SIGUSR1"}
    job = dropin.prepare(cluster, script, *C10D, beats, "--nnodes=1", hosts=2, env=env)
    job[1].start().job.wait_for_marks("algo-2")
    job[0].start().wait_for_log("at algo-2:29400. This host has not been let in.")
    number = listed_signal()
    job[0].signal(number)
    assert job[0].wait().code == 143
    assert last_words(job[0]).startswith(f"The job was stopped ({number.name} on algo-1).")
    assert job.marks("algo-1") == {}


def test_the_launcher_can_log_an_exception():
    code = """if True:
        from trainlaunch.restart.warm.torchrun import leave_out_tensors
        leave_out_tensors()
        from torch.distributed.run import logger
        try:
            1 / 0
        except ZeroDivisionError:
            logger.exception("At the exit barrier")
    """
    done = subprocess.run([BIN / "python", "-c", code], capture_output=True, text=True, check=True)
    assert done.stderr.endswith("ZeroDivisionError: division by zero\n")
    assert "Logging error" not in done.stderr


def test_hosts_that_never_come_get_a_reason(cluster):
    job = dropin.prepare(cluster, "pass", *STATIC, "--rdzv-conf=timeout=1", hosts=2)
    job[0].start()
    assert re.match(
        r"The torchrun .*Timed out.*\nThe hosts did not meet", last_words(job.expect(1)[0])
    )


def test_an_elastic_job_is_handed_to_the_real_torchrun(cluster):
    script = "import os, marks\nmarks.mark('parent', os.getppid())\nraise SystemExit(7)"
    options = ["--nnodes=1:2", "--rdzv-backend=c10d", "--rdzv-endpoint=algo-1"]
    job = dropin.prepare(cluster, script, *options, "--rdzv-conf=last_call_timeout=1").start()
    assert job.expect(1).marks("parent") == {0: 1}
    (line,) = re.findall("trainlaunch: .*", job[0].log)
    assert line.endswith("torchrun: --nnodes=1:2 is elastic, so the job is not supervised.")


@pytest.mark.parametrize(
    ("option", "code", "words"),
    [("--help", 0, "--nproc-per-node"), ("--nproc-per-nod-e=2", 2, "unrecognized arguments")],
)
def test_the_usage_is_torchruns_own(cluster, option, code, words):
    log = dropin.prepare(cluster, "pass", option).start().expect(code)[0].log
    assert log.startswith("usage: trainlaunch torchrun")
    assert words in log
    assert "trainlaunch: " not in log
