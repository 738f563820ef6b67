"""The preflight's look at a GPU, with stand-ins for what torch.cuda would say of it."""

from types import SimpleNamespace

import pytest
import torch

from trainlaunch.stages.preflight import groups
from trainlaunch.stages.preflight.contract import PreflightError


def test_a_gpu_without_kernels_is_named_before_any_collective(monkeypatch):
    answers = {
        "is_available": True,
        "device_count": 8,
        "set_device": None,
        "get_device_name": "Tesla V100",
        "get_device_capability": (7, 0),
        "get_arch_list": ["sm_75", "compute_120"],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    exchange = SimpleNamespace(begin=lambda _: None, local_rank=3, rank=11, host="algo-2")
    with pytest.raises(PreflightError, match=r"no kernels for the Tesla V100 \(sm_70\)") as raised:
        groups.join(exchange, "nccl")
    assert (raised.value.finding.host, raised.value.finding.rank) == ("algo-2", 11)
