"""Hooks torch, to count a rank's steps and to time its waits for batches.

It touches no tensor and no device. Nothing here may change what torch.compile makes of a script.
"""

from __future__ import annotations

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


class _Fetches:
    """From one data set, in one step."""

    count: int = 0
    seconds: float = 0.0


class _Notes:
    """What the optimizers' hooks write to. Dynamo repeats such writes after each run of a graph."""

    # An optimizer around another ends after it, with no beginning in between.
    has_begun = False
    signal: object = None


class Steps:
    def __init__(self, torch: Any, new_meter: Callable[[], Any]) -> None:
        self._torch = torch
        self._new_meter = new_meter
        self._meter: Any = None
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        self._hook_optimizers()
        self._hook_loaders()

    def note_joined(self) -> None:
        self._sparing(lambda: self.meter.follow_collectives(until=self._has_optimizer))()

    def stand_by(self) -> None:
        """In a data-loader worker, where a loader is only a part of the data set."""
        self._is_off = True

    @property
    def meter(self) -> Any:
        self._meter = self._meter or self._new_meter()
        return self._meter

    def _forget(self) -> None:
        self._meter = None
        self._is_off = self._has_updated = self._optimizer_exists = False
        self._thread = threading.get_ident()
        # By the first parameter of each: when it was updated in the latest step. And those before.
        self._updated: dict[int, float] = {}
        self._updated_before: dict[int, float] = {}
        # By data set: in this step, and in the one before.
        self._fetches: dict[int, _Fetches] = {}
        self._fetched_before: dict[int, _Fetches] = {}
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
        is_dynamo_on = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: True)
        note_plainly = self._sparing(self._note_update)
        # This costs as much again, so it is only for calls below a compiled function.
        note_update = torch._disable_dynamo(note_plainly)
        latest, left, notes, right = _Notes(), _Notes(), _Notes(), _Notes()
        left.__dict__ = right.__dict__ = notes.__dict__

        class Signal:
            optimizer: Any = None

            def __del__(self) -> None:
                if self.optimizer is not None:  # Else it is Dynamo's own example.
                    note_update(self.optimizer)

        def before(*_: object) -> None:
            latest.has_begun = True

        def after(optimizer: Any, *_: object) -> None:
            if latest.has_begun and is_traced():
                signal = Signal()
                signal.optimizer = optimizer
                # On both sides, whichever way round Dynamo repeats them.
                left.signal, notes.signal, right.signal = None, signal, None
            elif latest.has_begun:
                (note_update if is_dynamo_on() else note_plainly)(optimizer)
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
            self.meter.step(_UPDATES, updated[key], 0.0, 0.0)
        self._updated_before, self._updated = updated, {key: now}
        self._has_updated, self._thread = True, threading.get_ident()
        self.meter.step(_UPDATES, now, self._take_input(), self._epoch_began)

    def _hook_loaders(self) -> None:
        module = self._torch.utils.data.dataloader
        iterator, loader = module._BaseDataLoaderIter, module.DataLoader
        iterator.__next__ = self._timed(iterator.__next__, self._sparing(self._note_batch))
        loader.__iter__ = self._timed(loader.__iter__, self._sparing(self._note_epoch))

    def _timed(self, method: Any, note: Callable[[Any, float], None]) -> Any:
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
                note(owner, start)
            return result

        vars(timed)["_torchdynamo_disable"] = True
        return timed

    def _note_epoch(self, loader: Any, start: float) -> None:
        if self._meter and self._meter.has_stepped:  # Before, its workers' start is start-up.
            self._fetches_from(getattr(loader, "dataset", None)).seconds += time.monotonic() - start

    def _note_batch(self, iterator: Any, start: float) -> None:
        if not self._torch.is_grad_enabled():
            return
        now, dataset = time.monotonic(), getattr(iterator, "_dataset", None)
        if not self._has_updated and getattr(iterator, "_num_yielded", 0) == 1:
            self._epoch_began = start
            if not (self._meter and self._meter.has_stepped):
                self._fetches = {}
        fetches = self._fetches_from(dataset)
        fetches.count += 1
        fetches.seconds += now - start
        if not (self._has_updated or self._has_optimizer()):
            self.meter.step(_BATCHES, now, self._take_input(), self._epoch_began)

    def _fetches_from(self, dataset: object) -> _Fetches:
        return self._fetches.setdefault(id(dataset), _Fetches())

    def _take_input(self) -> float:
        """Many batches at once, of a data set that the last step did not use, are an evaluation."""
        before, fetches = self._fetched_before, self._fetches
        if before and fetches.keys() != before.keys():
            usual = min(it.count for it in before.values())
            fetches = {key: it for key, it in fetches.items() if key in before or it.count <= usual}
        self._fetched_before, self._fetches, waited = fetches or before, {}, 0.0
        for it in fetches.values():
            waited += it.seconds
        return waited

    def _has_optimizer(self) -> bool:
        """torch hooks a class's `step` when the first of its kind is made."""
        kinds = [] if self._optimizer_exists else [self._torch.optim.Optimizer]
        for kind in kinds:
            kinds += kind.__subclasses__()
            self._optimizer_exists |= hasattr(kind.step, "hooked")
        return self._optimizer_exists


def _first_parameter(optimizer: Any) -> int:
    """DeepSpeed steps one optimizer once for each group, with only that group in it."""
    for group in getattr(optimizer, "param_groups", ()):
        for parameter in group.get("params", ()):
            return id(parameter)
    return id(optimizer)
