"""A small GPT-2 under Hugging Face's Trainer. Its steps mostly wait, as they would for a GPU."""

import os
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

SHARED = Path("/opt/ml/checkpoints")
START, EVERY = float(os.environ["CRASH_FROM"]), float(os.environ["CRASH_EVERY"])


class Clock(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        self.began = time.monotonic()
        # Half-way through each period.
        period = int((self.began - START) / EVERY + 0.5)
        if args.process_index == 1 and period and not (SHARED / f"crash-{period}").exists():
            (SHARED / f"crash-{period}").touch()
            raise RuntimeError("as planned")
        time.sleep(0.5)

    def on_step_end(self, args, state, control, **_):
        if args.process_index == 0:
            with open(SHARED / "steps", "a") as steps:
                print(state.global_step, time.monotonic() - self.began, file=steps)


(SHARED / "run").mkdir(exist_ok=True)
arguments = TrainingArguments(
    output_dir=SHARED / "run",
    max_steps=10**6,
    save_steps=2,
    save_total_limit=2,
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
    ignore_data_skip=True,
)
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=16, n_embd=32, n_layer=2, n_head=2))
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(256, (1024, 16))]
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Clock()])
trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))
