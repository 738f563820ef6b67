"""Arguments as an old toolkit's shell reads them, against the real one."""

import random
import shlex
import subprocess

import pytest

from trainlaunch.job.aws_image import shell_words, twice_read

VARIABLES = {"A": "one  two", "B_1": "'x'", "EMPTY": "", "HOME": "/home/a b"}
PIECES = (
    r"""
a|é|1.5|=|,|{|}|[x]| |  |\ |\'|\\|''|""|$A|${A}|$B_1|$EMPTY|$UNSET|'$A b'|"$A b"|"\$A \"\n"|'"'
"(;)"|${EMPTY:-a/b}|"${A:-b}"
""".strip()
    .replace("\n", "|\t|")
    .split("|")
)


def test_seeded_values_are_read_as_by_sh(tmp_path):
    for name in ("a.csv", "b b.csv", ".hidden.csv", "*.txt"):
        (tmp_path / name).touch()
    chance = random.Random(0)
    values = ["".join(chance.choices(PIECES, k=chance.randrange(5))) for _ in range(500)]
    values += [f"{tmp_path}/{end}" for end in ("*.csv", "'*'.csv", "'*'.txt", "*.none", "?.csv x")]
    values += ["~", "~/a b", "a~", "'~'"]
    script = 'show() { for word; do printf "%s\\0" "$word"; done; printf "\\1"; }\n'
    script += "".join(f"show {value}\n" for value in values)
    shown = subprocess.check_output(
        ["/bin/sh", "-c", script], env=VARIABLES, cwd="/proc", text=True
    )
    expected = [words.split("\0")[:-1] for words in shown.split("\1")[:-1]]
    assert [shell_words(value, VARIABLES) for value in values] == expected


@pytest.mark.parametrize("value", ["$A/x", '"q"', "a b", "", '{"a": 1}', "*", "it's", "a; b"])
def test_a_shell_scripts_values_are_read_as_by_two_shells(value):
    command = f'/bin/sh -c "printf %s. {shlex.quote(value)}"'
    shown = subprocess.run(command, shell=True, env=VARIABLES, capture_output=True, text=True)
    expected = [value] if shown.returncode else shown.stdout.split(".")[:-1]
    assert twice_read(value, VARIABLES) == expected


@pytest.mark.parametrize(
    "value",
    ["it's so", "a; touch b", "$(touch b) c", "`touch b`", "a > b", "(1, 2)", "5 $", "a\nb"],
)
def test_what_would_be_a_command_or_an_error_stays_text(value):
    assert shell_words(value, VARIABLES) == [value]
