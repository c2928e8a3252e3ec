"""What a demo knows beyond the server's journal, kept for the report of its run."""

from dataclasses import asdict, dataclass
from pathlib import Path

from flower_ppfl.core import storage

_KIND, _VERSION = "demo-summary", 1


@dataclass(frozen=True)
class DemoSummary:
    """Accuracies run from 0 to 1, on all factories' test records."""

    run_id: int
    data: str
    noise: str
    epsilon: float | None
    delta: float | None
    protects: str
    does_not_protect: str
    accuracy: float
    starting_accuracy: float
    accuracy_by_round: list[float | None]
    """None for a round that failed."""
    accuracy_alone: dict[str, float]
    server_received: str
    balances: dict[str, float]
    audited_records: int
    edit_caught: list[str]
    """The findings of the audit after a record was edited."""
    detected: dict[str, int]

    def save(self, home: Path) -> None:
        storage.write_document(home / "demo.json", _KIND, _VERSION, {"demo": asdict(self)})


def load_summary(home: Path) -> DemoSummary | None:
    """Return the summary in a demo's folder, or None in any other."""
    path = home / "demo.json"
    if not path.exists():
        return None
    try:
        return DemoSummary(**storage.read_document(path, _KIND, _VERSION)["demo"])
    except (KeyError, TypeError):
        raise storage.damaged(path, _KIND) from None
