"""`attach` on boto3's requests, against moto. `test/sdk` has the SDKs' objects."""

import copy
import hashlib
import re
import subprocess
import sys
from pathlib import Path

import boto3
import pytest
from moto import mock_aws
from sources import NO_AWS

from trainlaunch.bundle.build import build_bundle
from trainlaunch.sdk import attach
from trainlaunch.sdk.request import METRICS

COUNT = "TRAINLAUNCH_PROCESSES_PER_HOST"


def channel(name):
    source = {"S3DataType": "S3Prefix", "S3Uri": f"s3://jobs/{name}"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}


def request(kind="ml.p4d.24xlarge", hosts=1, algorithm=(), **fields):
    return {
        "TrainingJobName": "job",
        "RoleArn": "arn:aws:iam::111122223333:role/train",
        "AlgorithmSpecification": {
            "TrainingImage": "image",
            "TrainingInputMode": "Pipe",
            **dict(algorithm),
        },
        "OutputDataConfig": {"S3OutputPath": "s3://jobs/output/job"},
        "ResourceConfig": {"InstanceType": kind, "InstanceCount": hosts, "VolumeSizeInGB": 30},
        "StoppingCondition": {"MaxRuntimeInSeconds": 60},
        **fields,
    }


@pytest.fixture(scope="module")
def _aws(_aws_models_read_once):
    with pytest.MonkeyPatch.context() as patch, mock_aws():
        for name, value in NO_AWS.items():
            patch.setenv(name, value)
        boto3.client("s3").create_bucket(Bucket="jobs")
        yield


@pytest.fixture
def s3(_aws):
    return boto3.client("s3")


def test_a_request_keeps_what_it_has_and_passes_validation(s3):
    loss = {"Name": "loss", "Regex": r"loss=(\S+)"}
    steps = {"Name": "steps", "Regex": METRICS["trainlaunch:steps"]}
    base = request(
        algorithm={"MetricDefinitions": [loss, steps]},
        InputDataConfig=[channel("train")],
        HyperParameters={"epochs": "3", "sagemaker_trainlaunch_max_restarts": "9"},
    )
    before, job = copy.deepcopy(base), dict(base)
    assert attach(job, max_restarts=2, hang_timeout="auto", args=["a b"]) is job
    assert base == before
    assert job["HyperParameters"] == {
        "epochs": "3",
        "sagemaker_trainlaunch_max_restarts": "2",
        "sagemaker_trainlaunch_hang_timeout": "auto",
        "sagemaker_trainlaunch_args": '["a b"]',
    }
    theirs, ours = job["InputDataConfig"]
    assert (theirs, ours["InputMode"]) == (channel("train"), "File")
    names = [metric["Name"] for metric in job["AlgorithmSpecification"]["MetricDefinitions"]]
    assert names == ["loss", "steps", *list(METRICS)[1:]]
    assert attach(copy.deepcopy(job), max_restarts=2) == job
    boto3.client("sagemaker").create_training_job(**job)


def test_the_bundle_is_sent_once_and_again_if_it_is_not_what_it_should_be(s3, caplog):
    s3.create_bucket(Bucket="versions")
    s3.put_bucket_versioning(Bucket="versions", VersioningConfiguration={"Status": "Enabled"})
    key = f"trainlaunch/{hashlib.sha256(build_bundle()).hexdigest()}/trainlaunch.pyz"

    def versions_after(output):
        attach(request(OutputDataConfig={"S3OutputPath": output}))
        assert s3.get_object(Bucket="versions", Key=key)["Body"].read() == build_bundle()
        return len(s3.list_object_versions(Bucket="versions")["Versions"])

    assert [versions_after("s3://versions/"), versions_after("s3://versions")] == [1, 1]
    s3.put_object(Bucket="versions", Key=key, Body=build_bundle() + b"more")
    assert versions_after("s3://versions") == 3
    assert "has the wrong checksum" in caplog.text


def test_bundle_location(s3):
    [ours] = attach(attach(request(), bundle_location="s3://jobs/team/"))["InputDataConfig"]
    assert ours["DataSource"]["S3DataSource"]["S3Uri"].startswith("s3://jobs/team/trainlaunch/")


def ecr(name, region="us-east-1"):
    return {"TrainingImage": f"763104351884.dkr.ecr.{region}.amazonaws.com/{name}"}


def test_the_bundle_stays_under_the_outputs_prefix(s3):
    source = attach(request())["InputDataConfig"][0]["DataSource"]["S3DataSource"]
    assert source["S3Uri"].startswith("s3://jobs/output/job/trainlaunch/")


@pytest.mark.parametrize(
    ("image", "said"),
    [
        (ecr("pca:1"), "built-in algorithm"),
        (ecr("sagemaker-xgboost:1.7-1"), "another framework"),
        (ecr("nova-fine-tune-repo:SM-TJ-SFT-latest"), "recipes are not supported"),
        (ecr("pytorch-training:1.13.1-gpu-py39"), "needs Python 3.10"),
        (ecr("huggingface-pytorch-training:1.7-transformers4.6-gpu-py36-cu110"), "has py36"),
        (ecr("pytorch-training:2.8-gpu-py312", "eu-west-1"), "is in us-east-1"),
    ],
)
def test_an_image_that_cannot_work_is_refused(s3, image, said):
    with pytest.raises(ValueError, match=said):
        attach(request(algorithm=image))


@pytest.mark.parametrize(
    "name",
    ["pytorch-training:2.0-gpu-py310", "pytorch-training:24.05-py3", "pca:1", "team/knn:py39"],
)
def test_images_that_can_work(s3, name):
    job = request(algorithm=ecr(name), HyperParameters={"sagemaker_program": "train.py"})
    assert attach(job)["AlgorithmSpecification"]["ContainerArguments"] == ["train"]


@pytest.mark.parametrize("name", ["object-detection:1", "pytorch-training:2.4-gpu-py3"])
def test_an_image_of_the_users_own_may_have_any_name(s3, name):
    image = {"TrainingImage": f"111122223333.dkr.ecr.us-east-1.amazonaws.com/{name}"}
    job = attach(request(algorithm=image))
    assert job["AlgorithmSpecification"]["ContainerArguments"] == ["train"]


def test_each_kms_key_has_its_own_copy(s3):
    for key in ("a", "b"):
        job = attach(request(OutputDataConfig={"S3OutputPath": "s3://jobs", "KmsKeyId": key}))
        uri = job["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"]
        name = f"{uri.removeprefix('s3://jobs/')}trainlaunch.pyz"
        assert s3.head_object(Bucket="jobs", Key=name)["SSEKMSKeyId"] == key


@pytest.mark.parametrize(("text", "words"), [("1.10", '["1.10"]'), ('"a b"', '["a b"]')])
def test_arguments_as_text_are_not_taken_for_json(s3, text, words):
    assert attach(request(), args=text)["HyperParameters"] == {"sagemaker_trainlaunch_args": words}


def test_metrics_without_room_are_left_out(s3):
    theirs = [{"Name": f"m{number}", "Regex": "(.)"} for number in range(39)]
    with pytest.warns(UserWarning, match="goes without trainlaunch:step_seconds, "):
        job = attach(request(algorithm={"MetricDefinitions": theirs}))
    assert len(job["AlgorithmSpecification"]["MetricDefinitions"]) == 40


def test_the_metrics_are_the_documented_ones():
    page = (Path(__file__).parents[2] / "docs/progress.md").read_text()
    documented = re.findall(r'"Name": "(.+)", "Regex": r"(.+)"', page)
    assert {f"trainlaunch:{name}": pattern for name, pattern in documented} == METRICS


def groups(*kinds):
    listed = [{"InstanceGroupName": k, "InstanceType": k, "InstanceCount": 1} for k in kinds]
    return {"ResourceConfig": {"InstanceGroups": listed}}


def ranks(count):
    return {"processes_per_host": count}


@pytest.mark.parametrize(
    ("job", "settings", "said"),
    [
        (request(), {"max_restart": 2}, "Is it max_restarts?"),
        (request(), {"hang_timeout": "soon"}, "Bad value 'soon' in attach"),
        (request(), {"max_restarts": True}, "a whole number"),
        (request(), {"module": 3}, "Set module to text"),
        (request(HyperParameters={"sagemaker_trainlaunch_runer": "mpi"}), {}, "Is it runner?"),
        (request(Environment={"TRAINLAUNCH_LINGER": "-1"}), {}, "variable TRAINLAUNCH_LINGER"),
        (request(), ranks(9), "share the 8 GPU.s. of ml.p4d.24xlarge.*at most 8"),
        (request(Environment={"CUDA_VISIBLE_DEVICES": "0,1"}), ranks(4), "share the 2 GPU"),
        (request(**groups("ml.p4d.24xlarge", "ml.g5.xlarge")), ranks(8), "of ml.g5.xlarge"),
        (request("ml.trn1.32xlarge"), ranks(3), "on one host .* to 1 or 2 or 8 or 32"),
        (request("ml.trn1.32xlarge", 2), ranks(8), r"on several hosts .* to 32\."),
        (request("ml.trn1.2xlarge", Environment={COUNT: "4"}), {}, "do not fit the 2 NeuronCores"),
        (request(algorithm={"ContainerEntrypoint": ["python", "a b.py"]}), {}, "python 'a b.py'"),
        (request(algorithm={"ContainerArguments": ["go"]}), {}, "has its own: go"),
        (request(algorithm={"AlgorithmName": "arn"}), {}, "cannot be replaced"),
        (request(InputDataConfig=[channel("trainlaunch")]), {}, "Rename yours"),
        (request(InputDataConfig=[channel(f"c{n}") for n in range(20)]), {}, "has all 20"),
        (request(HyperParameters={f"h{n}": "" for n in range(100)}), ranks(1), "has 101"),
        (request(OutputDataConfig={}), {}, "names no bucket"),
        (request(), {"bundle_location": "jobs/team"}, "like s3://bucket/prefix"),
        (request(), {"bundle_location": "s3://jobs old/team"}, "like s3://bucket/prefix"),
        (request(), {"bundle_location": "s3://absent"}, "NoSuchBucket.*Give attach a bundle_loc"),
        ({"epochs": 3}, {}, "no AlgorithmSpecification"),
    ],
)
def test_what_cannot_work_is_refused_and_nothing_changes(s3, job, settings, said):
    before = copy.deepcopy(job)
    with pytest.raises(ValueError, match=said):
        attach(job, **settings)
    assert job == before


@pytest.mark.parametrize(
    ("job", "settings"),
    [
        (request("ml.c5.xlarge"), ranks(16)),
        (request("ml.p9.48xlarge"), ranks(16)),
        (request("ml.trn1.32xlarge"), ranks(8)),
        (request("ml.trn2.48xlarge", Environment={"NEURON_LOGICAL_NC_CONFIG": "1"}), ranks(128)),
        (request(Environment={COUNT: "16"}), {}),
        (
            request(
                **groups("ml.p4d.24xlarge", "ml.g5.xlarge"),
                HyperParameters={"sagemaker_distribution_instance_groups": '["ml.p4d.24xlarge"]'},
            ),
            ranks(8),
        ),
    ],
)
def test_rank_counts_that_can_work(s3, job, settings):
    assert attach(job, **settings)["AlgorithmSpecification"]["ContainerArguments"] == ["train"]


def test_it_is_imported_without_linux_or_any_other_package():
    program = """if 1:
        import os, signal, sys
        sys.path.insert(0, sys.argv[1])
        sys.modules.update(dict.fromkeys("fcntl grp pwd resource termios".split()))
        del os.fork, os.geteuid, os.killpg, signal.SIGHUP, signal.SIGKILL, signal.SIGUSR1
        from trainlaunch.sdk import attach
        tops = {name.partition(".")[0] for name in sys.modules}
        print(*sorted(tops - sys.stdlib_module_names))
    """
    root = Path(sys.modules["trainlaunch"].__file__).parents[1]
    said = subprocess.check_output([sys.executable, "-IS", "-c", program, root], text=True)
    assert said.split() == ["__main__", "trainlaunch"]
