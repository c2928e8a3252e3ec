"""What ``flower-ppfl detect`` prints: lines for people, or JSON Lines for a script."""

import json
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from flower_ppfl.detection.alarms import Alarm, Problem
from flower_ppfl.detection.sealed import summary

FAULT_STATUS, SENSOR_STATUS = 1, 3
_PROBLEMS = {
    Problem.MISSING: "has given no readings",
    Problem.STUCK: "has been stuck at one value",
    Problem.OUT_OF_RANGE: "has been outside its bounds",
    Problem.SILENT: "has given no new record",
}


class Announcer:
    """Prints each event at once, and keeps what the summary and the exit status need.

    With ``only_path``, lines for people go to stderr, and stdout gets the report's path alone.
    """

    def __init__(self, *, as_json: bool, only_path: bool, name_files: bool) -> None:
        self._json, self._only_path, self._name_files = as_json, only_path, name_files
        self._raised: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()

    @property
    def status(self) -> int:
        if self._raised["fault"]:
            return FAULT_STATUS
        return SENSOR_STATUS if self._raised["sensor"] else 0

    def alarms(self, alarms: Iterable[Alarm], path: Path) -> None:
        for alarm in alarms:
            self._raised[alarm.event] += 1
            subject = "path" if alarm.problem is Problem.SILENT else "signal"
            about = {subject: alarm.name, "problem": alarm.problem}
            fields = about if alarm.problem else {"class": alarm.name}
            where = f"  ({path.name!r})" if self._name_files and subject == "signal" else ""
            self._say(
                f"{_short(alarm.at)}  {_sentence(alarm)}{where}",
                {"event": alarm.event, **fields, "since": alarm.since, "at": alarm.at}
                | {"file": str(path)},
            )

    def report(self, path: Path) -> None:
        if self._only_path and not self._json:
            note("The sealed report for the centre:")
            print(path, flush=True)
        else:
            self._say(f"Sealed for the centre: {path}", {"event": "report", "path": str(path)})

    def summary(self, incomplete_rows: int) -> None:
        faults, sensors = self._raised["fault"], self._raised["sensor"]
        lines = [summary(self.counts) if self.counts.total() else "No records."]
        if incomplete_rows:
            lines.append(f"Rows left out for a missing reading: {incomplete_rows:,}.")
        lines.append(f"Alarms: {faults:,} for the machine, {sensors:,} for sensors.")
        self._say(
            "\n".join(lines),
            {"event": "summary", "counts": self.counts, "incomplete_rows": incomplete_rows}
            | {"faults": faults, "sensor_alarms": sensors},
        )

    def _say(self, text: str, fields: object) -> None:
        if self._json:
            print(json.dumps(fields), flush=True)
        else:
            print(text, file=sys.stderr if self._only_path else sys.stdout, flush=True)


def note(text: object) -> None:
    print(text, file=sys.stderr, flush=True)


def _sentence(alarm: Alarm) -> str:
    since = _short(alarm.since)
    if alarm.problem is None:
        if alarm.raised:
            return f'FAULT    "{alarm.name}" since {since}'
        return f'CLEARED  "{alarm.name}" ended at {since}'
    if alarm.raised:
        return f'SENSOR   "{alarm.name}" {_PROBLEMS[alarm.problem]} since {since}'
    return f'CLEARED  "{alarm.name}" is no longer {alarm.problem.replace("-", " ")}'


def _short(place: str) -> str:
    return place.replace(".000000Z", "Z")
