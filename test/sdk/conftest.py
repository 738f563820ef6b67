"""These run in each SDK's own environment, started by `test/docker/test_attach.py`. moto is AWS."""

import hashlib
import json
import re
from functools import cache

import boto3
import pytest
from botocore import session
from botocore.client import BaseClient
from botocore.validate import validate_parameters
from containers import sdk_config
from moto import mock_aws

from trainlaunch.bundle.build import build_bundle
from trainlaunch.sdk.request import METRICS

FILE = "/opt/ml/input/data/trainlaunch/trainlaunch.pyz"


class Aws:
    image = "763104351884.dkr.ecr.us-east-1.amazonaws.com/pytorch-training:2.8-gpu-py312"

    def __init__(self):
        self.calls = []
        self.s3 = boto3.client("s3")
        self.s3.create_bucket(Bucket="jobs")
        trust = {"Effect": "Allow", "Action": "sts:AssumeRole"}
        trust["Principal"] = {"Service": "sagemaker.amazonaws.com"}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [trust]})
        made = boto3.client("iam").create_role(RoleName="train", AssumeRolePolicyDocument=policy)
        self.role = made["Role"]["Arn"]

    def last(self, operation):
        """It has passed botocore's validation, and moto has taken it."""
        return [given for name, given in self.calls if name == operation][-1]

    def uploads(self):
        return [given for name, given in self.calls if name == "PutObject" and _is_ours(given)]

    def step(self, operation, **missing):
        """The request of the last pipeline's one step, with its parameters filled in."""
        definition = json.loads(self.last("CreatePipeline")["PipelineDefinition"])
        values = {f"Parameters.{p['Name']}": p["DefaultValue"] for p in definition["Parameters"]}

        def fill(node):
            if "Std:Join" in node:
                return node["Std:Join"]["On"].join(map(str, node["Std:Join"]["Values"]))
            return values[node["Get"]] if "Get" in node else node

        request = json.loads(json.dumps(definition["Steps"][0]["Arguments"]), object_hook=fill)
        model = boto3.client("sagemaker").meta.service_model.operation_model(operation)
        validate_parameters({**missing, **request}, model.input_shape)
        return request

    def check(self, request, *, tuned=False):
        """Check that a job, or a tuning job's definition, runs the bundle. Give its channels."""
        algorithm = request["AlgorithmSpecification"]
        channels = {channel["ChannelName"]: channel for channel in request["InputDataConfig"]}
        assert len(channels) == len(request["InputDataConfig"])
        ours = channels.pop("trainlaunch")
        assert ours["InputMode"] == "File"
        uri = ours["DataSource"]["S3DataSource"]["S3Uri"]
        bucket, folder = re.fullmatch("s3://([^/]+)/(.*/)", uri).groups()
        body = self.s3.get_object(Bucket=bucket, Key=f"{folder}trainlaunch.pyz")["Body"].read()
        assert body == build_bundle()
        assert hashlib.sha256(body).hexdigest() in folder
        names = [metric["Name"] for metric in algorithm["MetricDefinitions"]]
        assert names[-len(METRICS) :] == list(METRICS)
        assert len(set(names)) == len(names)
        if tuned:
            hook = self.s3.get_object(Bucket=bucket, Key=f"{folder}start.sh")["Body"].read()
            assert f"exec python3 {FILE} train" in hook.decode()
            assert request["Environment"]["BASH_ENV"] == "/opt/ml/input/data/trainlaunch/start.sh"
        else:
            command = algorithm["ContainerEntrypoint"] + algorithm["ContainerArguments"]
            assert command == ["python3", FILE, "train"]
            assert "BASH_ENV" not in request.get("Environment", {})
        return channels


def _is_ours(upload):
    return upload["Key"].endswith("trainlaunch.pyz")


@pytest.fixture(scope="session", autouse=True)
def _quick():
    sdk_config.check_less_often()
    # Each new boto3 session would parse the same megabytes of JSON.
    session.create_loader = cache(session.create_loader)


@pytest.fixture
def aws(monkeypatch):
    make_call = BaseClient._make_api_call

    def noted(client, operation, given):
        if operation == "SimulatePrincipalPolicy":  # moto lacks it.
            allowed = [
                {"EvalActionName": a, "EvalDecision": "allowed"} for a in given["ActionNames"]
            ]
            return {"EvaluationResults": allowed}
        result = make_call(client, operation, given)
        aws.calls.append((operation, given))
        return result

    with mock_aws():
        aws = Aws()
        monkeypatch.setattr(BaseClient, "_make_api_call", noted)
        yield aws


@pytest.fixture
def code(tmp_path):
    (tmp_path / "train.py").write_text("print('trained')")
    (tmp_path / "extra.txt").write_text("tqdm")
    return str(tmp_path)
