"""What became of the readings of a file, for the operator's eyes."""

from collections import Counter
from dataclasses import dataclass, field

from flower_ppfl.records.names import counted, quoted


@dataclass
class Summary:
    """What became of the readings, counted for each device and added up."""

    #: New records in the store.
    stored: int = 0
    #: Rows or windows that were there already.
    duplicates: int = 0
    #: Rows or windows that a cleaning step left out.
    dropped: int = 0
    #: Rows or windows that wait in the collector for their block to fill, from any file so far.
    held_back: int = 0
    held_back_by_label: Counter[str | None] = field(default_factory=Counter)
    #: Stored records that had no label, and now have.
    labelled: int = 0
    #: Rows or windows that were not noised, as they have no label and could not get one later.
    unlabelled: int = 0
    #: Records whose line was half written, and that now have all of it.
    completed: int = 0
    #: Records whose line was half written when they were anchored, and that stay so.
    incomplete: int = 0
    #: How many values of each signal device noise clipped. No noise protects this, so store none.
    clipped: Counter[str] = field(default_factory=Counter)
    #: Whether windows were left out, so that none overlap under device noise.
    thinned: bool = False
    #: Those of the new records that take the place of voided ones.
    replaced: int = 0

    @property
    def took_any(self) -> bool:
        """Whether any row was stored, or was there already."""
        known = self.duplicates + self.labelled + self.completed + self.incomplete
        return bool(self.stored or known)

    def add(self, later: "Summary") -> None:
        """Count what became of later readings too."""
        totals = {name: value + vars(later)[name] for name, value in vars(self).items()}
        vars(self).update(totals, thinned=self.thinned or later.thinned)
        self.held_back, self.held_back_by_label = later.held_back, later.held_back_by_label

    def remarks(self) -> list[str]:
        """Say what happened, besides what was stored or held back."""
        clipped = f"{counted(self.clipped.total(), 'value')} outside the bounds"
        remarks = (
            (self.replaced, f"{self.replaced:,} in place of voided ones"),
            (self.duplicates, f"{self.duplicates:,} already stored"),
            (self.labelled, f"{counted(self.labelled, 'label')} added"),
            (self.completed, f"{self.completed:,} completed"),
            (self.incomplete, f"{self.incomplete:,} anchored while half written, and left so"),
            (self.dropped, f"{self.dropped:,} dropped for missing readings"),
            (self.unlabelled, f"{self.unlabelled:,} left out until they come with a label"),
            (self.clipped.total(), f"{clipped} clipped ({_listed(self.clipped.most_common())})"),
            (self.thinned, "windows thinned out, so that no reading is noised twice"),
        )
        return [remark for applies, remark in remarks if applies]

    def held_back_remark(self) -> str:
        """Say what waits for its block, if anything."""
        if not self.held_back:
            return ""
        labels = _listed(self.held_back_by_label.most_common(), "label ")
        return (
            f"{self.held_back:,} held back, as they fill no block ({labels}). "
            "To store them, ingest their files again together with later ones."
        )


def _listed(counts: list[tuple[str, int]] | list[tuple[str | None, int]], kind: str = "") -> str:
    parts = [
        f"{count:,} of {kind}{quoted(name)}" if name else f"{count:,} without a label"
        for name, count in counts[:20]
    ]
    return ", ".join(parts) + (", ..." if len(counts) > 20 else "")
