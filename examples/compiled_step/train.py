"""Compiles a whole data-parallel training step, all-reduce included, into one graph.

The data is generated: random points, labelled by a fixed function.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives

LEARNING_RATE = 0.1


def build_model():
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))


def global_batch(step, size):
    points = torch.randn(size, 16, generator=torch.Generator().manual_seed(step))
    return points, points[:, :4].sum(dim=1, keepdim=True).tanh()


@torch.compile(fullgraph=True)
def train_step(model, weights, points, labels):
    def loss_of(weights):
        return nn.functional.mse_loss(torch.func.functional_call(model, weights, points), labels)

    gradients, loss = torch.func.grad_and_value(loss_of)(weights)
    parts = [gradient.flatten() for gradient in (*gradients.values(), loss)]
    # A functional collective returns a new tensor, so the compiler can trace it and place its wait.
    total = collectives.all_reduce(torch.cat(parts), "sum", dist.group.WORLD)
    *means, mean_loss = (total / dist.get_world_size()).split([len(part) for part in parts])
    for weight, mean in zip(weights.values(), means, strict=True):
        weight -= LEARNING_RATE * mean.view_as(weight)
    return mean_loss


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-per-rank", type=int, default=32)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = build_model().to(device)
    weights = dict(model.state_dict())
    for step in range(args.steps):
        batch = global_batch(step, args.batch_per_rank * world_size)
        points, labels = (part[rank::world_size].contiguous().to(device) for part in batch)
        start = time.perf_counter()
        loss = train_step(model, weights, points, labels).item()
        if rank == 0:
            print(f"step={step + 1} loss={loss:.6f} seconds={time.perf_counter() - start:.3f}")

    if rank == 0:
        torch.save(weights, Path(os.environ["SM_MODEL_DIR"], "model.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
