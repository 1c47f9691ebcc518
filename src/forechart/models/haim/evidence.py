"""HAIM's evidence for one moment: its SHAP values, traced to signals, notes and passages."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from itertools import groupby, pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from forechart.features.history import PLAIN_FACT, Feature
from forechart.features.pooled_notes import PooledNotes
from forechart.features.rows import FeatureRows, Matrix
from forechart.features.signals import signal_indices
from forechart.features.sweep import LONG_AGO
from forechart.features.tabular import TabularFeatures
from forechart.features.wording import comparator_of, describe_number, describe_value
from forechart.models.evidence_rows import EvidenceRow, as_evidence, baseline_row, remainder_rows, strongest
from forechart.models.haim.learners import LabelModel
from forechart.models.term_evidence import Passages
from forechart.timeline import Charts

_MAX_NOTES = 6  # per moment and label; the others are summed
_ONE_RESULT = ("first", "latest", "minimum", "maximum")  # the statistics whose value is that of a result
_MIN_PULL = 1e-12  # so that a dimension's attribution is divided even if no note pulled it

Attributions = NDArray[np.float64]


def evidence(features: TabularFeatures, learned: dict[int, LabelModel], charts: Charts) -> pl.DataFrame:
    """Return each moment's evidence for each label: the baseline, and the strongest signals, notes and passages."""
    signals = _Signals(features, charts)
    notes = _Notes(features, features.notes, charts) if features.notes else None
    passages = Passages(features.terms, charts) if features.terms else None
    table: list[tuple[object, ...]] = []
    for moments, block in features.blocks(charts):
        for label, learner in learned.items():
            dense, terms, base = learner.attributions(block)
            for index, row in enumerate(moments["row"]):
                rows = [baseline_row(base[index]), *signals.evidence(row, block.dense[index], dense[index])]
                if notes:
                    rows += notes.evidence(row, block.dense[index], dense[index], label, learner)
                if passages:
                    rows += passages.evidence(row, _dense_row(terms, index))
                table += [(row, label, *cells) for cells in rows]
    return as_evidence(table)


def _dense_row(matrix: sparse.csr_array, index: int) -> Attributions:
    """Return one row of a sparse matrix, without the overhead of SciPy's indexing."""
    cells = slice(*matrix.indptr[index : index + 2])
    return np.bincount(matrix.indices[cells], matrix.data[cells], matrix.shape[1]).astype(np.float64, copy=False)


class _Signals:
    """The columns of each signal and clock, and the events that they sum up."""

    def __init__(self, features: TabularFeatures, charts: Charts) -> None:
        self._columns = [column for column in features.columns if column.modality != "notes"]  # these come first
        sizes = [len(list(same)) for _, same in groupby(self._columns, lambda column: column.signal or column.source)]
        self._edges = np.cumsum([0, *sizes])
        self._groups = [range(*ends) for ends in pairwise(self._edges.tolist())]
        self._signals = features.history.signals
        self._numbers = {signal.key: number for number, signal in enumerate(self._signals)}
        self._signals_by_name = Counter(signal.name for signal in self._signals)
        self._signal_of_event = signal_indices(charts.events, self._signals)
        self._times = charts.events["time"].to_physical().fill_null(LONG_AGO).to_numpy()
        self._values, self._texts = charts.events["numeric_value"].to_numpy(), charts.events["text_value"]
        is_censored = charts.events["numeric_value"].is_not_null() & self._texts.is_not_null()
        self._censored_signals = set(self._signal_of_event[is_censored.to_numpy()].tolist())
        self._ranges = {row: ends for row, *ends in charts.moments.select("row", "first", "stop").iter_rows()}
        self._latest_events = cache(self._find_latest_events)

    def evidence(self, row: int, values: Matrix, attributions: Attributions) -> list[EvidenceRow]:
        if not self._columns:
            return []
        shares = np.add.reduceat(attributions[: len(self._columns)], self._edges[:-1])
        named = strongest(shares)
        rows = [
            self._row(row, self._groups[one], values, attributions, share)
            for one, share in zip(named.tolist(), shares[named].tolist(), strict=True)
        ]
        return rows + remainder_rows(shares, named)

    def _row(self, row: int, columns: range, values: Matrix, attributions: Attributions, share: float) -> EvidenceRow:
        first, own = self._columns[columns.start], attributions[columns.start : columns.stop]
        driver = columns[own.argmax() if share > 0 else own.argmin()]
        if not first.signal:
            return EvidenceRow(
                first.modality, first.source, describe_value(self._columns[driver], values[driver]), share, []
            )
        number, name = self._numbers[first.signal], first.source
        if self._signals_by_name[name] > 1:
            name += f" (code {self._signals[number].code.rpartition('/')[2]})"
        latest = self._latest_events(row).get(number)
        comparator = partial(self._comparator, row, number, values)
        detail = "not recorded" if latest is None else _describe(self._columns, columns, driver, values, comparator)
        events = [] if latest is None else [latest]
        return EvidenceRow(first.modality, name, detail, share, events, signal=first.signal)

    def _comparator(self, row: int, signal: int, values: Matrix, column: int) -> str:
        """Return the "<" or ">" of the result that a column's value comes from, if that result is censored."""
        statistic = self._columns[column].statistic
        if statistic not in _ONE_RESULT or signal not in self._censored_signals:
            return ""
        seen = np.arange(*self._ranges[row])
        equal = seen[(self._signal_of_event[seen] == signal) & (self._values[seen] == values[column])]
        in_order = equal[np.argsort(self._times[equal], kind="stable")].tolist()
        return comparator_of(self._texts[in_order[0 if statistic == "first" else -1]]) if in_order else ""

    def _find_latest_events(self, row: int) -> dict[int, int]:
        """Return the latest event of each signal that the moment may see."""
        seen = np.arange(*self._ranges[row])
        seen = seen[np.argsort(self._times[seen], kind="stable")]
        return dict(zip(self._signal_of_event[seen].tolist(), seen.tolist(), strict=True))


def _describe(
    features: list[Feature], columns: range, driver: int, values: Matrix, comparator: Callable[[int], str]
) -> str:
    """Describe a signal that the chart has by the column that drove it, after its latest value or time."""
    if features[driver].statistic == PLAIN_FACT:
        return ""
    if len(columns) == 1 and features[driver].statistic == "latest":
        return comparator(driver) + describe_number(float(values[driver]))
    by_statistic = {features[column].statistic: column for column in columns}
    lead = by_statistic.get("latest", driver if values[driver] > 0 else by_statistic.get("hours since latest", driver))
    words = [
        describe_value(features[column], float(values[column]), comparator(column))
        for column in dict.fromkeys([lead, driver])
    ]
    is_summary = features[driver].statistic not in ("latest", "hours since latest", "count")
    return ", ".join(words) + (" in the whole record" if is_summary and features[driver].window is None else "")


class _Notes:
    """The notes of some charts, among which the SHAP values of their pooled vectors are divided."""

    def __init__(self, features: TabularFeatures, pooling: PooledNotes, charts: Charts) -> None:
        self._pooling, self._notes = pooling, pooling.encode(charts)
        self._texts = charts.events["text_value"]
        windows = np.column_stack(pooling.visible_ranges(self._notes, charts.moments))
        self._windows = dict(zip(charts.moments["row"], windows, strict=True))
        self._width, self._terms = len(features.columns), len(features.terms.terms) if features.terms else 0
        self._columns = np.arange(self._width - len(pooling.features), self._width).reshape(len(pooling.names), -1)
        self._chunk_scores: dict[tuple[int, int], NDArray[np.float32]] = {}  # by note and label
        self._encoded = cache(lambda text: pooling.vectors([text])[0])

    def evidence(
        self, row: int, values: Matrix, attributions: Attributions, label: int, learner: LabelModel
    ) -> list[EvidenceRow]:
        notes, names, rows = self._notes, self._pooling.names, []
        first, stop, since = self._windows[row]
        visible = first + np.flatnonzero(notes.times[first:stop] > since)
        shares = np.zeros(len(visible))
        for note_type, columns in enumerate(self._columns):
            if not attributions[columns].any():
                continue
            is_of_type = notes.types[visible] == note_type
            if notes.chunk_counts[visible[is_of_type]].any():
                shares[is_of_type] = self._divide(visible[is_of_type], attributions[columns], values[columns])
            else:
                rows.append(EvidenceRow("notes", names[note_type], "none read", attributions[columns].sum(), []))
        named = strongest(shares, _MAX_NOTES)
        for note, share in zip(visible[named].tolist(), shares[named], strict=True):
            chunk = self._telling_chunk(note, share, label, learner)
            rows.append(EvidenceRow("notes", names[notes.types[note]], chunk, share, [int(notes.rows[note])]))
        return rows + remainder_rows(shares, named)

    def _divide(self, of_type: NDArray[np.int64], attributions: Attributions, pooled: Matrix) -> Attributions:
        """Divide a note type's attributions among its notes.

        In each dimension, a note's part is in proportion to how far it pulled the pooled vector from the average note.
        """
        counts, centre = self._notes.chunk_counts[of_type], self._pooling.centre
        weights = np.arange(1, len(of_type) + 1) * counts  # as in the pooling
        offsets = self._notes.sums[of_type] / counts.clip(1)[:, None] - centre  # [notes, dimensions]
        pulls = (offsets * np.sign(pooled - centre)).clip(_MIN_PULL) * weights[:, None]
        shares: Attributions = (pulls / pulls.sum(0)) @ attributions
        return shares

    def _telling_chunk(self, note: int, share: float, label: int, learner: LabelModel) -> str:
        """Return the chunk that, as the only fact on a chart, moves the score furthest in the share's direction.

        It is empty if the model cannot tell the note's chunks apart.
        """
        text: str = self._texts[int(self._notes.rows[note])]
        if self._notes.chunk_counts[note] == 1:
            return text
        encoded = self._encoded(text)
        if (note, label) not in self._chunk_scores:
            dense = np.full((len(encoded.vectors), self._width), np.nan, np.float32)
            dense[:, self._columns[self._notes.types[note]]] = encoded.vectors @ self._pooling.projection
            no_terms = sparse.csr_array((len(dense), self._terms), dtype=np.float32)
            self._chunk_scores[note, label] = learner.predict(FeatureRows(dense, no_terms))
        scores = self._chunk_scores[note, label]
        start, stop = encoded.spans[(scores * np.sign(share)).argmax()]
        return text[start:stop] if np.ptp(scores) else ""
