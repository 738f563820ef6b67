"""The CPU time that counting steps and sampling stacks cost inside a rank."""

import statistics

from training.jobs import Jobs, record, run_together

STEP, FIRST, STEPS = 0.05, 100, 600
# All that is watched in a step, and no more: a backward pass would only add noise.
SCRIPT = f"""
    import time, marks, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.zeros(1)
    optimizer = torch.optim.SGD([weight], lr=0.01)
    marks.mark("ready")
    marks.await_marks("go")
    used = [time.process_time()]
    for _ in torch.utils.data.DataLoader(range({STEPS}), batch_size=None):
        time.sleep({STEP})
        dist.all_reduce(weight.grad)
        optimizer.step()
        used.append(time.process_time())
    marks.mark("used", [used[{FIRST}] - used[0], used[-1] - used[{FIRST}]])
    dist.barrier()
    dist.destroy_process_group()
"""
PARTS = {f"The first {FIRST} steps": FIRST, f"The next {STEPS - FIRST}": STEPS - FIRST}


def _per_step(job):
    ranks = job.expect(0).marks("used").values()
    return [statistics.mean(used[n] for used in ranks) / s for n, s in enumerate(PARTS.values())]


def _pair(turn):
    """The two jobs' steps interleave, as the machine's speed drifts by more than the cost."""
    with Jobs() as jobs:
        off, on = (
            jobs.cluster.prepare(
                SCRIPT, hosts=2, runner="torchrun", settings=settings, env={"OMP_NUM_THREADS": "1"}
            )
            for settings in ({"probe": False}, {})
        )
        run_together([on, off] if turn % 2 else [off, on])
        assert record(on)["training"]["steps"] == STEPS, on.logs()
        return zip(_per_step(off), _per_step(on), strict=True)


def measure(options):
    runs = [_pair(turn) for turn in range(options.runs or 5)]
    print(f"| CPU time a step | `probe=false` | Default | Cost, of a {1000 * STEP:.0f} ms step |")
    print("|---|---|---|---|")
    for title, pairs in zip(PARTS, zip(*runs, strict=True), strict=True):
        off, on = (1e6 * statistics.median(side) for side in zip(*pairs, strict=True))
        costs = [(watched - plain) / STEP for plain, watched in pairs]
        cost = f"{statistics.median(costs):.2%} ({min(costs):.2%} to {max(costs):.2%})"
        print(f"| {title} | {off:.0f} µs | {on:.0f} µs | {cost} |")
