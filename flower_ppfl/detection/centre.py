"""The centre, which accepts each factory's report once."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from flower_ppfl.core import storage
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.roster import read_roster
from flower_ppfl.detection.sealed import MAX_BYTES, Findings, Report, unseal_report
from flower_ppfl.errors import ConfigError, DataError, VerificationError

_ROSTER = "roster.json"


@dataclass(frozen=True)
class Accepted:
    """A report from a factory on the roster."""

    factory: str
    findings: Findings


def centre_folder() -> Path:
    """Return the folder of the centre on this machine."""
    return storage.home() / "centre"


def default_roster() -> Path:
    """Return where that centre looks for its roster, unless it is told of another."""
    return centre_folder() / _ROSTER


class Centre:
    """A centre's key, its roster of factories and the reports that it has accepted.

    Parameters
    ----------
    folder : Path
        Where the key and the accepted reports are kept.
    roster : Path, optional
        The factories whose reports count; by default ``roster.json`` in the folder.
    """

    def __init__(self, folder: Path, roster: Path | None = None) -> None:
        self._folder = folder
        self._identity = load_identity(folder)
        self.roster = roster or folder / _ROSTER

    @property
    def key(self) -> bytes:
        """The public key to which factories seal their reports."""
        return self._identity.exchange_public

    def accept(self, path: Path) -> Accepted:
        """Open a report and keep a copy, refusing a forged, altered or replayed one."""
        with path.open("rb") as file:
            sealed = file.read(MAX_BYTES + 1)
        report, names = unseal_report(sealed, self._identity), self.factories()
        if report.factory not in names:
            raise VerificationError(
                f"The report is signed by {report.factory.hex()}, which is not in {self.roster}. "
                "If that is a factory of yours, add its key to the roster."
            )
        copy = self._folder / "reports" / hashlib.sha256(report.factory + report.nonce).hexdigest()
        with storage.locked(self._folder / "reports"):
            if copy.exists():
                raise VerificationError(
                    "The report was opened before, so this is a replay. "
                    "`flower-ppfl centre list` shows the accepted reports."
                )
            with storage.atomic_file(copy) as draft:
                draft.write(sealed)
        return Accepted(names[report.factory], report.findings)

    def accepted(self) -> list[Accepted]:
        """Return the accepted reports, oldest first."""
        copies = (self._folder / "reports").glob("[0-9a-f]*")
        reports = [self._reopen(copy) for copy in copies]
        names = self.factories() if self.roster.exists() else {}
        return [
            Accepted(names.get(report.factory, report.factory.hex()), report.findings)
            for report in sorted(reports, key=lambda report: report.findings.created)
        ]

    def _reopen(self, copy: Path) -> Report:
        try:
            return unseal_report(copy.read_bytes(), self._identity)
        except (DataError, VerificationError):
            raise storage.damaged(copy, "detection report") from None

    def factories(self) -> dict[bytes, str]:
        """Return the roster's names by identity key."""
        if not self.roster.exists():
            raise ConfigError(
                f"There is no roster at {self.roster}, so no signature can be trusted. Put the "
                f"factories' keys there with `flower-ppfl roster {self.roster} NAME=KEY`, or pass "
                "--roster."
            )
        return read_roster(self.roster)
