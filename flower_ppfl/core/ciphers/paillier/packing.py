"""Many signed integers side by side in one Paillier plaintext, so that they add slot by slot."""

from collections.abc import Sequence

from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS
from flower_ppfl.core.ciphers.paillier.keys import PublicKey
from flower_ppfl.core.ciphers.sizing import MAX_NODES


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

    def unpack(self, plaintexts: Sequence[int], wanted: range) -> tuple[list[int], bool]:
        """Return some slots of plaintexts mod ``n``, and whether no stray bit is beside them."""
        half, mask = 1 << self._width - 1, (1 << self._width) - 1
        shifts = range(0, self.slots * self._width, self._width)
        # With half a slot added to each, no slot is negative and none borrows from the next.
        offset = sum(half << shift for shift in shifts)
        values: list[int] = []
        stray = 0
        first = wanted.start // self.slots
        for plaintext in plaintexts[first : -(-wanted.stop // self.slots)]:
            lifted = (int(plaintext) + offset) % self._n
            stray |= lifted >> shifts.stop
            values += [(lifted >> shift & mask) - half for shift in shifts]
        skipped = first * self.slots
        tidy = not (stray or any(values[self.used_slots - skipped :]))
        return values[wanted.start - skipped : wanted.stop - skipped], tidy
