"""`log_bars`, on a clock of the test's own."""

import io
import random
import re

import pytest
from tqdm import tqdm

from trainlaunch.process.relay import MOMENT, BarThrottle


class Writes(io.StringIO):
    """A stream that keeps each write apart."""

    def __init__(self):
        super().__init__()
        self.all = []

    def write(self, text):
        self.all.append(text.encode())


def thin(writes, period=60, pause=0.001):
    throttle, out, now = BarThrottle(period), b"", 0
    for data in filter(None, writes):
        now += pause
        while throttle.deadline < now:
            out += throttle.feed(b"", max(throttle.deadline, now - pause))
        out += throttle.feed(data, now)
    return out + throttle.feed(b"", now, ended=True)


def cuts(writes):
    """As written, all at once, and cut at random places, as a pipe may deliver them."""
    whole = b"".join(writes)
    places = sorted(random.Random(1).sample(range(len(whole)), len(whole) // 5))
    pieces = [whole[a:b] for a, b in zip([0, *places], [*places, None], strict=True)]
    return [writes, [whole], pieces]


def bar(stream, count, name="train", **options):
    return tqdm(range(count), name, file=stream, mininterval=0, miniters=1, **options)


def counts(out, name="train"):
    return [int(n) for n in re.findall(rf"\r{name}[^\r\n]*? (\d+)/\d+", out.decode())]


def test_tqdm_leaves_its_first_and_last():
    stream = Writes()
    list(bar(stream, 300))
    for writes in cuts(stream.all):
        out = thin(writes)
        assert counts(out) == [0, 300, 300]  # tqdm draws it once more as it closes.
        assert out.endswith(b"".join(stream.all[-2:]))


@pytest.mark.parametrize("pause", [0.1, 1])
def test_one_redraw_in_each_period_also_with_a_changing_text(pause):
    writes = [f"\rtrain {'abc'[n % 3]}.png {n}/300".encode() for n in range(1, 301)]
    found = counts(thin(writes, period=30 * pause, pause=pause))
    assert found[:10] == pytest.approx(range(1, 300, 30), abs=10)
    assert found[10:] == [299, 300]  # The last might have been the start of a line.


def test_nested_bars_leave_no_redraws_and_no_empty_lines():
    stream = Writes()
    for _ in bar(stream, 5):
        for _ in bar(stream, 4, "middle", leave=False):
            list(bar(stream, 20, "inner", leave=False))
    for writes in (stream.all, [b"".join(stream.all)]):
        out = thin(writes)
        assert [counts(out, name) for name in ("train", "middle", "inner")] == [[0, 5, 5], [], []]
        assert out.count(b"\n") == 1
    # A full pipe cuts them anywhere. Each cut may cost a line.
    pieces = re.findall(rb"(?s).{1,4096}", b"".join(stream.all))
    assert thin(pieces).count(b"\n") <= 2 * len(pieces)


def test_bars_in_a_row_each_leave_their_last():
    stream = Writes()
    for total in (10, 20, 30):
        list(bar(stream, total))
    assert counts(thin(stream.all)) == [0, 10, 10, 20, 20, 30, 30]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("pause", [0.001, 0.05])
def test_lines_written_through_tqdm_stay_and_keep_no_redraws(nested, pause):
    stream = Writes()
    for _ in bar(stream, 1, "outer", disable=not nested):
        for step in bar(stream, 100, leave=False):
            tqdm.write(f"loss {step}", file=stream)
    stream.write("done\n")
    out = thin(stream.all, period=9999, pause=pause)
    assert re.findall(rb"loss (\d+)\n", out) == [b"%d" % step for step in range(100)]
    assert counts(out) == ([] if nested else [0])
    assert out.count(b"\n") == 101 + nested


@pytest.mark.parametrize(
    "style",
    [
        "\r{n}/300",
        "{n}/300\r",
        "\r{n}/300\r",
        "\r\x1b[2K{n}/300",
        "\b" * 40 + "\r\x1b[1m{n}/300\x1b[0m ━━━━━━━━ 0s 2ms/step - loss: 0.{n}",
    ],
    ids=["leading", "trailing", "both", "erasing", "keras"],
)
@pytest.mark.parametrize("end", ["", "\n", "\r\n", "done\n", "\ndone\n"])
def test_other_styles_leave_a_few_and_the_last(style, end):
    writes = [*(style.format(n=n).encode() for n in range(1, 301)), end.encode()]
    for pieces in cuts(writes):
        out = thin(pieces)
        assert out.count(b"/300") <= 4
        assert out.endswith(b"".join(writes[-2:]).lstrip(b"\r\b").replace(b"\r\r", b"\r"))


@pytest.mark.parametrize(
    "text",
    [
        b"step 1\r\nstep 2\r\n\r\n\r\nstep 3\r\n" * 9,
        b"\rstep 1\n\rstep 2\n\n\rstep 3\n" * 9,
        b"N\bNA\bAM\bME\bE \xff\xfe\n\n\n\nno newline",
        b"one\ntwo\n\x1b[2Aone\ntwo\n" * 9,
    ],
    ids=["crlf", "cr-first", "overstrike", "cursor-up"],
)
def test_what_is_not_a_bar_is_unchanged(text):
    for writes in (*cuts([text]), [bytes([byte]) for byte in text]):
        assert thin(writes) == thin(writes, pause=1) == text


def test_a_line_is_not_held_up():
    throttle = BarThrottle(60)
    assert [throttle.feed(data, 0) for data in (b"half", b"\n", b"a\r\n")] == [
        b"half",
        b"\n",
        b"a\r\n",
    ]


def test_the_end_of_a_bar_waits_a_moment_at_most():
    throttle = BarThrottle(60)
    assert throttle.feed(b"\r1/9\r9/9\n\rnext", 0) == b"\r1/9"
    assert throttle.feed(b".", MOMENT / 2) == b""
    assert throttle.deadline == MOMENT
    assert throttle.feed(b"", MOMENT) == b"\r9/9\n"


def test_a_bar_that_stands_still_shows_where():
    throttle = BarThrottle(60)
    assert throttle.feed(b"\r1/9\r2/9\r3/9", 0) == b"\r1/9"
    assert throttle.deadline == 60
    assert throttle.feed(b"", 60) == b"\r3/9"


def test_endless_text_after_a_carriage_return_is_not_kept_in_memory():
    throttle = BarThrottle(60)
    out = b"".join(throttle.feed(data, 0) for data in [b"\n\r", *[b"x" * 1000] * 100])
    assert len(out) == 100_002


@pytest.mark.parametrize("seed", range(40))
def test_in_any_mix_only_redraws_go_and_nothing_moves(seed):
    rng = random.Random(seed)
    kinds = ["\r<{}>", "\n\r<{}>\x1b[A", "\r    \r", "\n", "\r\n"]
    kinds += ["line <{}>\n", "\rline <{}>\r\n"]
    writes = [rng.choice(kinds).format(n).encode() for n in range(300)]
    writes.append(b"\r<300>")
    lines = re.findall(rb"line <\d+>", b"".join(writes))
    for pieces in cuts(writes):
        out = thin(pieces, period=rng.choice([0.5, 60]), pause=rng.choice([0.001, 0.01]))
        assert re.findall(rb"line <\d+>", out) == lines
        numbers = [int(n) for n in re.findall(rb"<(\d+)>", out)]
        assert numbers == sorted(set(numbers))
        assert out.endswith(b"\r<300>")
