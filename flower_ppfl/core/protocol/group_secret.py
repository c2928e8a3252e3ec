"""What key holders derive from the secret that they share and the server lacks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS
from flower_ppfl.core.ciphers.plan import Plan
from flower_ppfl.core.ciphers.streams import derive
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol import release_1, wire
from flower_ppfl.core.protocol.models import AnyAggregate
from flower_ppfl.errors import DataError, VerificationError

# Sealed values are padded to a multiple of this, so that their length says little.
_BLOCK = 1024


@dataclass(frozen=True, repr=False)
class Check:
    """The key of the check on one attempt's sum, and the mask on some members' check values."""

    key: bytes
    mask: int


@dataclass(frozen=True, repr=False)
class GroupSecret:
    secret: bytes

    def encoding(self, attempt: m.Attempt, plan: Plan, inputs: tuple[m.Input, ...]) -> m.Encoding:
        """Equal plans are sealed to equal bytes, so the server sees who agrees and no more."""
        sealed = self._seal(plan.to_bytes(), "plan", attempt.id)
        return m.Encoding(plan.layout, plan.words, sealed, inputs)

    def plan(self, header: AnyAggregate) -> Plan:
        if isinstance(header, release_1.AggregateHeader):
            return Plan.of_release_1(header.layout)
        data = self._unseal(header.encoding.sealed_plan, "plan", header.attempt.id)
        return Plan.from_bytes(header.encoding.layout, data)

    def check(self, attempt: m.Attempt, encoding: m.Encoding, cohort: Iterable[m.Member]) -> Check:
        """The attempt names the starting model, so the key covers all that decoding rests on."""
        key = derive(self.secret, "check/key", attempt.id, encoding.id)
        return Check(key, self._masks(attempt.id, cohort, wire.VERSION))

    def check_of(self, header: AnyAggregate) -> Check:
        if isinstance(header, m.AggregateHeader):
            return self.check(header.attempt, header.encoding, header.cohort)
        key = derive(self.secret, "check/key", header.attempt.id)
        return Check(key, self._masks(header.attempt.id, header.cohort, release_1.VERSION))

    def seal_inputs(self, inputs: Mapping[str, str]) -> tuple[m.Input, ...]:
        values = {name: value.encode() for name, value in sorted(inputs.items())}
        if len(values) > m.MAX_INPUTS or any(
            len(v) > m.MAX_PUBLIC_BYTES // 2 for v in values.values()
        ):
            raise DataError(
                f"A model's inputs take up to {m.MAX_INPUTS} texts of 512 kB. Shorten them."
            )
        return tuple(
            m.Input(name, self._seal(value + bytes(-len(value) % _BLOCK), "input", name.encode()))
            for name, value in values.items()
        )

    def unseal_inputs(self, inputs: Iterable[m.Input]) -> dict[str, str]:
        return {
            one.name: self._unseal(one.sealed, "input", one.name.encode()).rstrip(b"\0").decode()
            for one in inputs
        }

    def _masks(self, attempt_id: bytes, cohort: Iterable[m.Member], version: int) -> int:
        keys = (
            derive(self.secret, "check/pad", attempt_id, wire.encode(member, version))
            for member in cohort
        )
        return sum(map(int.from_bytes, keys)) % CHECK_MODULUS

    def _seal(self, data: bytes, label: str, context: bytes) -> bytes:
        return self._cipher(label, context).encrypt(b"\0" + data, None)  # It refuses empty data.

    def _unseal(self, sealed: bytes, label: str, context: bytes) -> bytes:
        try:
            return self._cipher(label, context).decrypt(sealed, None)[1:]
        except (InvalidTag, ValueError):
            raise VerificationError(f"a sealed {label} is damaged") from None

    def _cipher(self, label: str, context: bytes) -> AESSIV:
        halves = (derive(self.secret, f"seal/{label}/{half}", context) for half in (1, 2))
        return AESSIV(b"".join(halves))
