"""Plain DDP, with a snapshot that rank 0 writes."""

import os
import signal
from itertools import islice

import torch
import torch.distributed as dist
import workload
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

SNAPSHOT = f"{workload.CHECKPOINTS}/snapshot.pt"


def train():
    stops = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    net, data, step = workload.Net(), workload.dataset(), 0
    optimizer = torch.optim.Adam(net.parameters(), lr=workload.RATE)
    if os.path.exists(SNAPSHOT):
        snapshot = torch.load(SNAPSHOT)
        net.load_state_dict(snapshot["model"])
        optimizer.load_state_dict(snapshot["optimizer"])
        step = snapshot["step"]
    model = DistributedDataParallel(net)
    loader = DataLoader(data, workload.BATCH, sampler=DistributedSampler(data))

    for epoch in range(step // len(loader), workload.EPOCHS):
        loader.sampler.set_epoch(epoch)
        for batch in islice(loader, step % len(loader), None):
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            stopping = torch.tensor(len(stops))
            dist.all_reduce(stopping)
            if (stopping or step % len(loader) == 0) and dist.get_rank() == 0:
                state = {"model": net.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save({**state, "step": step}, SNAPSHOT)
            if stopping:
                return
    workload.publish(net)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
    dist.destroy_process_group()
