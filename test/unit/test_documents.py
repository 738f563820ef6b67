import codecs
import json

import pytest

from trainlaunch.errors import JobError
from trainlaunch.job import documents
from trainlaunch.job.config import Config
from trainlaunch.job.documents import decode_value, read_object

CLEAN = {"épochs": 3, "lr": 0.001, "note": "a\nb"}
TEXTS = {
    ".json": '{\n  "épochs": 3,\n  "lr": 1e-3,\n  "note": "a\\nb"\n}\n',
    ".yaml": "épochs: 3\nlr: 1e-3\nnote: |-\n  a\n  b\n",
}


def saved(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF8 * 2, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-32"),
    ],
)
def test_how_a_file_was_saved_makes_no_difference(tmp_path, suffix, line_end, mark, encoding):
    content = mark + TEXTS[suffix].replace("\n", line_end).encode(encoding)
    assert read_object(saved(tmp_path, f"h{suffix}", content)) == CLEAN


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("1e-3", 0.001),
        ("-2", -2),
        ("5.", 5.0),
        ("010", "010"),
        ("1_000", "1_000"),
        ("0x10", "0x10"),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("no", "no"),
        ("TRUE", True),
        ("'true'", "true"),
        ("!!str 5", "5"),
        ("", None),
        ("~", None),
        (".inf", float("inf")),
        ("[1, a, {2: b}]", [1, "a", {"2": "b"}]),
    ],
)
def test_yaml_values_have_the_types_of_json(tmp_path, written, value):
    found = read_object(saved(tmp_path, "h.YML", f"x: {written}\n"))["x"]
    assert (found, type(found)) == (value, type(value))


def test_yaml_merges_let_own_keys_win(tmp_path):
    text = "a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc: {y: 3, <<: [*a, *b]}\n"
    assert read_object(saved(tmp_path, "h.yaml", text))["c"] == {"x": 1, "y": 3, "z": 2}


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
MERGES = f"a: &a {dict.fromkeys(range(999), 1)}\nb: {{<<: [{'*a,' * 999}]}}"
TOO_MUCH = (
    "holds more than the limit of 65,536 names and values, or 1,048,576 characters in them. "
    "Put large values in a file"
)
BROKEN = {
    "long-text.yaml": ("a: " + "x" * 2**20, TOO_MUCH),
    "not-for-libyaml.yaml": ('a: "\\ud83d\\ude00"\nb:\n' + f"- {'x' * 999}\n" * 1100, TOO_MUCH),
    "aliased.yaml": (f"a: &a [{'1,' * 999}]\nb: [{'*a,' * 99}]", TOO_MUCH),
    "keys.json": (json.dumps(dict.fromkeys(range(70_000), 1)), TOO_MUCH),
    "long-list.json": (json.dumps({"a": [1] * 2_000_000}), TOO_MUCH),
    "long-key.json": (json.dumps({"x" * 2**21: 1}), TOO_MUCH),
    "deep-flow.yaml": ("a: " + "[" * 200_000, "more than 100 levels"),
    "empty.json": ("", "is empty"),
    "blank.json": ("\ufeff \r\n", "is empty"),
    "comments.yaml": ("# nothing\n", "is empty"),
    "comma.json": ('{\n"a": 1,}', "line 2, column "),
    "twice.json": ('{"a": {"b": "{"},\n"b": 1,\n"a": 2}', "line 3: the key 'a' appears twice"),
    "escaped.json": ('{"a": 1,\n"\\u0061": 2}', "json: the key 'a' appears twice"),
    "nested.json": ('{"a": 1,\n"b": {"a": 1},\n"a": 2}', "json: the key 'a' appears twice"),
    "twice.yaml": ("a: 1\nb: 2\na: 3\n", "line 3: the key 'a' appears twice"),
    "nul.json": ('{\n"a": "x\0"}', "line 2, column 8: this is not valid JSON"),
    "latin.json": (b'{\n"a": "\xe9"}', "line 2: this is not valid UTF-8"),
    "list.json": ("[1]", "holds a list"),
    "text.yaml": ("epochs=3", "holds a single value"),
    "cut.json": ('{"a": 1', "line 1, column 8: this is not valid JSON"),
    "comment.json": ('{\n// why\n"a": 1}', "line 2, column 1: this is not valid JSON"),
    "quotes.json": ("{'a': 1}", "enclosed in double quotes"),
    "python.json": ('{"a": True}', "line 1, column 7: this is not valid JSON"),
    "path.json": ('{"a": "C:\\data"}', "Invalid \\escape"),
    "fence.json": ("```json\n{}\n```", "line 1, column 1: this is not valid JSON"),
    "fence.yaml": ("```yaml\na: 1\n```", "line 1: this is not valid YAML"),
    "space.json": ('{"a":\xa01}', "line 1, column 6: this is not valid JSON"),
    "space.yaml": ("a:\xa01\nb: 2\n", "line 2: this is not valid YAML"),
    "indent.yaml": ("a:\n\xa0\xa0b: 2\n", "line 2: there is a no-break space"),
    "two.json": ("{}\n{}", "line 2, column 1: this is not valid JSON"),
    "digits.json": ('{\n"a": ' + "9" * 5000 + "}", "a number with too many digits"),
    "deep.json": ('{"a":' + "[" * 100 + "]" * 100 + "}", "more than 100 levels"),
    "deeper.json": ("[" * 200_000, "more than 100 levels"),
    "deep.yaml": ("a:\n" + "- " * 2000 + "x", "more than 100 levels"),
    "loop.yaml": ("a: &a [*a]", "recursive"),
    "laughs.yaml": (LAUGHS, TOO_MUCH),
    "merges.yaml": (MERGES, TOO_MUCH),
    "tab.yaml": ("a:\n\tb: 1\n", "line 2: this is not valid YAML"),
    "two.yaml": ("a: 1\n---\na: 2\n", "line 2: this is not valid YAML"),
    "control.yaml": ("a: 1\nb: \x1a", "line 2: this is not valid YAML (special characters"),
    "tag.yaml": ("a: !!python/tuple [1]", "line 1: the tag"),
    "key.yaml": ("[a]: 1", "line 1: a key must be text"),
    "merge.yaml": ("<<: 1", "line 1: << merges mappings"),
    "escape.yaml": ('a: "\\UFFFFFFFF"', "no character"),
    "large.json": (" " * documents.MAX_BYTES + "{}", "larger than the limit of 8 MiB"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_fault(tmp_path, name):
    content, message = BROKEN[name]
    path = saved(tmp_path, name, content)
    with pytest.raises(JobError) as error:
        read_object(path)
    assert str(error.value).startswith(str(path))
    assert message in str(error.value)


@pytest.fixture
def _small_limits(monkeypatch):
    """PyYAML takes seconds to reach the real ones."""
    monkeypatch.setattr(documents, "MAX_TEXT", 10_000)
    monkeypatch.setattr(documents, "MAX_VALUES", 1000)


@pytest.mark.usefixtures("_small_limits")
def test_a_long_yaml_list_is_refused_before_the_rest_is_read(tmp_path):
    with pytest.raises(JobError, match=TOO_MUCH):
        read_object(saved(tmp_path, "h.yaml", "a:\n" + "- 1234567\n" * 1100 + "\tbroken"))


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(JobError, match=r"h\.json does not exist"):
        read_object(tmp_path / "h.json")
    with pytest.raises(JobError, match="Is a directory"):
        read_object(tmp_path)


@pytest.mark.parametrize("name", ["h.json", "h.yaml"])
def test_a_syntax_error_does_not_quote_the_file(tmp_path, name):
    with pytest.raises(JobError) as error:
        read_object(saved(tmp_path, name, '{"hf_token": "s3cret" "a": 1}'))
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize("name", ["h.json", "h.yaml"])
@pytest.mark.parametrize(
    "text",
    [
        '{"a": ' + "[" * 99 + "]" * 99 + "}",
        json.dumps({"a": "," * 130_000}),
        json.dumps({"a": json.dumps([1] * 65_000, indent=4)}),
    ],
    ids=["deep", "commas", "encoded"],
)
def test_the_most_that_a_job_can_start_with_is_read(tmp_path, name, text):
    config = Config(read_object(saved(tmp_path, name, text)), {}, {})
    assert config.hyperparameters == json.loads(text)


def test_so_is_the_longest_list(tmp_path):
    text = json.dumps({"a": [1] * 65_000})
    config = Config(read_object(saved(tmp_path, "h.json", text)), {}, {})
    assert config.hyperparameters == json.loads(text)


@pytest.mark.usefixtures("_small_limits")
def test_yaml_counts_each_value_once_too(tmp_path):
    document = {"a": [1] * 992}
    assert read_object(saved(tmp_path, "h.yaml", json.dumps(document))) == document


@pytest.mark.usefixtures("_small_limits")
def test_comments_do_not_count_towards_a_limit(tmp_path):
    assert read_object(saved(tmp_path, "h.yaml", "# a, b, c\n" * 2000 + "a: 1")) == {"a": 1}


def test_hyperparameters_that_fit_no_variable_together_are_refused():
    many = {f"key_{number}": "1" for number in range(20_000)} | {"prompt": "x" * 50}
    with pytest.raises(JobError, match=r"allows it 131,071\. The largest is 'prompt', with 62\."):
        Config(many, {}, {})


@pytest.mark.parametrize(
    ("sent", "value"),
    [
        ("3", 3),
        ('"3"', "3"),
        ("true", True),
        ("True", "True"),
        ("", ""),
        ("010", "010"),
        ('{"a": 1, "a": [2]}', {"a": [2]}),
        ("[unclosed", "[unclosed"),
        ("\ufeff1", "\ufeff1"),
        pytest.param("9" * 5000, "9" * 5000, id="huge"),
        (3, 3),
        (None, None),
    ],
)
def test_a_value_is_json_if_it_can_be(sent, value):
    found = decode_value("x", sent)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ("a\0", "NUL"),
        ('"\\u0000"', "NUL"),
        ('"\\ud83d"', "surrogate"),
        pytest.param("[" * 101 + "]" * 101, "nested", id="deep"),
        pytest.param("[" * 200_000, "nested", id="deeper"),
        pytest.param(str([1] * 70_000), "more than the limit of 65,536", id="wide"),
    ],
)
def test_a_value_that_no_program_can_take_is_refused_by_name(sent, message):
    with pytest.raises(JobError, match=f"'prompt' .*{message}"):
        decode_value("prompt", sent)
