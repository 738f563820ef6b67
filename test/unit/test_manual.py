"""The manual's links lead somewhere, and its commands and settings are real."""

import argparse
import difflib
import importlib
import re
import shlex

import pytest
from harness.manual import PAGES, README, ROOT

from trainlaunch.job.settings import DECLARED, parse_setting

each_page = pytest.mark.parametrize(
    "page", [README, ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name
)
# Names that the pages give a value to, and that are not settings.
NOT_SETTINGS = {"a", "bias", "bundle_location", "env", "lr", "name", "resume_from_checkpoint"}
NOT_SETTINGS |= {"amp", "opt", "seed", "tags", "VERSION"}


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    pattern = r"<(\S+)>`_|image:: (\S+)" if page == README else r"\]\(([^)]+)\)"
    found = (match[match.lastindex] for match in re.finditer(pattern, page.read_text()))
    return [link for link in found if not link.startswith("http")]


def commands(page):
    """The arguments of each `trainlaunch` command in a block of code, or in backticks."""
    text = page.read_text().replace("\\\n", "")
    in_blocks = re.findall(r"(?m)^ *(?:\$|exec srun \S+) trainlaunch (.+)", text)
    spans = "\n".join(re.findall(r"``?([^`]+)``?", prose(page)))
    in_prose = re.findall(r"(?m)(?:^|RUN |CONTAINER )trainlaunch (.+)", spans)
    return [shlex.split(line, comments=True) for line in in_blocks + in_prose]


def check_command(name, *arguments):
    command = importlib.import_module(f"trainlaunch.cli.{name}")
    if name == "torchrun":
        from torch.distributed.run import get_args_parser

        parser = get_args_parser()
    else:
        parser = argparse.ArgumentParser(prog=f"trainlaunch {name}", allow_abbrev=False)
        command.configure(parser)
    if arguments:  # Without any, the page only names the command.
        own = arguments[: arguments.index("--")] if "--" in arguments else arguments
        parser.parse_args(own)


def settings(page):
    """Each setting that the page spells out, with its value or None."""
    text = page.read_text()
    found = re.findall(r"(?:`|--set )([a-z_]+)=\"?([^\s`\"]*)", text)
    found += re.findall(r"\bTRAINLAUNCH_([A-Z_]+)(?:=([^\s`]+))?", text)
    found += re.findall(r'sagemaker_trainlaunch_([a-z_]+)(?:": ("[^"]*"|\w+))?', text)
    for keywords in re.findall(r"\battach\(\w+, (.*?)\)", text):
        found += re.findall(r'(\w+)="?(\w+)', keywords)
    return [
        (name.lower(), value.strip('"') or None)
        for name, value in found
        if name not in NOT_SETTINGS
    ]


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    table = README.read_text().partition("The manual\n---")[2]
    assert set(re.findall(r"<docs/([^>#]+)", table)) == {page.name for page in PAGES}


@each_page
def test_the_real_parsers_accept_the_commands(page):
    for command in commands(page):
        check_command(*command)


@each_page
def test_the_scripts_and_examples_exist(page):
    paths = re.findall(r"(?<![\w/])(?:scripts|examples|benchmarks)/[\w./-]*\w", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


@each_page
def test_the_settings_and_their_values_are_accepted(page):
    for name, value in settings(page):
        parse_setting(name, value, page.name)


@each_page
def test_no_setting_is_misspelled(page):
    words = set(re.findall(r"`([a-z]+(?:_[a-z]+)+)`", page.read_text())) - set(DECLARED)
    assert [word for word in words if difflib.get_close_matches(word, DECLARED, cutoff=0.9)] == []
