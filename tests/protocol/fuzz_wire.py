"""Coverage-guided fuzzing of the parser. Install atheris, then run, for as long as you like:

python -m tests.protocol.fuzz_wire -max_total_time=300
"""

import sys
import tempfile
from pathlib import Path

import atheris
from hypothesis import given, settings

with atheris.instrument_imports(include=["flower_ppfl"]):
    from flower_ppfl.core.protocol import wire
    from tests.protocol.test_wire import FRAMED, MESSAGES, assert_refused_or_canonical


def parse(data):
    if data:
        assert_refused_or_canonical(FRAMED[data[0] % len(FRAMED)], data[1:])


with tempfile.TemporaryDirectory() as corpus:

    @settings(max_examples=300, database=None, deadline=None)
    @given(MESSAGES)
    def seed(message):
        data = bytes([FRAMED.index(type(message))]) + wire.encode(message)
        (Path(corpus) / str(hash(data))).write_bytes(data)

    seed()
    atheris.Setup([*sys.argv, corpus], parse)
    atheris.Fuzz()
