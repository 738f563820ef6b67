"""Lightning. It starts its own ranks unless a launcher has."""

import json
import os
import signal
import sys

import lightning as L
import torch
import workload
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = workload.Net()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=workload.RATE)


class SaveOnStop(L.Callback):
    def on_exception(self, trainer, module, exception):
        if isinstance(exception, SIGTERMException):
            trainer.save_checkpoint(f"{workload.CHECKPOINTS}/last.ckpt")


class StopTogether(L.Callback):
    """Replaces Lightning's handler, which needs all ranks between the same collectives."""

    asked = False

    def on_train_start(self, trainer, module):
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "asked", True))

    def on_train_batch_end(self, trainer, *_):
        if trainer.strategy.reduce_boolean_decision(self.asked, all=False):
            trainer.save_checkpoint(f"{workload.CHECKPOINTS}/last.ckpt")
            sys.exit(0)


on_stop = StopTogether() if os.environ["TEST_FAULTS"] == "uneven_stop" else SaveOnStop()
hosts = json.loads(os.environ["SM_HOSTS"])
os.environ.setdefault("NODE_RANK", str(hosts.index(os.environ["SM_CURRENT_HOST"])))

L.seed_everything(0)
module = Module()
trainer = L.Trainer(
    accelerator="cpu",
    strategy="ddp",
    num_nodes=len(hosts),
    devices=int(os.environ["TEST_RANKS"]) // len(hosts),
    max_epochs=workload.EPOCHS,
    callbacks=[ModelCheckpoint(workload.CHECKPOINTS, save_last=True), on_stop],
)
trainer.fit(module, DataLoader(workload.dataset(), workload.BATCH), ckpt_path="last")
workload.publish(module.net)
