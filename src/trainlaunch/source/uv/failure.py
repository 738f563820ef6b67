"""Explains from uv's output why it could not install, and tells where pip would do better."""

import re

from trainlaunch.source.pip_failure import THE_PROJECT, UNREACHABLE, build_failure, headline, plain

_START = re.compile(r"^(?:error:|  \N{MULTIPLICATION SIGN}) ", re.M)
_LEAD = re.compile(r"^\s*(?:[├╰]─▶|│|cause:|Caused by:)\s*", re.M)
_BACKEND = "The build backend returned an error"
_NO_SOLUTION = "No solution found"
_NETWORK = re.compile(
    r"Failed to fetch|error sending request|Request failed after|could not be queried"
    r"|Failed to read `--find-links` URL|returned a 403"
)
_UNREADABLE = re.compile(
    r"Couldn't parse|Error parsing included|failed to decode|Unexpected '|Expected `--hash`"
    r"|Multiple `--index-url`|conflicting index URLs|Unsupported (editable|requirement)"
    r"|Invalid specifier|Failed to read `--find-links` directory"
)


def explain_uv_failure(output: str) -> str:
    """A headline with the package and uv's own reason."""
    error = _error(output)
    named = re.search(r"Failed to [\w ]+ `([\w.-]+)(?:==| @ )", error)
    package = named[1] if named else None
    said = " ".join(error.partition("hint:")[0].split())
    if _BACKEND in error:
        local = not named or " @ file:" in error.partition("\n")[0]
        reason = build_failure(error.partition("hint:")[0])
        return headline("uv", package or (THE_PROJECT if local else None), reason)
    if _NETWORK.search(error):
        asked = re.search(
            r"Failed to fetch: `?\S+/([\w.-]+)/`?$|Because (\S+) was not", error, re.M
        )
        package = package or (asked and (asked[1] or asked[2])) or None
        last = error.strip().rpartition("\n")[2].removeprefix("hint: ").strip()
        return headline("uv", package, f"{UNREACHABLE} ({last})")
    if _NO_SOLUTION in error:
        reason = said.partition("dependencies")[2].lstrip(": ")
        reason = re.sub(r", we can conclude that your requirements are unsatisfiable", "", reason)
        if missing := re.fullmatch(r"Because (.+) and you require (\S+)\.", reason):
            return headline("uv", missing[2], missing[1])
        return headline("uv", None, f"the versions conflict. {reason}")
    lines = [line.strip().rstrip(":.") for line in error.partition("hint:")[0].splitlines()]
    return headline("uv", package, ": ".join(filter(None, lines)) or "it printed nothing")


def needs_another_torch(output: str) -> bool:
    error = _error(output)
    return _NO_SOLUTION in error and bool(re.search(r"(?<![\w.-])torch==", error))


def why_pip_may_succeed(output: str, sources: int) -> str | None:
    error = _error(output)
    if _BACKEND in error:
        return None
    if _UNREADABLE.search(error):
        return "uv cannot read the requirements"
    if _NETWORK.search(error) and sources > 1:
        return "uv stops at an index that does not answer, where pip goes on to the others"
    if "invalid peer certificate" in error:
        return "uv is stricter than pip about the index's certificate"
    if re.search(r"Building source distributions .*disabled", error):
        return "uv applies only-binary to folders and URLs too"
    return None


def _error(output: str) -> str:
    """uv's last message, without its frame. Its look changed between versions."""
    text = plain(output)
    start = _START.search(text)
    return _LEAD.sub("", text[start.end() :] if start else text)
