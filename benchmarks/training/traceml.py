"""The same slowdowns and clean runs under TraceML, with its default settings.

It judges a run once, at its end. Its ranks send their timings to the first host, and nowhere else.
"""

import json

from training import scenarios, score
from training.jobs import SCRIPT, Jobs, run_together, truth

CAUSES = {"INPUT_STRAGGLER": "input", "COMPUTE_STRAGGLER": "compute"}
# What its README asks of a plain PyTorch loop.
EDITS = {
    "import torch\n": 'import torch\nimport traceml_ai as traceml\ntraceml.init(mode="auto")\n',
    "        update(batch, step)\n": (
        "        with traceml.trace_step(model):\n            update(batch, step)\n"
    ),
}


def _edited():
    script = SCRIPT
    for old, new in EDITS.items():
        assert script.count(old) == 1, old
        script = script.replace(old, new)
    return script


def _prepare(jobs, scenario, script, environment):
    job = jobs.prepare([scenario], script)
    for index, host in enumerate(job.hosts):
        host.env["PATH"] = f"{environment}/bin:{host.env['PATH']}"
        host.setup.append("cd /opt/ml/code")
        host.command = [str(environment / "bin/traceml"), "run", "train.py", "--run-name=run"]
        host.command += [f"--nnodes={len(job.hosts)}", f"--node-rank={index}"]
        host.command += ["--master-addr=algo-1"]
        # It refuses to start unless all hosts see one folder.
        host.command += ["--logs-dir=/opt/ml/checkpoints"]
    return job


def _issues(job):
    truth(job, 0)
    path = job.shared / "run/final_summary.json"
    assert path.exists(), job.logs()
    return json.loads(path.read_text())["step_time"]["issues"]


def _run(todo, script, options):
    for first in range(0, len(todo), options.jobs):
        with Jobs() as jobs:
            chosen = todo[first : first + options.jobs]
            wave = {_prepare(jobs, s, script, options.traceml): s for s in chosen}
            run_together(wave)
            for job, scenario in wave.items():
                yield scenario, _issues(job)


def _namings(todo, options):
    """Any straggler among its findings counts, and not only its verdict."""
    for scenario, issues in _run(todo, _edited(), options):
        named = [
            score.Naming(rank, CAUSES.get(issue["kind"], "unknown"), "", scenario.steps)
            for issue in issues
            if issue["kind"].endswith("STRAGGLER")
            for rank in issue["ranks"]
        ]
        yield scenario, named


def measure(options):
    seeds = range(options.seed, options.seed + (options.runs or 28))
    slowdowns = [scenarios.slowdown(seed) for seed in seeds]
    print("With the script edited. Its one answer has no line, and comes at the run's end,")
    print("so the columns of steps show the run's length and not how many it needs.")
    score.print_slowdowns(list(_namings(slowdowns, options)), columns_to_meet=1)
    score.print_clean(list(_namings([scenarios.clean(seed) for seed in seeds], options)))
    for scenario, issues in _run([max(slowdowns, key=lambda s: s.size)], SCRIPT, options):
        print(f"Unedited, in {scenario}: {', '.join(issue['kind'] for issue in issues)}")
