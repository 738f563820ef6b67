"""Trains a small byte-level language model with FSDP2.

The text is the Python language reference, which ships with Python. The script saves a sharded
checkpoint now and then, and on SIGTERM, and goes on from the newest one that is complete.
"""

import argparse
import os
import signal
import threading
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as sharded
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

TEXT = torch.tensor(list("".join(topics.values()).encode()))
CONTEXT, WIDTH = 32, 64


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, bias=False)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, text.device)
        hidden = self.tokens(text[:, :-1]) + self.positions
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), text[:, 1:])


class RankReader(dcp.FileSystemReader):
    def read_metadata(self):
        return super().read_metadata(rank=dist.get_rank())


def global_batch(step, size):
    chance = torch.Generator().manual_seed(step)
    starts = torch.randint(len(TEXT) - CONTEXT, (size, 1), generator=chance)
    return TEXT[starts + torch.arange(CONTEXT + 1)]


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), sharded.get_state_dict(model, optimizer), strict=True))


def newest_complete(checkpoints):
    """Each host's files reach S3 by themselves, so the last checkpoint may lack a rank's."""
    rank = dist.get_rank()
    mine = {
        int(metadata.parent.name)
        for metadata in checkpoints.glob(f"*/__{rank}.metadata")
        if metadata.with_name(f"__{rank}_0.distcp").exists()
    }
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return max(set.intersection(*everyone), default=0)


def main():
    model_dir = Path(os.environ["SM_MODEL_DIR"])
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--batch-per-rank", type=int, default=8)
    args = parser.parse_args()

    stop_requested = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = LanguageModel()
    mesh = init_device_mesh(device, (world_size,))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    checkpoints = model_dir.parent / "checkpoints" / f"fsdp-{world_size}-ranks"
    if step := newest_complete(checkpoints):
        state = state_of(model, optimizer)
        dcp.load(state, storage_reader=RankReader(checkpoints / str(step)))
        sharded.set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    stop = False
    while step < args.steps and not stop:
        text = global_batch(step, args.batch_per_rank * world_size)[rank::world_size]
        loss = model(text.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1

        # The signal reaches ranks at different steps, so they agree on where to stop.
        totals = torch.tensor([loss.item(), stop_requested.is_set()])
        dist.all_reduce(totals)
        stop = bool(totals[1])
        if rank == 0:
            print(f"step={step} loss={totals[0] / world_size:.6f}")
        if stop or step % args.save_every == 0:
            # Hosts share no disk. Without collectives, each rank's files stand by themselves.
            folder = checkpoints / str(step)
            dcp.save(state_of(model, optimizer), checkpoint_id=folder, use_collectives=False)

    if not stop:
        whole = sharded.StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = sharded.get_model_state_dict(model, options=whole)
        if rank == 0:
            torch.save(weights, model_dir / "model.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
