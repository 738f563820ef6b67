"""The plans, the arithmetic and the blame of the preflight and of precompilation."""

import itertools
import json
import os
from pathlib import Path

import pytest

from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.failure import ExitEvidence, explain
from trainlaunch.diagnose.tracebacks import Crash
from trainlaunch.diagnose.verdict import Verdict, in_stage
from trainlaunch.errors import JobError
from trainlaunch.hardware.machine import Machine
from trainlaunch.job.config import Config
from trainlaunch.job.job import build_job
from trainlaunch.job.paths import Paths
from trainlaunch.planning import make_plans
from trainlaunch.probe import raised
from trainlaunch.runners.plan import Request
from trainlaunch.serial import load
from trainlaunch.source.entry import Entry
from trainlaunch.stages.precompile import OutputRollback
from trainlaunch.stages.preflight import contract, results
from trainlaunch.stages.preflight.contract import PreflightError
from trainlaunch.stages.preflight.results import Timing, bus_bandwidth, timing_table

HOSTS = list("aabbcc")


def plans(instance, settings, hosts=2, machine=None, env=None, script=None, **resources):
    names = [f"algo-{n + 1}" for n in range(hosts)]
    given = {f"sagemaker_trainlaunch_{name}": value for name, value in settings.items()}
    config = Config(
        {name: json.dumps(value) for name, value in {**given, **(script or {})}.items()},
        {"current_host": "algo-1", "hosts": names, "current_instance_type": instance, **resources},
        {},
    )
    job = build_job(config, Paths(), env or {}, machine or Machine())
    entry = Entry(("python", "train.py"), ("train.py",))
    return {plan.stage: plan for plan in make_plans(Request(job, entry, Path("/c"), Path("/s")))}


def config_of(plan):
    return load(contract.PreflightConfig, json.loads(plan.script[-1]))


def test_the_stages_and_their_order():
    everything = {"runner": "torchrun", "preflight": "yes", "neuron_precompile": True}
    stages = ["network check", "preflight", "trial run", "compilation", "train"]
    assert list(plans("ml.trn1.32xlarge", everything)) == stages
    assert list(plans("ml.trn1.32xlarge", everything, hosts=1)) == stages[1:]
    assert list(plans("ml.trn1.32xlarge", {"runner": "torchrun"})) == ["train"]


def test_the_preflight_is_launched_as_the_script_will_be():
    planned = plans("ml.p4d.24xlarge", {"runner": "torchrun", "preflight": True}, script={"lr": 1})
    preflight, training = planned["preflight"], planned["train"]
    assert (preflight.launcher, preflight.env) == (training.launcher, training.env)
    assert "--lr" not in preflight.script


@pytest.mark.parametrize(
    ("instance", "settings", "device", "ranks"),
    [
        ("ml.p4d.24xlarge", {"runner": "torchrun"}, "cuda", 8),
        ("ml.p4d.24xlarge", {"runner": "mpi"}, "cuda", 8),
        ("ml.p4d.24xlarge", {"processes_per_host": 3}, "cuda", 8),
        ("ml.g5.xlarge", {"runner": "torchrun", "processes_per_host": 2}, "cpu", 2),
        ("ml.trn1.32xlarge", {"runner": "torchrun"}, "neuron", 32),
        ("ml.trn1.32xlarge", {}, "neuron", 32),
    ],
)
def test_each_device_gets_a_rank(instance, settings, device, ranks):
    plan = plans(instance, {**settings, "preflight": True})["preflight"]
    assert (config_of(plan).device, plan.local_ranks) == (device, ranks)


def test_under_the_process_runner_each_instance_group_tests_itself():
    groups = [
        {"instance_group_name": "train", "hosts": ["algo-3", "algo-1"]},
        {"instance_group_name": "data", "hosts": ["algo-2"]},
    ]
    own = {"hosts": 3, "instance_groups": groups, "current_group_name": "train"}
    plan = plans("ml.g5.xlarge", {"preflight": True}, **own)["preflight"]
    assert config_of(plan).hosts == ("algo-1", "algo-3")


@pytest.mark.parametrize(
    ("instance", "machine", "words"),
    [
        ("ml.p4d.24xlarge", Machine(gpus=7), "algo-1 has 7 of the 8 GPUs"),
        ("ml.trn2.48xlarge", Machine(0, 120, 1), "algo-1 has 120 of the 128 NeuronCores"),
    ],
)
def test_a_host_that_has_lost_a_device_is_refused(instance, machine, words):
    with pytest.raises(JobError, match=words):
        plans(instance, {"preflight": True}, machine=machine)


@pytest.mark.parametrize(
    ("instance", "settings", "words"),
    [
        ("ml.c5.xlarge", {"preflight": "full"}, "Set preflight to true, false or compile"),
        ("ml.c5.xlarge", {"neuron_precompile": True}, "no NeuronCores"),
        ("ml.trn1.32xlarge", {"neuron_precompile": True}, "Use the torch_distributed"),
    ],
)
def test_settings_that_cannot_work_are_refused(instance, settings, words):
    with pytest.raises(JobError, match=words):
        plans(instance, settings)


def test_a_trial_is_pointed_away_from_outputs_but_not_from_its_cache():
    script = {"a": "/opt/ml/model/x", "b": "/opt/ml/model-2", "c": "/mnt/opt/ml/model"}
    env = {"OUT": "/opt/ml/checkpoints", "NEURON_CC_FLAGS": "--cache_dir=/opt/ml/checkpoints/cc"}
    planned = plans("ml.trn1.2xlarge", {"neuron_precompile": True}, 1, env=env, script=script)
    trial = planned["trial run"].environment(env)
    assert planned["trial run"].script[3::2] == ("/s/trial/model/x", script["b"], script["c"])
    assert json.loads(trial["SM_TRAINING_ENV"])["output_data_dir"] == "/s/trial/data"
    assert (trial["OUT"], trial["NEURON_CC_FLAGS"]) == (
        "/s/trial/checkpoints",
        env["NEURON_CC_FLAGS"],
    )
    assert Path("/opt/ml/checkpoints/cc") in planned["trial run"].not_rolled_back


def test_the_trial_and_the_compilation_fill_the_trainings_cache():
    settings = {"neuron_precompile": True, "compile_cache": "checkpoints"}
    planned = plans("ml.trn1.2xlarge", settings, 1)
    assert len({plan.env["NEURON_COMPILE_CACHE_URL"] for plan in planned.values()}) == 1
    (store,) = planned["trial run"].not_rolled_back
    assert store.parent == Path("/opt/ml/checkpoints/compile-cache")


def test_the_rollback_puts_back_links_and_changed_kinds_and_keeps_a_new_cache(tmp_path):
    folder = tmp_path / "checkpoints"
    (folder / "one").mkdir(parents=True)
    (folder / "one/weights").write_text("real")
    (folder / "notes").write_text("kept")
    (folder / "latest").symlink_to("one")
    rollback = OutputRollback((folder,), (folder / "caches/neuron",), tmp_path)
    rollback.save()
    (folder / "one").rename(folder / "two")
    (folder / "one").write_text("a file now")
    for name in ("latest", "notes"):
        (folder / name).unlink()
        (folder / name).symlink_to("two")
    (folder / "caches/neuron").mkdir(parents=True)
    (folder / "caches/neuron/graph").touch()
    rollback.restore()
    assert sorted(os.listdir(folder)) == ["caches", "latest", "notes", "one"]
    assert [(folder / name).read_text() for name in ("latest/weights", "notes")] == ["real", "kept"]
    assert (folder / "caches/neuron/graph").exists()


def test_bus_bandwidth_is_that_of_nccl_tests():
    factors = {"all_reduce": 1.5, "broadcast": 1, "all_gather": 0.75, "reduce_scatter": 0.75}
    for operation, factor in {**factors, "all_to_all": 0.75}.items():
        assert bus_bandwidth(operation, 8_000, 2.0, world=4) == 4_000 * factor


def test_the_table_shows_what_was_not_measured():
    rows = [Timing("all_reduce", "nccl", 2**26, 21e-6, 1e-3), Timing("all_to_all", "xla", 2**26)]
    assert timing_table(rows, 2).splitlines() == [
        "  operation   back end        latency    size  bus bandwidth",
        "  all_reduce  nccl              21 us  64 MiB    67.109 GB/s",
        "  all_to_all  xla       not supported       -              -",
    ]


@pytest.mark.parametrize("count", [3, 4, 7, 16])
def test_every_two_hosts_meet_once(count):
    hosts = [f"h{n:02}" for n in range(count)]
    rounds = results.rounds(hosts, 15)
    met = sorted(tuple(sorted(pair)) for pairs in rounds for pair in pairs)
    assert met == list(itertools.combinations(hosts, 2))
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) for pairs in rounds)


def test_two_slow_hosts_and_a_slow_link_among_many():
    rounds = results.rounds([f"h{n}" for n in range(100)], 15)
    seconds = {pair: 1.0 if {"h7", "h8"} & set(pair) else 0.1 for pairs in rounds for pair in pairs}
    seconds["h0", "h99"] = 2.0
    slow = results.slow_links(seconds, seconds, 0)
    assert sorted(
        text.partition(" is slow")[0] for text in results.slow_warnings(seconds, slow, 1)
    ) == [
        "The host h7",
        "The host h8",
        "The link between h0 and h99",
    ]


@pytest.mark.parametrize(("usual", "worst"), [(0.001, 0.015), (0.1, 0.29)])
def test_a_small_difference_is_not_slowness(usual, worst):
    seconds = {("a", "b"): usual, ("a", "c"): worst, ("b", "c"): worst}
    assert results.slow_links(seconds, seconds, 0.02) == []


def test_a_wait_for_a_cpu_is_not_slowness():
    seconds = {("a", "b"): 0.01, ("a", "c"): 0.1, ("b", "c"): 0.1}
    assert results.slow_links(seconds, {**seconds, ("a", "c"): 0.02}, 0.02) == [("b", "c")]


@pytest.mark.parametrize(
    ("senders", "who"),
    [
        ({0: [3], 1: [3], 4: [3]}, ("b", 3)),
        ({4: [0, 1, 2]}, ("c", 4)),
        ({0: [4, 5], 2: [5], 4: [0, 2]}, ("c", None)),
        ({2: [], 3: []}, ("b", None)),
    ],
)
def test_wrong_values_are_traced_to_what_they_have_in_common(senders, who):
    wrong = {rank: (found, "got 1 for 2") for rank, found in senders.items()}
    finding = results.wrong_values("all_to_all", HOSTS, wrong).finding
    assert (finding.host, finding.rank) == who


def test_nobody_is_blamed_for_what_all_share():
    wrong = dict.fromkeys(range(6), ([], "got 1 for 2"))
    assert "no one host explains it" in str(results.wrong_values("all_reduce", HOSTS, wrong))
    assert (
        "No host is behind" in results.laggards(600, HOSTS, [(4, "all_reduce")] * 6).finding.advice
    )


def test_a_leader_that_nobody_reaches_is_at_fault():
    assert results.absent_hosts(["a", "b", "c"], ["b", "c"], 7777, 15).finding.host == "a"


def test_a_finding_moves_the_cause_to_the_host_at_fault():
    crash = load(Crash, raised.describe(PreflightError("It is\nbroken.", "Mend it.", "b", 3)))
    cause = explain(ExitEvidence("a", 0, "/code", 1, crash, stderr="A banner"))
    assert in_stage(Verdict(1, cause), "preflight").cause == Cause(
        "The preflight failed. It is broken.", "b", 3, advice="Mend it."
    )


def test_an_exception_that_only_reads_like_a_finding_is_not_one():
    crash = load(Crash, raised.describe(ValueError("Blame: rank 3 on b: broken.\nMend it.")))
    cause = in_stage(Verdict(1, explain(ExitEvidence("a", 0, "/c", 1, crash))), "trial run").cause
    assert (cause.host, cause.rank) == ("a", 0)
