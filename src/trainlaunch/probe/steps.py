"""Hooks torch, to count a rank's steps and to time its waits for batches.

Only `step_number` touches tensors. Under torch.compile's tracing, the hooks add nothing to a graph.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from . import raised
from .isolation import Contained, get_ident, now
from .meter import BATCHES, UPDATES, StepNumber
from .reporter import Probe

# An attribute of each loader's iterator, which stands for one pass. Ids would be used again.
_PASS = "_trainlaunch_pass"
_MOST_PASSES = 1000

_Note = Callable[..., None]


class Steps:
    def __init__(self, torch: Any, probe: Callable[[], Probe | None]) -> None:
        self._torch = torch
        self._probe = probe
        frames = torch._C._dynamo.eval_frame
        self._is_dynamo_on = getattr(frames, "get_eval_frame_callback", lambda: True)
        self._faults = Contained("steps are no longer counted")
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        self._hook_optimizers()
        self._hook_loaders()

    def turn_off(self) -> None:
        """In a data-loader worker, where a loader is only a part of the data set."""
        self._is_off = True

    def _reset(self) -> None:
        self._is_off = self._has_stepped = self._optimizer_exists = False
        # An optimizer around another ends after it, with no beginning in between.
        self._has_begun = False
        # torch.compile has taken the optimizer's step over, so its hooks no longer run.
        self._is_compiled = False
        self._thread = get_ident()
        self._number = StepNumber(self._torch)
        # The first parameter of each optimizer in the latest step, in order. And in the one before.
        self._updated: dict[int, None] = {}
        self._updated_before: dict[int, None] = {}
        # Seconds of waiting by pass, the latest last: in this step, and in the one before.
        self._waits: dict[object, float] = {}
        self._waits_before: dict[object, float] = {}
        # For the call that found no more batches.
        self._last_wait = 0.0

    def _guarded(self, note: _Note) -> tuple[_Note, _Note]:
        """A fault of ours ends the counting. The second is for calls below a compiled function,
        which Dynamo must not compile too. It costs as much again.
        """

        def plainly(*arguments: object) -> None:
            if not (self._is_off or self._faults.has_failed):
                with self._faults:
                    note(*arguments)

        return plainly, self._torch._disable_dynamo(plainly)

    def _hook_optimizers(self) -> None:
        torch, is_dynamo_on = self._torch, self._is_dynamo_on
        is_traced = (
            getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
        )

        def note_compiled() -> bool:
            with self._faults:
                self._note_compiled()
            return True

        # Dynamo calls such a function as it traces, and keeps only the result.
        vars(note_compiled)["_dynamo_marked_constant"] = True

        class Hook:
            def __init__(self, plainly: _Note, untraced: _Note) -> None:
                self.plainly, self.untraced = plainly, untraced

            def __call__(self, optimizer: Any, *_: object) -> None:
                if is_traced():
                    note_compiled()
                else:
                    (self.untraced if is_dynamo_on() else self.plainly)(optimizer)

            def __reduce__(self) -> tuple[object, ...]:
                """cloudpickle copies torch's hooks with an optimizer's class. The copy is idle."""
                return functools.partial, (sys.audit, "optimizer.step")

        hooks = sys.modules["torch.optim.optimizer"]
        hooks.register_optimizer_step_pre_hook(Hook(*self._guarded(self._note_beginning)))
        hooks.register_optimizer_step_post_hook(Hook(*self._guarded(self._note_update)))

    def _note_beginning(self, optimizer: Any) -> None:
        self._has_begun = True
        self._number.before_update(optimizer, _first_parameter(optimizer))

    def _note_update(self, optimizer: Any) -> None:
        """A step begins when a parameter is updated again, however many optimizers take part."""
        has_begun, self._has_begun = self._has_begun, False
        if not has_begun:
            return
        key, updated = _first_parameter(optimizer), self._updated
        self._is_compiled, self._optimizer_exists = False, True
        if updated and key not in updated:
            updated[key] = None
            self._number.after_update(optimizer, key)
            return
        if self._updated_before and key not in self._updated_before and key != next(iter(updated)):
            # It is a new model's second step. The first looked like a part of the old model's last.
            self._number.begin_step(optimizer)
            self._step(UPDATES)
        self._updated_before, self._updated = updated, {key: None}
        self._thread = get_ident()
        self._number.begin_step(optimizer)
        self._number.after_update(optimizer, key)
        self._step(UPDATES)

    def _note_compiled(self) -> None:
        if not self._is_compiled and (probe := self._probe()):
            self._is_compiled = True
            probe.tell(compiled=True)
            if self._waits:  # The batch of the step that is being traced.
                self._step(BATCHES)

    def _step(self, basis: str) -> None:
        self._has_stepped = True
        raised.note_step()
        if probe := self._probe():
            probe.meter.step(basis, *self._take_input(), self._number)

    def _hook_loaders(self) -> None:
        module = self._torch.utils.data.dataloader
        iterator, loader = module._BaseDataLoaderIter, module.DataLoader
        iterator.__next__ = self._timed(iterator.__next__, self._note_batch)
        loader.__iter__ = self._timed(loader.__iter__, self._note_pass)

    def _timed(self, method: Any, note: Callable[[Any, Any, float], None]) -> Any:
        plainly, untraced = self._guarded(note)

        @functools.wraps(method)
        def timed(owner: Any) -> Any:
            start = now()
            try:
                result = method(owner)
            except BaseException as error:
                # The script's traceback is the same as without us.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                # The end of a pass that it trains on, where the workers are shut down.
                if getattr(owner, _PASS, self) in self._waits_before:
                    self._last_wait += now() - start
                raise
            (untraced if self._is_dynamo_on() else plainly)(owner, result, start)
            return result

        vars(timed)["_torchdynamo_disable"] = True
        return timed

    def _note_pass(self, _: object, iterator: Any, start: float) -> None:
        getattr(iterator, "__dict__", {})[_PASS] = object()
        if self._has_stepped and get_ident() == self._thread:
            self._note_wait(iterator, now() - start)

    def _note_batch(self, iterator: Any, _: object, start: float) -> None:
        if probe := self._probe():
            probe.note_batch()
        # What another thread fetches ahead keeps nobody waiting.
        if get_ident() == self._thread:
            self._note_wait(iterator, now() - start)
            if self._torch.is_grad_enabled() and (self._is_compiled or not self._has_optimizer()):
                self._step(BATCHES)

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
        last, self._last_wait = self._last_wait, 0.0
        return sum(own) + last, len(own) < len(waits)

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
