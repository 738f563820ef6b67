"""Ranks that disagree on a collective."""

import pytest
from harness.cases import in_full
from harness.cluster import ANY_LAUNCHER

pytestmark = pytest.mark.any_backend

SCRIPT = """
    import backend, marks, torch, torch.distributed as dist
    import torch.distributed._functional_collectives as functional
    dist.init_process_group(backend.NAME)
    size, rank = dist.get_world_size(), marks.RANK
    uneven = [n + 1 for n in range(size)]
    received = backend.ones(size * (rank + 1))
    dist.all_to_all_single(received, backend.ones(sum(uneven)), [rank + 1] * size, uneven)
    if rank == 1:
        {odd}
    else:
        dist.all_reduce(backend.ones(4))
    marks.mark("past")
    dist.barrier() if rank == 1 else dist.all_reduce(backend.ones(4))
    backend.finish(), marks.forever()  # NCCL may let unlike calls through, with wrong values.
"""
BROADCAST = "dist.broadcast(backend.ones(4), 0)"


def disagree(cluster, odd, hosts=2, **settings):
    job = cluster.run(SCRIPT.format(odd=odd), runner=ANY_LAUNCHER, hosts=hosts, settings=settings)
    assert len({(host.code, host.failure) for host in job.hosts}) == 1
    assert job[0].code != 0
    return job


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [({"hang_timeout": 3}, "float"), in_full({"check_order": True}, "float32")],
    ids=str,
)
def test_another_operation(cluster, settings, dtype):
    job = disagree(cluster, BROADCAST, hosts=3, **settings)
    assert job[0].reason.startswith(
        f"Ranks disagree on collective #2: rank 1 called broadcast({dtype}[4]) at train.py:9 in "
        f"<module>, but ranks 0, 2 called all_reduce({dtype}[4]) at train.py:11 in <module>.\n"
        "  rank 1 on algo-2, train.py:9"
    )


@pytest.mark.parametrize(
    ("odd", "named", "other"),
    [
        # Gloo aborts rank 0, whose recorder goes with it.
        (
            "functional.all_reduce(backend.ones(400), 'sum', dist.group.WORLD).wait()",
            "float[400]",
            {"gloo": " with smaller tensors", "nccl": "(float[4])"},
        ),
        # The same number of bytes, so Gloo lets it pass and the ranks hang only later.
        in_full(
            "dist.all_reduce(backend.ones(4, dtype=torch.int32))",
            "int[4]",
            dict.fromkeys(["gloo", "nccl"], "(float[4])"),
        ),
    ],
    ids=["shape", "dtype"],
)
def test_other_tensors(cluster, backend, odd, named, other):
    reason = disagree(cluster, odd, hang_timeout=3)[0].reason
    assert f"collective #2: rank 1 called all_reduce({named}) at train.py:9" in reason
    assert f"but rank 0 called all_reduce{backend.pick(**other)} at train.py:11" in reason


@pytest.mark.full
def test_check_order_lets_no_rank_past(cluster):
    job = disagree(cluster, "dist.all_reduce(backend.ones(4, dtype=torch.int32))", check_order=True)
    assert "rank 1 called all_reduce(int32[4]) at train.py:9" in job[0].reason
    assert not job.marks("past")


@pytest.mark.full
def test_check_order_passes_all_that_is_legal_and_sees_compiled_calls(cluster):
    script = """
        import backend, marks, torch, torch.distributed as dist
        import torch.distributed._functional_collectives as functional
        dist.init_process_group(backend.NAME)
        (dist.recv if marks.RANK else dist.send)(backend.ones(1), 1 - marks.RANK)
        model = torch.nn.Linear(2, 2, device=backend.DEVICE)
        model = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(3):
            model(backend.ones(2) * marks.RANK).sum().backward()
        dist.all_gather_object([None, None], "x" * 99 * marks.RANK)
        dist.gather(backend.ones(1), None if marks.RANK else [backend.ones(1), backend.ones(1)])
        dist.reduce_scatter_tensor(backend.ones(1), backend.ones(2))
        with torch.inference_mode():
            dist.all_reduce(backend.ones(1), async_op=True).wait()
        dist.barrier()
        marks.mark("gradient", model.module.weight.grad[0, 0].item())
        @torch.compile(backend="aot_eager", fullgraph=True)
        def total(values):
            return functional.all_reduce(values, "sum", dist.group.WORLD) + 1
        total(backend.ones(3 + marks.RANK))
    """
    job = cluster.run(script, runner=ANY_LAUNCHER, hosts=2, settings={"check_order": True}).expect(
        1
    )
    assert job.marks("gradient") == {0: 1.5, 1: 1.5}
    assert "rank 1 called all_reduce(float32[4]) at train.py:1" in job[0].reason


@pytest.mark.full
def test_check_order_waits_as_long_as_the_group_would(cluster):
    script = """
        import backend, datetime, marks, torch, torch.distributed as dist
        dist.init_process_group(backend.NAME)
        group = dist.new_group(timeout=datetime.timedelta(seconds=5))
        dist.barrier()
        if marks.RANK:
            marks.forever()
        dist.all_reduce(backend.ones(1), group=group)
    """
    job = cluster.run(script, runner=ANY_LAUNCHER, hosts=2, settings={"check_order": True}).expect(
        1
    )
    assert job[0].reason.startswith(
        "torch's own timeout ran out: rank 1 did not arrive, and rank 0 waits in all_reduce at "
        "train.py:7"
    )
