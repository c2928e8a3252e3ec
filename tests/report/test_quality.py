import math

import numpy as np
import pytest
from flwr.app import MetricRecord, RecordDict
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords
from hypothesis import given
from hypothesis import strategies as st

from flower_ppfl.quality import MAX_CLASSES, assess, confusion_metrics, describe

CLASSES = ["normal", "worn", "burnt"]


def test_flowers_weighted_mean_gives_the_rates_of_the_pooled_records():
    generator = np.random.default_rng(0)
    sites = [generator.integers(kinds, size=(2, n)) for kinds, n in [(3, 500), (2, 31), (3, 7)]]
    replies = []
    for site in sites:
        counts = np.zeros((3, 3), int)
        np.add.at(counts, tuple(site), 1)
        metrics = {"n": site.shape[1], **confusion_metrics(CLASSES, counts.tolist())}
        replies.append(RecordDict({"metrics": MetricRecord(metrics)}))
    quality = assess(dict(aggregate_metricrecords(replies, "n")))
    truth, guess = np.hstack(sites)
    assert quality.accuracy == pytest.approx((truth == guess).mean())
    for index, one in enumerate(quality.classes):
        assert one.name == CLASSES[index]
        assert one.recall == pytest.approx((guess[truth == index] == index).mean())
        assert one.false_alarms == pytest.approx((guess[truth != index] == index).mean())


def test_the_log_sets_each_class_beside_guessing():
    assert describe(confusion_metrics(CLASSES, [[57, 3, 0], [10, 30, 0], [0, 0, 0]])) == [
        'Accuracy 87.0%. Always guessing "normal", the commonest class, gives 60.0%.',
        '  "normal": recall 95.0% (guessing: 100%), false alarms 25.0% (guessing: 100%)',
        '  "worn": recall 75.0% (guessing: 0%), false alarms 5.0% (guessing: 0%)',
        '  "burnt": no test records, false alarms 0.0% (guessing: 0%)',
    ]


@pytest.mark.parametrize(
    ("counts", "warning"),
    [
        ([[635, 0], [365, 0]], 'The model is no better than always guessing "normal".'),
        ([[0, 10], [0, 30]], 'The model is no better than always guessing "worn".'),
        ([[10, 50], [35, 5]], "The model is no better"),
        ([[600, 35], [323, 42]], "little or no better"),
        ([[970, 20], [1, 9]], "In accuracy the model is no better"),
        ([[9, 0], [0, 0]], "all of one class"),
        ([[50, 0, 0], [0, 45, 0], [5, 0, 0]], 'never finds "burnt"'),
    ],
)
def test_a_poor_model_is_called_that(counts, warning):
    assert warning in describe(confusion_metrics(CLASSES[: len(counts)], counts))[-1]


@pytest.mark.parametrize(
    "cells",
    [0.5, [], [1.0], [0.5, 0.25, 0.25], [5, 1, 2, 9], [math.nan] * 4, [2, -1, 0, 0], [0] * 4],
)
def test_another_apps_metrics_are_not_described(cells):
    assert describe({"accuracy": 0.5, "confusion": cells}) == describe({"accuracy": 0.5}) == []


@given(st.dictionaries(st.text().map("share/1/".__add__) | st.text(), st.floats()))
def test_no_name_breaks_a_line_of_the_log(metrics):
    lines = describe({**metrics, "share/0/a\nb\x1b[2J": 1, "confusion": [0.5, 0, 0, 0.5]})
    assert len("\n".join(lines).splitlines()) == 3
    assert "\x1b" not in "".join(lines)


def test_the_most_classes_and_the_longest_names_fit_a_reply():
    names = [f"{index}{'故' * 190}" for index in range(MAX_CLASSES)]
    metrics = confusion_metrics(names, np.eye(MAX_CLASSES, dtype=int).tolist())
    assert max(len(name.encode()) for name in metrics) <= 256
    assert sum(np.size(value) for value in metrics.values()) + 3 <= 65_536
    assert describe(metrics)[-1].endswith("the other 235.")
