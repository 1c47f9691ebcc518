from math import nan

import pytest

from forechart.features.history import PLAIN_FACT, Feature
from forechart.features.sweep import STATISTICS
from forechart.features.wording import describe_value


@pytest.mark.parametrize(
    ("statistic", "window", "kind", "value", "words"),
    [
        ("hours since latest", None, "medication", 5.049e4, "last ordered 5.8 years ago"),
        ("hours since latest", None, "lab", 0.5, "last measured 30 minutes ago"),
        ("count", "1y", "visit", 3, "recorded 3 times in the last 12 months"),
        ("count", "stay", "medication", 0, "not ordered in this stay"),
        ("mean", "3d", "lab", 141.0004, "average 141 in the last 3 days"),
        ("maximum", "1h", "lab", 123456.7, "highest 123,457 in the last hour"),
        ("minimum", None, "lab", 1e-5, "lowest 0.00001"),
        ("last minus first", "1d", "vital", -12, "fell by 12 in the last 24 hours"),
        ("variance", None, "lab", nan, "too few results"),
        ("latest", None, "lab", nan, "none recorded"),
        (PLAIN_FACT, None, "demographic", 0, "no"),
        ("in_stay", None, "", 72, "3 days into the stay"),
        ("age", None, "", 54, "54 years"),
        ("date", None, "", 18262, "01 Jan 2020"),
    ],
)
def test_a_value_in_words(statistic, window, kind, value, words):
    assert describe_value(Feature("", "events", "", statistic, window, kind), value) == words


def test_every_statistic_has_words_of_its_own():
    assert len({describe_value(Feature("", "events", "", name), 9.0) for name in STATISTICS}) == len(STATISTICS)
