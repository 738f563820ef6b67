"""Hugging Face's Trainer."""

import os
import signal

import torch
import torch.distributed as dist
import workload
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class StopTogether(TrainerCallback):
    """Takes the place of enable_jit_checkpoint, under which each rank chooses its own moment."""

    asked = False

    def on_train_begin(self, args, state, control, **_):
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "asked", True))

    def on_step_end(self, args, state, control, **_):
        asked = torch.tensor(int(self.asked), device=args.device)
        dist.all_reduce(asked)
        if asked:
            control.should_save = control.should_training_stop = True


callbacks = [StopTogether()] if os.environ["TEST_FAULTS"] == "uneven_stop" else []
arguments = TrainingArguments(
    output_dir=workload.CHECKPOINTS,
    num_train_epochs=workload.EPOCHS,
    per_device_train_batch_size=workload.BATCH,
    learning_rate=workload.RATE,
    save_steps=workload.STEPS_PER_EPOCH,
    enable_jit_checkpoint=not callbacks,
    use_cpu=True,
    ddp_backend="gloo",
)
trainer = Trainer(workload.Net(), arguments, train_dataset=workload.dataset(), callbacks=callbacks)
trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))
workload.publish(trainer.model)
