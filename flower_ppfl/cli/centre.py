"""``flower-ppfl centre``: the receiving end of ``flower-ppfl detect``."""

import argparse
import json
import sys
from collections import Counter
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

from flower_ppfl.detection.centre import Accepted, Centre, centre_folder
from flower_ppfl.detection.lasting import lasting_changes
from flower_ppfl.detection.sealed import listed_counts
from flower_ppfl.errors import PpflError, StorageError

_STRETCHES_SHOWN = 20


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, dest="action", metavar="ACTION")
    actions.add_parser("key", help="print the key that factories seal their reports to")
    opening = actions.add_parser(
        "open", help="accept and show reports; exit 1 if one is forged, altered or replayed"
    )
    opening.add_argument("reports", nargs="+", type=Path, metavar="REPORT")
    for action in (opening, actions.add_parser("list", help="show the accepted reports again")):
        action.add_argument(
            "--roster",
            type=Path,
            metavar="FILE",
            help="the factories' identity keys (default: roster.json in the centre's folder)",
        )
        action.add_argument("--json", action="store_true", help="print every verdict, as JSON")


def run(args: argparse.Namespace) -> int:
    if args.action == "key":
        print(Centre(centre_folder()).key.hex())
        return 0
    if not centre_folder().is_dir():
        raise StorageError(
            f"There is no centre in {centre_folder()}. Set FLOWER_PPFL_HOME as it was for "
            "`flower-ppfl centre key`."
        )
    centre = Centre(centre_folder(), args.roster)
    listing = args.action == "list"
    accepted, refused = (centre.accepted(), []) if listing else _open(centre, args.reports)
    if args.json:
        print(json.dumps({"reports": [_as_json(one) for one in accepted], "refused": refused}))
    elif accepted or not refused:
        print("\n\n".join(map(_as_text, accepted)) or "No report has been accepted yet.")
    return 1 if refused else 0


def _open(centre: Centre, paths: list[Path]) -> tuple[list[Accepted], list[dict[str, str]]]:
    centre.factories()  # A missing or damaged roster is no fault of any report.
    accepted, refused = [], []
    for path in paths:
        try:
            accepted.append(centre.accept(path))
        except (PpflError, OSError) as error:
            refused.append({"file": str(path), "reason": str(error)})
            print(f"Refused {path}: {error}", file=sys.stderr)
    return accepted, refused


def _made(report: Accepted) -> str:
    return datetime.fromtimestamp(report.findings.created, UTC).isoformat()


def _verdicts(report: Accepted) -> list[dict[str, str]]:
    findings = report.findings
    return [
        {"at": place, "class": findings.classes[verdict]}
        for place, verdict in zip(findings.places, findings.verdicts, strict=True)
    ]


def _as_json(report: Accepted) -> dict[str, Any]:
    return {
        "factory": report.factory,
        "machine": report.findings.machine or None,
        "created": _made(report),
        "model": report.findings.model or None,
        "counts": report.findings.counts(),
        "records": _verdicts(report),
    }


def _as_text(report: Accepted) -> str:
    findings = report.findings
    stretches = list(pairwise([*lasting_changes(findings.verdicts), len(findings.verdicts)]))
    machine = f", machine {findings.machine!r}" if findings.machine else ""
    judge = f"model {findings.model[:12]}" if findings.model else "by its baseline"
    lines = [f"{report.factory}{machine}, {_made(report)}, {judge}", findings.summary()]
    for start, end in stretches[:_STRETCHES_SHOWN]:
        counts = Counter(findings.classes[verdict] for verdict in findings.verdicts[start:end])
        lines.append(
            f"  from {findings.places[start]}: {listed_counts(dict(counts.most_common()))}"
        )
    if len(stretches) > _STRETCHES_SHOWN:
        lines.append(f"  and {len(stretches) - _STRETCHES_SHOWN} more changes; see --json")
    return "\n".join(lines)
