"""neuronx-cc. pip installs it without the system's libraries, and no import shows their lack."""

from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from trainlaunch.doctor import libraries
from trainlaunch.doctor.finding import Diagnostic, error, ok
from trainlaunch.doctor.system import System
from trainlaunch.job.packages import installed_version, release_of

# The program that turns every graph into machine code.
_BACK_END = "walrus_driver"
# Compilers up to that release break under this islpy, but their requirements allow it.
_NEW_ISLPY, _LAST_BEFORE_IT = (2026, 2), (2, 27)


def check(system: System, version: str) -> Iterator[Diagnostic]:
    title = f"neuronx-cc {version}"
    spec = PathFinder.find_spec("neuronxcc")
    folders = map(Path, spec.submodule_search_locations or () if spec else ())
    programs = [(folder, path) for folder in folders for path in folder.rglob(_BACK_END)]
    findings = [*_islpy(title, version), *_driver(system, title)]
    for package, program in programs:
        findings += _back_end(system, title, package, program)
    loads = ", whose libraries load" if programs else f" (no {_BACK_END}, so not checked further)"
    yield from findings or [ok(title + loads)]


def _islpy(title: str, version: str) -> Iterator[Diagnostic]:
    islpy = installed_version("islpy")
    if release_of(islpy) >= _NEW_ISLPY and release_of(version) <= _LAST_BEFORE_IT:
        yield error(
            f"islpy {islpy} is too new for {title}: compilations fail with NCC_ISMP902.",
            "Run: pip install 'islpy<2026.2'",
        )


def _driver(system: System, title: str) -> Iterator[Diagnostic]:
    program = system.find("neuronx-cc")
    if program and (problem := system.run(program, "--version").problem):
        yield error(
            f"{title} cannot start: {problem}",
            "Install what it names. `pip check` shows packages that do not fit the compiler.",
        )


def _back_end(system: System, title: str, package: Path, program: Path) -> Iterator[Diagnostic]:
    own = sorted({library.parent for library in package.rglob("lib*.so*")})
    cannot = f"{title} cannot compile: its {_BACK_END}"
    if absent := libraries.missing(system, program, own):
        yield error(f"{cannot} lacks {', '.join(absent)}.", libraries.remedy(absent))
    elif problem := libraries.start_problem(system, program, own):
        yield error(
            f"{cannot} does not start: {problem}",
            "Use a base image that this release of Neuron supports.",
        )
