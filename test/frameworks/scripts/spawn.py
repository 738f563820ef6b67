"""mp.spawn. No variable tells a worker's rank: only its call of init_process_group does."""

import json
import os

import ddp
import torch.distributed as dist
import torch.multiprocessing as mp


def worker(index, first_rank, world_size):
    dist.init_process_group("gloo", rank=first_rank + index, world_size=world_size)
    ddp.train()
    dist.destroy_process_group()


if __name__ == "__main__":
    hosts, world_size = json.loads(os.environ["SM_HOSTS"]), int(os.environ["TEST_RANKS"])
    per_host = world_size // len(hosts)
    first_rank = hosts.index(os.environ["SM_CURRENT_HOST"]) * per_host
    mp.spawn(worker, args=(first_rank, world_size), nprocs=per_host)
