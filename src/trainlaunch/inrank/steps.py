"""Hooks torch, to count a rank's steps and to time its waits for batches.

It touches no tensor and no device. Nothing here may change what torch.compile makes of a script.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

# The bases of `diagnose.training`.
_UPDATES, _BATCHES = "optimizer", "batches"
_FOLDER = os.path.dirname(__file__)
# An attribute of each loader's iterator, which stands for one pass. Ids would be used again.
_PASS = "_trainlaunch_pass"
_MOST_PASSES = 1000


class _Notes:
    """What the optimizers' hooks write to. Dynamo repeats such writes after each run of a graph."""

    # An optimizer around another ends after it, with no beginning in between.
    has_begun = False
    signal: object = None


class Steps:
    def __init__(
        self,
        torch: Any,
        new_meter: Callable[[], Any],
        batches: list[int],
        note_step: Callable[[], None],
    ) -> None:
        self._batches = batches
        self._note_step = note_step
        self._torch = torch
        self._new_meter = new_meter
        self._meter: Any = None
        frames = torch._C._dynamo.eval_frame
        self._is_dynamo_on = getattr(frames, "get_eval_frame_callback", lambda: True)
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        self._hook_optimizers()
        self._hook_loaders()

    def note_joined(self) -> None:
        self._sparing(lambda: self.meter.follow_collectives(until=self._needs_no_rhythm))()

    def stand_by(self) -> None:
        """In a data-loader worker, where a loader is only a part of the data set."""
        self._is_off = True

    @property
    def meter(self) -> Any:
        self._meter = self._meter or self._new_meter()
        return self._meter

    def _forget(self) -> None:
        self._meter = None
        self._is_off = self._has_updated = self._optimizer_exists = self._has_fetched = False
        self._thread = threading.get_ident()
        # By the first parameter of each: when it was updated in the latest step. And those before.
        self._updated: dict[int, float] = {}
        self._updated_before: dict[int, float] = {}
        # Seconds of waiting by pass, the latest last: in this step, and in the one before.
        self._waits: dict[object, float] = {}
        self._waits_before: dict[object, float] = {}
        self._epoch_began = 0.0

    def _sparing(self, note: Callable[..., None]) -> Callable[..., None]:
        """A fault of ours ends the counting. What a signal's handler raises is the script's."""

        def spare(*arguments: object) -> None:
            try:
                if not self._is_off:
                    note(*arguments)
            except Exception as error:
                trace = error.__traceback__
                while trace and trace.tb_next:
                    trace = trace.tb_next
                if not (trace and trace.tb_frame.f_code.co_filename.startswith(_FOLDER)):
                    raise
                self._is_off = True
                sys.stderr.write(f"trainlaunch: steps are no longer counted: {error!r}\n")

        return spare

    def _hook_optimizers(self) -> None:
        """Dynamo cannot trace a clock, and would split the script's graph at ours.

        So a traced hook only stores an object, which calls us when it dies. It dies at once, as
        `left` and `right` share their attributes with `notes`, unknown to Dynamo.
        """
        torch = self._torch
        is_traced = (
            getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
        )
        note_plainly = self._sparing(self._note_update)
        # This costs as much again, so it is only for calls below a compiled function.
        note_update = torch._disable_dynamo(note_plainly)
        latest, left, notes, right = _Notes(), _Notes(), _Notes(), _Notes()
        left.__dict__ = right.__dict__ = notes.__dict__

        class Signal:
            optimizer: Any = None

            # What it returns is called next, and must be native: see `_raising_later`.
            @property
            def __del__(self) -> Callable[[], object]:
                try:
                    if self.optimizer is not None:  # Else it is Dynamo's own example.
                        note_update(self.optimizer)
                except BaseException as error:
                    return _raising_later(error)
                return int

        def may_write() -> bool:
            config = sys.modules["torch._dynamo"].config
            return getattr(config, "side_effect_replay_policy", "") not in ("warn", "error")

        vars(may_write)["_dynamo_marked_constant"] = True

        def before(*_: object) -> None:
            if not is_traced() or may_write():
                latest.has_begun = True

        def after(optimizer: Any, *_: object) -> None:
            if is_traced() and not may_write():
                return
            if latest.has_begun and is_traced():
                signal = Signal()
                signal.optimizer = optimizer
                # On both sides, whichever way round Dynamo repeats them.
                left.signal, notes.signal, right.signal = None, signal, None
            elif latest.has_begun:
                (note_update if self._is_dynamo_on() else note_plainly)(optimizer)
            latest.has_begun = False

        hooks = sys.modules["torch.optim.optimizer"]
        hooks.register_optimizer_step_pre_hook(before)
        hooks.register_optimizer_step_post_hook(after)

    def _note_update(self, optimizer: Any) -> None:
        """A step begins when a parameter is updated again, however many optimizers take part."""
        now, key, updated = time.monotonic(), _first_parameter(optimizer), self._updated
        if self._has_updated and key not in updated:
            updated[key] = now
            return
        if self._updated_before and key not in self._updated_before and key != next(iter(updated)):
            # It is a new model's second step. The first looked like a part of the old model's last.
            self.meter.step(_UPDATES, updated[key])
        self._updated_before, self._updated = updated, {key: now}
        self._has_updated, self._thread = True, threading.get_ident()
        self._note_step()
        self.meter.step(_UPDATES, now, self._epoch_began, *self._take_input())

    def _hook_loaders(self) -> None:
        module = self._torch.utils.data.dataloader
        iterator, loader = module._BaseDataLoaderIter, module.DataLoader
        iterator.__next__ = self._timed(iterator.__next__, self._sparing(self._note_batch))
        loader.__iter__ = self._timed(loader.__iter__, self._sparing(self._note_epoch))

    def _timed(self, method: Any, note: Callable[[Any, Any, float], None]) -> Any:
        untraced = self._torch._disable_dynamo(note)

        @functools.wraps(method)
        def timed(owner: Any) -> Any:
            start = time.monotonic()
            try:
                result = method(owner)
            except BaseException as error:
                # The script's traceback is the same as without us.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            # What another thread fetches ahead keeps nobody waiting.
            if threading.get_ident() == self._thread:
                (untraced if self._is_dynamo_on() else note)(owner, result, start)
            return result

        vars(timed)["_torchdynamo_disable"] = True
        return timed

    def _note_epoch(self, _: object, iterator: Any, start: float) -> None:
        getattr(iterator, "__dict__", {})[_PASS] = object()
        if self._meter and self._meter.has_stepped:  # Before, its workers' start is start-up.
            self._note_wait(iterator, time.monotonic() - start)

    def _note_batch(self, iterator: Any, _: object, start: float) -> None:
        self._batches[0] += 1
        now, may_train = time.monotonic(), self._torch.is_grad_enabled()
        self._has_fetched |= not (self._meter and self._meter.basis)
        if may_train and not self._has_updated and getattr(iterator, "_num_yielded", 0) == 1:
            self._epoch_began = start
            if not (self._meter and self._meter.has_stepped):
                self._waits = {}
        self._note_wait(iterator, now - start)
        if may_train and not (self._has_updated or self._has_optimizer()):
            self._note_step()
            self.meter.step(_BATCHES, now, self._epoch_began, *self._take_input())

    def _note_wait(self, iterator: object, seconds: float) -> None:
        if len(self._waits) > _MOST_PASSES:  # A script may never step.
            self._waits = {}
        key = getattr(iterator, _PASS, None)
        self._waits[key] = self._waits.pop(key, 0.0) + seconds

    def _take_input(self) -> tuple[float, bool]:
        """The step's wait for its own batches, and whether it has fetched others, to evaluate.

        Its own are of the passes that the step before used too, or else of the latest.
        """
        before, waits = self._waits_before, self._waits
        self._waits_before, self._waits = waits or before, {}
        own = [waits[key] for key in waits if key in before] or list(waits.values())[-1:]
        return sum(own), len(own) < len(waits)

    def _needs_no_rhythm(self) -> bool:
        """A script that begins with a loader is counted by its batches, or only infers."""
        return self._has_fetched or self._has_optimizer()

    def _has_optimizer(self) -> bool:
        """torch hooks a class's `step` when the first of its kind is made."""
        kinds = [] if self._optimizer_exists else [self._torch.optim.Optimizer]
        for kind in kinds:
            kinds += kind.__subclasses__()
            self._optimizer_exists |= hasattr(kind.step, "hooked")
        return self._optimizer_exists


def _raising_later(error: BaseException) -> Callable[[], object]:
    """Python drops what a signal's handler raises in a finalizer. This raises it just after."""
    # Python 3.10 calls it a second time, with the error.
    again = type("Again", (type(error),), {"__new__": lambda *_: error})
    thread = ctypes.c_ulong(threading.get_ident())
    return functools.partial(
        ctypes.pythonapi.PyThreadState_SetAsyncExc, thread, ctypes.py_object(again)
    )


def _first_parameter(optimizer: Any) -> int:
    """DeepSpeed steps one optimizer once for each group, with only that group in it."""
    for group in getattr(optimizer, "param_groups", ()):
        for parameter in group.get("params", ()):
            return id(parameter)
    return id(optimizer)
