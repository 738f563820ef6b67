"""Why a job failed, how its ranks ended, and how far they had come."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby

from trainlaunch.diagnose.tracebacks import Blame, is_frame_line
from trainlaunch.probe.settling import SETTLED_AFTER

# This stands for a rank that never started, or for an entry point that only starts ranks.
NO_RANK = -1
_HEADLINE = 600
_BRIEF = 160
_PLACE = 200
_TEXT = 32_000
_BETWEEN_SENTENCES = re.compile(r"(?<=\.)(?=\s+[A-Z])|(?<![.\s])(?=\s*\n\s*[A-Z])")
# General advice speaks to the reader, and has no number or quoted name of this job's in it.
_TO_THE_READER = re.compile(r"(?i)\b(you|your|please|try|consider|see)\b")
_PARTICULAR = re.compile(r"\d|(?<!\w)[\"']")


@dataclass(frozen=True)
class Cause:
    """One failure, in words. `host` and `rank` say where it was seen."""

    headline: str
    host: str
    rank: int | None = None
    # An example is "train.py:88 in load_shard".
    place: str = ""
    advice: str = ""
    # The detail is the traceback and the last output, or all ranks' stacks after a hang.
    detail: str = ""
    # The script itself wrote this to SageMaker's failure file.
    script_reason: str = ""
    exit_code: int = 1
    # True if this seems to follow from a failure elsewhere, as "connection closed by peer" does.
    is_secondary: bool = False
    # True if another attempt could end differently.
    retry: bool = False
    # True if no rank was making progress.
    hung: bool = False
    # True for a secondary failure which says that a peer took too long, and not that it left.
    timed_out: bool = False
    # True if the rank had raised this before the attempt was halted, and was still cleaning up.
    unwinding: bool = False
    # True if the script exited with a code and no exception, perhaps because it had lost a peer.
    gave_up: bool = False
    # A failed preflight test says here whom it blames.
    finding: Blame | None = None
    # This names a broken device, like "GPU 3". Such a cause beats all others and is never retried.
    broken: str = ""
    # True for a timeout that the runtime blames on the rank's own device, and not on a collective.
    on_device: bool = False
    # The rank, or else the job, had come to this step. It is 0 if no step was counted.
    step: int = 0

    @property
    def brief(self) -> str:
        return first_line(self.headline)

    def cleaned(self, redact: Callable[[str], str]) -> "Cause":
        """Redact the texts and then shorten them, so that no cut leaves half of a secret.

        File names and lines are not redacted, as they come from the code.
        """
        return replace(
            self,
            headline=_shortened(redact(self.headline), _HEADLINE),
            place=clip(" ".join(self.place.splitlines()), _PLACE),
            advice=clip(redact(self.advice), _TEXT),
            detail=clip(_redact_around_frames(self.detail, redact), _TEXT),
            script_reason=clip(redact(self.script_reason), _TEXT),
        )


class Failure(Exception):
    """Ends a phase with a whole `Cause`, where a JobError's message would say too little."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


@dataclass(frozen=True)
class RankExit:
    """How one rank ended."""

    rank: int
    host: str
    # This is the exit code, or 128 plus the signal.
    code: int
    # These say whether the rank was still running when we sent SIGTERM, and when we sent SIGKILL.
    terminated: bool = False
    killed: bool = False
    is_secondary: bool = False
    # True if the script had a handler for our SIGTERM.
    had_handler: bool = False
    # True if the rank gave up waiting for a peer.
    timed_out: bool = False


@dataclass(frozen=True)
class StepRange:
    """The steps of one attempt."""

    steps: int = 0
    # If the optimizer keeps a step number, the attempt began and ended at these.
    first_step: int | None = None
    last_step: int | None = None
    # If the step number shows no resuming, two other signs can show that restarts get further.
    # One is that a rank has written to a file since its first step. The other is a checksum of the
    # weights at a restart's third step, if they can be read.
    has_written: bool = False
    checksum: str = ""
    # The attempt has run for this long.
    seconds: float = 0.0

    @property
    def end(self) -> int:
        """Unlike `last_step`, this does not fall when a script goes on with a new optimizer."""
        return (self.first_step or 0) + self.steps

    @property
    def latest(self) -> int:
        """The number of the last step, which is the optimizer's if that has one."""
        return self.last_step or self.steps

    def __or__(self, other: "StepRange") -> "StepRange":
        """Combine the ranges of two ranks, or of two hosts."""
        both = (self, other)
        settled = [it for it in both if it.steps >= SETTLED_AFTER] or both
        return StepRange(
            max(it.steps for it in both),
            min((it.first_step for it in settled if it.first_step is not None), default=None),
            max((it.last_step for it in both if it.last_step is not None), default=None),
            any(it.has_written for it in both),
            max(it.checksum for it in both),
            max(it.seconds for it in both),
        )


def _redact_around_frames(text: str, redact: Callable[[str], str]) -> str:
    runs = groupby(text.split("\n"), is_frame_line)
    return "\n".join((str if frames else redact)("\n".join(lines)) for frames, lines in runs)


def _shortened(message: str, limit: int) -> str:
    """Leave out general advice, the last sentence first, before anything is cut."""
    first, *sentences = _BETWEEN_SENTENCES.split(message)
    excess, kept = len(message) - limit, []
    for sentence in reversed(sentences):
        if excess > 0 and _TO_THE_READER.search(sentence) and not _PARTICULAR.search(sentence):
            excess -= len(sentence)
        else:
            kept.append(sentence)
    return clip(first + "".join(reversed(kept)), limit)


def first_line(text: str) -> str:
    return clip(text.partition("\n")[0], _BRIEF)


def clip(text: str, limit: int) -> str:
    """Cut from the middle: a message's start and end both tend to matter."""
    if len(text) <= limit:
        return text
    gap = " [...] "
    tail = limit // 3
    return text[: limit - tail - len(gap)] + gap + text[-tail:]
