"""The native example, preflight and cache, with a stand-in torch-neuronx on the CPU and Gloo."""

import re
import zipfile

import pytest
from harness.examples import EXAMPLES

# It keeps the real one's rules: the group comes first, shapes are static, and an all-to-all needs
# at least four ranks.
TORCH_NEURONX = """
    import os, types
    from pathlib import Path
    import torch, torch.distributed as dist

    def group(store, rank, size, timeout):
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    def on_cpu(to):
        def move(self, *where, **options):
            if where == ("neuron",):
                assert dist.get_backend() == "neuron"
                where = ("cpu",)
            return to(self, *where, **options)
        return move

    def all_to_all(*tensors, group=None, gloo=dist.all_to_all_single):
        assert dist.get_backend(group) == "gloo", "unsupported world size"
        gloo(*tensors, group=group)

    def compile_graph(graph, inputs):
        assert not torch._dynamo.config.automatic_dynamic_shapes
        cache = Path(os.environ["TORCH_NEURONX_NEFF_CACHE_DIR"])
        cache.mkdir(parents=True, exist_ok=True)
        (cache / f"{len(inputs)}-inputs.neff").write_text(graph.code)
        return graph

    dist.Backend.register_backend("neuron", group, devices=["cpu"])
    dist.all_to_all_single = all_to_all
    torch.neuron = types.SimpleNamespace(synchronize=lambda: None)
    torch.Tensor.to, torch.nn.Module.to = on_cpu(torch.Tensor.to), on_cpu(torch.nn.Module.to)
"""
INFO = "torch_neuronx-2.13.3.0.dist-info"
FILES = {
    "site/torch_neuronx.py": TORCH_NEURONX,
    f"site/{INFO}/METADATA": "Name: torch-neuronx\nVersion: 2.13.3.0",
    f"site/{INFO}/entry_points.txt": "[torch_dynamo_backends]\nneuron=torch_neuronx:compile_graph",
    "train.py": (EXAMPLES / "trainium/train_native.py").read_bytes(),
}


@pytest.mark.full
def test_the_example_passes_the_preflight_trains_and_stores_its_graphs(cluster):
    job = cluster.run(
        files=FILES,
        runner="torchrun",
        ranks=2,
        hyperparameters={"steps": 40},
        settings={"preflight": True, "compile_cache": "checkpoints"},
        resources={"current_instance_type": "ml.trn2.48xlarge"},
        env={"PYTHONPATH": "/opt/ml/code/site"},
    ).expect(0)
    log = job[0].log
    assert re.search(r"all_reduce +neuron +[\d,]+ us", log), log
    assert re.search(r"all_to_all +neuron +not supported", log), log
    assert "do not support 2 ranks" not in log
    losses = [float(loss) for loss in re.findall(r"loss=(\S+)", log)]
    assert losses[-1] < losses[0]
    assert (job[0].base / "model/model.pt").exists()
    (stored,) = job.shared.glob("compile-cache/ml.trn2.48xlarge-torch-*/algo-1.zip")
    with zipfile.ZipFile(stored) as archive:
        assert any(re.fullmatch(r"neuron-neff/.*\.neff", name) for name in archive.namelist())
