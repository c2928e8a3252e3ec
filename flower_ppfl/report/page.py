"""One self-contained HTML page about a run. It is built from public facts alone."""

from datetime import UTC, datetime
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich.filesize import decimal

from flower_ppfl.core import storage
from flower_ppfl.core.state.journal import Journal, load_journals
from flower_ppfl.core.state.names import NodeNames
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
    node_name = NodeNames(roster)
    identities = {node.address: node.identity for node in nodes}

    def name(key: str) -> str:
        """Name a node by its identity key or its address."""
        key = identities.get(key, key)
        return f"{key[:10]}…" if key.startswith("0x") else node_name(bytes.fromhex(key))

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
