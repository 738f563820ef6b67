"""Recovery of two training scripts that others wrote: nanoGPT's train.py and TRL's sft.py.

A first run leaves a checkpoint, and every attempt of every timed job resumes from it and saves
nothing. So all contenders do the same work, although only trainlaunch can add arguments at a
restart, and no kill cuts a save short.
"""

import json
import random
import re
import shutil
import tempfile
import time
from array import array
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import Cluster, dropin, wait_until
from realistic import READY

# The first run must last until the log has made its suggestion.
SAVED_AT = 300
STEPS_BEFORE_CRASH = 10
# nanoGPT takes it for granted that DDP runs on GPUs.
CPU_EDITS = {
    r"f'cuda:\{\w+\}'": "'cpu'",
    r"torch\.cuda\.set_device\(\w+\)": "pass",
    r", device_ids=\[\w+\]": "",
}


@dataclass(frozen=True)
class Script:
    title: str
    # Puts train.py and all that it reads into a folder.
    lay_out: Callable
    arguments: str
    to_save: str
    to_resume: str
    # Matches the part of a step's line that tells it from other steps.
    step: bytes


def lay_out_nanogpt(folder, options):
    for name in ("model.py", "configurator.py"):
        shutil.copy(options.nanogpt / name, folder)
    script = (options.nanogpt / "train.py").read_text()
    for pattern, replacement in CPU_EDITS.items():
        script, count = re.subn(pattern, replacement, script)
        assert count == 1, pattern
    (folder / "train.py").write_text(script)
    (folder / "data/noise").mkdir(parents=True)
    tokens = array("H", random.Random(0).choices(range(256), k=10_000))
    for split in ("train", "val"):
        (folder / f"data/noise/{split}.bin").write_bytes(tokens)


def lay_out_trl(folder, options):
    # Other benchmarks should not pay for these imports.
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    (script,) = options.public.glob("lib/python*/site-packages/trl/scripts/sft.py")
    shutil.copy(script, folder / "train.py")
    words = [f"w{number}" for number in range(256)]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w0")
    tokenizer.save_pretrained(folder / "model")
    shape = {"n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = GPT2Config(vocab_size=len(words), bos_token_id=0, eos_token_id=0, **shape)
    GPT2LMHeadModel(config).save_pretrained(folder / "model")
    choose = random.Random(0).choices
    rows = [json.dumps({"text": " ".join(choose(words, k=16))}) for _ in range(256)]
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text("\n".join(rows))


NANOGPT = Script(
    "nanoGPT",
    lay_out_nanogpt,
    "--device=cpu --backend=gloo --dtype=float32 --compile=False --dataset=noise --eval_iters=1"
    " --n_layer=2 --n_head=2 --n_embd=32 --block_size=16 --batch_size=2"
    " --gradient_accumulation_steps=2",
    to_save=f"--eval_interval={SAVED_AT}",
    to_resume="--init_from=resume --eval_interval=1000000",
    step=rb"iter \d+:",
)
TRL = Script(
    "TRL's sft.py",
    lay_out_trl,
    "--model_name_or_path=model --dataset_name=data --output_dir=out --use_cpu --bf16=false"
    " --ddp_backend=gloo --logging_steps=1 --disable_tqdm=true --report_to=none",
    to_save=f"--max_steps=1000000 --save_steps={SAVED_AT}",
    to_resume=f"--resume_from_checkpoint=out/checkpoint-{SAVED_AT} --save_strategy=no"
    " --max_steps=1000000",
    step=rb"'epoch': [^}]+}",
)


def _start(cluster, who, folder, arguments, options, preload=None):
    host = dropin.prepare(cluster, "")[0]
    programs = options.public / "bin"
    launcher = {
        "torchrun": [f"{programs}/torchrun"],
        "ft_launcher": [f"{options.ft_launcher}/bin/ft_launcher", "--ignore-missing-fault-tol-cfg"],
    }.get(who, [f"{programs}/trainlaunch", "torchrun"])
    host.command = [*launcher, "--standalone", "--nproc-per-node=2", "--max-restarts=3"]
    host.command += ["train.py", *arguments.split()]
    host.cwd = folder
    host.env |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    if who == "torchrun":
        # Otherwise a restart can fail on the last attempt's addresses, which would flatter us.
        host.env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    if who == "ft_launcher":
        # Its ranks then have the same packages as the others'.
        host.env["PYTHON_EXEC"] = f"{programs}/python"
    if who == "warm":
        host.env["TRAINLAUNCH_WARM_START"] = "true"
    if preload:
        host.env["TRAINLAUNCH_PRELOAD"] = preload
    return host.start()


def _ranks(host):
    """Only ranks that train have Gloo's threads. A forked rank's variables are not in /proc."""

    def uses_gloo(process):
        names = Path(f"/proc/{process.pid}/task").glob("*/comm")
        return any("gloo" in name.read_text() for name in names)

    return filter(uses_gloo, host.processes())


def restart(cluster, who, script, **job):
    host = _start(cluster, who, arguments=f"{script.arguments} {script.to_resume}", **job)

    def wait_for(condition):
        wait_until(lambda: host.code is not None or condition(), host.job.logs)
        assert host.code is None, host.job.logs()

    def train():
        steps = len(re.findall(script.step, host.stdout)) + STEPS_BEFORE_CRASH
        wait_for(lambda: len(re.findall(script.step, host.stdout)) >= steps)

    train()
    survivor, victim = _ranks(host)
    if who == "warm":
        # Ready ranks give way to training, so they would take minutes where no core is free.
        survivor.suspend(), victim.suspend()
        wait_for(lambda: READY.encode() in host.stderr)
        survivor.resume(), victim.resume()
        train()
    # The other rank may still finish a step, but only the next attempt prints the first one again.
    first_step = re.search(script.step, host.stdout)[0]
    printed, start = len(host.stdout), time.monotonic()
    victim.kill()
    wait_for(lambda: first_step in host.stdout[printed:])
    return time.monotonic() - start


def compare(script, run, options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        script.lay_out(folder, options)
        with closing(Cluster(folder / "first-run")) as cluster:
            arguments = f"{script.arguments} {script.to_save}"
            host = _start(cluster, "warm", folder, arguments, options)
            # It is cut off, as torch can deadlock when it frees DDP after the process group's end.
            past_save = SAVED_AT + STEPS_BEFORE_CRASH
            wait_until(lambda: len(re.findall(script.step, host.stdout)) > past_save, host.job.logs)
        suggestion = re.search(r"preload=([\w.,]+\w)", host.log)
        print(f"For {script.title}, the log suggests {suggestion[0] if suggestion else 'nothing'}")
        measure = partial(restart, script=script, folder=folder, options=options)
        launchers = ("torchrun", "ft_launcher", "cold", "warm")
        contenders = {who: partial(measure, who=who) for who in launchers}
        if suggestion:
            contenders["preload"] = partial(measure, who="warm", preload=suggestion[1])
        run([f"Crash to next finished step, 1 x 2, {script.title}, s"], contenders)
