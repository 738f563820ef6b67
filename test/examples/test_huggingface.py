import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import examples
from harness.cluster import ENVIRONMENT
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
HYPERPARAMETERS = {
    "max_steps": 3,
    "logging_steps": 1,
    "optim": "sgd",
    "learning_rate": 0.05,
    "save_strategy": "no",
    "use_cpu": True,
}


@pytest.fixture
def pretrained(tmp_path):
    """distilgpt2 without dropout, which would differ between one process and two."""
    source = Path(snapshot_download("distilbert/distilgpt2", allow_patterns=FILES))
    folder = tmp_path / "pretrained"
    folder.mkdir()
    for name in FILES[1:]:
        (folder / name).symlink_to(source / name)
    config = json.loads((source / "config.json").read_text())
    config |= dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def losses(folder):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


@pytest.mark.full
@pytest.mark.timeout(600)
def test_trainer_on_two_hosts_equals_one_process(cluster, pretrained, tmp_path):
    distributed = {"per_device_train_batch_size": 1, "ddp_backend": "gloo"}
    job = examples.prepare(
        cluster,
        "huggingface",
        hyperparameters={**HYPERPARAMETERS, **distributed, "output_dir": "/opt/ml/output/data"},
        channels={"model": {"TrainingInputMode": "File"}},
        env={"HF_HUB_OFFLINE": "1"},
    )
    for host in job.hosts:
        shutil.copytree(pretrained, host.base / "input/data/model", symlinks=True)
    examples.finish(job.start())

    alone = tmp_path / "alone"
    given = {**HYPERPARAMETERS, "per_device_train_batch_size": 2, "output_dir": alone}
    variables = {"SM_CHANNEL_MODEL": pretrained, "SM_MODEL_DIR": alone, "HF_HUB_OFFLINE": "1"}
    subprocess.run(
        [sys.executable, examples.script("huggingface"), *(f"--{k}={v}" for k, v in given.items())],
        env=ENVIRONMENT | variables | {"OMP_NUM_THREADS": "1"},
        check=True,
    )

    assert len(losses(alone)) == 3
    assert losses(job[0].base / "output/data") == pytest.approx(losses(alone), abs=1e-3)
    before, after, expected = (
        load_file(folder / "model.safetensors")
        for folder in (pretrained, job[0].base / "model", alone)
    )
    torch.testing.assert_close(after, expected, rtol=0, atol=1e-5)
    assert max((after[name] - before[name]).abs().max() for name in after) > 1e-3
    assert not list((job[1].base / "model").iterdir())
