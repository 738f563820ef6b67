"""Trains a classifier on Trainium with torch-neuronx (the PyTorch/XLA stack), one rank a core.

The data is generated: random points, labelled by the largest of their first ten coordinates.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_backend
from torch import nn


def generate_batch(chance, size):
    points = torch.randn(size, 64, generator=chance)
    return points, points[:, :10].argmax(dim=1)


def report(step, loss):
    xm.master_print(f"step={step} loss={loss.item():.4f}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-per-rank", type=int, default=128)
    args = parser.parse_args()

    dist.init_process_group("xla")
    device = torch_xla.device()
    torch.manual_seed(0)  # The same first weights on every rank.
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    chance = torch.Generator().manual_seed(dist.get_rank())
    for step in range(1, args.steps + 1):
        # All batches have one shape, since each new shape is compiled anew.
        points, labels = generate_batch(chance, args.batch_per_rank)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
        loss.backward()
        xm.optimizer_step(optimizer)  # Averages the gradients over all ranks first.
        if step % 10 == 0:
            # Reading the loss here and now would cut the step's graph in two.
            xm.add_step_closure(report, (step, loss))
        torch_xla.sync()

    weights = {name: weight.cpu() for name, weight in model.state_dict().items()}
    if dist.get_rank() == 0:
        torch.save(weights, Path(os.environ["SM_MODEL_DIR"], "model.pt"))


if __name__ == "__main__":
    main()
