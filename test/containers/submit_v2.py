"""Runs a job in SDK v2's local mode. The argument is the estimator's options, as JSON."""

import json
import os
import sys

from sagemaker.local import LocalSession
from sagemaker.pytorch import PyTorch

from containers import sdk_config
from trainlaunch.sdk import attach

sdk_config.check_less_often()
session = LocalSession()
session.config = {"local": {"local_code": True}}
options = json.loads(sys.argv[1])
settings, channels = options.pop("attach", None), options.pop("channels", None)
estimator = PyTorch(
    role="arn:aws:iam::111111111111:role/none",
    instance_type="local",
    instance_count=2,
    sagemaker_session=session,
    output_path=f"file://{os.getcwd()}",
    **options,
)
(estimator if settings is None else attach(estimator, **settings)).fit(channels)
