import pytest

from trainlaunch.job import settings

COUNT = settings.whole_number(1, 64)


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (settings.boolean, [True, "True", "TRUE\r", "true", 1, "1", "yes", "on"], True),
        (settings.boolean, [False, "False", 0, "0", " no", "off"], False),
        (settings.duration, [90, 90.0, "90", "90s", "90\xa0S", "1.5m", "1.5 minutes"], 90),
        (settings.duration, ["9" * 400, "99999h"], 365 * 24 * 3600),
        (COUNT, [2, 2.0, "2", " 2\r\n", "+2", "02", "2.0"], 2),
        (settings.choice("all", "none"), ["all", "ALL ", "All"], "all"),
        (
            settings.arguments,
            [["-n", 1, "a b", "$X"], '["-n", 1, "a b", "$X"]', "-n 1\r\n'a b' $X"],
            ("-n", "1", "a b", "$X"),
        ),
    ],
)
def test_spellings_of_one_value(parse, spellings, value):
    assert [parse(spelling) for spelling in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "spellings", "wanted"),
    [
        (settings.boolean, ["maybe", 2, [True]], "true or false"),
        (settings.duration, ["1,5m", "-1", "nan", "inf", "5 days", "1:30", True], "a time such as"),
        (settings.positive_duration, [0, "0s"], "above zero"),
        (COUNT, [0, 65, 1.5, "1.000", "1,000", True, "9" * 5000], "from 1 to 64"),
        (settings.arguments, ["'open", "[1,]", [[1]], {"a": 1}, "[" * 200_000], "a JSON list"),
    ],
)
def test_what_is_ambiguous_or_wrong_says_what_is_wanted(parse, spellings, wanted):
    for spelling in spellings:
        with pytest.raises(ValueError, match=wanted):
            parse(spelling)
