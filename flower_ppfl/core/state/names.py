"""What the log and the report call a node."""

from contextlib import suppress
from pathlib import Path

from flower_ppfl.core import storage
from flower_ppfl.core.protocol.server.directory import short_name
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.roster import read_roster
from flower_ppfl.errors import PpflError


class NodeNames:
    """Gives a node's name in a roster, else its folder's if that is here, else a short key."""

    def __init__(self, roster: Path | None = None) -> None:
        self._listed = read_roster(roster) if roster else {}
        for path in () if roster else ("centre/roster.json", "roster.json"):
            with suppress(PpflError, OSError):  # These are optional, and only give names.
                self._listed |= read_roster(storage.home() / path)
        self._local: dict[bytes, str] = {}
        self._seen: set[Path] = set()

    def __call__(self, identity: bytes) -> str:
        if identity not in self._listed and identity not in self._local:
            # A simulation's nodes make their folders when they are first greeted.
            for folder in set(storage.home().glob("nodes/*")) - self._seen:
                with suppress(PpflError, OSError):
                    self._local[load_identity(folder, create=False).public] = folder.name
                    self._seen.add(folder)
        return self._listed.get(identity) or self._local.get(identity) or short_name(identity)
