"""One encoding for each message, and a parser that survives anything."""

import dataclasses
import enum
import subprocess
import sys
import types
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flower_ppfl.core.ciphers.layout import DTYPES, ArraySpec, Layout
from flower_ppfl.core.ciphers.sizing import Width, choose_sizing
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol import wire
from flower_ppfl.core.protocol.headers import Encoding, Member, ModelHeader
from flower_ppfl.errors import MalformedError

FRAMED = [
    *(m.Envelope, m.Request, m.Signed, m.Reply, ModelHeader, Encoding),
    *(m.Card, m.Grant, m.KeyMaterial, m.Closure),
]
SPECS = st.builds(
    ArraySpec,
    st.text(max_size=5),
    st.sampled_from(sorted(DTYPES)),
    st.lists(st.integers(0, 9), max_size=3).map(tuple),
)
SIMPLE = {
    types.NoneType: st.none(),
    bool: st.booleans(),
    int: st.integers(0, 2**64 - 1),
    float: st.floats(allow_nan=False, allow_infinity=False),
    str: st.text(max_size=8),
    Layout: st.lists(SPECS, max_size=3, unique_by=lambda spec: spec.name).map(tuple).map(Layout),
    m.Sizing: st.builds(
        choose_sizing, st.sampled_from(Width), st.lists(st.floats(1, 1e9), min_size=1, max_size=2)
    ),
}


def values_of(hint, size=None):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return values_of(*arguments)
    if origin in (types.UnionType, typing.Union):
        return st.one_of(*map(values_of, arguments))
    if origin is tuple:
        return st.lists(values_of(arguments[0]), max_size=2).map(tuple)
    if hint is bytes:
        exact = size.limit if size and size.exact else 0
        return st.binary(min_size=exact, max_size=exact or 8)
    if hint in SIMPLE:
        return SIMPLE[hint]
    if issubclass(hint, enum.Enum):
        return st.sampled_from(hint)
    return st.builds(hint, *(values_of(field.type) for field in dataclasses.fields(hint)))


MESSAGES = st.one_of(*map(values_of, FRAMED), *[values_of(m.Request), values_of(m.Reply)] * 3)


def assert_refused_or_canonical(kind, frame):
    try:
        message = wire.decode(kind, frame)
    except MalformedError:
        return
    assert wire.encode(message) == frame


@settings(max_examples=150)
@given(MESSAGES)
def test_a_message_comes_back_as_it_was(message):
    assert wire.decode(type(message), wire.encode(message)) == message


@given(MESSAGES)
def test_no_prefix_or_extension_of_a_frame_parses(message):
    frame = wire.encode(message)
    for wrong in [frame + b"\0", *(frame[:size] for size in range(0, len(frame), 3))]:
        with pytest.raises(MalformedError):
            wire.decode(type(message), wrong)


@given(MESSAGES, st.randoms(use_true_random=True))
def test_whatever_parses_encodes_to_the_same_bytes(message, generator):
    frame = wire.encode(message)
    for _ in range(200):
        start = generator.randrange(len(frame))
        patch = generator.choice([b"", b"\0", b"\1", b"\2", b"\xff" * 4, generator.randbytes(2)])
        mutant = frame[:start] + patch + frame[start + generator.choice([0, len(patch), 1]) :]
        assert_refused_or_canonical(type(message), mutant)
    for kind in FRAMED:
        assert_refused_or_canonical(kind, frame)


def test_the_encoding_is_the_documented_one():
    member = wire.encode(Member(b"I" * 32, b"N" * 16, 1.5))
    assert member == b"PPFL\3" + b"I" * 32 + b"N" * 16 + bytes.fromhex("3ff8000000000000")
    assert wire.encode(m.Metric("é", None, False)) == b"PPFL\3\0\0\0\2\xc3\xa9\1\0"
    refusal = m.Refusal(m.Reason.INTERNAL, (b"C" * 32,))
    assert wire.encode(refusal) == b"PPFL\3\1\0\0\0\1" + b"C" * 32


def test_another_version_is_named():
    with pytest.raises(MalformedError, match=r"version 1.*same release"):
        wire.decode(m.Card, b"PPFL\1" + bytes(32))


@pytest.mark.parametrize("weight", [float("nan"), float("inf")])
def test_a_number_that_is_not_finite_is_refused(weight):
    with pytest.raises(MalformedError, match="not finite"):
        wire.decode(Member, wire.encode(Member(bytes(32), bytes(16), weight)))


def test_a_layout_too_large_to_allocate_is_refused():
    spec = ArraySpec("w", "float64", (2**31, 2**31))
    huge = dataclasses.make_dataclass("Huge", [("arrays", tuple[ArraySpec, ...])])((spec,))
    with pytest.raises(MalformedError, match="impossible Layout"):
        wire.decode(Layout, wire.encode(huge))


UNDER_A_CAP = """
import resource
from flower_ppfl.errors import MalformedError
from flower_ppfl.core.ciphers.sizing import Width, choose_sizing
from flower_ppfl.core.protocol import messages as m, wire
from flower_ppfl.core.protocol.headers import Encoding

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**25, used + 2**25))
for kind, before in [(m.Envelope, 0), (m.Signed, 32), (Encoding, 0), (m.Enrol, 2)]:
    for length in (2**32 - 1, 2**31, 2**25, 4096):
        try:
            wire.decode(kind, b"PPFL\\3" + bytes(before) + length.to_bytes(4) + bytes(100))
        except MalformedError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc to set the cap")
def test_a_huge_length_is_refused_under_a_memory_cap():
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["a message states a length past its end or its limit"] * 16
