"""The arrays of one round, on their way through the wrapped strategy."""

from collections.abc import Sequence
from functools import cached_property

from flwr.app import ArrayRecord

from flower_ppfl.errors import HiddenValueError
from flower_ppfl.flower_records import split_records, to_record, view_arrays
from flower_ppfl.strategies import hidden
from flower_ppfl.strategies.optimisers import conformed, widened
from flower_ppfl.strategies.run import Run


class Aggregation:
    """One round's mean, as it passes through the strategy's and Flower's aggregation.

    The mean is None where the server may not read it, and a stand-in then takes its place.
    """

    def __init__(self, run: Run) -> None:
        pending = run.training.pending
        assert pending is not None
        assert pending.model is not None
        self._run, self._mean, self._layout = run, pending.mean, pending.model.layout
        self.other_records: dict[str, ArrayRecord] = {}
        """The means of the ArrayRecords that the replies hold beside the model."""
        if self._mean is not None:
            self._mean, others = split_records(self._mean)
            self.other_records = {name: to_record(arrays) for name, arrays in others.items()}
        self._candidate = run.training.newest
        self._computed = False
        """Whether Flower was given arrays to compute on."""

    @cached_property
    def in_reply(self) -> ArrayRecord:
        """What each member's reply holds."""
        if self._mean is not None and self._run.options.needs_only_mean:
            return self._mean_record
        return hidden.hidden_arrays(self._layout, hidden.NODE_UPDATE)

    def for_flower(self, given: Sequence[ArrayRecord | None]) -> list[ArrayRecord]:
        """Return what Flower's aggregation gets in place of the arrays that it was given."""
        usual = _contents(self.in_reply)
        changed = any(record is None or _contents(record) != usual for record in given)
        if changed and hidden.source_of(self.in_reply):
            raise HiddenValueError(
                "The strategy changed the arrays in the replies, but the server has only their "
                "mean. Change the result of super()'s aggregation instead."
            )
        self._computed = changed or self._run.needs.optimises
        if changed:
            return [to_record(widened(view_arrays(record or ArrayRecord()))) for record in given]
        each = to_record(widened(self._mean or {})) if self._computed else ArrayRecord()
        return [each] * len(given)

    def from_flower(self, result: ArrayRecord | None) -> ArrayRecord | None:
        """Return the aggregate, given what Flower made of `for_flower`."""
        if result is None:
            return None
        if self._mean is None:
            return self._run.models.stand_in(self._candidate)
        if not self._computed:
            # Flower's noise wrapper adds in place, which needs float64 arrays.
            return (
                to_record(widened(self._mean))
                if self._run.needs.noising
                else self._mean_record.copy()
            )
        if self._run.needs.noising:
            return result
        restore = self._run.needs.optimises
        return to_record(conformed(view_arrays(result), self._mean, restore_buffers=restore))

    def with_model_dtypes(self, result: ArrayRecord | None) -> ArrayRecord | None:
        if result is None or self._mean is None:
            return result
        return to_record(conformed(view_arrays(result), self._mean, restore_buffers=False))

    def conclude(self, result: ArrayRecord | None) -> ArrayRecord | None:
        """Tell the session what the strategy returned, and return that in the model's dtypes."""
        if self._run.options.needs_only_mean:
            result = self.with_model_dtypes(result)
        self._run.models.aggregated(result)
        return result

    @cached_property
    def _mean_record(self) -> ArrayRecord:
        return to_record(self._mean or {})


def _contents(record: ArrayRecord) -> dict[str, object]:
    return {
        name: a.data.spec if isinstance(a.data, hidden.HiddenData) else a.data
        for name, a in record.items()
    }
