"""Arguments, as the real parsers read them."""

import json
import random

import pytest
from sources import ASCII_LOCALE, RUNNERS, command_line, refusal, write_files

PIECES = [
    *" \t\n\r'\"\\`$;&|<>(){}[]*?~#!%=,:-@^",
    *["é", "漢", "🙂", "\u2028", "\x1b[0m", "\x7f", "word", "1", "true", "\\n", "$$", "%s"],
    *["$HOME", "${HOME}", "$(echo x)", "`echo x`", "${local_rank}", "--", "-np", "--help", "--n"],
]
# As bytes, which no locale can change.
MARK_ALL = """
import marks, os, sys
def text(value):
    return os.fsencode(value).decode()
variables = {name: text(value) for name, value in os.environ.items() if name.startswith("SM_HP_")}
marks.mark("got", [list(map(text, sys.argv[1:])), variables])
"""


def any_texts(seed, count):
    chance = random.Random(seed)
    made = ["".join(chance.choices(PIECES, k=chance.randrange(12))) for _ in range(count)]
    return ["", *PIECES, *made]


@pytest.mark.parametrize(
    ("runner", "program", "env"),
    [
        *((runner, "train.py", {}) for runner in RUNNERS),
        ("process", "train.py", ASCII_LOCALE),
        ("process", "plain.sh", {}),
        ("process", "windows.sh", {}),
    ],
    ids=[*RUNNERS, "ascii", "shell", "crlf-shell"],
)
def test_any_text_reaches_the_script_unchanged(cluster, runner, program, env):
    named = {f"h{number:03}": text for number, text in enumerate(any_texts(1, 200))}
    literal = any_texts(2, 200)
    wrapper = b'exec python train.py "$@"'
    job = cluster.run(
        program=program,
        files={"train.py": MARK_ALL, "plain.sh": wrapper + b"\n", "windows.sh": wrapper + b"\r\n"},
        hosts=2,
        runner=runner,
        hyperparameters=named,
        settings={"args": literal},
        env=env,
    )
    argv = [word for name, text in named.items() for word in (f"--{name}", text)] + literal
    variables = {f"SM_HP_{name.upper()}": text for name, text in named.items()}
    assert job.expect(0).marks("got") == dict.fromkeys((0, 1), [argv, variables])  # noqa: RUF024


def test_any_text_after_the_dashes_of_a_local_run(tmp_path):
    script = "import json, sys; json.dump(sys.argv[1:], open('got.json', 'w'))"
    write_files(tmp_path, {"train.py": script})
    texts = any_texts(3, 200)
    result = command_line("run", "train.py", "--", *texts, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert json.loads((tmp_path / "got.json").read_text()) == texts


def test_flags_and_literal_arguments_with_argparse(cluster):
    script = """
        import argparse, marks
        parser = argparse.ArgumentParser()
        for flag in ("--amp", "--debug"):
            parser.add_argument(flag, action="store_true")
        parser.add_argument("--seed", type=int, default=7)
        parser.add_argument("--tags", nargs="+")
        parser.add_argument("--bias", type=float)
        parser.add_argument("--also", action="append")
        marks.mark("got", vars(parser.parse_args()))
    """
    given = {"amp": True, "debug": False, "seed": None, "tags": ["x", "y z"], "bias": -1e-5}
    settings = {"args_style": "flags", "args": "--also 'b c' --also a"}
    job = cluster.run(script, hyperparameters=given, settings=settings).expect(0)
    assert job.marks("got") == {0: {**given, "seed": 7, "also": ["b c", "a"]}}


def test_json_with_argparse(cluster):
    script = """
        import argparse, json, marks
        parser = argparse.ArgumentParser()
        for option in ("--amp", "--seed", "--layers"):
            parser.add_argument(option, type=json.loads)
        marks.mark("got", vars(parser.parse_args()))
    """
    given = {"amp": False, "seed": None, "layers": [{"width": 8, "act": "it's"}]}
    job = cluster.run(script, hyperparameters=given, settings={"args_style": "json"}).expect(0)
    assert job.marks("got") == {0: given}


def test_hydra(cluster):
    script = """
        import hydra, marks
        from omegaconf import OmegaConf

        @hydra.main(config_path=".", config_name="config", version_base=None)
        def main(config):
            marks.mark("got", OmegaConf.to_container(config, resolve=True))
        main()
    """
    plain = {"note": "a, b's (c) \\", "tags": ["x", "1"], "amp": True, "seed": None}
    given = {
        **plain,
        "model.depth": "12",
        "+optimizer": {"lr": 1e-5},
        "~old": None,
        "+out": "${oc.env:SM_MODEL_DIR}",
        "+template": "\\${name}",
        "_tuning_objective_metric": b"loss",
    }
    files = {"config.yaml": "{note: a, tags: [], amp: false, seed: 1, model: {depth: 1}, old: 1}"}
    job = cluster.run(script, files=files, hyperparameters=given, settings={"args_style": "hydra"})
    assert job.expect(0).marks("got")[0] == {
        **plain,
        "model": {"depth": 12},
        "optimizer": {"lr": 1e-5},
        "out": "/opt/ml/model",
        "template": "${name}",
    }


def test_flags_with_hf_argument_parser(cluster):
    script = """
        import dataclasses, marks
        from typing import Optional
        from transformers import HfArgumentParser

        @dataclasses.dataclass
        class Arguments:
            learning_rate: float
            targets: list[str]
            bf16: bool = False
            do_eval: bool = False
            cache: bool = True
            resume: Optional[str] = None
        marks.mark("got", vars(HfArgumentParser(Arguments).parse_args_into_dataclasses()[0]))
    """
    given = {"learning_rate": 2e-5, "targets": ["q", "v"], "bf16": True, "do_eval": False}
    job = cluster.run(
        script,
        hyperparameters={**given, "resume": None, "no_cache": True},
        settings={"args_style": "flags"},
    )
    assert job.expect(0).marks("got") == {0: {**given, "resume": None, "cache": False}}


def test_what_cannot_be_passed_is_named(cluster):
    given = {"a": "x" * 60_000, "prompt": "x" * 80_000}
    assert "'prompt'" in refusal(cluster.run("pass", hyperparameters=given))
