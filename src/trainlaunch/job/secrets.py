"""Keeps secrets out of everything that we write ourselves.

Secrets are learned from the job's arguments, hyperparameters and variables, and then masked
wherever they turn up. Messages are not searched for names: "Missing key: fc1.bias" hides nothing.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from urllib.parse import quote, unquote

from trainlaunch.job.arguments import hydra_escaped

MASK = "***"
# Pass this as `extra` to log a text whose messages are already masked. It is not masked again, so
# the places in the code that it names stay readable.
MASKED = {"masked": True}
# A shorter secret is masked only after its name, or as a whole word. Masking every "1" or "yes"
# would ruin a message.
_SHORTEST = 5
_SHORT_WORD = re.compile(r"(?i)(?!(\d{3}|yes|off|true|none|null)$)\S{3,4}")

# The patterns for names match what `_words` returns: lower-case words, each between spaces.
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r" \w*(password|passwd|passphrase|secret|credential)s? "
    r"| (\w*token|auth|authorization|bearer|jwt|cookie|signature|dsn|webhook( url)?"
    r"|connection string|(db|user|admin) ?pass|(\w*api|access|account|storage|private|license"
    r"|encryption|signing|auth|hf|wandb|openai|ssh) ?keys?) $"
)
# These names are also used for other things, so the value decides.
_PASSWORD_NAME = re.compile(r" ((ssh|pg)?pass|passcode|pw|pwd|creds) $")
_KEY_NAME = re.compile(
    r" (\w*keys?|pat|sas|sig) $"
    r"| (\w*token|auth|authorization|jwt|cookie|signature|dsn|webhook|connection string"
    r"|(api|access|account|private) ?key) "
)
_HARMLESS_NAME = re.compile(
    r" (bos|eos|pad|unk|sep|cls|mask|max|min|num|per) token | token ids? "
    r"| ((public|sort|text|label|metric|monitor|cache|partition|object|s) keys?"
    r"|(forward|backward|first|second) pass"
    r"|file|path|dir|folder|sock|uri|arn|names?|env|var|type|mode|method|format|version|column"
    r"|field|length|len|size|count|limit|budget) $"
)

_NUMBER_OR_SWITCH = re.compile(
    r"(?i)-?(\d{1,4}|\d*\.\d+|\de-\d+)|yes|no|on|off|true|false|none|null"
)
# A generated key has a digit, two capitals, or more letters than a word has.
_GENERATED = re.compile(r"\d|[A-Z].*[A-Z]|[a-z]{15}")
# These are not values: the next option, a reference such as ${oc.env:HF_TOKEN}, a tokenizer's
# <image>, or dots.
_NO_VALUE = re.compile(r"--[a-z][\w.-]*(=.*)?|\$\{.*|\$[A-Z_]+|<[^<>]*>|\.*")

_SCHEME = r"(?i:(?:bearer|basic|token) +)"
_OPTION = re.compile(r"-[\w.-]+")
_JSON = re.compile(r"(?s)(?<![^=])[{\[\"].*")
# This finds the name in `--name value`, `name=value` and `name:value`. It also finds the name in
# `name: value`, unless that is inside a sentence.
_NAME = re.compile(
    r"""(?<![\w.-])(?:(-[\w.-]+)(?:["'], ?|\s+)(?![\s=])|([\w.-]+)["']? ?= ?"""
    r"""|(?<!/)([\w.-]+):(?=\S)|(?<!\w )([\w.-]+)["']? ?:[ \t]*)"""
)
_ENCLOSED = r""""(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?|[\[{(][^\]})]*.?"""
_PART = re.compile(r"""[^\s,;:=&"'()\[\]{}]+""")

# A webhook's path is its secret, and the command of `on_event` may spell one out.
_WEB_PATH = re.compile(r"""https?://[^/\s]+/([^\s"'\\;|&<>()]{12,})""")

# These secrets are recognised by their form, in any text.
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s\"']+(?=@)")
_URL_PARAMETER = re.compile(
    r"(?i)([?&][\w-]{0,40}(?:signature|token|credential|password|secret|key|sig)=)[^&\s\"']+"
)
_ISSUED_TOKEN = re.compile(
    r"(?<![\w-])(?:(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|(?:sk-|github_pat_|eyJ)[\w.-]{32,})"
    r"|(?<=Bearer )[\w.~+/=-]{20,}"
)


class Redactor:
    """Learns secrets, and returns a text with them masked when it is called."""

    def __init__(self) -> None:
        # Other threads mask texts while we learn, so `__call__` works on copies of these sets.
        self._spellings: set[str] = set()
        self._short: set[str] = set()

    def learn(self, values: object, name: str = "", *, is_below_secret: bool = False) -> None:
        """Find the secrets in hyperparameters, variables or arguments, at any depth."""
        if isinstance(values, Mapping):
            # Everything below a name such as "credentials" is secret, except for a "type" or the
            # like.
            holds_secrets = is_below_secret or is_secret(name, "any word")
            for key, value in values.items():
                inherits = holds_secrets and not _HARMLESS_NAME.search(_words(str(key)))
                self.learn(value, str(key), is_below_secret=inherits)
        elif isinstance(values, list | tuple):
            for before, value in zip(["", *values], values, strict=False):
                own_name = before if _is_option(before) else name
                self.learn(value, own_name, is_below_secret=is_below_secret)
        elif isinstance(values, str | int | float) and not isinstance(values, bool):
            self._learn_text(str(values), name)
            if is_below_secret:
                self._learn_secret(name, str(values))

    def _learn_text(self, text: str, name: str) -> None:
        for credentials in _URL_CREDENTIALS.findall(text):
            password = credentials.partition(":")[2]
            self.add([password, unquote(password)])
        if "on_event" in f"{name} {text}".lower():
            self.add(_WEB_PATH.findall(text))
        if found := _JSON.search(text):
            with suppress(ValueError, RecursionError):
                self.learn(json.loads(found[0]), text[: found.start()] or name)
        for key, value in ((name, text), *_pairs(text)):
            if is_secret(key, value):
                self._learn_secret(key, re.sub(rf"^{_SCHEME}", "", value))

    def _learn_secret(self, name: str, secret: str) -> None:
        # A message may quote one part alone: a line of a key file, or the end of user:password.
        self.add([secret, *secret.splitlines(), *filter(_could_be_key, _PART.findall(secret))])
        if 0 < len(secret) < _SHORTEST:
            name, text = re.escape(name.lstrip("-")), re.escape(secret)
            self._short.add(rf"((?i:{name})\W{{1,6}}{_SCHEME}?){text}(?!\w)")
            if _SHORT_WORD.fullmatch(secret):
                self._short.add(rf"()(?<!\w){text}(?!\w)")

    def add(self, secrets: Iterable[str]) -> None:
        """Mask these secrets from now on, in every spelling that a message may give them."""
        for secret in secrets:
            if len(secret) >= _SHORTEST and secret.lower() != "false":
                spellings = {
                    secret,
                    json.dumps(secret)[1:-1],
                    json.dumps(secret, ensure_ascii=False)[1:-1],
                    repr(secret)[1:-1],
                    hydra_escaped(secret),
                    quote(secret, safe="", errors="replace"),
                }
                # A command is shown shell-quoted, on top of its style's own escapes.
                self._spellings |= spellings | {text.replace("'", "'\"'\"'") for text in spellings}

    def value(self, name: str, value: str) -> str:
        return MASK if is_secret(name, value) else self(value)

    def arguments(self, argv: Sequence[str]) -> tuple[str, ...]:
        """Mask a command. The script may have built it, so it may hold secrets new to us."""
        self.learn(argv)
        # A short secret is known only by the argument before it.
        return tuple(
            self.value(before if _is_option(before) else "", argument)
            for before, argument in zip(("", *argv), argv, strict=False)
        )

    def __call__(self, text: str) -> str:
        for spelling in sorted(self._spellings.copy(), key=len, reverse=True):
            text = text.replace(spelling, MASK)
        for pattern in self._short.copy():
            text = re.sub(pattern, rf"\1{MASK}", text)
        text = _ISSUED_TOKEN.sub(MASK, _URL_CREDENTIALS.sub(MASK, text))
        return _URL_PARAMETER.sub(rf"\1{MASK}", text)


def is_secret(name: str, value: str) -> bool:
    words = _words(name)
    if _HARMLESS_NAME.search(words) or _NO_VALUE.fullmatch(value):
        return False
    if _SECRET_NAME.search(words):
        return True
    if _PASSWORD_NAME.search(words):
        is_working_folder = words == " pwd " and value.startswith("/")
        return not (is_working_folder or _NUMBER_OR_SWITCH.fullmatch(value))
    return bool(_KEY_NAME.search(words)) and _could_be_key(value)


def _words(name: str) -> str:
    return f" {' '.join(_WORDS.findall(name)).lower()} "


def _could_be_key(value: str) -> bool:
    is_long = len(value) >= _SHORTEST
    return is_long and bool(_GENERATED.search(value)) and not _NUMBER_OR_SWITCH.fullmatch(value)


def _pairs(text: str) -> Iterator[tuple[str, str]]:
    """Yield each name in the text that could be a secret's, with each reading of its value."""
    at = 0
    while found := _NAME.search(text, at):
        name, at = next(filter(None, found.groups())), found.end()
        if not is_secret(name, "Any-Key-1"):
            continue
        # A comma or the like is part of a value, unless another pair or an option follows it.
        sign = ":" if ":" in found[0] else "="
        goes_on = rf"""(?![,;&\s] ?(?:["']?[\w.+-]+["']?{sign}|-))"""
        forms = [rf"""{_SCHEME}?(?:{goes_on}[^\s"'])*"""]
        # A space is part of the value too, if the name begins the text or a quotation.
        before = text[max(0, found.start() - 3) : found.start()].rstrip("+")
        if not before or before.endswith(('"', "'")):
            forms.append(rf"""(?:{goes_on}(?!["'](?:\W|$)).)*""")
        for form in forms:
            value = re.compile(f"{_ENCLOSED}|{form}").match(text, found.end())
            assert value
            at = max(at, value.end())
            if value[0].startswith(('"', "'")):
                yield name, value[0].strip(value[0][0])
            else:
                yield name, value[0].rstrip(",;]}) " if before else "")


def _is_option(word: object) -> bool:
    return isinstance(word, str) and bool(_OPTION.fullmatch(word))
