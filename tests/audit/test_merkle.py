import json
import struct
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flower_ppfl.audit.forest import Forest
from flower_ppfl.audit.leaves import Leaf
from flower_ppfl.audit.merkle import inclusion_path, leaf_hash, tree_root, verify_inclusion
from flower_ppfl.errors import MalformedError, VerificationError

LEAF = Leaf(bytes(range(16)), 1, "d", "", 2, "é", 0, 1, 50, {"b": -0.0, "a": 1.5})
LABEL = LEAF._replace(noised=0, block=0, values={}, added=7)
OF_MACHINE = LEAF._replace(machine="p1", revision=2)
VOID = LABEL._replace(void=True)


@pytest.fixture(scope="module")
def vectors(shared_data):
    return json.loads((shared_data / "rfc6962.json").read_text())


def by_the_book(hashes):
    if len(hashes) == 1:
        return hashes[0]
    split = 1
    while 2 * split < len(hashes):
        split *= 2
    return sha256(b"\1" + by_the_book(hashes[:split]) + by_the_book(hashes[split:])).digest()


def test_published_roots_and_paths(vectors):
    hashes = [leaf_hash(bytes.fromhex(data)) for data in vectors["leaf_inputs"]]
    assert [value.hex() for value in hashes] == vectors["leaf_hashes"]
    roots = {str(size): tree_root(b"".join(hashes[:size])).hex() for size in range(9)}
    assert roots == vectors["roots_by_size"]
    for case in vectors["inclusion_proofs"]:
        path = inclusion_path(b"".join(hashes[: case["tree_size"]]), case["leaf_index"])
        assert [step.hex() for step in path] == case["proof"]


def test_published_verifier_cases_valid_and_invalid(vectors):
    def accepts(case):
        leaf, root, *path = map(bytes.fromhex, (case["leaf_hash"], case["root"], *case["proof"]))
        try:
            verify_inclusion(leaf, case["leaf_index"], case["tree_size"], path, root)
        except VerificationError:
            return False
        return True

    cases = vectors["inclusion_verifier_cases"]
    assert {case["valid"] for case in cases} == {True, False}
    assert [case["id"] for case in cases if accepts(case) != case["valid"]] == []


@pytest.mark.parametrize("size", [1, 2, 3, 5, 255, 8192, 8193, 20_001])
def test_trees_of_any_size_follow_the_definition(size, monkeypatch):
    monkeypatch.setattr("flower_ppfl.audit.forest._RUN", 2**12)
    records = [n.to_bytes(4) for n in range(size)]
    hashes = sorted(map(leaf_hash, records))
    with Forest() as forest:
        for data in reversed(records):
            forest.add("other", data[::-1] + b"!")
            forest.add("ours", data)
        root = by_the_book(hashes)
        assert forest.roots()["ours"] == (root, size)
        for data in {records[0], max(records, key=leaf_hash)}:
            index, path = forest.proof("ours", data)
            verify_inclusion(leaf_hash(data), index, size, path, root)
            with pytest.raises(VerificationError):
                verify_inclusion(leaf_hash(data + b"!"), index, size, path, root)


def test_repeating_the_last_record_changes_the_root():
    assert tree_root(bytes(96)) != tree_root(bytes(128))


def test_canonical_bytes_are_as_documented():
    head = b"\1" + bytes(range(16)) + struct.pack(">qqBBIH", 1, 2, 0, 1, 50, 2)
    texts = b"\0\1d" + b"\0\0" + b"\0\2\xc3\xa9" + b"\0\1a" + b"\0\1b"
    assert LEAF.encode() == head + texts + bytes.fromhex("3ff8000000000000 8000000000000000")
    assert Leaf.decode(LEAF.encode()) == LEAF


def test_a_later_label_has_the_documented_bytes():
    head = b"\2" + bytes(range(16)) + struct.pack(">qqBBIH", 1, 2, 0, 0, 0, 0)
    assert LABEL.encode() == head + b"\0\1d" + b"\0\0" + b"\0\2\xc3\xa9" + struct.pack(">q", 7)
    assert Leaf.decode(LABEL.encode()) == LABEL


def test_machines_revisions_and_voids_have_the_documented_bytes():
    for leaf, earlier, form, inserted in (
        (OF_MACHINE, LEAF, b"\3", b"\0\0\0\2" + b"\0\2p1"),
        (LABEL._replace(revision=1), LABEL, b"\4", b"\0\0\0\1" + b"\0\0"),
        (VOID, LABEL, b"\5", bytes(6)),
    ):
        assert leaf.encode() == form + earlier.encode()[1:41] + inserted + earlier.encode()[41:]
        assert Leaf.decode(leaf.encode()) == leaf


@pytest.mark.parametrize("original", [LEAF, LABEL, OF_MACHINE, VOID], ids=range(4))
@given(at=st.integers(0, 81), removed=st.integers(0, 2), added=st.binary(max_size=2))
def test_whatever_decodes_encodes_to_the_same_bytes(original, at, removed, added):
    data = original.encode()[:at] + added + original.encode()[at + removed :]
    try:
        leaf = Leaf.decode(data)
    except MalformedError:
        assert data != original.encode()
    else:
        assert leaf.encode() == data
