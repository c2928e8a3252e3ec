"""Many signed integers side by side in one Paillier plaintext, so that they add slot by slot."""

from collections.abc import Sequence

from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS
from flower_ppfl.core.ciphers.encoding import MAX_NODES
from flower_ppfl.core.ciphers.keys import PublicKey


class Packing:
    """The places of ``values`` integers, then of one check value, in slots of ``width`` bits."""

    def __init__(self, public: PublicKey, width: int, values: int) -> None:
        self._n = public.n
        self._width = width
        self.slots = (public.bits - 1) // width
        # The check value is cut into digits so small that a full cohort's add up within a slot.
        self._digit_bits = width - MAX_NODES.bit_length()
        self._digit_shifts = range(0, CHECK_MODULUS.bit_length(), self._digit_bits)
        self.used_slots = values + len(self._digit_shifts)
        self.plaintexts = -(-self.used_slots // self.slots)

    def to_digits(self, check: int) -> list[int]:
        return [check >> shift & (1 << self._digit_bits) - 1 for shift in self._digit_shifts]

    def from_digits(self, digits: Sequence[int]) -> int:
        return sum(digit << shift for digit, shift in zip(digits, self._digit_shifts, strict=True))

    def pack(self, values: Sequence[int]) -> list[int]:
        """Return signed plaintexts. The first value of each takes its lowest bits."""
        plaintexts = []
        for start in range(0, len(values), self.slots):
            plaintext = 0
            for value in reversed(values[start : start + self.slots]):
                plaintext = (plaintext << self._width) + value
            plaintexts.append(plaintext)
        return plaintexts

    def unpack(self, plaintexts: Sequence[int], count: int) -> tuple[list[int], bool]:
        """Return ``count`` values from plaintexts mod ``n``, and whether all else in them is 0."""
        half, mask = 1 << self._width - 1, (1 << self._width) - 1
        shifts = range(0, self.slots * self._width, self._width)
        # With half a slot added to each, no slot is negative and none borrows from the next.
        offset = sum(half << shift for shift in shifts)
        values: list[int] = []
        stray = 0
        for plaintext in plaintexts:
            lifted = (plaintext + offset) % self._n
            stray |= lifted >> shifts.stop
            values += [(lifted >> shift & mask) - half for shift in shifts]
        return values[:count], not (stray or any(values[count:]))
