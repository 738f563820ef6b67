"""The first step of examples/compiled_step, in a cold job and in the job after it.

Usage, as root: python benchmarks/compile_cache.py [RUNS]
Every job runs on a new host, and keeps only what SageMaker would keep for it.
"""

import re
import resource
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))

from harness import Cluster, examples, sandbox

PLACES = {
    "Warm pool": {"SAGEMAKER_MANAGED_WARMPOOL_CACHE_DIRECTORY": "/opt/ml/pool"},
    "`checkpoints`": {"TRAINLAUNCH_COMPILE_CACHE": "checkpoints"},
}


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(job) -> tuple[float, float, float]:
    start, cpu = time.perf_counter(), cpu_seconds()
    examples.finish(job.start())
    first_step = float(re.search(r"^step=1 .* seconds=(\S+)", job[0].log, re.MULTILINE)[1])
    return first_step, time.perf_counter() - start, cpu_seconds() - cpu


def two_jobs(env: dict[str, str]) -> list[tuple[float, float, float]]:
    with tempfile.TemporaryDirectory() as root, closing(Cluster(Path(root))) as cluster:
        first, second = (examples.prepare(cluster, "compiled_step", hosts=1, env=env) for _ in "12")
        cold = measure(first)
        examples.sync_checkpoints(first, second)
        if (pool := first[0].base / "pool").exists():
            pool.rename(second[0].base / "pool")
        return [cold, measure(second)]


def main() -> None:
    sandbox.enter()
    count = int(sys.argv[1]) if sys.argv[1:] else 3
    print("| Cache | Job | First step, s | Whole job, s | Whole job, CPU s |")
    print("|---|---|---|---|---|")
    for place, env in PLACES.items():
        runs = [two_jobs(env) for _ in range(count)]
        for index, job in enumerate(("cold", "second")):
            medians = map(statistics.median, zip(*(run[index] for run in runs), strict=True))
            cells = " | ".join(f"{median:.1f}" for median in medians)
            print(f"| {place} | {job} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
