"""Fits y = w * x, where rank r has the one point (1, r + 1). Only together do two ranks find 1.5.

It starts several times faster than the demo.
"""

import argparse
import os

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, required=True)
steps = parser.parse_args().steps

dist.init_process_group("gloo")
weight = torch.zeros(1, requires_grad=True)
for _ in range(steps):
    (gradient,) = torch.autograd.grad((weight - (dist.get_rank() + 1)).square(), weight)
    dist.all_reduce(gradient)
    weight.data -= 0.4 * gradient / dist.get_world_size()
if dist.get_rank() == 0:
    torch.save({"weight": weight.data}, os.path.join(os.environ["SM_MODEL_DIR"], "model.pt"))
dist.destroy_process_group()
