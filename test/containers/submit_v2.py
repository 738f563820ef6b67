"""Runs a job in SDK v2's local mode. The argument is the estimator's options, as JSON."""

import json
import sys

from sagemaker.local import LocalSession
from sagemaker.pytorch import PyTorch

session = LocalSession()
session.config = {"local": {"local_code": True}}
PyTorch(
    role="arn:aws:iam::111111111111:role/none",
    instance_type="local",
    instance_count=2,
    sagemaker_session=session,
    **json.loads(sys.argv[1]),
).fit()
