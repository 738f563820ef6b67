"""Looks now and then whether the weights are still finite, and once more after the last step.

All of it runs on the training thread. A look at a GPU's weights only queues kernels, and a later
step reads their result, so the loop never waits for the device.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from .isolation import Contained, now, sleep
from .reporter import Probe

# Looks take this share of the time. But one is due after so many seconds and steps in any case.
_SHARE, _LATEST_SECONDS, _LATEST_STEPS = 0.0002, 8.0, 8
# So that a short job gets a narrow range of steps too, one is due when their count has grown so.
_GROWTH = 1.5
_MOST_REMEMBERED, _MOST_SPELLS = 100_000, 5
_PATIENCE, _POLL = 2.0, 0.001


class _Look(NamedTuple):
    step: int
    # For the id of each weight, `extremes` has a row with its least and its greatest number.
    weights: list[int]
    extremes: Any
    # On a GPU, this event says when `extremes` has reached the host.
    copied: Any


class Weights:
    def __init__(self, torch: Any, probe: Callable[[], Probe | None]) -> None:
        self._torch, self._probe = torch, probe
        self._faults = Contained("the weights are no longer checked for NaN")
        self._is_over = False
        # These optimizers have made an update, and have not been freed.
        self._optimizers: dict[int, weakref.ref[Any]] = {}
        self._looks: list[_Look] = []
        # For the id of each weight, this has the last step at which it was seen to be finite.
        self._finite_at: dict[int, int] = {}
        # These weights are not finite. `_spell` has the fields of a `metrics.growth.NanSpell`.
        self._broken: set[int] = set()
        self._spell = {"number": 0}
        self._step = self._steps = self._steps_at_look = 0
        self._looked_at, self._costs = -math.inf, (0.0, 0.0)

    def note_update(self, optimizer: Any) -> None:
        self._optimizers[id(optimizer)] = weakref.ref(optimizer)

    def note_step(self, step: int) -> None:
        self._step = step
        self._steps += 1
        start = now()
        waited = start - self._looked_at
        # The lesser of two costs is used, as a first or an interrupted look takes much longer.
        is_due = waited * _SHARE >= min(self._costs) or (
            waited >= _LATEST_SECONDS and self._steps - self._steps_at_look >= _LATEST_STEPS
        )
        is_due |= self._steps >= _GROWTH * self._steps_at_look
        if self._looks:
            self._try(self._read)
        if is_due and not self._looks and self._try(self._look_at_all):
            self._steps_at_look, self._looked_at = self._steps, now()
            self._costs = self._costs[1], self._looked_at - start

    def is_pending(self, optimizer: Any) -> bool:
        return id(optimizer) in self._optimizers

    def note_freed(self, optimizer: Any) -> None:
        del self._optimizers[id(optimizer)]
        self._try(lambda: self._look(self._weights_of([optimizer])))

    def _finish(self, has_ended_well: bool) -> None:
        """After an exception the device may be stuck, so it is left alone."""
        if has_ended_well:
            self._try(self._look_at_all)
            deadline = now() + _PATIENCE
            while self._looks and self._try(self._read) and now() < deadline:
                sleep(_POLL)
        self._is_over = True
        self._optimizers.clear()

    def _try(self, act: Callable[[], None]) -> bool:
        if not (self._is_over or self._faults.has_failed):
            cuda = self._torch.cuda
            native = self._torch._C
            # Neither the script's modes nor its profiler are to see our operations.
            with self._faults, native.DisableTorchFunction(), native._DisableTorchDispatch():
                is_capturing = cuda.is_initialized() and cuda.is_current_stream_capturing()
                if not (is_capturing or native._autograd._profiler_enabled()):
                    act()
                    return True
        return False

    def _look_at_all(self) -> None:
        if probe := self._probe():
            probe.at_end = self._finish
        self._look(self._all_weights())

    def _all_weights(self) -> list[Any]:
        return self._weights_of([optimizer() for optimizer in self._optimizers.values()])

    def _weights_of(self, optimizers: list[Any]) -> list[Any]:
        """List the trained weights that this rank can read by itself, or its own shards of them."""
        torch = self._torch
        kinds = torch.float32, torch.bfloat16, torch.float16, torch.float64
        groups = [group for it in optimizers for group in getattr(it, "param_groups", ())]
        trained = [
            getattr(weight, "_local_tensor", weight)
            for group in groups
            for weight in group.get("params", ())
            if isinstance(weight, torch.Tensor)
            and (weight.requires_grad or weight.grad is not None)
        ]
        # On a lazy device such as XLA's, a look would compile. FSDP frees storages between uses.
        return [
            weight
            for weight in trained
            if (type(weight) is torch.Tensor or issubclass(type(weight), torch.nn.Parameter))
            and not torch.nn.parameter.is_lazy(weight)
            and (weight.is_cpu or weight.is_cuda)
            and weight.dtype in kinds
            and weight.layout is torch.strided
            and weight.numel()
            and torch._C._has_storage(weight)
            and weight.untyped_storage().nbytes()
        ]

    def _look(self, weights: list[Any]) -> None:
        torch = self._torch
        for device in {weight.device for weight in weights}:
            own, copied = [weight for weight in weights if weight.device == device], None
            # Unlike a sum or a norm, the extremes cannot overflow in half precision.
            ends = [end for weight in own for end in torch.aminmax(weight.detach())]
            extremes = torch.stack(ends).view(-1, 2).to("cpu", non_blocking=True)
            if device.type == "cuda":
                copied = torch.cuda.current_stream(device).record_event()
            self._looks.append(_Look(self._step, list(map(id, own)), extremes, copied))
        self._read()

    def _read(self) -> None:
        while self._looks and (self._looks[0].copied is None or self._looks[0].copied.query()):
            step, weights, extremes, _ = self._looks.pop(0)
            if len(self._finite_at) > _MOST_REMEMBERED:
                self._finite_at.clear()
            was_broken = bool(self._broken)
            for weight, (least, most) in zip(weights, extremes.tolist()):  # noqa: B905
                if math.isfinite(least) and math.isfinite(most):
                    self._finite_at[weight] = step
                    self._broken.discard(weight)
                # A weight that has never been finite may be a mask, which is infinite on purpose.
                elif math.isnan(least) or math.isnan(most) or weight in self._finite_at:
                    self._broken.add(weight)
            if was_broken != bool(self._broken):
                self._tell(step)

    def _tell(self, step: int) -> None:
        """A search for the learning rate restores its weights, so we also say when they heal."""
        if self._broken:
            finite = max(self._finite_at.get(it, 0) for it in self._broken)
            self._spell = {"number": self._spell["number"] + 1, "finite": finite, "broken": step}
            self._is_over = self._spell["number"] >= _MOST_SPELLS
        else:
            self._spell["healed"] = step
        if probe := self._probe():
            probe.tell(nan=dict(self._spell))
