"""Trains a classifier of handwritten digits with DistributedDataParallel.

The data ships with scikit-learn: 1,797 images from "Optical Recognition of Handwritten Digits"
by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, 1998, CC BY 4.0).

It saves a checkpoint after each epoch and when asked to stop, and goes on from there. The batches
depend only on the step, so any number of ranks, stops and restarts gives the same model.
"""

import argparse
import os
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

BATCH = 48
TRAINING_IMAGES = 30 * BATCH
STEPS_PER_EPOCH = TRAINING_IMAGES // BATCH


def build_model():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))


def load_data():
    digits = load_digits()
    order = shuffled(len(digits.target), seed=0)
    images = torch.tensor(digits.data / 16, dtype=torch.float32)[order]
    return images, torch.tensor(digits.target)[order]


def shuffled(count, seed):
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def global_batch(step):
    epoch, position = divmod(step, STEPS_PER_EPOCH)
    return shuffled(TRAINING_IMAGES, seed=epoch).view(-1, BATCH)[position]


def save(state, path):
    path.parent.mkdir(exist_ok=True)
    torch.save(state, path.with_suffix(".part"))
    path.with_suffix(".part").replace(path)  # A kill never leaves half a checkpoint.


def main():
    model_dir = Path(os.environ["SM_MODEL_DIR"])
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--lr", type=float, default=0.1)
    args = parser.parse_args()

    stop_requested = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    images, labels = load_data()
    torch.manual_seed(0)
    model = build_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)

    # Hosts do not share a disk, so rank 0 reads the checkpoint for all.
    checkpoint = model_dir.parent / "checkpoints" / "digits.pt"
    found = [torch.load(checkpoint) if rank == 0 and checkpoint.exists() else None]
    dist.broadcast_object_list(found)
    step = 0
    if state := found[0]:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]

    parallel = nn.parallel.DistributedDataParallel(model)
    stop = torch.zeros(1)
    while step < args.epochs * STEPS_PER_EPOCH and not stop:
        mine = global_batch(step)[rank::world_size]
        loss = nn.functional.cross_entropy(parallel(images[mine]), labels[mine], reduction="sum")
        optimizer.zero_grad()
        (loss * world_size / BATCH).backward()
        optimizer.step()
        step += 1

        # The signal reaches ranks at different steps, so they agree on where to stop.
        stop.fill_(stop_requested.is_set())
        dist.all_reduce(stop)
        if rank == 0 and (stop or step % STEPS_PER_EPOCH == 0):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            save(state, checkpoint)
            print(f"step={step} loss={loss.item() / len(mine):.4f}")

    if rank == 0 and not stop:
        guesses = model(images[TRAINING_IMAGES:]).argmax(dim=1)
        print(f"accuracy={(guesses == labels[TRAINING_IMAGES:]).float().mean():.4f}")
        save(model.state_dict(), model_dir / "model.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
