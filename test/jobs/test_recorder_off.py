"""A flight recorder that is switched off is noticed, and stacks still name the absent rank."""

from harness.cluster import ANY_LAUNCHER

SCRIPT = """
import marks, torch, torch.distributed as dist
dist.init_process_group("gloo")
pending = dist.all_reduce(torch.ones(4), async_op=True) if marks.RANK else marks.forever()
pending.wait()
"""


def test_a_recorder_that_is_switched_off(cluster):
    env, settings = {"TORCH_FR_BUFFER_SIZE": "0"}, {"hang_timeout": 3}
    job = cluster.start(SCRIPT, runner=ANY_LAUNCHER, hosts=1, ranks=2, settings=settings, env=env)
    host = job.expect(1)[0]
    assert "\n  rank 0 on algo-1, marks.py" in host.reason
    assert "Rank 1 may be waiting for one that it does not record, at train.py:4" in host.reason
    assert host.log.count("that of gloo is switched off, so set TORCH_FR_BUFFER_SIZE=2000") == 1
