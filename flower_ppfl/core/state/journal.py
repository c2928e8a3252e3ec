"""The server's account of a run, from which reports are made. It holds nothing secret.

The first line describes the run. Each further line has the run's status, and entries for rounds,
which replace any earlier entry of the same number.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from flower_ppfl.core import storage
from flower_ppfl.core.protocol.server.link import Step as Step
from flower_ppfl.errors import StorageError

_VERSION = 2
_IDLE_DRAFT_SECONDS = 600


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


class JournalFile:
    """Appends to a run's journal, so that a late round costs what an early one does."""

    def __init__(self, server_folder: Path, journal: Journal) -> None:
        name = f"{journal.run_id}-{journal.training_id}-{int(journal.started * 1000)}.jsonl"
        self._path = server_folder / "runs" / name
        storage.sweep(self._path.parent, "", _IDLE_DRAFT_SECONDS)
        with storage.atomic_file(self._path) as file:
            first = storage.document_line("journal", _VERSION, {"run": asdict(journal)})
            self._size = file.write(first)

    def append(self, entries: Iterable[RoundEntry], status: str = "running") -> None:
        line = {"rounds": [asdict(entry) for entry in entries], "status": status}
        data = json.dumps(line).encode() + b"\n"
        try:
            storage.append(self._path, data)
        except StorageError:
            with suppress(OSError):  # Or the next line would join half of this one.
                os.truncate(self._path, self._size)
            raise
        self._size += len(data)


def load_journals(server_folder: Path) -> list[Journal]:
    """Return the journals of a server's runs, oldest first."""
    journals = [_load(path) for path in (server_folder / "runs").glob("[!.]*.json*")]
    return sorted(journals, key=lambda journal: journal.started)


def _load(path: Path) -> Journal:
    data = path.read_bytes()
    # Version 1 is one document. In version 2, what follows the last newline was cut by a crash.
    first, *lines = [data] if path.suffix == ".json" else data.split(b"\n")[:-1] or [b""]
    document = storage.parse_document(path, first, "journal", _VERSION, 1)
    try:
        parts = [document["run"], *map(json.loads, lines)]
        entries = {entry["number"]: entry for part in parts for entry in part["rounds"]}
        rounds = [
            RoundEntry(**entry | {"steps": [Step(**step) for step in entry["steps"]]})
            for entry in entries.values()
        ]
        return Journal(**document["run"] | {"rounds": rounds, "status": parts[-1]["status"]})
    except (KeyError, TypeError, ValueError):
        raise storage.damaged(path, "journal") from None
