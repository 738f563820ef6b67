"""Names the device that an error shows to be broken. No restart in place can mend that."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.native import NativeError
from trainlaunch.diagnose.native_table import NEURON

_NO_RESTART = (
    "No restart in place can mend that, so the job fails now. SageMaker repairs hosts only after a "
    "job has failed"
)
_GPU_REPAIR = (
    ": it checks the GPUs, reboots or replaces the host, and starts the job again. On another "
    "cluster, take the host out of service."
)
_NEURON_REPAIR = ", and documents that for GPUs alone. If it does not, start the job on new hosts."
_NEURON_DEVICE = re.compile(r"(?:\[ND |\[MLA |Neuron Device |\bnd)(\d+)")
_PCI_ADDRESS = re.compile(r"Xid \(PCI:([\w:.]+)\)")


@dataclass(frozen=True)
class RankDevice:
    """Which device a rank probably uses, for when the error message names none."""

    local_rank: int | None = None
    # The job can see these devices. Each is named by the host's own number, or by its UUID.
    visible: tuple[str, ...] = ()

    def name(self, index: int) -> str:
        return self.visible[index] if index < len(self.visible) else str(index)


def as_lost(cause: Cause, lost: Mapping[int, str]) -> Cause:
    """Blame a GPU that has fallen off the bus, as its ranks see only an unspecified failure."""
    gpu = min(lost)
    why = f'its driver says "{lost[gpu].strip("[]")}".'
    seen = f"The rank had failed with: {cause.brief}" if cause.headline else ""
    return _as_broken(replace(cause, advice=seen), f"GPU {gpu}", why)


def blame_broken_device(
    cause: Cause, errors: Sequence[NativeError], placement: RankDevice
) -> Cause | None:
    """If any of the errors shows a broken device, give a cause that names the device."""
    if not (errors := [error for error in errors if error.is_broken]):
        return None
    first = errors[0]
    on_neuron = first.row.library == NEURON
    kind = "NeuronCore" if on_neuron else "GPU"
    named = next(filter(None, (_named_device(error, placement) for error in errors)), "")
    notes = [first.row.advice]
    if named:
        device = named
    elif len(placement.visible) == 1:
        device = f"{kind} {placement.name(0)}"
    elif placement.local_rank is not None:
        device = f"{kind} {placement.name(placement.local_rank)}"
        notes.append("The message names no device, so that is the one of its local rank.")
    else:
        device = f"A {kind}"
    cause = replace(cause, advice=" ".join(filter(None, notes)))
    return _as_broken(cause, device, first.line, on_neuron=on_neuron)


def _as_broken(cause: Cause, device: str, why: str, *, on_neuron: bool = False) -> Cause:
    repair = _NEURON_REPAIR if on_neuron else _GPU_REPAIR
    return replace(
        cause,
        headline=f"{device} on {cause.host} is broken: {why}",
        advice=f"{_NO_RESTART}{repair} {cause.advice}".strip(),
        broken=device,
        is_secondary=False,
        timed_out=False,
        gave_up=False,
        retry=False,
    )


def _named_device(error: NativeError, placement: RankDevice) -> str:
    if error.gpu is not None:
        return f"GPU {placement.name(error.gpu)}"
    if found := _PCI_ADDRESS.search(error.line):
        return f"GPU {found[1]}"
    found = _NEURON_DEVICE.search(error.line) if error.row.library == NEURON else None
    return f"Neuron device {found[1]}" if found else ""
