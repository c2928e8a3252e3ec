"""What the experiments share: their data, and the form of their results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flower_ppfl.demo.scenario import Scenario
from flower_ppfl.demo.source import Source
from flower_ppfl.demo.split import Split

Results = dict[str, Any]
Table = Sequence[Sequence[str]]


def spread(runs: Sequence[float]) -> str:
    """Return the mean in percent, with the range of several runs."""
    mean = f"{100 * fmean(runs):.1f}"
    return f"{mean} ({100 * min(runs):.1f} to {100 * max(runs):.1f})" if runs[1:] else mean


@dataclass(frozen=True)
class Study:
    source: Source
    data: Split
    quick: bool
    skab: Path | None = None

    def config(self, scenario: Scenario, **changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the demo's factory config, with changes to some of its tables."""
        tables = scenario.factory_config(self.source)
        return tables | {name: tables[name] | dict(table) for name, table in changes.items()}


@dataclass(frozen=True)
class Experiment:
    """``measure`` gives plain JSON data, and ``table`` rows of which the first is the header."""

    title: str
    measure: Callable[[Study], Results]
    table: Callable[[Results], Table]
    plot: Callable[[Results, Axes], None]
    data: str | None = None
    """The credit for its own data, if it does not use the study's."""

    def markdown(self, results: Results) -> str:
        header, *rows = self.table(results)
        rule = ["---", *["--:"] * (len(header) - 1)]
        return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))

    def draw(self, results: Results, note: str, path: Path) -> None:
        figure = Figure(figsize=(7.5, 4.2), dpi=110, layout="constrained")
        axes = figure.subplots()
        self.plot(results, axes)
        axes.set_title(self.title, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, fontsize="small")
        figure.supxlabel(note, fontsize="x-small", color="dimgrey")
        figure.savefig(path)
