"""Explains from an installer's output why the install failed."""

import re

_PIP_ERROR = re.compile(r"(?:ERROR|error): (.+)")
_BUILDING = re.compile(
    r"(?:Collecting|Processing|Obtaining|Failed building wheel for|Failed to build) '?([^\s']+)"
)
_BUILD_OUTPUT = re.compile(r"\[\d+ lines of output\]\n(.*?)\[end of output\]", re.DOTALL)
_CAUSE = re.compile(r"[\w.]*(?:Error|Exception)\b.*: .+|.*\b(?:fatal error|error|ERROR): .+")
_NETWORK = re.compile(
    r"connection broken by '(\w+)|(40[13]) Error|Could not fetch URL|Failed to (?:connect|resolve)"
)
_MAX_REASON = 400
_UNREACHABLE = (
    "the package index could not be reached, or refused the login. Without a way to the internet, "
    "set CA_REPOSITORY_ARN or put the packages in the image."
)
_THE_PROJECT = "the project in the code folder"


def explain_install_failure(output: str) -> str:
    """Return a headline with the package and pip's own reason, from the end of pip's output."""
    return headline("pip", *_package_and_reason(plain(output)))


def uv_reason(output: str) -> str:
    """Return uv's last message on one line, without the frame that uv draws around it."""
    message = re.split(r"(?m)^(?:error:|  \N{MULTIPLICATION SIGN}) ", plain(output))[-1]
    words = re.sub("[├╰│─▶]", "", message.partition("hint:")[0]).split()
    return " ".join(words) or "it printed nothing"


def plain(output: str) -> str:
    """Return the output without colours and credentials."""
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output).replace("\r", "\n")
    return re.sub(r"(?<=://)[^/\s@]+@", "****@", text)


def headline(installer: str, package: str | None, reason: str) -> str:
    if len(reason) > _MAX_REASON:
        reason = f"{reason[: _MAX_REASON - 100]} ... {reason[-95:]}"
    return f"{installer} could not install {package or 'the dependencies'}: {reason}"


def _package_and_reason(text: str) -> tuple[str | None, str]:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not lines:
        return None, "it printed nothing"
    errors = [match[1] for line in text.splitlines() if (match := _PIP_ERROR.match(line))]

    if conflict := re.search(r"The conflict is caused by:\n((?: +.+\n?)+)", text):
        names = re.search(r"Cannot install (.+) because", text)
        causes = "; ".join(line.strip() for line in conflict[1].splitlines())
        return names[1] if names else None, f"the versions conflict. {causes}"
    if missing := re.search(r"^ERROR: (No matching distribution found for (.+))", text, re.M):
        if _NETWORK.search(text):
            return missing[2], _UNREACHABLE
        versions = re.search(r"\(from versions: (.+)\)", text)
        if not versions or versions[1] == "none":
            return missing[2], missing[1]
        newest = ", ".join(versions[1].split(", ")[-5:])
        return missing[2], f"{missing[1]} (the newest versions are {newest})"
    if "[end of output]" in text:
        return _failed_build(text)
    if "UnicodeDecodeError" in lines[-1]:
        return None, f"a requirements file is not UTF-8. Save it as UTF-8. {lines[-1]}"
    if errors and errors[-1] != "Exception:":
        return None, _with_detail(errors[-1], text)
    return None, lines[-1]


def _failed_build(text: str) -> tuple[str | None, str]:
    before, _, after = text.partition("[end of output]")
    block = _BUILD_OUTPUT.search(text)
    named = _BUILDING.findall(after)[:1] or _BUILDING.findall(
        text[: block.start()] if block else before
    )
    package = _without_path(named[-1]) if named else None
    return package, _build_failure(block[1] if block else before)


def _build_failure(output: str) -> str:
    """Find the reason in the output of a build backend."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    # A compiler's complaint says more than the "command failed" that follows it.
    causes = [line for line in lines if "fatal error" in line][:1] or [
        line for line in lines if _CAUSE.fullmatch(line)
    ]
    return f"its build failed. {(causes or lines or [''])[-1]}".strip()


def _without_path(package: str) -> str:
    if archive := re.search(r"([^/]+)-[^/-]+\.(?:tar\.gz|zip)$", package):
        return archive[1]
    return _THE_PROJECT if package in (".", "./", "./.") else package


def _with_detail(error: str, text: str) -> str:
    """pip puts the substance of some errors on the lines after them."""
    rest = text[text.rindex(error) + len(error) :].strip("\n").partition("\n\n")[0]
    return " ".join(f"{error} {rest}".split())
