import pytest

from trainlaunch.job.secrets import Redactor, looks_secret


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
    ],
)
def test_secret_names(name):
    assert looks_secret(name)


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
        "token_type",
        "authMode",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    ],
)
def test_plain_names(name):
    assert not looks_secret(name)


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
    ],
)
def test_redaction(source, text, expected):
    redact = Redactor()
    redact.learn(source)
    assert redact(text) == expected
