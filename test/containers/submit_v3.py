"""Runs a job in SDK v3's local mode, in the working directory. The argument is its options."""

import json
import sys

from sagemaker.core.training.configs import Compute, InputData, SourceCode
from sagemaker.train import ModelTrainer, distributed
from sagemaker.train.model_trainer import Mode

from containers import sdk_config
from trainlaunch.sdk import attach

sdk_config.check_less_often()
options = json.loads(sys.argv[1])
kind, fields = options.pop("distributed")
channels = [InputData(channel_name=k, data_source=v) for k, v in options.pop("channels").items()]
settings = options.pop("attach", None)
trainer = ModelTrainer(
    training_mode=Mode.LOCAL_CONTAINER,
    compute=Compute(instance_type="local_cpu", instance_count=2),
    source_code=SourceCode(**options.pop("source_code")),
    distributed=getattr(distributed, kind)(**fields) if kind else None,
    **options,
)
(trainer if settings is None else attach(trainer, **settings)).train(channels)
