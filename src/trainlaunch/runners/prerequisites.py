"""Checks that the software that a plan needs is installed."""

import shutil
from collections.abc import Iterator, Mapping

from trainlaunch.runners.plan import Plan
from trainlaunch.source.packages import installed_version, release_of


def unmet_prerequisites(plan: Plan, environ: Mapping[str, str]) -> list[str]:
    path = environ.get("PATH")
    programs = [
        item for item in plan.required_programs.items() if not shutil.which(item[0], path=path)
    ]
    packages = [item for item in plan.required_packages.items() if not installed_version(item[0])]
    return [
        f"The {plan.runner} runner needs {name}, which is not installed. To get it: {remedy}."
        for name, remedy in programs + packages
    ] + list(_wrong_releases(plan))


def _wrong_releases(plan: Plan) -> Iterator[str]:
    for name, wanted in plan.required_releases.items():
        version = installed_version(name) or ""
        release = release_of(version)
        if release and not wanted.first <= release <= (wanted.last or release):
            end = "to {}.{}".format(*wanted.last) if wanted.last else "and later"
            yield (
                f"{name} {version} cannot serve {wanted.purpose}. Versions "
                f"{wanted.first[0]}.{wanted.first[1]} {end} can: {wanted.remedy}."
            )
