"""The Merkle trees of many batches at once, in memory that does not grow with their records."""

from collections.abc import Hashable, Iterator
from hashlib import sha256
from itertools import groupby
from operator import itemgetter
from tempfile import TemporaryFile
from typing import IO, Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.audit.merkle import HASH, SUBTREE, inclusion_path, leaf_hash, tree_root

_Key = TypeVar("_Key", bound=Hashable)
# An entry is a tree's number and a leaf's hash, so that sorting entries sorts each tree.
_NUMBER = 4
_ENTRY = np.dtype(f"S{_NUMBER + HASH}")
_FIELDS = np.dtype([("number", f">u{_NUMBER}"), ("hash", f"V{HASH}")])
_Entries = NDArray[np.bytes_]
_RUN = 2**16
_READ = 2**10


class Root(NamedTuple):
    hash: bytes
    leaves: int


class Forest(Generic[_Key]):
    """Leaves are ordered by hash, so records may come in any order. Use it in ``with``.

    Sorted runs of hashes wait in a temporary file, and are merged at the end.
    """

    def __init__(self) -> None:
        self._numbers: dict[_Key, bytes] = {}
        self._entries: list[bytes] = []
        self._file: IO[bytes] | None = None
        self._runs = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def add(self, tree: _Key, data: bytes) -> None:
        if tree not in self._numbers:
            self._numbers[tree] = len(self._numbers).to_bytes(_NUMBER)
        self._entries.append(self._numbers[tree] + sha256(b"\0" + data).digest())
        if len(self._entries) == _RUN:
            self._file = self._file or TemporaryFile()  # noqa: SIM115
            self._file.seek(self._runs * _RUN * _ENTRY.itemsize)
            self._file.write(self._sorted().tobytes())
            self._entries.clear()
            self._runs += 1

    def roots(self) -> dict[_Key, Root]:
        roots = {}
        for tree, subtrees in self._trees():
            tops, size = bytearray(), 0
            for leaves in subtrees:
                tops += tree_root(leaves)
                size += len(leaves) // HASH
            roots[tree] = Root(tree_root(tops), size)
        return roots

    def proof(self, tree: _Key, data: bytes) -> tuple[int, list[bytes]]:
        """Return the index and the path of a record that is in the tree."""
        wanted, tops = leaf_hash(data), bytearray()
        found = None
        for leaves in next(subtrees for key, subtrees in self._trees() if key == tree):
            hashes = [leaves[at : at + HASH] for at in range(0, len(leaves), HASH)]
            if wanted in hashes:
                index = hashes.index(wanted)
                found = len(tops) // HASH, index, inclusion_path(leaves, index)
            tops += tree_root(leaves)
        if found is None:
            raise LookupError("The tree has no such leaf.")
        subtree, index, path = found
        return subtree * SUBTREE + index, path + inclusion_path(tops, subtree)

    def _trees(self) -> Iterator[tuple[_Key, Iterator[bytes]]]:
        """Yield each tree's leaves as whole subtrees, whose roots make up the same tree."""
        groups = groupby(self._pieces(), itemgetter(0))
        for tree, (_, pieces) in zip(self._numbers, groups, strict=True):
            yield tree, _subtrees(hashes for _, hashes in pieces)

    def _pieces(self) -> Iterator[tuple[int, bytes]]:
        """Yield all hashes in order, some of one tree at a time, with that tree's number."""
        for entries in _merged([iter([self._sorted()]), *map(self._run, range(self._runs))]):
            fields = entries.view(_FIELDS)
            for piece in np.split(fields, np.flatnonzero(np.diff(fields["number"])) + 1):
                yield int(piece["number"][0]), piece["hash"].tobytes()

    def _sorted(self) -> _Entries:
        return np.sort(np.frombuffer(b"".join(self._entries), _ENTRY))

    def _run(self, run: int) -> Iterator[_Entries]:
        assert self._file is not None
        for first in range(run * _RUN, (run + 1) * _RUN, _READ):
            self._file.seek(first * _ENTRY.itemsize)
            yield np.frombuffer(self._file.read(_READ * _ENTRY.itemsize), _ENTRY)


def _merged(runs: list[Iterator[_Entries]]) -> Iterator[_Entries]:
    """Merge sorted runs that come in parts. No later part has less than the end of an earlier."""
    parts = {run: part for run in runs if len(part := next(run))}
    while parts:
        limit, due = min(part[-1] for part in parts.values()), []
        for run, part in list(parts.items()):
            count = part.searchsorted(limit, side="right")
            due.append(part[:count])
            parts[run] = part[count:] if count < len(part) else next(run, part[:0])
            if not len(parts[run]):
                del parts[run]
        yield np.sort(np.concatenate(due))


def _subtrees(pieces: Iterator[bytes]) -> Iterator[bytes]:
    size, leaves = SUBTREE * HASH, bytearray()
    for piece in pieces:
        leaves += piece
        while len(leaves) >= size:
            yield bytes(leaves[:size])
            del leaves[:size]
    if leaves:
        yield bytes(leaves)
