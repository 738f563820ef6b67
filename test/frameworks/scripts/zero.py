"""DeepSpeed with ZeRO stage 2, where each rank saves its own part of the optimizer."""

import signal
from itertools import islice

import deepspeed
import torch
import torch.distributed as dist
import workload
from torch.utils.data import DataLoader, DistributedSampler

CONFIG = {
    "train_micro_batch_size_per_gpu": workload.BATCH,
    "optimizer": {"type": "Adam", "params": {"lr": workload.RATE, "torch_adam": True}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
}

# On a CPU it would first compile a kernel that only inference uses, for a minute on each host.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def main():
    stops = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    net, data = workload.Net(), workload.dataset()
    engine, *_ = deepspeed.initialize(model=net, model_parameters=net.parameters(), config=CONFIG)
    engine.load_checkpoint(workload.CHECKPOINTS)
    loader = DataLoader(data, workload.BATCH, sampler=DistributedSampler(data))

    for epoch in range(engine.global_steps // len(loader), workload.EPOCHS):
        loader.sampler.set_epoch(epoch)
        for batch in islice(loader, engine.global_steps % len(loader), None):
            engine.backward(engine(**batch)["loss"])
            engine.step()
            stopping = torch.tensor(len(stops))
            dist.all_reduce(stopping)
            if stopping or engine.global_steps % len(loader) == 0:
                engine.save_checkpoint(workload.CHECKPOINTS)
            if stopping:
                return
    workload.publish(net)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
