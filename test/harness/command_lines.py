"""Seeded torchrun command lines, and what their ranks get under torchrun and under ours."""

import random
import re
import subprocess
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from harness import dropin
from harness.cluster import write_files

# The variables in which a rank deliberately differs. docs/torchrun.md gives the reasons.
DIFFERENCES = ("_trainlaunch_probe", "TORCH_FR_BUFFER_SIZE")

SCRIPT = """\
#!/usr/bin/env python
import os, sys, marks
given = sys.stdin.read() if os.environ["RANK"] == os.environ["GROUP_RANK"] == "0" else None
# In one piece each, or torchrun's ranks and its tee would tear them at random.
for fd, text in ((1, "out apple"), (1, "out pear"), (2, "err apple")):
    os.write(fd, f"{text} {marks.RANK}\\n".encode())
marks.mark("got", {"argv": sys.argv, "env": dict(os.environ), "cwd": os.getcwd(), "stdin": given})
"""
_WORDS = (
    *("--epochs", "3", "-m", "--", "", " ", "a b", "it's", '"q"', "naïve ☃", "*", "a;b", "x\ny"),
    *("--nnodes=7", "--help", "--log-dir", "${local_rank}", "$local_rank/x", "$$", "$HOME", "\\"),
)
# Values for each option that goes with any rendezvous. A flag has none.
FREE = {
    "nproc-per-node": ["1", "2", "3"],
    "max-restarts": ["0", "3"],
    "monitor-interval": ["0.05", "0.3"],
    "start-method": ["spawn", "fork"],
    "event-log-handler": ["null"],
    "role": ["trainer", "a b"],
    "rdzv-conf": ["timeout=200", "join_timeout=200,read_timeout=100"],
    "log-dir": ["logs", "/opt/ml/code/logs", "/dev/null"],
    "redirects": ["1", "2", "3", "0:1,1:2"],
    "tee": ["1", "3", "0:3"],
    "local-ranks-filter": ["0", "1,2"],
    "logs-specs": ["default"],
    "duplicate-stdout-filters": ["apple", "pear,plum"],
    "duplicate-stderr-filters": ["apple"],
    "log-line-prefix-template": ["<${rank}/${local_rank}>"],
    "signals-to-handle": ["SIGTERM,SIGUSR1", "SIGINT"],
    "shutdown-timeout": ["5", "300"],
    "virtual-local-rank": [None],
}
_VARIABLES = {
    "OMP_NUM_THREADS": "3",
    "CUDA_VISIBLE_DEVICES": "4,5,6",
    "PYTHONPATH": "lib:/nowhere",
    "RANK": "77",
    "MASTER_PORT": "1",
    "NCCL_SOCKET_IFNAME": "ib9",
    "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}|${rank}|",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "TORCH_ELASTIC_WORKER_IDENTICAL": "1",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
}
# Of the standard library's modules that we import, and torchrun does not.
_NAMESAKES = {f"code/{name}.py": "" for name in ("secrets", "statistics")}
_NO_VARIABLE = {"logs-specs"}


@cache
def installed_options():
    usage = subprocess.run([*dropin.REAL, "--help"], capture_output=True, text=True, check=True)
    return set(re.findall(r"--([a-z-]+)", usage.stdout))


@dataclass
class Command:
    """For one host."""

    words: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    runs_path: bool = False

    def give(self, name, value, chance):
        variable = "PET_" + name.upper().replace("-", "_")
        if name not in _NO_VARIABLE and chance.random() < 0.25:
            self.env[variable] = "1" if value is None else value
            return
        if name == "role" and chance.random() < 0.5:
            self.env[variable] = "overridden"
        spellings = [f"--{name}", f"--{name.replace('-', '_')}"]
        spellings += [f"-{name[0]}"] * (name in ("module", "redirects", "tee"))
        option = chance.choice(spellings)
        if value is None:
            self.words.append(option)
        else:
            joined = option.startswith("--") and chance.random() < 0.5
            self.words += [f"{option}={value}"] if joined else [option, value]


def generate(seed):
    """A command for each host."""
    chance = random.Random(seed)
    hosts = 2 if seed % 3 == 0 else 1
    kinds = [
        {"master-addr": "algo-1", "master-port": "23456", "node-rank": "{index}"},
        {"rdzv-backend": "static", "rdzv-endpoint": "algo-1:2345", "node-rank": "{index}"},
        {"rdzv-backend": "c10d", "rdzv-endpoint": f"algo-{hosts}", "rdzv-id": "job 7"},
        {"rdzv-backend": "c10d", "rdzv-endpoint": "algo-1:2345", "local-addr": "algo-{number}"},
        *([{}, {"standalone": None, "master-port": "9"}] if hosts == 1 else []),
    ]
    options = {"nnodes": chance.choice([f"{hosts}", f"{hosts}:{hosts}"]), **chance.choice(kinds)}
    for name, values in FREE.items():
        value = chance.choice(values)
        if chance.random() < (0.7 if name in ("nproc-per-node", "log-dir") else 0.3):
            options |= {name: value} if name in installed_options() else {}
    if options.get("log-dir") == "/dev/null":  # torchrun would fail to open their files.
        options = {name: value for name, value in options.items() if "duplicate" not in name}
    flags, program = [
        ({}, "train.py"),
        ({"module": None}, "train"),
        ({"no-python": None}, "./train.py"),
        ({"run-path": None}, "/opt/ml/code/train.py"),
        ({}, "/opt/ml/code/train.py"),
    ][seed % 5]
    given = list((options | flags).items())
    chance.shuffle(given)
    env = {name: value for name, value in _VARIABLES.items() if chance.random() < 0.2}
    if "run-path" in flags:  # Under torchrun, the script's folder is not on its path.
        env |= {"PYTHONPATH": ".", "PYTHON_EXEC": "/bin/false"}
    arguments = chance.choices(_WORDS, k=chance.randrange(6))
    commands = [Command(env=dict(env), runs_path="run-path" in flags) for _ in range(hosts)]
    for index, command in enumerate(commands):
        for name, value in given:
            own = value and value.replace("{index}", f"{index}").replace("{number}", f"{index + 1}")
            command.give(name, own, chance)
        command.words += [program, *arguments]
    return commands


def start(cluster, launcher, commands):
    job = dropin.prepare(cluster, SCRIPT, hosts=len(commands))
    for host, command in zip(job.hosts, commands, strict=True):
        write_files(host.base, {"stdin": "from the caller\n", **_NAMESAKES})
        host.setup.append("exec < /opt/ml/stdin")
        host.command = [*launcher, *command.words]
        host.env |= {"HOME": "/opt/ml", "TMPDIR": "/opt/ml/model", **command.env}
    return job.start()


def observe(job):
    """What the ranks got, and where their output went."""
    ranks = job.expect(0).marks("got")
    for got in ranks.values():
        got["env"] = {k: _steady(v) for k, v in got["env"].items() if k not in DIFFERENCES}
        if int(got["env"]["MASTER_PORT"]) >= 2**15:
            got["env"]["MASTER_PORT"] = "any free one"
    output = [(_lines(host.stdout), _lines(host.stderr), _files(host)) for host in job.hosts]
    return {"ranks": ranks, "output": output}


def _steady(text):
    """Without what differs between any two runs: a made-up id, and temporary names."""
    text = re.sub(
        r"_\d{8}-\d{6}-[0-9a-f]{6}(?=_\w{8}/attempt_)", "", text
    )  # We add the job's name.
    text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "ID", text)
    text = re.sub(r"torchelastic_\w{8}/", "torchelastic_X/", text)
    return re.sub(r"_\w{8}/attempt_", "_X/attempt_", text)


def _lines(output):
    """The ranks' own, with their prefixes."""
    return sorted(re.findall(r".*(?:out apple|out pear|err apple).*", output.decode()))


def _files(host):
    logs = Path(host.base).rglob("*.log")
    return {
        _steady(str(p.relative_to(host.base))): sorted(p.read_text().splitlines()) for p in logs
    }
