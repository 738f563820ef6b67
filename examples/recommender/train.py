"""Trains a click model: TorchRec shards its embedding tables, and its dense part is compiled.

The data is generated: random users and items, and a click where the item's number is even.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

FEATURES = ["user", "item"]
ROWS, WIDTH, BATCH_PER_RANK = 64, 16, 128


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        tables = [
            EmbeddingBagConfig(ROWS, WIDTH, name=name, feature_names=[name]) for name in FEATURES
        ]
        self.tables = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.dense = nn.Sequential(
            nn.Linear(len(FEATURES) * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1)
        )

    def forward(self, features):
        # The lookup is an all-to-all of ids and one of embeddings. It stays outside the graph.
        return self.score(self.tables(features).values())

    @torch.compile(fullgraph=True)
    def score(self, embeddings):
        return self.dense(embeddings).squeeze(1)


def generate_batch(chance, device):
    ids = torch.randint(ROWS, (len(FEATURES), BATCH_PER_RANK), generator=chance).to(device)
    lengths = torch.ones_like(ids.flatten(), dtype=torch.int32)
    features = KeyedJaggedTensor(FEATURES, ids.flatten(), lengths=lengths)
    return features, (ids[1] % 2 == 0).float()


def shard(model, device):
    topology = Topology(dist.get_world_size(), device.type)
    # Left to itself, the planner would give every rank a copy of tables this small.
    by_table = {name: ParameterConstraints(sharding_types=["table_wise"]) for name in FEATURES}
    sharders = [EmbeddingBagCollectionSharder()]
    planner = EmbeddingShardingPlanner(topology, constraints=by_table)
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    if dist.get_rank() == 0:
        for name, sharding in plan.get_plan_for_module("tables").items():
            print(f"table={name} ranks={sharding.ranks}")
    return DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--bug", action="store_true", help="evaluate on rank 0 alone")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()

    torch.manual_seed(0)
    clicks = ClickModel()
    _apply_optimizer_in_backward(torch.optim.SGD, clicks.tables.parameters(), {"lr": 10.0})
    model = shard(clicks, device)
    optimizer = torch.optim.SGD(clicks.dense.parameters(), lr=0.5)

    chance = torch.Generator().manual_seed(rank)
    for step in range(1, args.steps + 1):
        features, labels = generate_batch(chance, device)
        loss = nn.functional.binary_cross_entropy_with_logits(model(features), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        # Every rank must evaluate, because each holds a part of the tables.
        if step % 10 == 0 and (rank == 0 or not args.bug):
            features, labels = generate_batch(chance, device)
            accuracy = ((model(features) > 0) == labels).float().mean()
            if rank == 0:
                print(f"accuracy={accuracy:.3f}")
        total = loss.detach()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step={step} loss={total / dist.get_world_size():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
