"""Fine-tunes distilgpt2 with the Hugging Face Trainer, which takes its usual arguments.

The text is the Python language reference, which ships with Python. The model comes from the
channel "model" if there is one, else from the Hub.
"""

import os
from pydoc_data.topics import topics

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

CONTEXT = 64


def main():
    (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    source = os.environ.get("SM_CHANNEL_MODEL", "distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens = tokenizer("".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
    passages = tokens.unfold(0, CONTEXT, CONTEXT)
    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(source),
        args=arguments,
        train_dataset=[{"input_ids": passage, "labels": passage} for passage in passages],
        data_collator=default_data_collator,
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model(os.environ["SM_MODEL_DIR"])
    trainer.save_state()


if __name__ == "__main__":
    main()
