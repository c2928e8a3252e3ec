"""Joining small writes, of which a model of many arrays makes thousands."""

from collections.abc import Callable

_BATCH_BYTES = 2**18


class BatchWriter:
    """A stream that hands its bytes to each of ``sinks`` in large pieces. It cannot seek."""

    def __init__(self, *sinks: Callable[[bytes | memoryview], object]) -> None:
        self._sinks = sinks
        self._parts: list[bytes | memoryview] = []
        self._size = 0

    def write(self, data: bytes | memoryview, /) -> int:
        """Take bytes, which must stay as they are until the next `flush`."""
        if len(data) >= _BATCH_BYTES:
            self.flush()  # So that large data is not copied.
        self._parts.append(data)
        self._size += len(data)
        if self._size >= _BATCH_BYTES:
            self.flush()
        return len(data)

    def flush(self) -> None:
        parts, self._parts, self._size = self._parts, [], 0
        batch = parts[0] if len(parts) == 1 else b"".join(parts)
        for sink in self._sinks:
            sink(batch)

    def close(self) -> None:
        self.flush()
