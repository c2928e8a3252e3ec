"""One self-contained HTML page about a run. It is built from public facts alone."""

from datetime import UTC, datetime
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich.filesize import decimal

from flower_ppfl.core import storage
from flower_ppfl.core.state.journal import Journal, load_journals
from flower_ppfl.core.state.roster import read_roster
from flower_ppfl.detection.centre import default_roster
from flower_ppfl.errors import ConfigError
from flower_ppfl.report import training
from flower_ppfl.report.holdings import local_nodes, read_chain
from flower_ppfl.report.summary import load_summary


def find_run(run_id: int | None) -> Journal:
    """Return the journal of a run on this machine's server, by default the newest."""
    journals = load_journals(storage.server_folder())
    if not journals:
        raise ConfigError(
            f"There is no run in {storage.server_folder()}. Run this where the ServerApp ran, "
            "with the same FLOWER_PPFL_HOME; after a demo, that is the demo's folder."
        )
    chosen = [journal for journal in journals if run_id in (None, journal.run_id)]
    if not chosen:
        newest = ", ".join(str(journal.run_id) for journal in journals[:-6:-1])
        raise ConfigError(f"There is no run {run_id}. The newest runs are: {newest}.")
    return chosen[-1]


def render(journal: Journal, *, roster: Path | None = None, chain: Path | None = None) -> str:
    """Return the page. ``roster`` names the nodes, and ``chain`` is a chain's config file."""
    summary = load_summary(storage.home())
    demo = summary if summary and summary.run_id == journal.run_id else None
    attendance = training.attendance(journal)
    nodes = local_nodes(storage.home(), {row.identity for row in attendance}, journal)
    names = {node.identity: node.name for node in nodes} | _listed_names(roster)
    names |= {node.address: names[node.identity] for node in nodes if node.address}

    def name(key: str) -> str:
        return names.get(key, key[:8])

    evaluated, quality = training.last_quality(journal)
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        name=name,
        by_name=lambda table: sorted(table.items(), key=lambda item: name(item[0])),
        size=decimal,
        percent=lambda share: f"{share:.1%}",
        number=lambda value: f"{value:,}",
        moment=lambda seconds: f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC",
    )
    return environment.get_template("page.html").render(
        run=journal,
        demo=demo,
        rounds=[entry for entry in journal.rounds if entry.number],
        quality=quality,
        evaluated=evaluated,
        trained=max((e.number for e in journal.rounds if e.cohort and not e.failure), default=0),
        any_evaluation=any(
            entry.metrics.get(source)
            for entry in journal.rounds
            for source in ("evaluate", "server")
        ),
        charts=training.charts(journal, demo.starting_accuracy if demo else None),
        attendance=sorted(attendance, key=lambda row: name(row.identity)),
        steps=training.step_totals(journal),
        total=training.total,
        nodes=sorted(nodes, key=lambda node: name(node.identity)),
        chain=read_chain(chain, journal.run_id, [node.address for node in nodes if node.address]),
    )


def _listed_names(roster: Path | None) -> dict[str, str]:
    usual = [path for path in (default_roster(), storage.home() / "roster.json") if path.exists()]
    return {
        key.hex(): name
        for path in ([roster] if roster else usual)
        for key, name in read_roster(path).items()
    }
