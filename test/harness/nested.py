"""Jobs whose entry point starts two ranks a host itself, in each of the usual ways."""

import textwrap

RANKS = """
    import ctypes, json, os, signal, sys, time
    import marks, torch, torch.distributed as dist
    import work

    HOSTS = json.loads(os.environ["SM_HOSTS"])

    def main(index):
        rank = marks.RANK = 2 * HOSTS.index(os.environ["SM_CURRENT_HOST"]) + index
        dist.init_process_group("gloo", rank=rank, world_size=2 * len(HOSTS))
        dist.barrier()
        vars(work).update({k: v for k, v in globals().items() if k.isalpha() and k != "work"})
        work.work(rank)

    def step():
        dist.all_reduce(torch.ones(4))

    if __name__ == "__main__":
        main(int(os.environ["LOCAL_RANK"]))
"""
_SPAWN = """
    import ranks, torch.multiprocessing as mp
    if __name__ == "__main__":
        mp.start_processes(ranks.main, nprocs=2, start_method="{}")
"""
LAUNCHERS = {
    "torchrun": """
        #!/bin/sh
        set -e
        export PYTHONPATH=/opt/ml/code
        torchrun --nproc-per-node 2 ranks.py
        touch "$SM_MODEL_DIR/next-line"
    """,
    "spawn": _SPAWN.format("spawn"),
    "fork": _SPAWN.format("fork"),
    # As Lightning does it: rank 0 starts the others, and kills all when one has failed.
    "rank-0": """
        import os, subprocess, sys, threading
        env = {**os.environ, "LOCAL_RANK": "1"}
        child = subprocess.Popen([sys.executable, "ranks.py"], env=env)
        observe = lambda: child.wait() and os.kill(os.getpid(), 9)
        threading.Thread(target=observe, daemon=True).start()
        import ranks
        ranks.main(0)
    """,
}


def nested_job(cluster, launcher, body, functions="", files=None, **options):
    """Each rank runs `body` in `work(rank)`, which follows `functions` in work.py."""
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    work = f"{textwrap.dedent(functions)}def work(rank):\n{body}\n"
    program = "go.sh" if launcher == "torchrun" else "train.py"
    files = {"ranks.py": RANKS, "work.py": work, **(files or {})}
    return cluster.start(LAUNCHERS[launcher], program=program, files=files, **options)
