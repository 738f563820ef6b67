"""Hooks torch's optimizers and data loaders, to count steps and to time the waits for batches.

Each step goes to `meter.py`. The hooks run on every step, so they must stay cheap. Under
torch.compile's tracing they add nothing to a graph.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from . import raised
from .isolation import Contained, get_ident, now
from .meter import BATCHES, UPDATES
from .reporter import Probe
from .step_number import StepNumber
from .weights import Weights

# We mark each loader's iterator with this attribute, to tell one pass over the data from another.
# `id` would not do, as Python reuses ids.
_PASS = "_trainlaunch_pass"
_MOST_PASSES = 1000

_Note = Callable[..., None]


class Steps:
    """Counts optimizer updates as steps, or batches if no optimizer can be hooked."""

    def __init__(self, torch: Any, probe: Callable[[], Probe | None], looks_for_nan: bool) -> None:
        self._torch = torch
        self._probe = probe
        self._looks_for_nan = looks_for_nan
        frames = torch._C._dynamo.eval_frame
        self._is_dynamo_on = getattr(frames, "get_eval_frame_callback", lambda: True)
        self._faults = Contained("steps are no longer counted")
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        self._hook_optimizers()
        self._hook_loaders()

    def turn_off(self) -> None:
        """Count nothing. This is for a loader's worker, where a loader is part of the data set."""
        self._is_off = True

    def _reset(self) -> None:
        self._is_off = self._has_stepped = self._optimizer_exists = False
        # When one optimizer wraps another, two ends come in a row, and only the first counts.
        self._has_begun = False
        # This is set once torch.compile has taken over the optimizer's step, and skips its hooks.
        self._is_compiled = False
        self._thread = get_ident()
        self._number = StepNumber(self._torch)
        self._weights = Weights(self._torch, self._probe) if self._looks_for_nan else None
        # These hold the first parameter of each optimizer in the latest step and in the one before.
        self._updated: dict[int, None] = {}
        self._updated_before: dict[int, None] = {}
        # These hold the seconds of waiting for each pass, in this step and in the one before. The
        # pass that was used last comes last.
        self._waits: dict[object, float] = {}
        self._waits_before: dict[object, float] = {}
        # This is the wait of the call that found no more batches.
        self._last_wait = 0.0

    def _guarded(self, note: _Note) -> tuple[_Note, _Note]:
        """Wrap `note` so that a bug of ours only ends the counting.

        The second wrapper also keeps Dynamo from compiling `note`. It costs twice as much, so it is
        used only below a compiled function.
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
                """Pickle as a no-op, since cloudpickle copies torch's hooks with an optimizer."""
                return functools.partial, (sys.audit, "optimizer.step")

        hooks = sys.modules["torch.optim.optimizer"]
        hooks.register_optimizer_step_pre_hook(Hook(*self._guarded(self._note_beginning)))
        hooks.register_optimizer_step_post_hook(Hook(*self._guarded(self._note_update)))
        if self._looks_for_nan:
            # A script's `main` frees its weights as it returns, and we must not keep them alive.
            torch.optim.Optimizer.__del__, _ = self._guarded(self._note_freed)

    def _note_freed(self, optimizer: Any) -> None:
        if self._weights and self._weights.is_pending(optimizer) and get_ident() == self._thread:
            self._weights.note_freed(optimizer)

    def _note_beginning(self, optimizer: Any) -> None:
        self._has_begun = True
        self._number.before_update(optimizer, _first_parameter(optimizer))

    def _note_update(self, optimizer: Any) -> None:
        """A step may have several optimizers, so a new one begins when a parameter recurs."""
        has_begun, self._has_begun = self._has_begun, False
        if not has_begun:
            return
        if self._weights:
            self._weights.note_update(optimizer)
        key, updated = _first_parameter(optimizer), self._updated
        # From torch 2.14, Dynamo may trace the hooks and then leave them outside its graph.
        if self._is_compiled and (probe := self._probe()):
            probe.tell(compiled=False)
        self._is_compiled, self._optimizer_exists = False, True
        if updated and key not in updated:
            updated[key] = None
            self._number.after_update(optimizer, key)
            return
        if self._updated_before and key not in self._updated_before and key != next(iter(updated)):
            # This is a new model's second step. Its first looked like a part of the old model's
            # last step, so it is counted now.
            self._number.begin_step(optimizer)
            self._step(UPDATES)
        self._updated_before, self._updated = updated, {key: None}
        self._thread = get_ident()
        self._number.begin_step(optimizer)
        self._number.after_update(optimizer, key)
        if self._weights:
            self._weights.note_step(self._number.latest)
        self._step(UPDATES)

    def _note_compiled(self) -> None:
        if not self._is_compiled and (probe := self._probe()):
            self._is_compiled = True
            probe.tell(compiled=True)
            if self._waits:  # A batch has been fetched for the step that is being traced.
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
                # Drop our frame, so that the script's traceback is the same as without us.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                # A training pass has ended, and shutting its workers down counts as input too.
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
        # A batch that another thread fetches ahead does not hold up the training.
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
        """Return the step's wait for training batches, and whether it also fetched others.

        Training batches come from the passes that the step before used too, or else from the latest
        pass. Any others are taken to be for evaluation.
        """
        before, waits = self._waits_before, self._waits
        self._waits_before, self._waits = waits or before, {}
        own = [waits[key] for key in waits if key in before] or list(waits.values())[-1:]
        last, self._last_wait = self._last_wait, 0.0
        return sum(own) + last, len(own) < len(waits)

    def _has_optimizer(self) -> bool:
        """Say whether an optimizer exists. torch marks `step` at a class's first instance."""
        kinds = [] if self._optimizer_exists else [self._torch.optim.Optimizer]
        for kind in kinds:
            kinds += kind.__subclasses__()
            self._optimizer_exists |= hasattr(kind.step, "hooked")
        return self._optimizer_exists


def _first_parameter(optimizer: Any) -> int:
    """Identify what is being updated. DeepSpeed steps one optimizer for each group in turn."""
    for group in getattr(optimizer, "param_groups", ()):
        for parameter in group.get("params", ()):
            return id(parameter)
    return id(optimizer)
