"""Which of an organisation's stores each of its anchors belongs to.

Anchors belong to its first store until a marker among them names another. A marker speaks only for
the anchors after it, so nobody can disown a period that was anchored before.
"""

from collections.abc import Sequence
from hashlib import sha256

from flower_ppfl.chain.roots import Anchor

FIRST_STORE = "0" * 32
_MARKER = sha256(b"flower-ppfl/store-marker/1").digest()[:8]


def store_tag(store_id: str) -> str:
    """Return the name by which markers know a store that is not the first."""
    return sha256(f"flower-ppfl/store-tag/1 {store_id}".encode()).hexdigest()[:32]


class AnchorHistory:
    """All that an organisation has on the chain, oldest first."""

    def __init__(self, everything: Sequence[Anchor]) -> None:
        self.everything = everything
        #: The store that the next anchor would belong to, and all that markers name.
        self.current, self.marked = FIRST_STORE, set[str]()
        self._stores: dict[Anchor, str] = {}
        for anchor in everything:
            if anchor.root.startswith(_MARKER) and anchor.count == 1 and not anchor.readings:
                self.current = anchor.root[8:24].hex()
                self.marked.add(self.current)
            else:
                self._stores[anchor] = self.current
        #: The anchors of records, in any store.
        self.anchors = list(self._stores)

    def tag_of(self, store_id: str) -> str:
        return tag if (tag := store_tag(store_id)) in self.marked else FIRST_STORE

    def of(self, tag: str) -> list[Anchor]:
        return [anchor for anchor, store in self._stores.items() if store == tag]

    def not_of(self, tag: str) -> list[Anchor]:
        return [anchor for anchor, store in self._stores.items() if store != tag]

    def marker(self, tag: str) -> Anchor:
        """Return the marker to send next. Its number keeps it from being a root that is known."""
        root = _MARKER + bytes.fromhex(tag) + len(self.everything).to_bytes(8)
        return Anchor(root, 0, 1, 1, readings=0)
