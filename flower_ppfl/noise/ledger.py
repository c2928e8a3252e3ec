"""A node's durable record of the privacy that it has spent."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import flower_ppfl.noise.checks as checks
from flower_ppfl.core import storage
from flower_ppfl.errors import BudgetError
from flower_ppfl.noise.accounting import Gaussian
from flower_ppfl.noise.caps import PREFIX, Caps
from flower_ppfl.noise.spending import Account, Entry, Plan, total_epsilon

_KIND, _VERSION = "ledger", 1


@dataclass(frozen=True)
class Statement:
    """One account's spending, in one run and in the node's lifetime.

    For device noise, a run is a data set of noised records.
    """

    account: Account
    protects: str
    run: str
    charged_at: str
    rounds_used: int
    rounds: int
    run_epsilon: float
    run_budget: float
    run_delta: float
    runs: int
    lifetime_epsilon: float
    lifetime_delta: float
    cap: float | None
    shared_noise: bool
    """Whether some of the spending counts on other nodes to have added their noise."""


class Ledger:
    """The privacy ledger in a node's folder.

    A charge is on disk when its method returns, and the caller releases only after that, so a
    crash can waste budget but never hide spending.

    Parameters
    ----------
    folder : Path or str
        The node's folder. The caps are those that its node config last gave.
    """

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.path = self.folder / "ledger.json"

    @classmethod
    def of_node(cls, node_config: Mapping[str, object]) -> Self:
        """Open a node's ledger, and store its caps there for tools that see no node config."""
        ledger = cls(storage.node_folder(node_config))
        caps = Caps.from_node_config(node_config)
        if ledger.caps() != caps:
            with storage.locked(ledger.path):
                ledger._write(caps, ledger._read()[1])
        return ledger

    def caps(self) -> Caps:
        """Return the operator's lifetime caps."""
        return self._read()[0]

    def has_device_noise(self) -> bool:
        """Return whether any of the node's records have been noised at their source."""
        return any(entry.account is Account.DEVICE for entry in self._read()[1])

    def statements(self, run: str | None = None) -> list[Statement]:
        """Return a statement for each account that has been charged.

        Given a run's id, they are about that run, and leave out accounts that it did not use.
        Device noise belongs to no run, so its statement is always about the last data set.
        """
        caps, entries = self._read()
        shown = {
            entry.account: entry
            for entry in entries
            if run in (None, entry.name) or entry.account is Account.DEVICE
        }
        return [
            _statement(shown[account], [e for e in entries if e.account == account], caps)
            for account in Account
            if account in shown
        ]

    def check_round(self, account: Account, run: str, plan: Plan) -> None:
        """Raise `BudgetError` if `charge_round` would, so that no training is wasted."""
        caps, entries = self._read()
        _admit(_next_round(entries, account, run, plan, None), entries, caps)

    def charge_round(
        self, account: Account, run: str, plan: Plan, noised_count: float | None = None
    ) -> Entry:
        """Pay for one more round of a run. The run keeps its first round's ``noised_count``."""
        with storage.locked(self.path):
            caps, entries = self._read()
            entry = _next_round(entries, account, run, plan, noised_count)
            self._write(caps, _admit(entry, entries, caps))
        return entry

    def charge_records(self, dataset: str, plan: Plan) -> None:
        """Pay for devices to noise each record of a data set once.

        More records cost nothing more. If the plan changes, a record may have met each device at
        its weakest setting, so that is what the data set is charged.
        """
        with storage.locked(self.path):
            caps, entries = self._read()
            if earlier := _find(entries, Account.DEVICE, dataset):
                plan = _weakest(earlier.plan, plan)
            entry = Entry(Account.DEVICE, dataset, plan, 0, _now())
            self._write(caps, _admit(entry, entries, caps))

    def _read(self) -> tuple[Caps, list[Entry]]:
        if not self.path.exists():
            return Caps(), []
        document = storage.read_document(self.path, _KIND, _VERSION)
        try:
            epsilons = document["caps"]["epsilons"]
            caps = Caps(
                {Account(name): checks.epsilon(cap) for name, cap in epsilons.items()},
                checks.delta(document["caps"]["delta"]),
            )
            return caps, [_parse_entry(**fields) for fields in document["entries"]]
        except (AttributeError, KeyError, TypeError, ValueError):
            raise storage.damaged(self.path, _KIND) from None

    def _write(self, caps: Caps, entries: list[Entry]) -> None:
        fields = {"caps": asdict(caps), "entries": [asdict(entry) for entry in entries]}
        storage.write_document(self.path, _KIND, _VERSION, fields)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _find(entries: list[Entry], account: Account, name: str) -> Entry | None:
    return next((e for e in entries if (e.account, e.name) == (account, name)), None)


def _next_round(
    entries: list[Entry], account: Account, run: str, plan: Plan, noised_count: float | None
) -> Entry:
    entry = _find(entries, account, run) or Entry(account, run, plan, 0, _now(), noised_count)
    if entry.plan != plan:
        raise BudgetError(
            f"The {account} noise settings have changed since run {run} began, and its budget "
            "covers only the first ones. Restore them, or start a new run."
        )
    if entry.rounds_used >= plan.rounds:
        raise BudgetError(
            f"Run {run} has used all {plan.rounds} rounds that its {account} budget of epsilon "
            f"{plan.epsilon:g} covers; repeated and failed rounds count. For a longer run, raise "
            "`rounds` in the noise settings."
        )
    return replace(entry, rounds_used=entry.rounds_used + 1, charged_at=_now())


def _weakest(earlier: Plan, plan: Plan) -> Plan:
    weaker = {
        name: release
        for name, release in earlier.once.items()
        if name not in plan.once or release.multiplier < plan.once[name].multiplier
    }
    costlier = {name: e for name, e in earlier.labels.items() if e > plan.labels.get(name, 0)}
    return replace(plan, once={**plan.once, **weaker}, labels={**plan.labels, **costlier})


def _admit(entry: Entry, entries: list[Entry], caps: Caps) -> list[Entry]:
    """Return the entries with this one as the newest, if its account's cap allows it."""
    account = entry.account
    admitted = [*(e for e in entries if (e.account, e.name) != (account, entry.name)), entry]
    if account in caps.epsilons:
        total = total_epsilon((e for e in admitted if e.account == account), caps.delta)
        if not total <= caps.epsilons[account]:
            raise BudgetError(
                f"This release would bring the node's lifetime {account} epsilon to {total:.4g} "
                f"at delta {caps.delta:g}, past its cap of {caps.epsilons[account]:g}. Only the "
                f"node's operator can raise {PREFIX}{account}, in node config."
            )
    return admitted


def _statement(shown: Entry, entries: list[Entry], caps: Caps) -> Statement:
    return Statement(
        account=shown.account,
        protects=shown.account.protects,
        run=shown.name,
        charged_at=shown.charged_at,
        rounds_used=shown.rounds_used,
        rounds=shown.plan.rounds,
        run_epsilon=total_epsilon([shown], shown.plan.delta),
        run_budget=shown.plan.epsilon,
        run_delta=shown.plan.delta,
        runs=len(entries),
        lifetime_epsilon=total_epsilon(entries, caps.delta),
        lifetime_delta=caps.delta,
        cap=caps.epsilons.get(shown.account),
        shared_noise=any(entry.plan.shared_over > 1 for entry in entries),
    )


def _parse_entry(account: str, plan: dict[str, Any], rounds_used: int, **rest: Any) -> Entry:
    parsed = Plan(
        checks.epsilon(plan["epsilon"]),
        checks.delta(plan["delta"]),
        checks.count("rounds", plan["rounds"], 0),
        plan["each_round"] and _parse_gaussian(**plan["each_round"]),
        {name: _parse_gaussian(**fields) for name, fields in plan["once"].items()},
        {name: checks.number("labels", e, 0, 1e6) for name, e in plan["labels"].items()},
        checks.count("shared_over", plan["shared_over"]),
    )
    used = checks.count("rounds_used", rounds_used, 0)
    return Entry(account=Account(account), plan=parsed, rounds_used=used, **rest)


def _parse_gaussian(multiplier: float, count: int, sample_rate: float) -> Gaussian:
    return Gaussian(
        checks.number("multiplier", multiplier, 1e-9, 1e18),
        checks.count("count", count),
        checks.number("sample_rate", sample_rate, 1e-9, 1),
    )
