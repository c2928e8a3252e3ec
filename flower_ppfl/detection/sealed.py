"""A detection report, signed by the factory and sealed to the centre.

The file is a header and a sealed box. The box holds the factory's identity key, its signature and
the findings as JSON. The signature also covers the centre's key, so a centre cannot pass a report
on as if the factory had addressed it to another.
"""

import json
import secrets
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flower_ppfl.core import storage
from flower_ppfl.core.protocol.identity import seal, verify
from flower_ppfl.errors import DataError, VerificationError

if TYPE_CHECKING:
    from flower_ppfl.core.protocol.identity import Identity

MAX_RECORDS = 1_000_000
MAX_CLASSES = 256
MAX_BYTES = 64 * 2**20
#: The classes of records in which the model finds no fault, and another check finds something.
OUT_OF_RANGE, UNUSUAL, SENSOR_FAULT = OTHER_CLASSES = "out of range", "unusual", "sensor fault"
_MAGIC = b"flower-ppfl/detection\n"
_VERSION = 2
_LABEL = "detection-report/{}"
_KEY_BYTES, _SIGNATURE_BYTES, _NONCE_BYTES = 32, 64, 16
_WITHOUT_JOINERS = str.maketrans("", "", "\u200c\u200d")


@dataclass(frozen=True)
class Findings:
    """What a detector made of each of one machine's records."""

    created: int
    """Unix seconds, by the factory's clock."""
    model: str
    """SHA-256 of the model's arrays, in hex. Empty for a baseline alone."""
    classes: list[str]
    places: list[str] = field(repr=False)
    """Each record's time, or else its position in the file."""
    verdicts: list[int] = field(repr=False)
    """Each record's index into ``classes``."""
    machine: str = ""
    """Empty for the unnamed one."""

    def counts(self) -> dict[str, int]:
        """Return the number of records of each class."""
        found = Counter(self.verdicts)
        return {name: found[index] for index, name in enumerate(self.classes)}

    def summary(self) -> str:
        """Return the counts as a sentence."""
        return summary(self.counts())


def summary(counts: Mapping[str, int]) -> str:
    total = sum(counts.values())
    return f"{total:,} record{'s' * (total != 1)}: {listed_counts(counts)}."


def listed_counts(counts: Mapping[str, int]) -> str:
    # A class may be called 0 or 1, which would run into its count.
    return ", ".join(
        f'{count:,} "{name}"' if name[:1].isdigit() else f"{count:,} {name}"
        for name, count in counts.items()
        if count
    )


@dataclass(frozen=True)
class Report:
    """Findings whose signature has been checked."""

    factory: bytes
    nonce: bytes
    findings: Findings


def seal_report(findings: Findings, factory: "Identity", centre_key: bytes) -> bytes:
    """Return the bytes of a report that only the holder of ``centre_key`` can read."""
    # The size of the file must say nothing about the verdicts: each takes one byte, and spaces
    # stand in for the classes that are listed only when they occur.
    fields = vars(findings) | {"verdicts": bytes(findings.verdicts).hex()}
    absent = sum(len(f', "{name}"') for name in OTHER_CLASSES if name not in findings.classes)
    body = secrets.token_bytes(_NONCE_BYTES) + (json.dumps(fields) + " " * absent).encode()
    # A centre that knows only version 1 must refuse a machine's report, not drop its name.
    version = _VERSION if findings.machine else 1
    label = _LABEL.format(version)
    signed = factory.public + factory.sign(label, centre_key + body) + body
    return _MAGIC + bytes([version]) + seal(centre_key, label, signed)


def unseal_report(sealed: bytes, centre: "Identity") -> Report:
    """Open a report and check its signature. Whether to trust the signer is up to the caller."""
    if not sealed.startswith(_MAGIC) or not len(_MAGIC) < len(sealed) <= MAX_BYTES:
        raise DataError("This is no detection report. Make one with `flower-ppfl detect`.")
    if (version := sealed[len(_MAGIC)]) != 1:
        storage.require_version("The report", version, _VERSION)
    label = _LABEL.format(version)
    try:
        signed = centre.unseal(label, sealed[len(_MAGIC) + 1 :])
        factory, rest = signed[:_KEY_BYTES], signed[_KEY_BYTES:]
        signature, body = rest[:_SIGNATURE_BYTES], rest[_SIGNATURE_BYTES:]
        verify(factory, label, centre.exchange_public + body, signature)
    except VerificationError:
        raise VerificationError(
            "The report was altered, forged or sealed to another centre. "
            "Have the factory check the centre's key and send it again."
        ) from None
    return Report(factory, body[:_NONCE_BYTES], _parse(body[_NONCE_BYTES:]))


def _is_plain_text(value: object) -> bool:
    """Keep a factory's control characters off the centre's terminal. Some scripts need joiners."""
    return isinstance(value, str) and value.translate(_WITHOUT_JOINERS).isprintable()


def _parse(text: bytes) -> Findings:
    try:
        match json.loads(text):
            case {
                "created": int(created),
                "model": str(model),
                "classes": list(classes),
                "places": list(places),
                "verdicts": str(packed),
                **others,
            }:
                verdicts, machine = list(bytes.fromhex(packed)), others.get("machine", "")
                if (
                    0 <= created < 2**37
                    and all(map(_is_plain_text, [model, machine, *classes, *places]))
                    and 0 < len(verdicts) == len(places) <= MAX_RECORDS
                    and max(verdicts) < len(classes) == len(set(classes)) <= MAX_CLASSES
                ):
                    return Findings(created, model, classes, places, verdicts, str(machine))
    except (ValueError, RecursionError):
        pass
    raise VerificationError("The report is signed, but malformed. Have the factory make it again.")
