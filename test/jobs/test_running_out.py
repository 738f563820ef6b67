"""Jobs that run out of memory, shared memory, disk or inodes."""

import json
import random
import re

import pytest
from harness import dropin, shortages
from harness.cases import in_full
from harness.gpus import COMPUTING, StandInGpus
from harness.shortages import DISK
from harness.waiting import wait_until


def run(cluster, scenario, **options):
    with scenario.limiting(cluster.prepare(scenario.script, **options)) as job:
        return job.start().wait()[0]


def findings(host):
    record = json.loads((host.base / "output/data/trainlaunch/algo-1.json").read_text())
    return record["findings"]


def dice():
    return random.Random(1)


def test_a_list_of_outputs_is_named_with_its_size(cluster):
    host = run(cluster, shortages.tensor_leak(dice(), "list"))
    assert host.code == 1
    step = re.match(
        r"Rank 0 ran out of memory at step (\d+), asking for [\d.]+ MiB at train.py:\d+\.\n",
        host.reason,
    )[1]
    held = re.search(
        r"Of [\d.]+ .iB: (\d+)\S* MiB in `all_outputs` \(train.py, in train; (\d+) tensors\)",
        host.reason,
    )
    assert int(held[1]) > 200
    assert abs(int(held[2]) - int(step)) <= 1
    assert "`all_outputs` holds many tensors, which looks like a leak" in host.reason
    assert "DefaultCPUAllocator" in host.failure


@pytest.mark.full
@pytest.mark.parametrize("how", sorted(shortages.HOARDS.keys() - {"list"}))
def test_other_ways_to_hoard(cluster, how):
    scenario = shortages.tensor_leak(dice(), how)
    host = run(cluster, scenario)
    assert scenario.is_explained_by(host.reason), host.reason


@pytest.mark.parametrize(
    "make",
    [
        shortages.large_model,
        in_full(shortages.large_batch),
        in_full(shortages.rank_leak),
        in_full(shortages.child_leak),
        shortages.shared_memory,
        in_full(shortages.no_inodes),
    ],
)
def test_the_kind_and_the_owner_are_named(cluster, make):
    scenario = make(dice())
    host = run(cluster, scenario)
    assert scenario.is_explained_by(host.reason), host.reason


def test_a_leaking_worker_is_warned_of_twice_and_named_at_the_kill(cluster):
    host = run(cluster, shortages.worker_leak(dice(), seconds=40))
    grew = r"(?i)data-loader workers? of rank 0 grew to [\d.]+ MiB in .*, by [\d.]+ MiB a second"
    assert host.reason.startswith("Out of memory: the kernel killed a process.")
    assert re.search(grew, host.reason), host.reason
    assert "the cgroup's limit of 900 MiB" in host.reason
    first, urgent = findings(host)
    assert (first["kind"], first["rank"], first["host"]) == ("memory_growth", 0, "algo-1")
    assert "will run out of memory in about" in first["message"]
    assert "will run out of memory in only" in urgent["message"]
    assert re.search(grew, first["message"])
    assert host.log.count("warning: The job on algo-1 will run out of memory") == 2


@pytest.mark.parametrize(
    "how", ["torch", *(in_full(it) for it in ("file", "numpy", "gzip", "tidy"))]
)
def test_a_full_disk_is_named_and_the_job_is_not_restarted(cluster, how):
    host = run(cluster, shortages.full_disk(dice(), how=how), settings={"max_restarts": 2})
    assert re.match(
        rf"The disk at {DISK} is full: it holds only 8 MiB. "
        rf"Rank 0 was writing {DISK}/step-\d+.pt.\nThen",
        host.reason,
    ), host.reason
    assert "not restarted while its disk is full" in host.reason
    assert "Restarting" not in host.log


def test_a_job_that_has_made_room_is_restarted(cluster):
    script = f"""
        import os
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            path = "{DISK}/last.tmp"
            try:
                with open(path, "wb") as file:
                    file.write(bytes(2**24))
            finally:
                os.remove(path)
    """
    job = cluster.prepare(script, settings={"max_restarts": 1})
    job[0].setup.append(f"mount -t tmpfs -o size=8m tmpfs {DISK}")
    log = job.start().expect(0)[0].log
    assert (
        f"The disk at {DISK} was full: it holds only 8 MiB. Rank 0 was writing {DISK}/last.tmp."
        in log
    )


def on_a_small_disk(cluster, script, **options):
    job = cluster.prepare(script, **options)
    job[0].setup.append(f"mount -t tmpfs -o size=8m tmpfs {DISK}")
    return job.start().expect(1)[0].reason


@pytest.mark.full
def test_a_distributed_checkpoint_that_fills_the_disk(cluster):
    script = f"""
        import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        dist.init_process_group("gloo")
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3)))
        for step in range(9):
            dcp.save(model.state_dict(), checkpoint_id=f"{DISK}/step-{{step}}")
    """
    reason = on_a_small_disk(cluster, script, runner="torchrun", ranks=2)
    assert re.match(rf"The disk at {DISK} is full: .* was writing {DISK}/step-2", reason), reason


@pytest.mark.full
def test_a_save_that_removes_what_it_could_not_finish(cluster):
    script = f"""
        import os, torch
        path = "{DISK}/last.tmp"
        try:
            torch.save(torch.ones(2**22), path)
        except RuntimeError as error:
            failure = str(error)
        os.remove(path)
        raise RuntimeError(failure)
    """
    assert on_a_small_disk(cluster, script).startswith(f"The disk at {DISK} was probably full")


def test_an_error_about_something_else_comes_before_the_full_disk(cluster):
    script = f"""
        import logging
        logging.basicConfig(filename="{DISK}/train.log")
        logging.raiseExceptions = False
        logging.warning("x" * 2**24)
        raise ValueError("bad row")
    """
    reason = on_a_small_disk(cluster, script)
    assert reason.startswith("ValueError: bad row\n")
    assert f"The disk at {DISK} is full" in reason


@pytest.mark.parametrize("then", ["raise RuntimeError('no uploader')", in_full("pass")])
def test_a_child_that_is_killed_for_memory_is_named_whatever_the_script_does(cluster, then):
    scenario = shortages.child_leak(dice(), seconds=6)
    scenario.code["each_step"] = f"""
        if uploader.poll():
            {then}
            time.sleep(10)
            break
    """
    host = run(cluster, scenario)
    assert re.search(r"(?s)kernel (has )?killed a process.* child of rank 0 grew", host.log)


@pytest.mark.full
def test_data_that_is_loaded_once_is_not_called_a_leak(cluster):
    script = """
        import torch
        data = [torch.ones(2**20) for _ in range(80)]
        torch.empty(2**45)
    """
    reason = cluster.run(script).expect(1)[0].reason
    assert "`data` holds many tensors. If they are your data" in reason


def test_a_full_disk_that_the_job_only_reads_is_not_blamed(cluster):
    job = cluster.prepare(f"path = '{DISK}/data'\nfile = open(path)\nraise ValueError('bad row')")
    job[0].setup += [
        f"mount -t tmpfs -o size=1m tmpfs {DISK}",
        f"head -c 1M /dev/zero > {DISK}/data",
    ]
    assert job.start().expect(1)[0].reason.startswith("ValueError: bad row\n")


def test_another_hosts_next_save_is_warned_of_by_the_leader(cluster):
    script = f"""
        import os, time, torch, marks
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        for step in range(1, 10**5):
            optimizer.step()
            time.sleep(0.1)
            if marks.RANK == 1 and step in (40, 80):
                torch.save(torch.ones(2**20), f"{DISK}/{{step}}.pt")
    """
    job = dropin.prepare(cluster, script, *dropin.C10D, hosts=2)
    for host in job.hosts:
        host.setup.append(f"mount -t tmpfs -o size=10m tmpfs {DISK}")
    job.start()[0].wait_for_log(f"The disk at {DISK} on algo-2 has no room for the next save")
    assert re.search(r"It has 1.9\d* MiB left of 10 MiB, and a save takes 4.0\d* MiB", job[0].log)


@pytest.mark.full
def test_a_gpu_that_fills_is_warned_of(cluster, tmp_path):
    script = """
        import time, marks, torch
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        while not time.sleep(0.1):
            optimizer.step()
            marks.mark("stepped")
    """
    gpus = StandInGpus(tmp_path / "driver", COMPUTING)
    gpus.set(0, used=40_000)
    host = cluster.start(script, env=gpus.environ).wait_for_marks("stepped")[0]
    before = gpus.readings

    def is_warned_of():
        gpus.set(0, used=min(80_000, 40_000 + 1500 * (gpus.readings - before)))
        return "GPU 0 on algo-1, of rank 0, will run out of memory" in host.log

    wait_until(is_warned_of, lambda: host.log)


def test_a_secret_in_a_variable_stays_out_of_the_reason(cluster):
    script = f"""
        import os
        key = os.environ["HF_TOKEN"]
        with open(f"{DISK}/{{key}}.bin", "wb") as file:
            file.write(bytes(2**21))
    """
    job = cluster.prepare(script, env={"HF_TOKEN": "hf_wJalrXUtnFEMIK7MDENG"})
    job[0].setup.append(f"mount -t tmpfs -o size=1m tmpfs {DISK}")
    host = job.start().expect(1)[0]
    assert host.reason.startswith(
        f"The disk at {DISK} is full: it holds only 1 MiB. Rank 0 was writing"
    )
    assert "wJalr" not in host.failure + host.log


def test_a_disk_with_room_is_not_blamed_for_another_lack_of_space(cluster):
    script = """
        log = open("train.log", "w")
        with open("/dev/full", "w") as file:
            file.write("a")
    """
    assert cluster.run(script).expect(1)[0].reason.startswith("OSError: [Errno 28]")


def test_a_search_for_the_batch_size_is_no_finding(cluster):
    script = """
        import torch
        size = 2**45
        while True:
            try:
                torch.empty(size)
                break
            except RuntimeError:
                size //= 2**10
        raise ValueError("no labels")
    """
    assert cluster.run(script).expect(1)[0].reason.startswith("ValueError: no labels\n")


def test_the_search_runs_none_of_the_scripts_code_and_keeps_the_exit(cluster):
    script = """
        import os, sys, torch

        def trap(*_, **__):
            if armed:
                print("the script's code ran", flush=True)
                os._exit(99)

        class Meta(type):
            __eq__ = __instancecheck__ = __subclasscheck__ = __getattr__ = trap
            __hash__ = lambda self: trap() or 1

        class Odd(list, metaclass=Meta):
            __iter__ = __len__ = __bool__ = __eq__ = __hash__ = __getattribute__ = __repr__ = trap
            __dict__ = __class__ = property(trap)

        class Wrapped(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, arguments=(), options=None):
                return trap() or super().__torch_function__(function, types, arguments, options)

        armed = False
        kept = Odd(torch.ones(2**22).as_subclass(Wrapped) for _ in range(20))
        with torch.autograd.graph.saved_tensors_hooks(lambda it: it, lambda it: trap() or it):
            loss = torch.ones(9, requires_grad=True).tanh().sum()
        rows = [{"text": str(n)} for n in range(10**6)]
        armed = True
        try:
            torch.empty(2**45)
        except RuntimeError:
            sys.exit(7)
    """
    host = cluster.run(script).expect(7)[0]
    assert "320 MiB in `kept` (train.py; 20 tensors)" in host.reason
    assert "the script's code ran" not in host.log


@pytest.mark.full
def test_warm_up_caches_rotation_and_overflows_are_no_finding(cluster):
    host = run(cluster, shortages.clean(1))
    assert (host.code, findings(host)) == (0, [])
