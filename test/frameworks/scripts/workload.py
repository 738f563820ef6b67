"""The model and the data of every script. The faults strike inside the model."""

import os

import faults
import torch
import torch.distributed as dist

CHECKPOINTS = "/opt/ml/checkpoints"
EPOCHS = 4
STEPS_PER_EPOCH = 4
BATCH = 4
RATE = 0.01


class Net(torch.nn.Module):
    """It has one tensor. DDP reorders several after its first step, and so rounds differently."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 32).reshape(8, 4))

    def forward(self, inputs, labels):
        scale = faults.strike()
        outputs = torch.tanh(inputs @ self.weight * scale)
        return {"loss": torch.nn.functional.mse_loss(outputs, labels)}


def dataset():
    seeded = torch.Generator().manual_seed(0)
    size = STEPS_PER_EPOCH * BATCH * int(os.environ["TEST_RANKS"])
    return [
        {"inputs": torch.randn(8, generator=seeded), "labels": torch.rand(4, generator=seeded)}
        for _ in range(size)
    ]


def publish(net):
    """Every rank's final weights, where the test can read them."""
    torch.save(net.weight.detach().clone(), faults.MARKS / f"weights.{dist.get_rank()}")
