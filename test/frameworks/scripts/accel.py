"""Accelerate."""

import signal
from pathlib import Path

import torch
import workload
from accelerate import Accelerator
from torch.utils.data import DataLoader


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def main():
    accelerator = Accelerator(cpu=True)
    stops = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))

    net, progress = workload.Net(), Progress()
    optimizer = torch.optim.Adam(net.parameters(), lr=workload.RATE)
    loader = DataLoader(workload.dataset(), workload.BATCH)
    model, optimizer, loader = accelerator.prepare(net, optimizer, loader)
    accelerator.register_for_checkpointing(progress)
    if saved := sorted(Path(workload.CHECKPOINTS).glob("step-*")):
        accelerator.load_state(saved[-1])

    for _ in range(progress.step // len(loader), workload.EPOCHS):
        for batch in accelerator.skip_first_batches(loader, progress.step % len(loader)):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            progress.step += 1
            if stops:
                accelerator.set_trigger()
            stopping = accelerator.check_trigger()
            if stopping or progress.step % len(loader) == 0:
                accelerator.save_state(f"{workload.CHECKPOINTS}/step-{progress.step:04}")
            if stopping:
                accelerator.end_training()
                return
    workload.publish(net)
    accelerator.end_training()


if __name__ == "__main__":
    main()
