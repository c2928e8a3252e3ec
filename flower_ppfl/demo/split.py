"""Share recordings out among the server and five factories, so that no sample serves twice.

In every recording, the first 4% is the server's, the rest of the first half is for the factories'
training, and the second half is for their tests. Training windows never overlap, so that a record's
epsilon is that of its samples. The server's and the test windows claim no epsilon, and may.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.demo.source import Source
from flower_ppfl.errors import DataError
from flower_ppfl.records import Readings

FACTORIES = 5
RECORDS_PER_CLASS = 250
"""What a factory has of each class to test on, and the most that it has to train on."""
_SERVER_RECORDS_PER_CLASS = 10
_SERVER, _TRAIN, _TEST = (0.0, 0.04), (0.04, 0.5), (0.5, 1.0)


@dataclass(frozen=True)
class Examples:
    """Records in their own units, with the index of each one's class."""

    values: NDArray[np.float64]
    labels: NDArray[np.int64]


@dataclass(frozen=True)
class Split:
    """Who holds which records. The lists go by factory."""

    server: Examples
    train: list[Examples]
    test: list[Examples]


@dataclass(frozen=True)
class _Holding:
    """One of ``shares`` equal parts of a recording."""

    recording: Readings
    share: int = 0
    shares: int = 1

    def stretch(self, span: tuple[float, float]) -> NDArray[np.float64]:
        start, stop = (int(len(self.recording.values) * edge) for edge in span)
        return np.array_split(self.recording.values[start:stop], self.shares)[self.share]


def split(source: Source) -> Split:
    """Give each factory other fault sizes or loads, and the server the first of each class."""
    dealt = [_deal(recordings) for recordings in source.recordings.values()]
    factories = list(zip(*dealt, strict=True))
    server = [[_Holding(recordings[0])] for recordings in source.recordings.values()]
    return Split(
        _examples(source, server, _SERVER, _SERVER_RECORDS_PER_CLASS),
        [_examples(source, holdings, _TRAIN, RECORDS_PER_CLASS) for holdings in factories],
        [_examples(source, holdings, _TEST, RECORDS_PER_CLASS) for holdings in factories],
    )


def unseen_samples(source: Source, label: str, records: int) -> NDArray[np.float64]:
    """Return raw samples on which nobody has trained, for at most so many whole records."""
    samples = _Holding(source.recordings[label][0]).stretch(_TEST)
    return samples[: min(records, len(samples) // source.window) * source.window]


def pooled(parts: Sequence[Examples]) -> Examples:
    return Examples(
        np.concatenate([part.values for part in parts]),
        np.concatenate([part.labels for part in parts]),
    )


def _deal(recordings: Sequence[Readings]) -> list[list[_Holding]]:
    """Return what each factory holds of one class. Too few recordings are cut in time."""
    if len(recordings) >= FACTORIES:
        return [
            [_Holding(recordings[index]) for index in group]
            for group in _groups(len(recordings), FACTORIES)
        ]
    return [
        [_Holding(recording, share, len(group))]
        for recording, group in zip(recordings, _groups(FACTORIES, len(recordings)), strict=True)
        for share in range(len(group))
    ]


def _groups(items: int, groups: int) -> list[range]:
    return [range(items * i // groups, items * (i + 1) // groups) for i in range(groups)]


def _examples(
    source: Source, by_class: Sequence[Sequence[_Holding]], span: tuple[float, float], count: int
) -> Examples:
    values = [
        np.concatenate(
            [
                _records(source, holding, span, len(group))
                for holding, group in zip(holdings, _groups(count, len(holdings)), strict=True)
                if group
            ]
        )
        for holdings in by_class
    ]
    labels = np.repeat(np.arange(len(values)), [len(records) for records in values])
    return Examples(np.concatenate(values), labels)


def _records(
    source: Source, holding: _Holding, span: tuple[float, float], count: int
) -> NDArray[np.float64]:
    """Return records from evenly spaced, distinct windows. Training gets as many as fit apart."""
    samples = holding.stretch(span)
    if span == _TRAIN:
        count = max(1, min(count, len(samples) // source.window))
    last_start = len(samples) - source.window
    if last_start < count - 1:
        raise DataError(
            f"{holding.recording.source} is too short for the demo: {len(samples)} of its "
            f"{len(holding.recording.values)} samples would have to give {count} different "
            "records. Use whole recordings."
        )
    starts = np.arange(count) * last_start // max(1, count - 1)
    return source.records(samples[starts[:, None] + np.arange(source.window)])
