"""Merkle trees as in RFC 6962, section 2.1. A tree's leaf hashes lie end to end in one buffer."""

import struct
from collections.abc import Sequence
from hashlib import sha256

from flower_ppfl.errors import VerificationError

HASH = 32
# Subtrees of this many leaves are hashed level by level, which is fastest, in little memory.
SUBTREE = 2**13

Hashes = bytes | bytearray | memoryview


def leaf_hash(data: bytes) -> bytes:
    return sha256(b"\0" + data).digest()


def tree_root(leaves: Hashes) -> bytes:
    """Return the root over these leaf hashes."""
    if len(leaves) > SUBTREE * HASH:
        left, right = _halves(leaves)
        return _node_hash(tree_root(left), tree_root(right))
    level = bytes(leaves)
    while len(level) > HASH:
        paired = len(level) - len(level) % (2 * HASH)
        pairs = struct.iter_unpack(f"{2 * HASH}s", level[:paired])
        # An odd node moves up as it is. Paired with itself, two lists would share a root.
        level = b"".join([sha256(b"\1" + pair).digest() for (pair,) in pairs]) + level[paired:]
    return level or sha256().digest()


def inclusion_path(leaves: Hashes, index: int) -> list[bytes]:
    """Return the hashes that lead from one leaf up to the root."""
    if not 0 <= index < len(leaves) // HASH:
        raise IndexError("The tree has no such leaf.")
    if len(leaves) == HASH:
        return []
    left, right = _halves(leaves)
    if index < len(left) // HASH:
        return [*inclusion_path(left, index), tree_root(right)]
    return [*inclusion_path(right, index - len(left) // HASH), tree_root(left)]


def verify_inclusion(
    leaf: bytes, index: int, size: int, path: Sequence[bytes], root: bytes
) -> None:
    """Raise `VerificationError` unless the path puts this leaf hash at ``index`` in the tree."""
    if not 0 <= index < size or any(len(part) != HASH for part in (leaf, root, *path)):
        raise VerificationError("The proof has an impossible index or hash.")
    goes_right = []
    while size > 1:
        left = _left_size(size)
        goes_right.append(index >= left)
        index, size = (index - left, size - left) if index >= left else (index, left)
    if len(path) != len(goes_right):
        raise VerificationError("The proof has the wrong length for its tree.")
    node = leaf
    for sibling, on_right in zip(path, reversed(goes_right), strict=True):
        node = _node_hash(sibling, node) if on_right else _node_hash(node, sibling)
    if node != root:
        raise VerificationError("The proof does not lead to the anchored root.")


def _node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


def _left_size(size: int) -> int:
    """The largest power of two below ``size``."""
    return 1 << (size - 1).bit_length() - 1


def _halves(leaves: Hashes) -> tuple[memoryview, memoryview]:
    split = _left_size(len(leaves) // HASH) * HASH
    return memoryview(leaves)[:split], memoryview(leaves)[split:]
