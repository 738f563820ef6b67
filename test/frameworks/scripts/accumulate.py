"""Each framework in turn makes a few updates, of two batches each. It logs how many in all."""

import os

import accelerate
import deepspeed
import lightning as L
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
RANKS = int(os.environ["WORLD_SIZE"])


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))

    def forward(self, inputs):
        return {"loss": self.layers(inputs).square().mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def validation_step(self, batch):
        self(**batch)

    def configure_optimizers(self):
        return torch.optim.Adam([{"params": layer.parameters()} for layer in self.layers])


def samples(updates):
    return [{"inputs": torch.ones(8)}] * (2 * updates * RANKS)


def with_lightning(updates):
    trainer = L.Trainer(
        accelerator="cpu",
        strategy="ddp" if RANKS > 1 else "auto",
        devices=RANKS,
        max_epochs=1,
        accumulate_grad_batches=2,
        enable_checkpointing=False,
    )
    trainer.fit(Net(), DataLoader(samples(updates)), DataLoader(samples(6)))
    return trainer.global_step


def with_trainer(updates):
    arguments = transformers.TrainingArguments(
        num_train_epochs=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        save_strategy="no",
        use_cpu=True,
    )
    trainer = transformers.Trainer(Net(), arguments, train_dataset=samples(updates))
    return trainer.train().global_step


def with_accelerate(updates):
    accelerator, net = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), Net()
    net, optimizer, loader = accelerator.prepare(
        net, net.configure_optimizers(), DataLoader(samples(updates))
    )
    made = 0
    for batch in loader:
        with accelerator.accumulate(net):
            accelerator.backward(net(**batch)["loss"])
            optimizer.step()
            made += accelerator.sync_gradients
    return made


def with_deepspeed(updates, stage):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {
            "stage": stage,
            "sub_group_size": 8,
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
        },
    }
    net = Net()
    engine, *_ = deepspeed.initialize(
        model=net, optimizer=net.configure_optimizers(), config=config
    )
    for batch in DataLoader(samples(updates)[::RANKS]):
        engine.backward(engine(**batch)["loss"])
        engine.step()
    return engine.global_steps


dist.init_process_group("gloo")
made = [with_lightning(3), with_trainer(5), with_accelerate(7)]
made += [with_deepspeed(11, stage=2), with_deepspeed(13, stage=3)]
print(f"Made {sum(made)} updates.")
dist.destroy_process_group()
