"""The requests that SDK v2 builds from an attached estimator."""

import copy

import pytest
import sagemaker
from sagemaker import image_uris
from sagemaker.estimator import Estimator
from sagemaker.huggingface import HuggingFace
from sagemaker.inputs import FileSystemInput, TrainingInput
from sagemaker.instance_group import InstanceGroup
from sagemaker.pytorch import PyTorch
from sagemaker.remote_function import remote
from sagemaker.tensorflow import TensorFlow
from sagemaker.tuner import HyperparameterTuner, IntegerParameter
from sagemaker.workflow.parameters import ParameterInteger, ParameterString
from sagemaker.workflow.pipeline import Pipeline
from sagemaker.workflow.pipeline_context import PipelineSession
from sagemaker.workflow.steps import TrainingStep, TuningStep

from trainlaunch.job.config import decode_hyperparameters
from trainlaunch.job.settings import Settings, read_settings
from trainlaunch.sdk import attach

DATA = "s3://jobs/data"
LOSS = [{"Name": "loss", "Regex": r"loss=(\S+)"}]


@pytest.fixture
def make(aws, code):
    def make(kind=PyTorch, **options):
        usual = {
            "role": aws.role,
            "image_uri": aws.image,
            "entry_point": "train.py",
            "source_dir": code,
            "instance_type": "ml.p4d.24xlarge",
            "instance_count": 2,
            "output_path": "s3://jobs/output",
            "hyperparameters": {"epochs": 3},
            "sagemaker_session": sagemaker.Session(),
        }
        return kind(**usual | ({"py_version": "py310"} if kind is HuggingFace else {}) | options)

    return make


def fit(aws, estimator, inputs=None):
    estimator.fit(inputs, wait=False)
    return aws.last("CreateTrainingJob")


def settings_of(hyperparameters, environ=()):
    return read_settings(decode_hyperparameters(hyperparameters), dict(environ))


def tuner_of(estimator, **options):
    ranges = {"epochs": IntegerParameter(1, 9)}
    return HyperparameterTuner(estimator, "loss", ranges, metric_definitions=LOSS, **options)


def test_every_form_of_input_keeps_its_channels_and_the_bundle_is_sent_once(aws, make):
    plain, attached = make(), attach(make())
    shared = FileSystemInput("fs-0123456789", "EFS", "/data")
    for inputs in (
        None,
        DATA,
        TrainingInput(DATA, input_mode="Pipe"),
        shared,
        {"a": DATA, "b": shared},
    ):
        before = fit(aws, plain, inputs)
        assert "ContainerEntrypoint" not in before["AlgorithmSpecification"]
        channels = aws.check(fit(aws, attached, inputs))
        assert list(channels.values()) == before.get("InputDataConfig", [])
    assert [upload["Bucket"] for upload in aws.uploads()] == ["jobs"]


@pytest.mark.parametrize("kind", [PyTorch, HuggingFace, Estimator])
def test_settings_arrive_as_given_and_a_second_attach_adds_to_them(aws, make, kind):
    estimator = make(kind, metric_definitions=LOSS)
    assert attach(estimator, max_restarts=1, args=["--tag", "a b"], warm_start=True) is estimator
    attach(estimator, max_restarts=2, hang_timeout="auto", log_bars=None)
    request = fit(aws, copy.copy(estimator))
    assert aws.check(request) == {}
    assert settings_of(request["HyperParameters"]) == Settings(
        max_restarts=2, args=("--tag", "a b"), warm_start=True, hang_timeout="auto"
    )
    assert request["AlgorithmSpecification"]["MetricDefinitions"][0] == LOSS[0]
    assert len(LOSS) == 1


def test_it_goes_beside_the_sdks_own_channels_and_where_the_code_goes(aws, make):
    options = {"enable_network_isolation": True, "model_uri": "s3://jobs/model.tar.gz"}
    estimator = make(**options, code_location="s3://jobs/team/", output_kms_key="key")
    assert set(aws.check(fit(aws, attach(estimator), DATA))) == {"training", "model", "code"}
    [upload] = aws.uploads()
    assert upload["Key"].startswith("team/trainlaunch/")
    assert upload["SSEKMSKeyId"] == "key"
    session = sagemaker.Session(default_bucket="jobs", default_bucket_prefix="mine")
    aws.check(fit(aws, attach(make(output_path=None, sagemaker_session=session))))
    assert aws.uploads()[1]["Key"].startswith("mine/trainlaunch/")


def test_every_instance_group_gets_the_bundle(aws, make):
    groups = [InstanceGroup("feed", "ml.c5.xlarge", 1), InstanceGroup("fit", "ml.p4d.24xlarge", 2)]
    estimator = make(instance_type=None, instance_count=None, instance_groups=groups)
    request = fit(aws, attach(estimator), TrainingInput(DATA, instance_groups=["feed"]))
    source = request["InputDataConfig"][-1]["DataSource"]["S3DataSource"]
    assert source["InstanceGroupNames"] == ["feed", "fit"]


def test_a_tuner_starts_it_through_the_images_shell(aws, make):
    estimator = attach(make(environment={"TEAM": "a"}), max_restarts=2)
    tuner_of(estimator, autotune=True).fit({"train": DATA}, wait=False)
    definition = aws.last("CreateHyperParameterTuningJob")["TrainingJobDefinition"]
    assert list(aws.check(definition, tuned=True)) == ["train"]
    # A warm start must have as many hyperparameters as its parents, which may not be attached.
    assert "trainlaunch" not in str(definition["StaticHyperParameters"])
    assert settings_of({}, definition["Environment"]).max_restarts == 2
    assert definition["Environment"]["TEAM"] == "a"
    assert estimator.environment == {"TEAM": "a"}


def test_a_tuner_without_room_for_our_variable_is_refused(aws, make):
    estimator = attach(make(environment={f"V{n}": "a" for n in range(48)}))
    with pytest.raises(ValueError, match="has 49 variables, and SageMaker allows 48"):
        tuner_of(estimator).fit(DATA, wait=False)


def test_jobs_that_are_bound_to_fail_are_refused(aws, make, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("run: {model_type: amazon.nova-lite, model_name_or_path: nova, replicas: 1}")
    machine = {"role": aws.role, "instance_type": "ml.p5.48xlarge", "instance_count": 1}
    refused = {
        "needs Python 3.10": make(image_uri=None, framework_version="1.13.1", py_version="py39"),
        "built-in algorithm": Estimator(image_uris.retrieve("pca", "us-east-1"), **machine),
        "recipes are not": PyTorch(training_recipe=str(recipe), image_uri=aws.image, **machine),
        "@remote": remote(
            lambda: 1, image_uri=aws.image, role=aws.role, instance_type="ml.m5.large"
        ),
    }
    for said, job in refused.items():
        with pytest.raises(ValueError, match=said):
            attach(job)


def test_a_tuner_of_several_estimators_changes_only_the_attached(aws, make):
    def both(value):
        return dict.fromkeys("ab", value)

    estimators = {"a": attach(make()), "b": make()}
    ranges = both({"epochs": IntegerParameter(1, 9)})
    tuner = HyperparameterTuner.create(estimators, both("loss"), ranges, both(LOSS))
    tuner.fit(both(DATA), include_cls_metadata={}, wait=False)
    first, second = aws.last("CreateHyperParameterTuningJob")["TrainingJobDefinitions"]
    aws.check(first, tuned=True)
    assert "trainlaunch" not in str(second)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["step_args", "estimator", "tuner"])
def test_a_pipeline_step(aws, make, form):
    session = PipelineSession()
    kind = ParameterString("kind", default_value="ml.g5.12xlarge")
    restarts = ParameterInteger("restarts", default_value=3)
    estimator = make(sagemaker_session=session, instance_type=kind)
    attach(estimator, max_restarts=restarts, processes_per_host=4)
    step = {
        "step_args": lambda: TrainingStep("fit", step_args=estimator.fit(DATA)),
        "estimator": lambda: TrainingStep("fit", estimator=estimator, inputs=DATA),
        "tuner": lambda: TuningStep("fit", step_args=tuner_of(estimator).fit(DATA)),
    }[form]()
    pipeline = Pipeline("train", [kind, restarts], steps=[step], sagemaker_session=session)
    pipeline.definition()
    pipeline.create(aws.role)
    if form == "tuner":
        tuning = aws.step("CreateHyperParameterTuningJob", HyperParameterTuningJobName="a")
        request = tuning["TrainingJobDefinition"]
    else:
        request = aws.step("CreateTrainingJob", TrainingJobName="a")
    assert list(aws.check(request, tuned=form == "tuner")) == ["training"]
    given = request.get("HyperParameters") or request["StaticHyperParameters"]
    assert settings_of(given, request.get("Environment", ())) == Settings(
        max_restarts=3, processes_per_host=4
    )


def test_mistakes_are_refused_at_attach_and_change_nothing(aws, make):
    mpi = {"mpi": {"enabled": True, "processes_per_host": 16}}
    for estimator, settings, said in (
        (make(), {"max_restarts": 1, "hang_timout": 60}, "Is it hang_timeout?"),
        (make(distribution=mpi), {}, "16 ranks a host would share the 8 GPU"),
        (make(container_entry_point=["sh", "go.sh"]), {}, "its own: sh go.sh"),
        (make(TensorFlow), {}, "runs PyTorch scripts"),
    ):
        before = dict(vars(estimator))
        with pytest.raises(ValueError, match=said):
            attach(estimator, **settings)
        assert vars(estimator) == before
    with pytest.raises(TypeError, match="attach to the estimator"):
        attach(tuner_of(make()))


def test_what_changes_after_attach_is_refused_at_fit(aws, make):
    estimator = attach(make(environment={"BASH_ENV": "/mine"}), processes_per_host=8)
    with pytest.raises(ValueError, match="needs the channel name"):
        estimator.fit({"trainlaunch": DATA})
    with pytest.raises(ValueError, match="BASH_ENV, which this job sets too"):
        tuner_of(estimator).fit(DATA)
    for name, said in (("max_restrts", "Is it max_restarts"), ("processes_per_host", "9 ranks")):
        ranges = {f"sagemaker_trainlaunch_{name}": IntegerParameter(1, 9)}
        with pytest.raises(ValueError, match=said):
            HyperparameterTuner(estimator, "loss", ranges, LOSS).fit(DATA)
    estimator.instance_type = "ml.g5.xlarge"
    with pytest.raises(ValueError, match="would share the 1 GPU"):
        estimator.fit(DATA)
    assert not [name for name, _ in aws.calls if name.endswith("Job")]
