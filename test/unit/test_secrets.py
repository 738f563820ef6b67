import json
import re
import shlex
import time

import pytest

from trainlaunch.job.secrets import Redactor, is_secret

KEY = "Zq8vT3xKp1Lm"


def taught(source):
    redact = Redactor()
    redact.learn(source)
    return redact


@pytest.mark.parametrize(
    "name",
    [
        "hf_token",
        "db_password",
        "HF-TOKEN",
        "apiKey",
        "WANDB_API_KEY",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "PGPASSWORD",
        "MYSQL_PWD",
        "auth",
        "client.secret",
        "hub_token",
        "hf_key",
        "AZURE_STORAGE_KEY",
        "smtp_pass",
        "DBPASS",
        "Pwd",
        "service_jwt",
        "PASSWORD_PROD",
        "SLACK_WEBHOOK_URL",
    ],
)
def test_secret_names(name):
    assert is_secret(name, "swordfish")


@pytest.mark.parametrize(
    "name",
    [
        "tokenizer_name",
        "max_tokens",
        "eos_token",
        "pad_token_id",
        "sort_key",
        "author",
        "PWD",
        "OLDPWD",
        "forward_pass",
        "SSH_AUTH_SOCK",
        "TOKEN_FILE",
        "signature_name",
        "secret_name",
        "api_key_env",
        "s3_key",
        "token_type",
        "authMode",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    ],
)
def test_plain_names(name):
    assert not is_secret(name, f"/{KEY}")


@pytest.mark.parametrize(
    ("source", "text", "expected"),
    [
        ({"token": "hunter2"}, "bad login hunter2!", "bad login ***!"),
        ({"token": 'a"b\\c d'}, '{"x": "a\\"b\\\\c d"}', '{"x": "***"}'),
        ({"password": "it's mine"}, "'it'\"'\"'s mine'", "'***'"),
        ({"password": 123456}, "pin 123456", "pin ***"),
        ({"password": "ab"}, "--password ab --mode ab", "--password *** --mode ab"),
        ({"password": "root"}, "root was refused at rooted", "*** was refused at rooted"),
        ({"password": "1234"}, "bob/1234 after 12345", "bob/*** after 12345"),
        ({"use_auth": "yes"}, "yes or no", "yes or no"),
        ({"db": {"password": "hunter2"}}, "password=hunter2", "password=***"),
        (["--api-key", "hunter2", "--lr", "0.0001"], "hunter2 0.0001", "*** 0.0001"),
        (["--token=hunter2"], "hunter2", "***"),
        (["--config", '{"hub": {"api_key": "hunter2"}}'], "hunter2", "***"),
        (['--config={"api_key": "hunter2", "run": "trial"}'], "hunter2 trial", "*** trial"),
        ({"mpi_custom_mpi_options": "-x 'HF_TOKEN=hunter 2' -np 2"}, "hunter 2", "***"),
        ({"use_auth_token": True}, "True", "True"),
        ({}, "https://me:p@ss@example.com/a@b", "https://***@example.com/a@b"),
        ({}, "https://h/x?X-Amz-Signature=abc&n=1", "https://h/x?X-Amz-Signature=***&n=1"),
        ({"url": "postgres://me:hunter2@db"}, "wrong hunter2", "wrong ***"),
        ({"url": "postgres://me:hunter%402@db"}, "wrong hunter@2", "wrong ***"),
        ({"auth": {"type": "plain", "ids": ["swordfish"]}}, "plain swordfish", "plain ***"),
        ({"token": "bad\udcffbyte"}, "a bad\udcffbyte", "a ***"),
        (["-H", "Authorization: Bearer X"], "Authorization: Bearer X", "Authorization: Bearer ***"),
        (["lr=1,token=X"], "lr=1,token=X, X", "lr=1,token=***, X"),
        (["db.password=correct horse"], "no correct horse", "no ***"),
        (["db.password=ab,cd;ef"], "no ab,cd;ef", "no ***"),
        (["db.password=it's"], "no it's", "no ***"),
        (["--password=hunter2)"], "--password=hunter2)", "--password=***"),
        ({}, f"401 for hf_{'aB' * 17} in hf_hub_download", "401 for *** in hf_hub_download"),
        ({}, f"header b'Bearer {KEY * 2}'", "header b'Bearer ***'"),
    ],
)
def test_redaction(source, text, expected):
    assert taught(source)(text) == expected


@pytest.mark.parametrize("name", ["COMET_KEY", "mykey", "GITHUB_PAT", "token_prod"])
def test_the_value_decides_where_a_name_has_other_uses(name):
    for value in (KEY, "hunter2", "SECRET", "abcdefghijklmnopq", "/ab+CD/ef=="):
        assert is_secret(name, value)
    for value in ("loss", "val/loss", "input_ids", "Question", "URL", "42", "0.125", "false"):
        assert not is_secret(name, value)


# Each is shown as it was typed, with *** for the X.
TYPED = [
    "--header 'Authorization: Bearer X'",
    "--header='Authorization: Basic X' --lr 1",
    "-H 'X-Api-Key: X' -H 'Accept: text/plain'",
    "-H x-api-key:X",
    "--kw lr=1,token=X",
    "--kw=token=X,lr=1",
    "--kw 'lr=1 token=X steps=2'",
    "--hf_key X",
    "--comet-key=X",
    "-token X",
    "--smtp_pass X --jwt X",
    "--env HF_TOKEN=X --env A=b",
    "--env=OPENAI_KEY=X",
    "+db.password=X ++db.user=me",
    "'db={user:me,password:X}'",
    "'db={user: me, password: X, port: 1}'",
    "\"db.password='X'\"",
    "--store 'AccountName=me;AccountKey=X;EndpointSuffix=core.windows.net'",
    "--odbc 'Server=db;Uid=me;Pwd=X;'",
    "--pg 'host=db password=X user=me'",
    """--config '{"hub": {"api_key": "X"}, "lr": 1}'""",
    """--config "{'hub': {'api_key': 'X'}, 'lr': 1}" """,
    """--config "dict(token='X', lr=1)" """,
    """--headers '{"Authorization": "Bearer X"}'""",
    """--more '["--token", "X", "--lr", "1"]'""",
    "--yaml 'db:\n  password: X\n  port: 1'",
    "bash -c 'python train.py --token X --lr 1'",
    "bash -c 'export HF_TOKEN=X && python3 train.py'",
    """bash -c 'curl -H "Authorization: Bearer X" host1'""",
    "--url 'https://host/data?sv=1&sig=X&sp=r'",
]


@pytest.mark.parametrize("typed", TYPED)
def test_a_secret_is_found_in_the_forms_that_people_type(typed):
    def spelled(secret):
        return [re.sub(r"\bX\b(?!-)", secret, word) for word in shlex.split(typed)]

    argv, expected = spelled(KEY), spelled("***")
    assert list(Redactor().arguments(argv)) == expected
    # A hyperparameter or a variable may hold them all, as a list or as text.
    for source in (argv, {"args": json.dumps(argv)}):
        redact = taught(source)
        assert redact(shlex.join(argv)).replace("'", "") == shlex.join(expected).replace("'", "")
        assert redact(f"refused {KEY}.") == "refused ***."
    assert taught({"ARGS": typed.replace("X", KEY)})(f"refused {KEY}.") == "refused ***."


@pytest.mark.parametrize(
    "typed",
    [
        f"--auth me:{KEY}",
        f"--token 'Bearer {KEY}'",
        f"--api_keys {KEY},other",
        f"'api_keys=[{KEY},other]'",
        f"-H 'Cookie: theme=dark; session={KEY}'",
        f"--odbc 'Uid=me;PWD={{{KEY}}}'",
        f"bash -c 'HF_TOKEN={KEY} python train.py'",
    ],
)
def test_a_part_of_a_secret_is_masked_alone_too(typed):
    assert taught(shlex.split(typed))(f"refused {KEY}.") == "refused ***."


@pytest.mark.parametrize(
    "typed",
    [
        "--sort_key loss --text_key text --forward_pass 2 max_tokens=4096",
        "--reward_key val/reward --image_key=image --text_key sentence1 --two_pass true",
        "--kw key=input_ids,low_pass=0.125,n_pass=4096",
        """--config '{"input_keys": ["text", "label"], "eos_token": "</s>"}'""",
        "--token_pooling mean --token_dropout 0.125 --image_token '<image>'",
        "--use_auth_token --learning_rate 1",
        "'hub.token=${oc.env:HF_TOKEN}' --api_key_env OPENAI_API_KEY",
        "--prompt 'Tell me a secret: what is the key: model1'",
    ],
)
def test_ordinary_arguments_stay_readable(typed):
    argv = shlex.split(typed)
    redact = taught(argv)
    assert (redact(typed), list(redact.arguments(argv))) == (typed, argv)


@pytest.mark.parametrize(
    "unit",
    [
        *("a", "A", "-", " ", "a=", "a.", "{", '"', "\\", "://", "?a", "sk-", "Bearer ", "--key "),
        *("token=", "token=a,", "token='", "token=[", "key=a ", "token:", "a_token_", ",a", " -"),
    ],
)
def test_the_time_is_linear_in_the_length(unit):
    for start in ("", "token=", "--token "):
        text = start + unit * (60_000 // len(unit))
        began = time.process_time()
        taught({"note": text, text: "1"})(text)
        assert time.process_time() - began < 5  # The square of it would take minutes.
