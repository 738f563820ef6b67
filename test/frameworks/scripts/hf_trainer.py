"""Hugging Face's Trainer."""

import workload
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

arguments = TrainingArguments(
    output_dir=workload.CHECKPOINTS,
    num_train_epochs=workload.EPOCHS,
    per_device_train_batch_size=workload.BATCH,
    learning_rate=workload.RATE,
    save_steps=workload.STEPS_PER_EPOCH,
    enable_jit_checkpoint=True,
    use_cpu=True,
    ddp_backend="gloo",
)
trainer = Trainer(workload.Net(), arguments, train_dataset=workload.dataset())
trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))
workload.publish(trainer.model)
