"""Finding a node that spoils rounds, by leaving half of the suspects out of the next one."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from flower_ppfl.core.protocol.server.groups import Groups, shuffled

# Failures beyond those that halving takes, before the search no longer counts as progress. With
# two spoilers among five nodes, only one of the ten cohorts of three is sound.
_SPARE_FAILURES = 8
_DRAWS = 100


@dataclass
class Search:
    """Nodes go by their identities. The search is on while there are suspects."""

    min_cohort: int
    suspects: set[bytes] = field(default_factory=set)
    cleared: set[bytes] = field(default_factory=set)
    _chosen: set[bytes] = field(default_factory=set)
    _absent: set[bytes] = field(default_factory=set)
    _spoiled: list[set[bytes]] = field(default_factory=list)
    """The cohorts that have failed since one last passed."""
    _blame: Counter[bytes] = field(default_factory=Counter)

    @property
    def wanted(self) -> list[bytes]:
        """The nodes that a sample should have, for the search to go on."""
        return [*self.suspects, *self.cleared] if self.suspects else []

    def choose(self, selected: Sequence[bytes], groups: Groups) -> list[bytes]:
        """Return those of the selected nodes that are to train."""
        self.suspects &= set(selected)
        if not self.suspects:
            self._chosen, self._absent = set(), set()
            return list(selected)
        cohort = self._next_cohort(selected, groups)
        # With several spoilers, halving can lead back to a cohort that is known to fail.
        for _ in range(_DRAWS):
            if self._is_final(cohort) or not any(known <= set(cohort) for known in self._spoiled):
                break
            cohort = shuffled(selected)[: self.min_cohort]
        self._chosen = set(cohort)
        return cohort

    def note_present(self, cohort: Collection[bytes]) -> None:
        """Stop counting on those that were chosen and gave no update, or all would wait on them."""
        absent = self._chosen.difference(cohort)
        self._absent |= absent
        self.suspects -= absent
        self.cleared -= absent

    def passed(self, cohort: Collection[bytes]) -> None:
        # Outside a search nobody counts as cleared: a node may go bad later.
        self.cleared = self.cleared | set(cohort) if self._chosen else set()
        self.suspects -= set(cohort)
        self._spoiled = []

    def failed(self, cohort: Collection[bytes]) -> tuple[bytes | None, bool]:
        """Return the spoiler if it is now known, and whether the search has got any further."""
        members = set(cohort)
        if len(uncleared := members - self.cleared) == 1:
            self.suspects, self._spoiled = set(), []
            return uncleared.pop(), True
        if not uncleared:
            self.cleared, uncleared = set(), members
        self.suspects = self.suspects & uncleared or uncleared
        self._blame.update(uncleared)
        is_new = members not in self._spoiled
        self._spoiled.append(members)
        involved = len(set().union(*self._spoiled))
        in_time = len(self._spoiled) <= math.log2(involved) + _SPARE_FAILURES
        return None, is_new and in_time and involved > self.min_cohort

    def _next_cohort(self, selected: Sequence[bytes], groups: Groups) -> list[bytes]:
        tested, spared = self._halves(groups)
        cleared = [node for node in selected if node in self.cleared]
        others = [n for n in shuffled(selected) if n not in self.suspects and n not in self.cleared]
        others.sort(key=lambda node: (node in self._absent, self._blame[node]))
        lacks_company = len(cleared) < self.min_cohort - 1
        if len(self.suspects) == 1 and lacks_company and len(selected) > self.min_cohort:
            tested, spared = [], tested  # Clear some nodes first, or its failure proves nothing.
        cohort = tested + cleared
        return cohort + (others + spared)[: max(0, self.min_cohort - len(cohort))]

    def _is_final(self, cohort: Collection[bytes]) -> bool:
        return len(set(cohort) - self.cleared) == 1

    def _halves(self, groups: Groups) -> tuple[list[bytes], list[bytes]]:
        """Split the suspects between groups while they are in several."""
        units = [part for group in groups if (part := [n for n in group if n in self.suspects])]
        if len(units) > 1:
            first = [node for unit in units[: len(units) // 2] for node in unit]
        else:
            first = shuffled(list(self.suspects))[: (len(self.suspects) + 1) // 2]
        return first, list(self.suspects.difference(first))
