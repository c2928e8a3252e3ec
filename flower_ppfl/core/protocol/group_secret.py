"""What key holders derive from the secret that they share and the server lacks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from flower_ppfl.core.ciphers.checksum import CHECK_MODULUS
from flower_ppfl.core.ciphers.plan import Plan
from flower_ppfl.core.ciphers.streams import derive
from flower_ppfl.core.protocol import headers, wire
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.headers import (
    MAX_INPUT_BYTES,
    MAX_INPUTS,
    AggregateHeader,
    Encoding,
    Input,
    Member,
)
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

    def encoding(self, attempt: m.Attempt, plan: Plan, inputs: tuple[Input, ...]) -> Encoding:
        """Equal plans are sealed to equal bytes, so the server sees who agrees and no more."""
        sealed = self._seal(plan.to_bytes(), "plan", attempt.id)
        return Encoding(plan.layout, plan.words, sealed, inputs)

    def plan(self, header: AggregateHeader) -> Plan:
        if header.version == 1:
            return Plan.of_release_1(header.encoding.layout)
        data = self._unseal(header.encoding.sealed_plan, "plan", header.origin.id)
        return Plan.from_bytes(header.encoding.layout, data)

    def check(
        self,
        attempt_id: bytes,
        encoding: Encoding,
        cohort: Iterable[Member],
        version: int = headers.VERSION,
    ) -> Check:
        """The attempt names the starting model, so the key covers all that decoding rests on."""
        covered = [] if version == 1 else [encoding.id_under(version)]
        masks = (
            derive(self.secret, "check/pad", attempt_id, wire.encode(member, version))
            for member in cohort
        )
        key = derive(self.secret, "check/key", attempt_id, *covered)
        return Check(key, sum(map(int.from_bytes, masks)) % CHECK_MODULUS)

    def check_of(self, header: AggregateHeader) -> Check:
        return self.check(header.origin.id, header.encoding, header.cohort, header.version)

    def seal_inputs(self, inputs: Mapping[str, str]) -> tuple[Input, ...]:
        values = {name: value.encode() for name, value in sorted(inputs.items())}
        if len(values) > MAX_INPUTS or any(len(v) > MAX_INPUT_BYTES // 2 for v in values.values()):
            raise DataError(
                f"A model's inputs take up to {MAX_INPUTS} texts of 512 kB. Shorten them."
            )
        return tuple(
            Input(name, self._seal(value + bytes(-len(value) % _BLOCK), "input", name.encode()))
            for name, value in values.items()
        )

    def unseal_inputs(self, inputs: Iterable[Input]) -> dict[str, str]:
        return {
            one.name: self._unseal(one.sealed, "input", one.name.encode()).rstrip(b"\0").decode()
            for one in inputs
        }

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
