"""Keeps secrets out of everything that we write ourselves."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from urllib.parse import quote

from trainlaunch.job.arguments import hydra_escaped

MASK = "***"
# Pass as `extra` to log a text whose messages are masked already. Its places then stay readable.
MASKED = {"masked": True}
# A shorter value is masked after its name, and as a whole word. Masking every "1" or "yes" would
# ruin a message.
_SHORTEST = 5
_SHORT_WORD = re.compile(r"(?i)(?!(\d{3}|yes|off|true|none|null)$)\S{3,4}")
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET = re.compile(
    r" (\w*(password|passwd|passphrase|secret|token|credential|apikey)|secrets|credentials"
    r"|(db|user|admin) pass"
    r"|auth|authorization|cookie|signature|dsn|webhook|connection string"
    r"|(api|access|account|private|license|encryption|signing|wandb|openai|ssh) ?key"
    r"|\w+ (pwd|pat)) "
)
_HARMLESS = re.compile(
    r" (bos|eos|pad|unk|sep|cls|mask|max|min|num|per) token | token ids? "
    r"| (file|path|dir|folder|sock|uri|arn|names?|type|mode|method|format|version|column|field"
    r"|length|len|size|count|limit|budget) $"
)
_JSON_OBJECT = re.compile(r"(?s)(?<![^=])\{.*")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s\"']+(?=@)")
_URL_PARAMETER = re.compile(
    r"(?i)([?&][\w-]{0,40}(?:signature|token|credential|password|secret|key|sig)=)[^&\s\"']+"
)


def looks_secret(name: str) -> bool:
    words = f" {' '.join(_WORDS.findall(name)).lower()} "
    return bool(_SECRET.search(words)) and not _HARMLESS.search(words)


class Redactor:
    def __init__(self) -> None:
        self._spellings: set[str] = set()
        self._named: set[str] = set()

    def learn(self, values: object, name: str = "", secret: bool = False) -> None:
        """Find the secrets in hyperparameters or variables, at any depth."""
        if isinstance(values, Mapping):
            for key, value in values.items():
                self.learn(value, str(key), secret or looks_secret(str(key)))
        elif isinstance(values, list | tuple):
            for before, value in zip(["", *values], values, strict=False):
                # In a list of arguments, the name comes before the value, or before its "=".
                flag = str(before) if str(before).startswith("-") and "=" not in str(before) else ""
                key, equals, rest = str(value).partition("=")
                if equals and looks_secret(key):
                    self.learn(rest, key, True)
                self.learn(value, flag or name, secret or looks_secret(flag))
        elif isinstance(values, str | int | float) and not isinstance(values, bool):
            text = str(values)
            self.add(found.partition(":")[2] for found in _URL_CREDENTIALS.findall(text))
            if not secret and (found := _JSON_OBJECT.search(text)):
                with suppress(ValueError, RecursionError):
                    self.learn(json.loads(found[0]))
            if name.endswith("custom_mpi_options"):
                with suppress(ValueError):
                    self.learn(shlex.split(text))
            if secret and text:
                self.add([text, *text.splitlines()])
                self._named.add(rf"({re.escape(name)}\W{{1,6}}){re.escape(text)}(?!\w)")
                if _SHORT_WORD.fullmatch(text):
                    self._named.add(rf"()(?<!\w)(?-i:{re.escape(text)})(?!\w)")

    def add(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            if len(secret) >= _SHORTEST and secret.lower() != "false":
                spellings = {
                    secret,
                    json.dumps(secret)[1:-1],
                    json.dumps(secret, ensure_ascii=False)[1:-1],
                    repr(secret)[1:-1],
                    hydra_escaped(secret),
                    quote(secret, safe=""),
                }
                # A command is shown shell-quoted, on top of its style's own escapes.
                quoted = {text.replace("'", "'\"'\"'") for text in spellings}
                self._spellings = self._spellings | spellings | quoted

    def value(self, name: str, value: str) -> str:
        return MASK if value and looks_secret(name) else self(value)

    def arguments(self, argv: Sequence[str]) -> tuple[str, ...]:
        """A short secret is known only by the argument before it."""
        flags = (flag if re.fullmatch(r"--[\w.-]+", flag) else "" for flag in ("", *argv))
        return tuple(
            self(argument) if argument.startswith("--") else self.value(flag, argument)
            for flag, argument in zip(flags, argv, strict=False)
        )

    def __call__(self, text: str) -> str:
        for spelling in sorted(self._spellings, key=len, reverse=True):
            text = text.replace(spelling, MASK)
        for pattern in self._named:
            text = re.sub(pattern, rf"\1{MASK}", text, flags=re.IGNORECASE)
        return _URL_PARAMETER.sub(rf"\1{MASK}", _URL_CREDENTIALS.sub(MASK, text))
