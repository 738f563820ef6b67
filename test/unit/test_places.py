"""Places under a framework. The stacks are real ones, less most of torch's frames."""

from dataclasses import replace

import pytest

from trainlaunch import serial
from trainlaunch.diagnose.tracebacks import Frame, place

CODE = "/opt/ml/code"
FIT = """
    ./lit.py <module>
    lightning/pytorch/trainer/trainer.py Trainer.fit
    lightning/pytorch/trainer/call.py _call_and_handle_interrupt
"""
LOOP = f"""{FIT}
    lightning/pytorch/strategies/launchers/subprocess_script.py _SubprocessScriptLauncher.launch
    lightning/pytorch/trainer/trainer.py Trainer._run
    lightning/pytorch/loops/fit_loop.py _FitLoop.run
"""
STEP = f"""{LOOP}
    lightning/pytorch/loops/training_epoch_loop.py _TrainingEpochLoop.advance
    lightning/pytorch/strategies/strategy.py Strategy.optimizer_step
    lightning/pytorch/plugins/precision/precision.py Precision.optimizer_step
    lightning/pytorch/plugins/precision/precision.py Precision._wrap_closure
    lightning/pytorch/loops/optimization/automatic.py Closure.__call__
    lightning/pytorch/loops/optimization/automatic.py Closure.closure
    lightning/pytorch/trainer/call.py _call_strategy_hook
"""
ON_EXCEPTION = f"""{FIT}
    lightning/pytorch/trainer/call.py _interrupt
    lightning/pytorch/trainer/call.py _call_callback_hooks
    lightning/pytorch/callbacks/model_checkpoint.py ModelCheckpoint.on_exception
    lightning/pytorch/callbacks/model_checkpoint.py ModelCheckpoint._save_checkpoint
    lightning/pytorch/trainer/trainer.py Trainer.save_checkpoint
    lightning/pytorch/strategies/ddp.py DDPStrategy.barrier
    torch/distributed/c10d_logger.py _exception_logger.<locals>.wrapper
    torch/distributed/distributed_c10d.py barrier
"""
TRAINER_STEP = """
    ./hf.py <module>
    transformers/trainer.py Trainer.train
    transformers/trainer.py Trainer._inner_training_loop
    transformers/trainer.py Trainer.training_step
"""
GENERATE = f"""{TRAINER_STEP}
    trl/extras/profiling.py profiling_decorator.<locals>.wrapper
    trl/trainer/grpo_trainer.py GRPOTrainer._prepare_inputs
    trl/trainer/grpo_trainer.py GRPOTrainer._generate
"""
INITIALIZE = """
    ./zero.py main
    deepspeed/__init__.py initialize
    deepspeed/comm/comm.py init_distributed
    deepspeed/comm/torch.py TorchBackend.init_process_group
"""
PLACES = {
    "lit.py:21, in ModelCheckpoint.on_exception": ON_EXCEPTION,
    "lit.py:21, in Strategy.optimizer_step": f"""{STEP}
        lightning/pytorch/strategies/strategy.py Strategy.backward
        lightning/pytorch/core/module.py LightningModule.backward
        torch/autograd/graph.py _engine_run_backward
    """,
    "lit.py:21, in DDPStrategy.setup_distributed": f"""{FIT}
        lightning/pytorch/strategies/ddp.py DDPStrategy.setup_environment
        lightning/pytorch/strategies/ddp.py DDPStrategy.setup_distributed
        lightning/fabric/utilities/distributed.py _init_dist_connection
    """,
    "lit.py:21, in _DataFetcher.__next__": f"""{LOOP}
        lightning/pytorch/loops/fetchers.py _DataFetcher.__next__
        lightning/pytorch/utilities/combined_loader.py CombinedLoader.__next__
    """,
    "hf.py:21, in Trainer.training_step": f"""{TRAINER_STEP}
        accelerate/accelerator.py Accelerator.backward
    """,
    "hf.py:21, in GRPOTrainer._generate": f"""{GENERATE}
        accelerate/accelerator.py Accelerator.gather
        accelerate/utils/operations.py verify_operation.<locals>.wrapper
    """,
    "hf.py:21, in GenerationMixin._sample": f"""{GENERATE}
        transformers/utils/deprecation.py deprecate_kwarg.<locals>.wrapper.<locals>.wrapped_func
        transformers/generation/utils.py GenerationMixin.generate
        transformers/generation/utils.py GenerationMixin._sample
    """,
    "zero.py:21, in deepspeed.initialize": INITIALIZE,
    "zero.py:21, in DeepSpeedEngine.save_checkpoint": """
        ./zero.py main
        deepspeed/runtime/engine.py DeepSpeedEngine.save_checkpoint
        deepspeed/comm/comm.py timed_op.<locals>.log_wrapper
        deepspeed/comm/comm.py barrier
    """,
    # A launcher is not the framework calling the user's code.
    "accel.py:21, in Accelerator.prepare_model": """
        ./accel.py <module>
        accelerate/launchers.py notebook_launcher
        ./accel.py main
        accelerate/accelerator.py Accelerator.prepare
        accelerate/accelerator.py Accelerator.prepare_model
    """,
    # These lines say it all.
    "accel.py:21 in main": """
        ./accel.py main
        accelerate/accelerator.py Accelerator.backward
    """,
    "lit.py:21 in training_step": f"""{STEP}
        ./lit.py Module.training_step
        lightning/pytorch/core/module.py LightningModule.log
    """,
    "train.py:21 in step": """
        ./train.py step
        torch/distributed/distributed_c10d.py all_reduce
    """,
    "transformers/model.py:21 in forward": """
        ./train.py main
        ./transformers/model.py Model.forward
    """,
    "transformers/trainer.py:21 in train": "transformers/trainer.py Trainer.train",
}


def frames(stack):
    found = []
    for file, qualified in map(str.split, filter(str.strip, stack.splitlines())):
        folder = CODE if file.startswith("./") else "/usr/lib/python3.11/site-packages"
        function = qualified.rpartition(".")[2]
        found.append(Frame(f"{folder}/{file.removeprefix('./')}", 21, function, qualified))
    return found


@pytest.mark.parametrize("expected", PLACES)
def test_a_place_names_what_the_framework_was_doing(expected):
    assert place(frames(PLACES[expected]), CODE) == expected


def test_lightning_has_two_names():
    stack = ON_EXCEPTION.replace("lightning/pytorch", "pytorch_lightning")
    assert place(frames(stack), CODE) == "lit.py:21, in ModelCheckpoint.on_exception"


def test_the_module_stands_in_for_an_unknown_class():
    dumped = [replace(frame, qualified="") for frame in frames(ON_EXCEPTION)]
    assert place(dumped, CODE) == "lit.py:21, in model_checkpoint.on_exception"


def test_a_frame_from_the_probe_equals_the_recorders():
    probed = serial.load(Frame, {"file": "a.py", "line": 1, "function": "f", "qualified": "A.f"})
    assert probed.qualified == "A.f"
    assert {probed} == {Frame("a.py", 1, "f")}
