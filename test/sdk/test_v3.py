"""The requests that SDK v3 builds from an attached ModelTrainer."""

import sys
from unittest import mock

import pytest
from sagemaker.core.helper.session_helper import Session
from sagemaker.core.parameter import IntegerParameter
from sagemaker.core.shapes import InstanceGroup, MetricDefinition, S3DataSource
from sagemaker.core.training.configs import Compute, InputData, SourceCode
from sagemaker.core.workflow.parameters import ParameterInteger, ParameterString
from sagemaker.core.workflow.pipeline_context import PipelineSession
from sagemaker.train import ModelTrainer
from sagemaker.train.configs import OutputDataConfig
from sagemaker.train.distributed import MPI, Torchrun
from sagemaker.train.tuner import HyperparameterTuner

from trainlaunch.job.config import decode_hyperparameters
from trainlaunch.job.settings import Settings, read_settings
from trainlaunch.sdk import attach

DATA = [InputData(channel_name="train", data_source="s3://jobs/data")]


@pytest.fixture
def make(aws, code):
    def make(source=(), **options):
        source = {"source_dir": code, "entry_script": "train.py", **dict(source)}
        usual = {
            "role": aws.role,
            "training_image": aws.image,
            "source_code": SourceCode(**source),
            "compute": Compute(instance_type="ml.p4d.24xlarge", instance_count=2),
            "hyperparameters": {"epochs": 3},
            "sagemaker_session": Session(),
        }
        return ModelTrainer(**usual | options)

    return make


def train(aws, trainer, inputs=None):
    trainer.train(inputs, wait=False, logs=False)
    return aws.last("CreateTrainingJob")


def settings_of(hyperparameters, environ=()):
    return read_settings(decode_hyperparameters(hyperparameters), dict(environ))


def tuner_of(trainer, **options):
    metrics = [{"Name": "loss", "Regex": r"loss=(\S+)"}]
    ranges = {"epochs": IntegerParameter(1, 9)}
    return HyperparameterTuner(trainer, "loss", ranges, metric_definitions=metrics, **options)


@pytest.mark.parametrize("distributed", [None, Torchrun(), MPI(process_count_per_node=8)])
def test_a_job_keeps_its_channels_and_metrics_and_the_bundle_is_sent_once(aws, make, distributed):
    trainer = make({"requirements": "extra.txt"}, distributed=distributed)
    assert attach(trainer, max_restarts=1, args=["--tag", "a b"]) is trainer
    attach(trainer, max_restarts=2, warm_start=True)
    trainer.with_metric_definitions([MetricDefinition(name="loss", regex=r"loss=(\S+)")])
    assert set(aws.check(train(aws, trainer))) == {"code", "sm_drivers"}
    request = train(aws, trainer.model_copy(), DATA)
    assert set(aws.check(request)) == {"train", "code", "sm_drivers"}
    assert request["AlgorithmSpecification"]["MetricDefinitions"][0]["Name"] == "loss"
    assert settings_of(request["HyperParameters"]) == Settings(
        max_restarts=2, args=("--tag", "a b"), warm_start=True
    )
    [upload] = aws.uploads()
    assert upload["Bucket"] in str(request["InputDataConfig"][-1])
    assert "trainlaunch" not in str(train(aws, make()))


def test_a_job_without_source_code_and_one_for_a_queue(aws, make):
    trainer = attach(make(source_code=None), bundle_location="s3://jobs/shared")
    assert aws.check(train(aws, trainer)) == {}
    assert aws.check(trainer._create_training_job_args(boto3=True)) == {}
    assert aws.uploads()[0]["Key"].startswith("shared/trainlaunch/")


def test_every_instance_group_gets_the_bundle(aws, make):
    groups = [
        InstanceGroup(instance_group_name=name, instance_type=kind, instance_count=1)
        for name, kind in (("feed", "ml.c5.xlarge"), ("fit", "ml.p4d.24xlarge"))
    ]
    source = S3DataSource(
        s3_data_type="S3Prefix", s3_uri="s3://jobs/data", instance_group_names=["feed"]
    )
    trainer = attach(make(compute=Compute(instance_groups=groups)))
    request = train(aws, trainer, [InputData(channel_name="train", data_source=source)])
    ours = request["InputDataConfig"][0]["DataSource"]["S3DataSource"]
    assert ours["InstanceGroupNames"] == ["feed", "fit"]


@pytest.mark.parametrize(
    ("place", "is_encrypted"), [("s3://jobs/a", True), ("s3://other/a", False)]
)
def test_the_outputs_key_is_only_for_the_outputs_bucket(aws, make, place, is_encrypted):
    aws.s3.create_bucket(Bucket="other")
    output = OutputDataConfig(s3_output_path="s3://jobs/out", kms_key_id="alias/team")
    attach(make(output_data_config=output), bundle_location=place).train(wait=False)
    assert ("SSEKMSKeyId" in aws.uploads()[-1]) == is_encrypted


def test_a_tuner_starts_it_through_the_images_shell(aws, make):
    trainer = attach(make(distributed=Torchrun(), environment={"TEAM": "a"}), max_restarts=2)
    tuner_of(trainer).tune(DATA, wait=False)
    definition = aws.last("CreateHyperParameterTuningJob")["TrainingJobDefinition"]
    assert set(aws.check(definition, tuned=True)) == {"train", "sm_drivers"}
    assert "trainlaunch" not in str(definition["StaticHyperParameters"])
    assert settings_of({}, definition["Environment"]).max_restarts == 2
    assert definition["Environment"]["TEAM"] == "a"
    assert trainer.environment == {"TEAM": "a"}
    ranges = {"sagemaker_trainlaunch_max_restrts": IntegerParameter(1, 2)}
    with pytest.raises(ValueError, match="Is it max_restarts"):
        HyperparameterTuner(trainer, "loss", ranges).tune(DATA)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tuned", [False, True])
def test_a_pipeline_step(aws, make, tuned):
    # Pipelines import the package for serving, which would bring torch.
    sys.modules.setdefault("sagemaker.serve.model_builder", mock.Mock())
    from sagemaker.mlops.workflow.pipeline import Pipeline
    from sagemaker.mlops.workflow.steps import TrainingStep, TuningStep

    session = PipelineSession()
    kind = ParameterString("kind", default_value="ml.g5.12xlarge")
    restarts = ParameterInteger("restarts", default_value=3)
    compute = Compute(instance_type=kind, instance_count=2)
    trainer = make(sagemaker_session=session, compute=compute, distributed=Torchrun())
    attach(trainer, max_restarts=restarts, processes_per_host=4)
    if tuned:
        step = TuningStep("fit", step_args=tuner_of(trainer).tune(DATA))
    else:
        step = TrainingStep("fit", step_args=trainer.train(DATA))
    pipeline = Pipeline("train", [kind, restarts], steps=[step], sagemaker_session=session)
    pipeline.definition()
    pipeline.create(aws.role)
    if tuned:
        tuning = aws.step("CreateHyperParameterTuningJob", HyperParameterTuningJobName="a")
        request = tuning["TrainingJobDefinition"]
    else:
        request = aws.step("CreateTrainingJob", TrainingJobName="a")
    assert "train" in aws.check(request, tuned=tuned)
    given = request.get("HyperParameters") or request["StaticHyperParameters"]
    assert settings_of(given, request.get("Environment", ())) == Settings(
        max_restarts=3, processes_per_host=4
    )


def test_mistakes_are_refused_at_attach_and_change_nothing(aws, make):
    class Ray(Torchrun):
        driver_script = property(lambda _: "ray_driver.py")

    ours = [InputData(channel_name="trainlaunch", data_source="s3://jobs/data")]
    for trainer, settings, said in (
        (make(), {"max_restarts": "twice"}, "Set max_restarts to a whole number"),
        (make(distributed=Torchrun(process_count_per_node=9)), {}, "would share the 8 GPU"),
        (make(distributed=Ray()), {}, "does not know that of Ray"),
        (make({"command": "exec trainlaunch train"}), {}, "Take `command` out"),
        (make(input_data_config=ours), {}, "needs the channel name"),
    ):
        with pytest.raises(ValueError, match=said):
            attach(trainer, **settings)
        assert trainer.hyperparameters == {"epochs": 3}
        assert "_trainlaunch" not in trainer.__pydantic_private__
