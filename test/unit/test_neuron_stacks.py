"""Telling native TorchNeuron from the XLA stack, and what is planned for each."""

import json
from pathlib import Path

import pytest
from harness.cluster import write_files

from trainlaunch.errors import JobError
from trainlaunch.hardware.machine import Machine
from trainlaunch.job.config import Config
from trainlaunch.job.job import build_job
from trainlaunch.job.packages import installed_stack
from trainlaunch.job.paths import Paths
from trainlaunch.planning import make_plans
from trainlaunch.restart.checkpoints.folder import Folder
from trainlaunch.runners.plan import Request
from trainlaunch.source.entry import Entry

NATIVE, XLA = "2.13.3.0.4527", "2.9.0.2.13.24727+8e870898"
AUTOLOAD = "[torch.backends]\ntorch_neuronx = torch_neuronx:_autoload\n"
NEFF, HLO = "TORCH_NEURONX_NEFF_CACHE_DIR", "TORCH_NEURONX_HLO_CACHE_DIR"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(version, more="", entry_points=""):
        info = f"torch_neuronx-{version}.dist-info"
        files = {
            f"{info}/METADATA": f"Name: torch-neuronx\nVersion: {version}\n{more}",
            f"{info}/entry_points.txt": entry_points,
            "torch_neuronx.py": "raise SystemExit('the supervisor has imported it')",
        }
        write_files(tmp_path, files)
        monkeypatch.syspath_prepend(tmp_path)

    return install


def job(instance="ml.trn2.48xlarge", env=None, **settings):
    given = {"runner": "torchrun", **settings}
    config = Config(
        {f"sagemaker_trainlaunch_{name}": json.dumps(value) for name, value in given.items()},
        {"current_host": "a", "hosts": ["a", "b"], "current_instance_type": instance},
        {},
    )
    return build_job(config, Paths(), env or {}, Machine())


def plans(*arguments, **options):
    entry = Entry(("python", "train.py"), ("train.py",))
    request = Request(job(*arguments, **options), entry, Path("/c"), Path("/s"))
    return {plan.stage: plan for plan in make_plans(request)}


@pytest.mark.parametrize(
    ("package", "stack"),
    [
        ((NATIVE,), "native"),
        (("0.1.0", "", AUTOLOAD), "native"),
        ((NATIVE, "Requires-Dist: torch-xla; extra == 'dev'\n"), "native"),
        ((XLA,), "xla"),
        (("2.10.0.2", "Requires-Dist: torch-xla==2.10.*\n"), "xla"),
        (("1.0", "\nWRONG PACKAGE. Please install the package from Neuron Repository"), None),
    ],
)
def test_the_stack_is_read_from_the_packages_metadata(install, package, stack):
    assert installed_stack() is None
    install(*package)
    assert installed_stack() == stack


@pytest.mark.parametrize(
    "asked", [{"neuron_precompile": True}, {"env": {"RUN_NEURON_PARALLEL_COMPILE": "1"}}]
)
def test_precompilation_is_refused_under_the_native_stack(install, asked):
    install(NATIVE)
    with pytest.raises(JobError, match=r"only Neuron's XLA stack has.*set compile_cache"):
        plans(**asked)


def test_the_xla_stack_keeps_its_precompilation_and_its_rank_counts(install):
    install(XLA)
    planned = plans(neuron_precompile=True, processes_per_host=2)
    assert list(planned) == ["trial run", "compilation", "train"]
    assert "do not support 2 ranks" in planned["train"].warnings[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"processes_per_host": 2}, []),
        ({"instance": "ml.trn3.48xlarge"}, []),
        ({"instance": "ml.trn1n.32xlarge"}, ["trn2 and trn3 alone"]),
        ({"env": {"TORCH_NEURONX_COMPILE_ONLY": "1"}}, ["not a trained model"]),
    ],
)
def test_warnings_under_the_native_stack(install, options, words):
    install(NATIVE)
    warnings = plans(**options)["train"].warnings
    assert all(some in warning for some, warning in zip(words, warnings, strict=True))


def test_the_xla_runner_points_a_native_image_to_the_neuron_runner(install):
    install(NATIVE)
    assert "runner=neuron" in plans(runner="xla")["train"].required_packages["torch-xla"]


def test_the_native_caches_are_folders_also_with_s3_and_yield_to_the_user():
    given = plans(compile_cache="s3://b/c")["train"].environment({})
    assert given["NEURON_COMPILE_CACHE_URL"] == "s3://b/c/neuron"
    assert given[NEFF] == "/opt/ml/compile-cache/neuron-neff"
    assert given[HLO] == "/opt/ml/compile-cache/neuron-hlo"
    own = plans(compile_cache="checkpoints", env={NEFF: "/fsx"})["train"]
    assert own.env[NEFF].value == "/fsx"
    assert NEFF not in plans()["train"].env


def test_a_native_cache_among_the_checkpoints_is_not_sent_to_other_hosts():
    assert "graphs" in Folder.of(job(env={NEFF: "/opt/ml/checkpoints/graphs"})).skipped


def test_the_preflight_really_compiles_and_really_runs():
    env = {"TORCH_NEURONX_COMPILE_ONLY": "1", NEFF: "/fsx"}
    planned = plans(preflight="compile", env=env)
    given = planned["preflight"].environment(env)
    assert "TORCH_NEURONX_COMPILE_ONLY" not in given
    assert given["TORCH_NEURONX_FALLBACK_ONLY_FOR_UNIMPLEMENTED_OPS"] == "1"
    assert given[NEFF].startswith("/s/")
    assert planned["train"].environment(env).items() >= env.items()


def test_trn3_counts_logical_cores_as_trn2_does():
    described = job("ml.trn3.48xlarge", env={"NEURON_LOGICAL_NC_CONFIG": "1"})
    assert described.variables["SM_NUM_NEURONS"] == "128"
