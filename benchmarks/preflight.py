"""What the preflight adds to a job of 2 hosts x 2 ranks: python benchmarks/preflight.py [RUNS]

One start-up is a whole job whose script makes one all-reduce. The aim: at most that, plus 3 s.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""
LEVELS = ("false", "true")


def measure(level: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(SCRIPT)
        command = [sys.executable, "-m", "trainlaunch", "run", script, f"--output={folder}/output"]
        command += ["--hosts=2", "--processes-per-host=2", f"--set=preflight={level}"]
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return time.perf_counter() - start


def main() -> None:
    count = int(sys.argv[1]) if sys.argv[1:] else 3
    measure("false")  # Fills the page cache.
    runs = [[measure(level) for level in LEVELS] for _ in range(count)]
    medians = [statistics.median(times) for times in zip(*runs, strict=True)]
    print("| `preflight` | Job, s | Added, s |\n|---|---|---|")
    for level, seconds in zip(LEVELS, medians, strict=True):
        print(f"| `{level}` | {seconds:.1f} | {seconds - medians[0]:.1f} |")
    print(f"\nThe aim for `true`: at most {medians[0] + 3:.1f} s added.")


if __name__ == "__main__":
    main()
