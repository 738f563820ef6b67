"""The control channel's decoder, and the size of the reason, on generated input."""

import json
from contextlib import suppress
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainlaunch.coordinator.messages import Done
from trainlaunch.coordinator.transport import connection
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.verdict import Verdict, reason

SEEDED = settings(derandomize=True, deadline=None, max_examples=150, database=None)
KINDS = get_args(connection.Packet)
st.register_type_strategy(float, st.floats(allow_nan=False, allow_infinity=False))
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["job", "host", "by", "cause", "headline", "rank", "exits", "verdict"]),
            inner,
        )
    ),
    max_leaves=8,
)


@SEEDED
@given(st.one_of(*map(st.from_type, KINDS)), st.from_type(Cause))
def test_messages_arrive_as_they_were_sent(message, cause):
    for sent in (message, Done(3, {"key": "v"}, causes=(cause,))):
        frame = connection.encode(sent)
        assert connection.body_size(frame[:4]) == len(frame) - 4
        assert connection.decode(frame[4:]) == sent


@SEEDED
@given(st.binary(), st.sampled_from([kind.__name__ for kind in KINDS]) | ANY_JSON, ANY_JSON)
def test_anything_else_is_a_protocol_error_or_a_whole_message(garbage, name, fields):
    for body in (garbage, json.dumps([name, fields]).encode()):
        with suppress(connection.ProtocolError):
            message = connection.decode(body)
            assert connection.decode(connection.encode(message)[4:]) == message


@pytest.mark.parametrize(
    "body",
    [
        b"[" * 100_000,
        b'["Hello", {"job": "a"}]',
        b'["Hello", {"job": "a", "host": 1}]',
        b'["Trouble", {"step": 1, "cause": {"headline": "", "host": "", "rank": true}}]',
        b'["Popen", {}]',
    ],
    ids=["nesting", "missing", "type", "bool-for-int", "kind"],
)
def test_malformed_messages(body):
    with pytest.raises(connection.ProtocolError):
        connection.decode(body)


LONG_TEXT = st.builds(str.__mul__, st.text(min_size=1, max_size=20), st.integers(1, 5000))


@SEEDED
@given(LONG_TEXT, LONG_TEXT, LONG_TEXT, st.integers(0, 10**6))
def test_cause_and_place_fit_in_what_the_platform_shows(message, folder, detail, rank):
    place = f"{folder}/train.py:88 in load_shard"
    cause = Cause(f"ValueError: {message}", "algo-" + "9" * 58, rank, place, detail, detail)
    shown = reason(Verdict(1, cause.cleaned(str), "SIGTERM"), "attempt 100 of 100")[:1024]
    assert shown.startswith(f"ValueError: {message[:300]}")
    assert f"rank {rank} on {cause.host}" in shown
    assert "train.py:88 in load_shard" in shown
