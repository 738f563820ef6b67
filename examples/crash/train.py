"""Two ranks train a tiny model, until rank 1 meets a bad shard. The README runs this."""

import torch
import torch.distributed as dist


def load_shard(number):
    if number == 17 and dist.get_rank() == 1:
        raise ValueError(f"shard {number} is corrupt")
    return torch.randn(32, 8)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
for number in range(100):
    optimizer.zero_grad()
    model(load_shard(number)).square().mean().backward()
    optimizer.step()
