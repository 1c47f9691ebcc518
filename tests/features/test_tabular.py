"""Every statistic, and the pooling of notes, against a slow reference."""

import itertools
import statistics
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import find_peaks

from forechart.features import tabular as features_module
from forechart.features.history import History
from forechart.features.signals import SIGNAL, Signal, readable_name, signal_indices
from forechart.features.sweep import STATISTICS
from forechart.features.tabular import TabularFeatures, note_dimensions
from forechart.models.haim.settings import HaimSettings
from support import event, moments_at, note, stay, timeline_of

SIGNALS = [Signal(key=f"{code} []", code=code, kind="lab", name=code, numeric=True, static=False) for code in "xy"]
FEATURES = TabularFeatures(
    History(signals=SIGNALS, windows=["3h", "stay"], lookback="1h", statistics=STATISTICS), [], None
)


def slow_statistics(results, now):
    if not results:
        return {"count": 0}
    times, values = zip(*results, strict=True)
    changes = [later - earlier for earlier, later in itertools.pairwise(values)]
    found = {
        "count": len(values),
        "sum": sum(values),
        "minimum": min(values),
        "maximum": max(values),
        "mean": statistics.mean(values),
    }
    found |= {
        "first": values[0],
        "latest": values[-1],
        "hours since latest": now - times[-1],
        "peaks": len(find_peaks(values)[0]),
    }
    if changes:
        sizes = [abs(change) for change in changes]
        found |= {
            "variance": statistics.pvariance(values),
            "mean change": statistics.mean(changes),
            "last minus first": values[-1] - values[0],
        }
        found |= {
            "mean absolute change": statistics.mean(sizes),
            "largest change": max(sizes),
            "total absolute change": sum(sizes),
        }
    if len(set(times)) > 1:
        found["slope per hour"] = statistics.linear_regression(times, values).slope
    return found


results = st.tuples(
    st.sampled_from("pq"),
    st.sampled_from("xy"),
    st.integers(0, 9),
    st.sampled_from([0, 0, 2, 5]),
    st.sampled_from([-2.0, 0.0, 1.0, 1.5, 9000.0]),
)


@settings(max_examples=150)
@given(
    st.lists(results, max_size=30),
    st.lists(
        st.tuples(st.sampled_from("pq"), st.integers(0, 15), st.sampled_from(["a", None])), min_size=1, max_size=6
    ),
    st.sampled_from([1, 2**24]),
)
def test_every_statistic_equals_the_slow_reference(drawn, asked, block):
    events = [event(code, at, value, known=at + delay, subject=subject) for subject, code, at, delay, value in drawn]
    timeline = timeline_of(events, [stay("a", 4, None)], shards=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(features_module, "_CELLS_PER_BLOCK", block)
        moments = pl.concat([moments_at(now, stay=named, subject=subject) for subject, now, named in asked])
        matrix = FEATURES.rows(timeline, moments).dense
        for some, own in (block for charts in timeline.charts(moments) for block in FEATURES.blocks(charts)):
            np.testing.assert_array_equal(own.dense, matrix[some["row"].to_numpy()])
    for (subject, now, named), row in zip(asked, matrix, strict=True):
        expected = {}
        since = {"": -1, ", last 3h": now - 3, ", this stay": 2.5 if named and subject == "p" and now >= 4 else -1}
        for code, (window, after) in itertools.product("xy", since.items()):
            known = sorted(
                (at, delay, value)
                for s, c, at, delay, value in drawn
                if (s, c) == (subject, code) and after < at <= now - delay
            )
            expected |= {
                f"{code}: {name}{window}": value
                for name, value in slow_statistics([(at, value) for at, _, value in known], now).items()
            }
        np.testing.assert_allclose(
            row, [expected.get(column.name, np.nan) for column in FEATURES.columns], rtol=1e-5, atol=1e-5
        )


def test_notes_are_pooled_by_type_with_later_ones_weighing_more(forecast_run):
    features = forecast_run.model("haim").estimator.tabular
    texts = ["Acute kidney injury. " * 15, "Stable.", "Pain is controlled."]
    events = [note(text, 10 * at, "nursing") for at, text in enumerate(texts, 1)] + [
        note("Of an old stay.", -900, "nursing")
    ]
    matrix = features.rows(timeline_of(events, [stay("a", 0, None)]), moments_at(5, 25, 35, stay="a")).dense
    pooled = matrix[:, [column.source == "Nursing notes" for column in features.columns]]
    assert np.isnan(pooled[0]).all()
    for row, count in ((1, 2), (2, 3)):
        chunks = [
            (rank, chunk)
            for rank, own in enumerate(features.notes.vectors(texts[:count]), 1)
            for chunk in own.vectors.astype(float)
        ]
        expected = (
            np.average([chunk for _, chunk in chunks], axis=0, weights=[rank for rank, _ in chunks])
            @ features.notes.projection
        )
        np.testing.assert_allclose(pooled[row], expected, atol=1e-5)


def test_windows_suit_the_datas_time_scale(forecast_run, screening_run):
    from forechart.study.section import duration

    def lengths(run, name):
        return [duration(window) for window in run.model(name).estimator.tabular.history.windows if window != "stay"]

    assert max(lengths(forecast_run, "haim")) <= timedelta(days=3)
    assert min(lengths(screening_run, "tabular")) >= timedelta(days=30)


def test_features_have_readable_names(screening_run):
    names = {column.name for column in screening_run.model("fusion").estimator.tabular.columns}
    assert {
        "Essential (primary) hypertension (I10): count",
        "Head or face injury: count",
        "Emergency visit: count",
        "Imaging, upper limb: count",
        "Imaging out of hours: count",
        "Heart rate, bpm: maximum",
        "Area deprivation",
        "Radiology notes: text pattern 1",
    } <= names
    assert not [
        name
        for name in names
        if any(word in name.lower() for word in ("abuse", "assault", "perpetrator", "social", "race"))
    ]


def test_only_a_large_study_or_one_with_terms_projects_its_note_vectors():
    def kept(moments, text="vectors", **settings):
        return note_dimensions(HaimSettings(family="haim", text=text, **settings), moments, labels=1, whole_columns=384)

    assert (kept(500), kept(50_000), kept(500, ["terms", "vectors"])) == (None, 64, 64)
    assert (kept(500, note_dimensions=8), kept(50_000, note_dimensions="all")) == (8, None)


def test_a_censored_result_counts_as_a_number_and_not_as_words():
    results = [(55.0, None), (40.0, "<40"), (90.0, ">90"), (None, "Hemolyzed")]
    events = timeline_of([event("x", at, value, text=text) for at, (value, text) in enumerate(results)]).select()
    assert events.select(SIGNAL)["signal"].to_list() == ["x []", "x []", "x []", "x = hemolyzed"]
    assert signal_indices(events, SIGNALS).tolist() == [0, 0, 0, -1]


def test_a_note_type_is_shown_with_its_abbreviations_in_capitals():
    shown = ["ED provider notes", "MICU H&P", "Patient ed", "Education", "Respiratory"]
    assert [readable_name(f"NOTE/{name.lower()}", {}) for name in shown] == shown
