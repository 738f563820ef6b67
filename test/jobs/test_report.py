"""What real hosts write, `trainlaunch report` opens."""

import json
import signal
import subprocess
import tarfile

from harness.cluster import BIN
from harness.waiting import wait_until

from trainlaunch.record.reading import read_records
from trainlaunch.serial import dump


def trainlaunch(*arguments, **options):
    command = [BIN / "trainlaunch", *arguments]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def test_a_local_run_that_restarted(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, pathlib\n"
        "tried = pathlib.Path(os.environ['SM_MODEL_DIR'], 'tried')\n"
        "if not tried.exists():\n"
        "    tried.touch()\n"
        "    raise ValueError('<b>shard 17</b>')\n"
    )
    trainlaunch("run", "train.py", "--set=max_restarts=1", "--output=out", cwd=tmp_path)
    (record,), problems = read_records(tmp_path / "out")
    written = (tmp_path / "out/data/trainlaunch/algo-1.json").read_text()
    assert (json.dumps(dump(record)), problems) == (written, [])

    text = trainlaunch("report", "out", cwd=tmp_path)
    assert text.startswith("local: succeeded (exit code 0)\n")
    assert "train, attempt 1: failed" in text
    assert "ValueError: <b>shard 17</b>\n      rank 0 on algo-1, train.py:5 in <module>" in text
    assert "train, attempt 2: succeeded" in text
    trainlaunch("report", "out", "--html", cwd=tmp_path)
    assert "&lt;b&gt;shard 17" in (tmp_path / "trainlaunch-report.html").read_text()


def test_the_archive_of_a_job_with_a_killed_host(cluster, tmp_path):
    script = """
        import os, signal
        if os.environ["SM_CURRENT_HOST"] == "algo-2":
            print("step 1 done")
            signal.pause()
    """
    job = cluster.start(script, hosts=2)
    job[1].wait_for_log("step 1 done")
    job[0].wait()
    job[1].signal(signal.SIGKILL)
    job[1].wait()
    with tarfile.open(tmp_path / "output.tar.gz", "w:gz") as archive:
        for host in job.hosts:
            archive.add(host.base / "output/data", ".")
    wait_until(lambda: "test-job: unknown\n" in trainlaunch("report", tmp_path / "output.tar.gz"))
    text = trainlaunch("report", tmp_path / "output.tar.gz")
    assert "Stale record from algo-2: killed or cut off in train, attempt 1." in text
    assert trainlaunch("report", job[0].base).count("No record from algo-2") == 1
