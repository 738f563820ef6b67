"""What a restart has done to the work, and the sentences for it."""

from dataclasses import dataclass

from trainlaunch.diagnose.wording import duration

# Of the time in steps: a loss that is worth advice, and the part between two failures after which
# to save. On average half of that part is lost.
_MUCH, _SAVE_AFTER = 0.1, 0.05
_OWN_OPTIONS = {
    "transformers": " Trainer resumes with resume_from_checkpoint, as an argument of train().",
    "lightning": " Lightning resumes with ckpt_path, as an argument of fit().",
}


@dataclass(frozen=True)
class Resumption:
    """How an attempt after the first has begun."""

    attempt: int
    # None if that is not known.
    first_step: int | None
    lost_steps: int = 0
    lost_seconds: float = 0.0
    # The library whose loop steps the optimizer, if it has an option to resume.
    trainer: str = ""

    @property
    def has_started_over(self) -> bool:
        return self.first_step == 0 and self.lost_steps > 0

    @property
    def loss(self) -> str:
        if not self.lost_steps:
            return "No steps were lost."
        steps, were = ("step", "was") if self.lost_steps == 1 else ("steps", "were")
        return f"{self.lost_steps} {steps} ({duration(self.lost_seconds)}) {were} lost."


def resumption_line(resumed: Resumption) -> str:
    if resumed.first_step is None:
        return (
            f"It is not known whether attempt {resumed.attempt} resumed, as no step number can be "
            "read from its optimizer. Plain SGD, for one, keeps none."
        )
    if resumed.has_started_over:
        return f"Attempt {resumed.attempt} started over. {resumed.loss}"
    return f"Attempt {resumed.attempt} resumed at step {resumed.first_step}. {resumed.loss}"


def started_over_message(resumed: Resumption) -> str:
    return (
        f"{resumption_line(resumed)} Its optimizer began with no steps, so the script had no "
        "checkpoint yet, did not load one, or loaded the weights alone. If it resumes only when "
        "it is told to, give those arguments in restart_args."
    ) + _OWN_OPTIONS.get(resumed.trainer, "")


def saving_advice(lost: float, stepping: float, steps: int, failures: int) -> str | None:
    """The seconds that were lost, and all seconds and steps, of the attempts that have failed."""
    if not lost or lost < _MUCH * stepping:
        return None
    every = max(1, round(_SAVE_AFTER * steps / failures))
    often = f"every {every} steps" if every > 1 else "after every step"
    return (
        f"With a failure in every {duration(stepping / failures)} of training, the job should save "
        f"{often} ({duration(every * stepping / steps)}), if a save takes a small part of that."
    )
