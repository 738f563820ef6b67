"""Checks all-reduce and reduce-scatter, then trains a small ResNet, with PyTorch/XLA.

Nothing here names a device: PJRT_DEVICE makes it a GPU, a NeuronCore or the CPU. The images are
generated (noisy stripes, at one of four angles), so the job needs no data.
"""

import argparse
import math
import os
from pathlib import Path

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch import nn

CLASSES = 4
SIZE = 16


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3, 1)
        )
        same_shape = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same_shape else convolution(inputs, outputs, 1, stride)

    def forward(self, images):
        return torch.relu(self.body(images) + self.shortcut(images))


def convolution(inputs, outputs, kernel, stride):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )


def build_model():
    return nn.Sequential(
        convolution(1, 8, 3, 1),
        nn.ReLU(),
        Block(8, 8, 1),
        Block(8, 16, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, CLASSES),
    )


def make_batch(count, generator):
    labels = torch.randint(CLASSES, (count,), generator=generator)
    angles = (labels * math.pi / CLASSES).view(-1, 1, 1, 1)
    rows, columns = torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij")
    phases = 2 * math.pi * torch.rand(count, 1, 1, 1, generator=generator)
    stripes = torch.sin(rows * angles.cos() + columns * angles.sin() + phases)
    return stripes + torch.randn(stripes.shape, generator=generator), labels


def check_collectives(device, rank, ranks):
    """Rank r gives (r + 1) * [1, 2, ...]. Each rank gets the whole sum, then its own part."""
    base = torch.arange(1.0, 2 * ranks + 1)
    mine = (base * (rank + 1)).to(device)
    whole = xm.all_reduce(xm.REDUCE_SUM, mine)
    part = xm.reduce_scatter(xm.REDUCE_SUM, mine, scale=1.0, scatter_dim=0, shard_count=ranks)
    torch_xla.sync()
    expected = base * sum(range(1, ranks + 1))
    torch.testing.assert_close(whole.cpu(), expected)
    torch.testing.assert_close(part.cpu(), expected.chunk(ranks)[rank])
    xm.master_print(f"all-reduce and reduce-scatter are right on {ranks} rank(s)")


def train(rank, args):
    device, ranks = torch_xla.device(), xr.world_size()
    check_collectives(device, rank, ranks)

    torch.manual_seed(0)  # Every rank starts from the same weights, and sees its own images.
    model = build_model().to(device)
    images_of_rank = torch.Generator().manual_seed(1 + rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    for step in range(1, args.steps + 1):
        images, labels = make_batch(args.batch_size, images_of_rank)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        xm.optimizer_step(optimizer, barrier=True)  # It averages the gradients over the ranks.
        if step % 10 == 0:
            xm.master_print(f"step={step} loss={loss.item():.4f}")

    images, labels = make_batch(256, torch.Generator().manual_seed(0))
    with torch.no_grad():
        guesses = model.eval()(images.to(device)).cpu().argmax(1)
    xm.master_print(f"accuracy={(guesses == labels).float().mean():.3f}")
    # On the CPU each rank is the first of a world of one, so ask the launcher too.
    if rank == 0 and os.environ.get("RANK", "0") == "0":
        weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        torch.save(weights, args.model_dir / "model.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--model-dir", type=Path, default=os.environ.get("SM_MODEL_DIR", "."))
    xmp.spawn(train, args=(parser.parse_args(),))
