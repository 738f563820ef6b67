"""Hosts under the process runner whose ranks form one world, or fail to."""

import pytest
from harness.nested import nested_job

JOIN = """
    import os, marks, torch, torch.distributed as dist
    dist.init_process_group("gloo", {})
"""


def test_a_crash_and_a_hang_restart_the_ranks_of_all_hosts(cluster):
    body = """
        count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if (count, rank) == (0, 3):
            raise ValueError("right after joining")
        if (count, rank) == (1, 2):
            time.sleep(999)
        step()
        marks.mark("trained", count)
    """
    settings = {"max_restarts": 2, "hang_timeout": 3}
    job = nested_job(cluster, "fork", body, hosts=2, settings=settings).expect(0)
    assert job.marks("trained") == dict.fromkeys(range(4), 2)
    for host in job.hosts:
        assert "ValueError: right after joining\n" in host.log
        assert "rank 3 on algo-2, work.py:4 in work (attempt 1 of 3)" in host.log
        assert "rank 2 did not arrive, and ranks 0-1, 3 wait in all_reduce" in host.log
        assert "rank 2 on algo-2, work.py:6 in work (attempt 2 of 3)" in host.log


@pytest.mark.full
def test_hosts_that_train_alone_end_as_they_would_without_the_settings(cluster):
    script = """
        import marks, torch.distributed as dist
        dist.init_process_group("gloo", "tcp://localhost:29500", rank=0, world_size=1)
        if marks.HOST == "algo-2":
            raise ValueError("only here")
        marks.await_marks("go")
    """
    job = cluster.start(script, hosts=2, settings={"max_restarts": 1, "hang_timeout": 1})
    job[1].wait()
    job.mark("go")
    assert [host.code for host in job.wait().hosts] == [0, 1]
    assert "Restarting" not in job[1].log
    for host in job.hosts:
        assert host.log.count("hang_timeout and max_restarts had no effect") == 1


def test_two_hosts_that_claim_one_rank_are_told_so_without_any_setting(cluster):
    job = cluster.start(JOIN.format("rank=1, world_size=2"), hosts=2)
    for host in job.hosts:
        host.wait_for_log("2 hosts (algo-1, algo-2) claim rank 1 of 2 at algo-1:7777.")
    job.signal()
    job.expect(143)


def test_a_missing_rank_is_in_the_log_and_then_in_the_reason(cluster):
    script = JOIN.format("rank=marks.RANK, world_size=3")
    job = cluster.run(script, hosts=2, settings={"hang_timeout": 3}).expect(1)
    finding = "2 of 3 ranks came to the rendezvous at algo-1:7777. It lacks rank 2, and ranks 0-1"
    for host in job.hosts:
        assert host.reason.startswith(f"No progress for 3 s: {finding}")
        assert "network" not in host.reason
