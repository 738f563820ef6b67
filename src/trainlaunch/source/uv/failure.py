"""Explains from uv's output why it could not install, and tells where pip would do better."""

import re

from trainlaunch.source.pip_failure import THE_PROJECT, UNREACHABLE, build_failure, headline, plain

_START = re.compile(r"^(?:error:|  \N{MULTIPLICATION SIGN}) ", re.M)
_LEAD = re.compile(r"^\s*(?:[├╰]─▶|│|cause:|Caused by:)\s*", re.M)
_BACKEND = "The build backend returned an error"
_NO_SOLUTION = "No solution found"
_MISSING = r"Because ((?:there |only |\S+ was not |\S+ has no ).+) and you require (\S+)\."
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
    without_hint = error.partition("hint:")[0]
    if _BACKEND in error:
        local = not named or " @ file:" in error.partition("\n")[0]
        reason = build_failure(without_hint)
        return headline("uv", package or (THE_PROJECT if local else None), reason)
    if _NETWORK.search(error):
        asked = re.search(
            r"Failed to fetch: `?\S+/([\w.-]+)/`?$|Because (\S+) was not", error, re.M
        )
        package = package or (asked and (asked[1] or asked[2])) or None
        last = error.strip().rpartition("\n")[2].removeprefix("hint: ").strip()
        return headline("uv", package, f"{UNREACHABLE} ({last})")
    if "is externally managed" in error:
        remedy = "Set the variable PIP_BREAK_SYSTEM_PACKAGES=1, or use a virtual environment."
        return headline("uv", None, f"the image's Python is externally managed. {remedy}")
    if _NO_SOLUTION in error:
        said = " ".join(without_hint.split())
        reason = said[max(0, said.find("Because ")) :]
        reason = re.sub(r", we can conclude that your requirements are unsatisfiable", "", reason)
        if missing := re.fullmatch(_MISSING, reason):
            needs = f"its build needs {missing[2]}, and " if package else ""
            return headline("uv", package or missing[2], needs + missing[1])
        return headline("uv", package, f"the versions conflict. {reason}")
    unframed = re.sub(r"(?m)^[ \d]*\|.*", "", without_hint)  # Quotes of a file.
    lines = [line.strip().rstrip(":.") for line in unframed.splitlines()]
    return headline("uv", package, ": ".join(filter(None, lines)) or "it printed nothing")


def needs_another_torch(output: str) -> bool:
    error = _error(output)
    return error.startswith(_NO_SOLUTION) and bool(re.search(r"(?<![\w.-])torch==", error))


def why_pip_may_succeed(output: str, sources: int) -> str | None:
    error = _error(output)
    if _BACKEND in error:
        return None
    if _UNREADABLE.search(error):
        return "uv cannot read the requirements"
    if _NETWORK.search(error) and sources > 1:
        return "uv stops at an index that does not answer, where pip goes on to the others"
    if re.search(r"no trusted hash was provided|must be pinned upfront", error):
        return "uv misses a hash, which it also does for the image's own build of a package"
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
