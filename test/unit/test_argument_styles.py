import argparse
import os
import shlex
import subprocess

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st

from trainlaunch.errors import JobError
from trainlaunch.job.arguments import MAX_STRING, check_fits, script_arguments
from trainlaunch.job.secrets import Redactor

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0")) | st.text("\\'\"${}, =-a1\n")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(st.text("ab.:, [\\", min_size=1), inner),
    max_leaves=5,
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def test_the_default_style_is_passed_through():
    assert script_arguments({"a": True}, "sagemaker", ["-a", "True"]) == ("-a", "True")


@pytest.mark.parametrize(
    ("value", "flags", "json", "hydra"),
    [
        (True, ["--it"], ["--it", "true"], "it=true"),
        ("True", ["--it"], ["--it", "True"], "it=True"),
        (False, [], ["--it", "false"], "it=false"),
        ("False", [], ["--it", "False"], "it=False"),
        (None, [], ["--it", "null"], "it=null"),
        (0, ["--it", "0"], ["--it", "0"], "it=0"),
        (1, ["--it", "1"], ["--it", "1"], "it=1"),
        ("256", ["--it", "256"], ["--it", "256"], "it=256"),
        ("1.10", ["--it", "1.10"], ["--it", "1.10"], "it='1.10'"),
        ("3e-4", ["--it", "3e-4"], ["--it", "3e-4"], "it=3e-4"),
        (-1, ["--it", "-1"], ["--it", "-1"], "it=-1"),
        (-1e-5, ["--it=-1e-05"], ["--it=-1e-05"], "it=-1e-05"),
        ("", ["--it", ""], ["--it", ""], "it=''"),
        ("a,b", ["--it", "a,b"], ["--it", "a,b"], "it='a,b'"),
        (["x", 2], ["--it", "x", "2"], ["--it", '["x", 2]'], "it=[x,2]"),
        ([], ["--it"], ["--it", "[]"], "it=[]"),
        ({"a": "é"}, ["--it", '{"a": "é"}'], ["--it", '{"a": "é"}'], "it={a:'é'}"),
    ],
)
def test_spellings(value, flags, json, hydra):
    assert script_arguments({"it": value}, "flags", ()) == tuple(flags)
    assert script_arguments({"it": value}, "json", ()) == tuple(json)
    assert script_arguments({"it": value}, "hydra", ()) == (hydra,)


@seeded
@given(TEXT.filter(lambda text: text != "--"))  # Before Python 3.13, argparse drops that value.
def test_argparse_reads_back_any_text(text):
    parser = argparse.ArgumentParser()
    parser.add_argument("--text")
    parser.add_argument("-t")
    found = parser.parse_args(script_arguments({"text": text, "t": text}, "json", ()))
    assert vars(found) == {"text": text, "t": text}


@seeded
@given(st.lists(VALUES, max_size=3))
def test_hydra_reads_back_any_value(value):
    (word,) = script_arguments({"a.b": value}, "hydra", ())
    override = OverridesParser.create().parse_override(word)
    assert not override.is_sweep_override()
    assert repr(override.value()) == repr(value)


def test_hydra_prefixes_and_groups():
    hyperparameters = {"+new": 1, "++any": 2, "~old": None, "db/launcher@src": "mysql"}
    words = script_arguments(hyperparameters, "hydra", ())
    assert words == ("++any=2", "+new=1", "db/launcher@src=mysql", "~old")
    assert len(OverridesParser.create().parse_overrides(list(words))) == 4


@pytest.mark.parametrize("hyperparameters", [{"my key": 1}, {"my": {"é": 1}}, {"my": {"": 1}}])
def test_what_hydra_cannot_spell_is_named(hyperparameters):
    with pytest.raises(JobError, match=r"hyperparameter 'my.*Hydra"):
        script_arguments(hyperparameters, "hydra", ())


@pytest.mark.parametrize("style", ["flags", "json", "hydra"])
def test_no_style_hides_a_secret_from_redaction(style):
    secret = 'hunter2\'s "é" \\'
    hyperparameters = {"password": secret, "db": {"password": secret}}
    redact = Redactor()
    redact.learn(hyperparameters)
    shown = redact(shlex.join(script_arguments(hyperparameters, style, ())))
    assert (shown.count("***"), "hunter2" in shown) == (2, False)


def test_the_limit_for_one_string_is_the_kernels():
    longest = "é" * (MAX_STRING // 2) + "x"
    check_fits(["true", longest], {}, {})
    subprocess.run(["true", longest.encode()], check=True)
    with pytest.raises(JobError, match=r"argument 1 .* 131,072 bytes"):
        check_fits(["true", longest + "x"], {}, {})
    with pytest.raises(OSError, match="Argument list too long"):
        subprocess.run(["true", longest.encode() + b"x"])


BIG = "x" * 140_000


@pytest.mark.parametrize(
    ("argv", "env", "message"),
    [
        (["--prompt", BIG], {}, "hyperparameter 'prompt' is too large"),
        ([f"prompt={BIG}"], {}, "hyperparameter 'prompt' is too large"),
        ([], {"SM_HP_PROMPT": BIG}, "hyperparameter 'prompt' is too large"),
        ([], {"SM_TRAINING_ENV": BIG}, "hyperparameter 'prompt' .* SM_TRAINING_ENV"),
        ([], {"MINE": BIG}, "variable MINE is too large"),
        (["--prompt", "a\0"], {}, "hyperparameter 'prompt' holds a NUL"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_does_not_fit_is_named(argv, env, message):
    with pytest.raises(JobError, match=message) as error:
        check_fits(["python", *argv], env, {"lr": 1, "prompt": BIG})
    assert len(str(error.value)) < 400


def test_the_total_is_limited_too():
    count = min(os.sysconf("SC_ARG_MAX"), 6 * 2**20) // 100_000
    env = {f"V{number}": "x" * 100_000 for number in range(count - 1)}
    check_fits(["true"], env, {})
    subprocess.run(["/bin/true"], env=env, check=True)
    env |= {"LARGEST": "x" * 120_000, "MORE": "x" * 100_000}
    with pytest.raises(JobError, match="The largest is the variable LARGEST"):
        check_fits(["true"], env, {})
