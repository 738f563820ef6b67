"""A script sees the same under trainlaunch as under sagemaker-pytorch-training."""

import json

import pytest
from harness.cases import in_full
from harness.cluster import BIN, ENTRYPOINT, STOCK

INCUMBENT = [
    *("env", "SAGEMAKER_TRAINING_MODULE=sagemaker_pytorch_container.training:main"),
    str(BIN / "train"),
]
OBSERVER = """
    import json, os, sys
    import root_module
    import marks
    rank = os.environ.get("LOCAL_RANK", "0")
    seen = {"argv": sys.argv, "cwd": os.getcwd(), "path": sys.path[0], "env": dict(os.environ)}
    seen["main"] = (__name__, __file__)
    with open(f"/opt/ml/model/{rank}.json", "w") as file:
        json.dump(seen, file)
"""
COMPARED = (
    *("SM_", "SAGEMAKER_JOB_NAME", "SAGEMAKER_REGION", "CURRENT_HOST", "MASTER_", "RANK", "LOCAL_"),
    *("WORLD_SIZE", "GROUP_", "ROLE_", "OMP_", "NCCL_DEBUG", "NCCL_SOCKET"),
)
MIXED = {
    "lr": 0.001,
    "name": 'a "b" $HOME; ü',
    "raw": b"not json",
    "raw-number": b"007",
    "flag": True,
    "nothing": None,
    "layers": [1, "x"],
    "nested": {"b": 1, "a": [2]},
    "n": '"256"',
    "empty": b"",
    "nnodes": 9,
    "m": "--help",
    "_tuning_objective_metric": b"loss",
    "sagemaker_job_name": "job",
    "sagemaker_region": "eu-west-1",
    "sagemaker_container_log_level": 20,
}
CHANNELS = {"train": {"TrainingInputMode": "File"}, "my-test.set": {"TrainingInputMode": "Pipe"}}


def grouped(*groups):
    listing = [{"instance_group_name": name, "hosts": hosts} for name, hosts in groups]
    return lambda host: {
        "instance_groups": listing,
        "current_group_name": next(name for name, hosts in groups if host in hosts),
        "topology": None,
    }


JOBS = {
    "bare": {"resources": {"current_instance_type": ..., "network_interface_name": ...}},
    "mixed-values": {"hyperparameters": MIXED, "channels": CHANNELS, "program": "pkg/train.py"},
    "shell": {
        "program": "run.sh",
        "files": {"run.sh": '#!/bin/sh\npython train.py "$@"', "train.py": OBSERVER},
        "hyperparameters": MIXED,
    },
    "variables": {
        "program": None,
        "files": {"train.py": OBSERVER},
        "env": {"SAGEMAKER_PROGRAM": "train.py", "SM_STUDIO_LOCAL_MODE": "True"},
        "hosts": ["sagemaker-local"],
        "resources": {"current_instance_type": "local", "topology": [{"hostName": "a"}]},
    },
    "torchrun-unsorted": {
        "runner": "torchrun",
        "hosts": 2,
        "ranks": 2,
        "hyperparameters": {"lr": 0.1, "name": "a b"},
        "resources": grouped(("homogeneousCluster", ["algo-2", "algo-1"])),
    },
    "groups": {
        "runner": "torchrun",
        "hosts": 3,
        "hyperparameters": {"sagemaker_distribution_instance_groups": ["gpu"]},
        "resources": grouped(("cpu", ["algo-1"]), ("gpu", ["algo-3", "algo-2"])),
    },
}
# The other toolkit imports torch on each host, whatever the job.
MAIN = ("mixed-values",)


def observe(cluster, command, options):
    files = {"root_module.py": "", **options.get("files", {})}
    script = "" if options.get("files") else OBSERVER
    job = cluster.run(script, command=command, **{**options, "files": files}).expect(0)
    views = {}
    for host in job.hosts:
        for path in (host.base / "model").iterdir():
            seen = views[host.name, path.stem] = json.loads(path.read_text())
            env = seen.pop("env")
            seen["first on PYTHONPATH"] = env["PYTHONPATH"].split(":")[0]
            seen |= {name: value for name, value in env.items() if name.startswith(COMPARED)}
            # It names the toolkit.
            seen["SM_TRAINING_ENV"] = {**json.loads(env["SM_TRAINING_ENV"]), "framework_module": 0}
            del seen["SM_FRAMEWORK_MODULE"]
    return views


@pytest.mark.parametrize("name", [name if name in MAIN else in_full(name) for name in JOBS])
def test_both_toolkits_give_the_script_the_same(cluster, name):
    ours = observe(cluster, STOCK if name == "mixed-values" else ENTRYPOINT, JOBS[name])
    assert ours
    assert ours == observe(cluster, INCUMBENT, JOBS[name])


@pytest.mark.parametrize("runner", ["process", "torchrun"])
def test_no_launcher_reads_the_scripts_arguments(cluster, runner):
    arguments = ["--nnodes", "9", "--m", "${local_rank}", "--", "--help", "-m", ""]
    script = "import marks, sys\nmarks.mark('argv', sys.argv)"
    job = cluster.run(script, runner=runner, settings={"args": arguments}).expect(0)
    assert job.marks("argv") == {0: ["train.py", *arguments]}


def test_the_script_cannot_tell(cluster):
    script = r"""
        import atexit, multiprocessing, os, re, signal, sys, threading
        import marks

        def child():
            marks.mark("child", __name__)

        if __name__ == "__main__":
            atexit.register(marks.mark, "atexit")
            marks.mark("seen", {
                "site": sys.modules["sitecustomize"].OWNER,
                "path": os.environ["PYTHONPATH"],
                "traces": re.findall(r"(?i)probe/site|_trainl\w+", str([*os.environ, *sys.path])),
                "threads": threading.active_count(),
                "hook": sys.excepthook is sys.__excepthook__,
                "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
                "term": signal.getsignal(signal.SIGTERM) == signal.SIG_DFL,
                "int": signal.getsignal(signal.SIGINT) == signal.default_int_handler,
            })
            process = multiprocessing.get_context("spawn").Process(target=child)
            process.start()
            process.join()
            raise ValueError("plain")
    """
    files = {"image/sitecustomize.py": "OWNER = 'image'"}
    env = {"PYTHONPATH": "/opt/ml/code/image"}
    job = cluster.run(script, runner="torchrun", files=files, env=env).expect(1)
    assert job.marks("seen")[0] == {
        "site": "image",
        "path": "/opt/ml/code:/opt/ml/code/image",
        "traces": ["_trainlaunch_probe"],  # Its children need that.
        "threads": 1,
        "hook": True,
        "blocked": [],
        "term": True,
        "int": True,
    }
    assert (job.marks("child"), job.marks("atexit")) == ({0: "__mp_main__"}, {0: None})
    assert 'call last):\n  File "/opt/ml/code/train.py", line 22, in <module>\n' in job[0].log
