"""What ``flower-ppfl detect`` prints: lines for people, or JSON Lines for a script."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from flower_ppfl.detection.alarms import Alarm, Problem
from flower_ppfl.detection.gaps import Gaps
from flower_ppfl.detection.sealed import summary

FAULT_STATUS, SENSOR_STATUS = 1, 3
_PROBLEMS = {
    Problem.MISSING: "has given no good readings",
    Problem.STUCK: "has been stuck at one value",
    Problem.OUT_OF_RANGE: "has been beyond its bounds",
    Problem.SILENT: "has given no new record",
}


class Announcer:
    """Prints each event at once, and keeps what the summary and the exit status need.

    With ``only_path``, lines for people go to stderr, and stdout gets the reports' paths alone.
    """

    def __init__(self, *, as_json: bool, only_path: bool, name_files: bool) -> None:
        self._json, self._only_path, self._name_files = as_json, only_path, name_files
        self._raised: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()

    @property
    def status(self) -> int:
        if self._raised["fault"] or self._raised["unusual"]:
            return FAULT_STATUS
        return SENSOR_STATUS if self._raised["sensor"] else 0

    def alarms(self, alarms: Iterable[Alarm], path: Path, machine: str) -> None:
        for alarm in alarms:
            self._raised[alarm.event] += 1
            name_file = self._name_files and alarm.problem is not Problem.SILENT
            whose = [f"machine {machine!r}"] * bool(machine) + [repr(path.name)] * name_file
            where = f"  ({', '.join(whose)})" if whose else ""
            self._say(
                f"{_short(alarm.at)}  {_sentence(alarm)}{_evidence(alarm)}{where}",
                _fields(alarm) | {"file": str(path)} | _named(machine),
            )

    def report(self, path: Path, machine: str) -> None:
        whose = f" of {machine!r}" if machine else ""
        if self._only_path and not self._json:
            note(f"The sealed report{whose} for the centre:")
            print(path, flush=True)
        else:
            fields = {"event": "report", "path": str(path)} | _named(machine)
            self._say(f"Sealed the report{whose} for the centre: {path}", fields)

    def summary(self, gaps: Sequence[Gaps]) -> None:
        faults, unusual, sensors = (self._raised[kind] for kind in ("fault", "unusual", "sensor"))
        incomplete = sum(one.incomplete_rows for one in gaps)
        filled = sum(one.filled_records for one in gaps)
        lines = [summary(self.counts) if self.counts.total() else "No records."]
        if incomplete:
            lines.append(f"Rows left out for a missing or bad reading: {incomplete:,}.")
        if filled:
            lines.append(f"Records with a missing or bad reading filled in: {filled:,}.")
        machines = "machines" if len(gaps) > 1 else "machine"
        lines.append(f"Alarms: {faults + unusual:,} for the {machines}, {sensors:,} for sensors.")
        self._say(
            "\n".join(lines),
            {"event": "summary", "counts": self.counts}
            | {"incomplete_rows": incomplete, "filled_records": filled}
            | {"faults": faults, "unusual": unusual, "sensor_alarms": sensors},
        )

    def _say(self, text: str, fields: object) -> None:
        if self._json:
            print(json.dumps(fields), flush=True)
        else:
            print(text, file=sys.stderr if self._only_path else sys.stdout, flush=True)


def note(text: object) -> None:
    print(text, file=sys.stderr, flush=True)


def _named(machine: str) -> dict[str, object]:
    return {"machine": machine} if machine else {}


def _fields(alarm: Alarm) -> dict[str, object]:
    fields: dict[str, object] = {"event": alarm.event}
    if alarm.kind != "sensor":
        fields["class"] = None if alarm.problem else alarm.name
    if alarm.problem:
        subject = "path" if alarm.problem is Problem.SILENT else "signal"
        fields |= {subject: alarm.name, "problem": alarm.problem}
    if score := alarm.score:
        fields |= {"score": round(score.value, 2), "limit": round(score.limit, 2)}
        if alarm.raised:
            fields["signals"] = {name: round(moved, 2) for name, moved in score.moved.items()}
    if alarm.filled:
        fields["filled"] = alarm.filled
    return fields | {"since": alarm.since, "at": alarm.at}


def _sentence(alarm: Alarm) -> str:
    since, title = _short(alarm.since), f"{alarm.kind.upper() if alarm.raised else 'CLEARED':9}"
    if alarm.problem and alarm.raised:
        return f'{title}"{alarm.name}" {_PROBLEMS[alarm.problem]} since {since}'
    if alarm.problem:
        return f'{title}"{alarm.name}" is no longer {alarm.problem.replace("-", " ")}'
    if alarm.kind == "unusual":
        return f"{title}since {since}" if alarm.raised else f"{title}usual again since {since}"
    return f'{title}"{alarm.name}" {"since" if alarm.raised else "ended at"} {since}'


def _evidence(alarm: Alarm) -> str:
    parts = []
    if alarm.raised and (score := alarm.score):
        moved = ", ".join(f'"{name}" {moved:+,.1f}' for name, moved in score.moved.items())
        parts.append(f"score {score.value:,.1f} over {score.limit:,.1f}: {moved}")
        if alarm.name:
            parts.append(f'the model finds "{alarm.name}"')
    if alarm.filled:
        signals = ", ".join(f'"{name}"' for name in alarm.filled)
        parts.append(f"missing or bad readings of {signals} were filled in")
    return "".join(f"; {part}" for part in parts)


def _short(place: str) -> str:
    return place.replace(".000000Z", "Z")
