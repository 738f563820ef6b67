"""The sentences about training that the log and the report share.

Users' metric patterns run over our log, so a number stands before its word: never `name=number`
or `name: number`. Nor does a sentence begin with a number, as the log's prefix ends in a colon.
"""

from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from trainlaunch.diagnose.wording import duration, name_ranks, step_time
from trainlaunch.metrics.history import Resumption
from trainlaunch.metrics.samples import WAIT
from trainlaunch.record.format import (
    BATCHES,
    COLLECTIVES,
    COMPUTE,
    GC,
    INPUT,
    IO,
    Finding,
    Line,
    Starvation,
    Straggler,
    Training,
)

_BASES = {BATCHES: " (counted from batches)", COLLECTIVES: " (counted from collectives)"}
_CAUSES = {
    INPUT: "waits for input",
    COMPUTE: "computes for longer",
    GC: "collects garbage",
    IO: "waits for I/O",
}
_DOINGS = {
    INPUT: "waiting for input",
    IO: "I/O",
    WAIT: "waiting for other ranks",
}
_OWN_OPTIONS = {
    "transformers": " Trainer resumes with resume_from_checkpoint, as an argument of train().",
    "lightning": ' Lightning needs fit(ckpt_path="last") and ModelCheckpoint(save_last=True).',
}
# We advise saving more often once restarts have lost this share of the time in steps.
_MUCH_LOST = 0.1
# The advice is to save after this share of the time between failures, half of which is then lost.
_SAVE_AFTER = 0.05


class LogLine(NamedTuple):
    text: str
    is_warning: bool = True
    # The line may tell of a finding, which is then an event too.
    finding: Finding | None = None


def progress_line(training: Training, earlier: Training) -> str:
    if earlier.basis != training.basis:  # The count restarted when the optimizer first stepped.
        earlier = Training()
    now, before = training.seconds, earlier.seconds
    steps, waited = training.steps - earlier.steps, max(0, now.input - before.input)
    stepping = now.stepping - before.stepping
    lately = f"and none in the last {now.total - before.total:.0f} s"
    if steps > 0 and stepping > 0:
        share = min(1, waited / stepping)
        lately = (
            f"lately at {_in_seconds(stepping / steps)} a step, with {share:.0%} waiting for input"
        )
    return (
        f"Trained {_count(training)} so far{_BASES.get(training.basis, '')}, {lately}. "
        f"The job has spent {now.shares()['steps']:.0%} of its time training."
    )


def gpu_sentence(loads: Sequence[float], used: int, total: int) -> str:
    """`used` and `total` are the bytes of the fullest GPU."""
    busy = f"{sum(loads) / len(loads):.0%} busy"
    memory = f"{used / 2**30:.1f} of {total / 2**30:.1f}"
    if len(loads) == 1:
        return f"Its GPU is {busy}, with {memory} GiB in use."
    return f"Its GPUs are {busy}, and the fullest has {memory} GiB in use."


def uncounted_line(*, is_compiled: bool) -> str:
    if is_compiled:
        return "Steps are not counted, as the optimizer is compiled and no DataLoader is used."
    return (
        "No steps have been counted, as the script has so far neither stepped a torch.optim "
        "optimizer nor read from a DataLoader."
    )


def closing_line(training: Training, *, is_over: bool = True) -> str:
    shares = sorted(training.seconds.shares().items(), key=lambda item: -item[1])
    parts = ", ".join(f"{share:.0%} {name}" for name, share in shares if share >= 0.005)
    lost = sum(attempt.lost_steps for attempt in training.attempts)
    return (
        f"Trained {_count(training)} {'in all' if is_over else 'so far'}"
        f"{_BASES.get(training.basis, '')}, at {step_time(training.step_time)} a step. "
        f"The job's {duration(training.seconds.total)} were {parts}."
    ) + (f" Restarts lost {lost} of those steps." if lost else "")


def straggler_line(straggler: Straggler) -> str:
    who = f"Rank {straggler.rank} on {straggler.host}"
    if straggler.ranks:
        who = f"The whole of {straggler.host} ({name_ranks(straggler.ranks)})"
    effect = f"makes each step {straggler.slowdown:.0%} longer"
    if straggler.now_and_then:
        effect = f"is slow now and then, which makes steps {straggler.slowdown:.0%} longer overall"
    if straggler.cause not in _CAUSES:
        return f"{who} {effect}, for a reason that its stacks do not show."
    where = _where(straggler.place, straggler.in_worker)
    return f"{who} {effect}: it {_CAUSES[straggler.cause]}{where}."


def what_a_line_does(line: Line) -> str:
    doing = _DOINGS.get(line.kind, "")
    return f"{line.place} ({doing})" if line.place and doing else line.place or doing


def recovery_line(straggler: Straggler) -> str:
    return f"The other ranks no longer wait for rank {straggler.rank} on {straggler.host}."


def starvation_line(starvation: Starvation) -> str:
    return (
        f"All ranks wait for input, for {starvation.share:.0%} of the steps' time"
        f"{_where(starvation.place, starvation.in_worker)}. More data-loader workers, less work "
        "for each sample or faster storage would help, or persistent_workers=True if epochs are "
        "short."
    )


def resumption_line(resumed: Resumption) -> str:
    if resumed.first_step is None:
        return (
            f"It is not known whether attempt {resumed.attempt} resumed, as no step number can be "
            "read from its optimizer. Plain SGD, for one, keeps none."
        )
    if resumed.has_started_over:
        return f"Attempt {resumed.attempt} started over. {_loss(resumed)}"
    return f"Attempt {resumed.attempt} resumed at step {resumed.first_step}. {_loss(resumed)}"


def started_over_message(resumed: Resumption) -> str:
    return (
        f"{resumption_line(resumed)} Its optimizer began with no steps, so the script had no "
        "checkpoint yet, did not load one, or loaded the weights alone. If it resumes only when "
        "it is told to, give those arguments in restart_args."
    ) + _OWN_OPTIONS.get(resumed.trainer, "")


def saving_advice(lost: float, stepping: float, steps: int, failures: int) -> str | None:
    """Advise how often to save. The arguments sum the seconds and steps of the failed attempts."""
    if not lost or lost < _MUCH_LOST * stepping:
        return None
    every = max(1, round(_SAVE_AFTER * steps / failures))
    often = f"every {every} steps" if every > 1 else "after every step"
    return (
        f"With a failure in every {duration(stepping / failures)} of training, the job should save "
        f"{often} ({duration(every * stepping / steps)}), if a save takes a small part of that."
    )


def _loss(resumed: Resumption) -> str:
    if not resumed.lost_steps:
        return "No steps were lost."
    steps, were = ("step", "was") if resumed.lost_steps == 1 else ("steps", "were")
    return f"{resumed.lost_steps} {steps} ({duration(resumed.lost_seconds)}) {were} lost."


def _where(place: str, in_worker: bool) -> str:
    return f", at {place}{' (in a data-loader worker)' * in_worker}" if place else ""


def _count(training: Training) -> str:
    return f"{training.steps} step{'s' * (training.steps != 1)}"


def _in_seconds(seconds: float) -> str:
    """The unit is always seconds, with no exponent, so that one metric pattern reads every line."""
    return f"{Decimal(f'{seconds:.3g}'):f} s"
