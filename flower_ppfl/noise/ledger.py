"""A node's durable record of the privacy that it has spent."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import flower_ppfl.noise.checks as checks
from flower_ppfl.core import storage
from flower_ppfl.errors import BudgetError, BudgetSpentError, StorageError
from flower_ppfl.noise.caps import PREFIX, Caps
from flower_ppfl.noise.gaussian import Gaussian
from flower_ppfl.noise.spending import Account, Entry, SpendingPlan, total_epsilon

_KIND, _VERSION = "ledger", 2


@dataclass(frozen=True)
class Statement:
    """One account's spending, in one run and in the node's lifetime.

    A run is a training, with all that resumed it. For device noise it is a data set.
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
    neighbours: str
    """The change that the epsilons above bound."""
    run_replacement_epsilon: float
    lifetime_replacement_epsilon: float
    """For replacing, which differs only under DP-SGD. Compare the accounts by these."""
    overlap: int
    """The most records that held one reading. The epsilons are for all of them together."""


@dataclass
class _Contents:
    caps: Caps = field(default_factory=Caps)
    entries: list[Entry] = field(default_factory=list)
    started: bool = False
    """Whether the operator has confirmed that no earlier ledger was lost."""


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
        caps, contents = Caps.from_node_config(node_config), ledger._read()
        if caps.epsilons and not contents.started:
            raise BudgetError(
                f"This node has a cap, but no started ledger in {ledger.folder}. If the folder was "
                "lost, restore it: a new ledger forgets what was spent. If the node or its cap is "
                f"new, run `flower-ppfl budget --start --node {shlex.quote(str(ledger.folder))}`."
            )
        if contents.caps != caps:
            with ledger._changing() as contents:
                contents.caps = caps
        return ledger

    def start(self) -> None:
        """Confirm that the node has spent no more than this ledger holds. A cap needs it."""
        with self._changing() as contents:
            contents.started = True

    def caps(self) -> Caps:
        """Return the operator's lifetime caps."""
        return self._read().caps

    def has_device_noise(self) -> bool:
        """Return whether any of the node's records have been noised at their source."""
        return any(entry.account is Account.DEVICE for entry in self._read().entries)

    def statements(self, run: str | None = None) -> list[Statement]:
        """Return a statement for each account that has been charged.

        Given a training's id, they are about that one, and leave out accounts that it did not use.
        Device noise belongs to no training, so its statement is always about the last data set.
        """
        contents = self._read()
        shown = {
            entry.account: entry
            for entry in contents.entries
            if run in (None, entry.name) or entry.account is Account.DEVICE
        }
        return [_statement(shown[account], contents) for account in Account if account in shown]

    def check_cap(self, account: Account) -> None:
        """Raise `BudgetError` if the account is already past its cap."""
        _require_within_cap(self._read(), account)

    def check_round(self, account: Account, run: str, plan: SpendingPlan) -> None:
        """Raise `BudgetError` if `charge_round` would, so that no training is wasted."""
        contents = self._read()
        _admit(_next_round(contents.entries, account, run, plan, None), contents)

    def charge_round(
        self, account: Account, run: str, plan: SpendingPlan, noised_count: float | None = None
    ) -> Entry:
        """Pay for one more round of a training, which keeps its first round's ``noised_count``."""
        with self._changing() as contents:
            entry = _next_round(contents.entries, account, run, plan, noised_count)
            _admit(entry, contents)
        return entry

    def charge_records(self, dataset: str, plan: SpendingPlan) -> None:
        """Pay for devices to noise each record of a data set once.

        More records cost nothing more. If the plan changes, a record may have met each device at
        its weakest setting, so that is what the data set is charged.
        """
        with self._changing() as contents:
            entry = Entry(Account.DEVICE, dataset, plan, 0, _now())
            if earlier := _find(contents.entries, Account.DEVICE, dataset):
                entry = replace(earlier, plan=_weakest(earlier.plan, plan), charged_at=_now())
            _admit(entry, contents)

    def record_overlap(self, dataset: str, *, windows: int, block: int = 1) -> None:
        """Raise the figures of a store in which up to ``windows`` records hold one reading.

        That spending has happened, so no cap refuses it.
        """

        def raised(entry: Entry) -> Entry:
            noised_here = entry.account is Account.DEVICE and f"{entry.name} ".startswith(
                f"{dataset} "
            )
            if windows < 2 or not (noised_here or entry.may_overlap):
                return entry
            return replace(
                entry, overlap=max(entry.overlap, windows), block=max(entry.block, block)
            )

        if any(raised(entry) != entry for entry in self._read().entries):
            with self._changing() as contents:
                contents.entries = list(map(raised, contents.entries))

    @contextmanager
    def _changing(self) -> Iterator[_Contents]:
        with storage.locked(self.path):
            contents = self._read()
            yield contents
            storage.write_document(self.path, _KIND, _VERSION, asdict(contents))

    def _read(self) -> _Contents:
        if not self.path.exists():
            return _Contents()
        try:
            document = self._document()
            epsilons = document["caps"]["epsilons"]
            caps = Caps(
                {Account(name): checks.epsilon(cap) for name, cap in epsilons.items()},
                checks.delta(document["caps"]["delta"]),
            )
            entries = [_parse_entry(**fields) for fields in document["entries"]]
            return _Contents(caps, entries, checks.flag("started", document["started"]))
        except (AttributeError, KeyError, TypeError, ValueError):
            raise storage.damaged(self.path, _KIND) from None

    def _document(self) -> dict[str, Any]:
        try:
            document = storage.read_document(self.path, _KIND, 1)
        except StorageError:
            return storage.read_document(self.path, _KIND, _VERSION)
        for entry in document["entries"]:
            entry["may_overlap"] = entry["account"] == Account.DP_SGD
        return document | {"started": True}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _find(entries: list[Entry], account: Account, name: str) -> Entry | None:
    return next((e for e in entries if (e.account, e.name) == (account, name)), None)


def _next_round(
    entries: list[Entry], account: Account, run: str, plan: SpendingPlan, noised_count: float | None
) -> Entry:
    entry = _find(entries, account, run) or Entry(account, run, plan, 0, _now(), noised_count)
    if entry.plan != plan:
        raise BudgetError(
            f"The {account} noise settings have changed since training {run} began, and its "
            "budget covers only the first ones. Restore them, or start a new training."
        )
    if entry.rounds_used >= plan.rounds:
        raise BudgetSpentError(
            f"Training {run} has used all {plan.rounds} rounds that its {account} budget of "
            f"epsilon {plan.epsilon:g} covers; repeated, failed and resumed rounds count. For "
            "more, start a new training with larger `rounds` in the noise settings."
        )
    return replace(entry, rounds_used=entry.rounds_used + 1, charged_at=_now())


def _weakest(earlier: SpendingPlan, plan: SpendingPlan) -> SpendingPlan:
    weaker = {
        name: release
        for name, release in earlier.once.items()
        if name not in plan.once or release.multiplier < plan.once[name].multiplier
    }
    costlier = {name: e for name, e in earlier.labels.items() if e > plan.labels.get(name, 0)}
    return replace(plan, once={**plan.once, **weaker}, labels={**plan.labels, **costlier})


def _admit(entry: Entry, contents: _Contents) -> None:
    """Make this the newest entry, and raise if its account's cap does not allow it."""
    key = entry.account, entry.name
    contents.entries = [*(e for e in contents.entries if (e.account, e.name) != key), entry]
    _require_within_cap(contents, entry.account)


def _require_within_cap(contents: _Contents, account: Account) -> None:
    caps = contents.caps
    if account in caps.epsilons:
        total = total_epsilon((e for e in contents.entries if e.account == account), caps.delta)
        if not total <= caps.epsilons[account]:
            raise BudgetSpentError(
                f"This release would bring the node's lifetime {account} epsilon to {total:.4g} "
                f"at delta {caps.delta:g}, past its cap of {caps.epsilons[account]:g}. Only the "
                f"node's operator can raise {PREFIX}{account}, in node config."
            )


def _statement(shown: Entry, contents: _Contents) -> Statement:
    caps, entries = contents.caps, [e for e in contents.entries if e.account == shown.account]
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
        neighbours=shown.account.neighbours,
        run_replacement_epsilon=total_epsilon([shown], shown.plan.delta, replacing=True),
        lifetime_replacement_epsilon=total_epsilon(entries, caps.delta, replacing=True),
        overlap=max(entry.overlap for entry in entries),
    )


def _parse_entry(account: str, plan: dict[str, Any], rounds_used: int, **rest: Any) -> Entry:
    parsed = SpendingPlan(
        checks.epsilon(plan["epsilon"]),
        checks.delta(plan["delta"]),
        checks.count("rounds", plan["rounds"], 0),
        plan["each_round"] and _parse_gaussian(**plan["each_round"]),
        {name: _parse_gaussian(**fields) for name, fields in plan["once"].items()},
        {name: checks.number("labels", e, 0, 1e6) for name, e in plan["labels"].items()},
        checks.count("shared_over", plan["shared_over"]),
    )
    used = checks.count("rounds_used", rounds_used, 0)
    rest |= {name: checks.count(name, rest.get(name, 1)) for name in ("overlap", "block")}
    return Entry(account=Account(account), plan=parsed, rounds_used=used, **rest)


def _parse_gaussian(multiplier: float, count: int, sample_rate: float, **_: int) -> Gaussian:
    """A plan is for one record, whatever else the file says of the neighbours."""
    return Gaussian(
        checks.number("multiplier", multiplier, 1e-9, 1e18),
        checks.count("count", count),
        checks.number("sample_rate", sample_rate, 1e-9, 1),
    )
