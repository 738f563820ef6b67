"""Hosts under the process runner that share their fate, and ranks of theirs that cannot meet."""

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


def test_with_max_restarts_hosts_restart_together_even_without_a_process_group(cluster):
    script = """
        import marks, os
        count = os.environ["TORCHELASTIC_RESTART_COUNT"]
        marks.mark("up" + count)
        marks.await_marks("up" + count, 2)
        if (count, marks.HOST) == ("0", "algo-2"):
            raise ValueError("only here")
        if count == "0":
            marks.forever()
    """
    job = cluster.run(script, hosts=2, settings={"max_restarts": 1}).expect(0)
    for host in job.hosts:
        assert "ValueError: only here\n  rank 1 on algo-2" in host.log
        assert host.log.count("Restarting all ranks") == 1


def test_with_hang_timeout_a_host_that_is_done_waits_for_one_that_trains_alone(cluster):
    script = """
        import marks, time
        end = time.monotonic() + 4 * marks.RANK
        while time.monotonic() < end:
            sum(range(1000))
    """
    job = cluster.run(script, hosts=2, settings={"hang_timeout": 2}).expect(0)
    assert "No progress" not in job[0].log + job[1].log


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
