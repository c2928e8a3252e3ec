"""The server's account of a run, from which reports are made. It holds nothing secret."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from flower_ppfl.core import storage

_VERSION = 1


@dataclass
class Step:
    """One trip to the nodes and back. Bytes are summed over the nodes."""

    name: str
    seconds: float
    bytes_sent: int
    bytes_received: int


@dataclass
class RoundEntry:
    """One round. Round 0 is the set-up, and the closing trips belong to the last round.

    Nodes go by their identity keys, in hex.
    """

    number: int
    selected: list[str] = field(default_factory=list)
    cohort: dict[str, float] = field(default_factory=dict)
    """The weight of each node whose update entered the model."""
    dropped: dict[str, str] = field(default_factory=dict)
    """Why each of the other selected nodes is missing."""
    blinders: list[str] = field(default_factory=list)
    failure: str = ""
    steps: list[Step] = field(default_factory=list)
    metrics: dict[str, dict[str, float | list[float]]] = field(default_factory=dict)
    """Under "train", "evaluate" and "server"."""


@dataclass
class Journal:
    """A run."""

    run_id: int
    training_id: str
    started: float
    reveal: str
    min_cohort: int
    cipher: str
    key_bits: int
    parameters: int
    who_reads_what: list[str]
    status: str = "running"
    """Ends as "finished" or "failed"."""
    rounds: list[RoundEntry] = field(default_factory=list)

    def save(self, server_folder: Path) -> None:
        path = server_folder / "runs" / f"{self.run_id}-{self.training_id}.json"
        storage.write_document(path, "journal", _VERSION, {"run": asdict(self)})


def load_journals(server_folder: Path) -> list[Journal]:
    """Return the journals of a server's runs, oldest first."""
    journals = [_load(path) for path in (server_folder / "runs").glob("*.json")]
    return sorted(journals, key=lambda journal: journal.started)


def _load(path: Path) -> Journal:
    document = storage.read_document(path, "journal", _VERSION)
    try:
        rounds = [
            RoundEntry(**entry | {"steps": [Step(**step) for step in entry["steps"]]})
            for entry in document["run"]["rounds"]
        ]
        return Journal(**document["run"] | {"rounds": rounds})
    except (KeyError, TypeError):
        raise storage.damaged(path, "journal") from None
