"""The example's resources, against the models that Kubeflow generates from its CRDs' schema."""

import pytest
import yaml
from harness.manual import ROOT

from trainlaunch.job.settings import Settings


@pytest.fixture(scope="module")
def resources():
    text = (ROOT / "examples/kubeflow/trainjob.yaml").read_text()
    return {resource["kind"]: resource for resource in yaml.safe_load_all(text)}


@pytest.mark.full
def test_they_have_only_the_schemas_fields(resources):
    from kubeflow_trainer_api import models

    assert set(resources) == {"TrainingRuntime", "TrainJob"}
    for kind, resource in resources.items():
        # A model refuses a wrong type, and drops a field that it does not know.
        assert getattr(models, f"TrainerV1alpha1{kind}").from_dict(resource).to_dict() == resource


def test_the_ranks_have_time_to_save(resources):
    (node,) = resources["TrainingRuntime"]["spec"]["template"]["spec"]["replicatedJobs"]
    pod = node["template"]["spec"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] > Settings().stop_grace
