"""A leak check for notes: does the wording of one note type, or the terms of all, almost decide the outcome?"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from forechart.features.rows import Columns, FeatureRows
from forechart.features.tabular import TabularFeatures
from forechart.models.estimator import POSSIBLE_LEAK
from forechart.models.haim.feature_set import FeatureSet
from forechart.models.linear import Linear, Outcomes
from forechart.models.sampling import grouped_folds

_DECISIVE_AUROC = 0.95
_MAX_MOMENTS = 5000
_MIN_GROUPS_PER_CLASS = 20


def note_leak_warnings(features: TabularFeatures, part: FeatureSet, outcomes: Outcomes, seed: int) -> list[str]:
    """Return a warning for each note type, and for the terms, if their wording alone separates the classes."""
    warnings = []
    for name, has_note, columns in _wordings(features, part.rows):
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(has_note & (outcomes >= 0)))[:_MAX_MOMENTS]
        if columns is None:
            wording = FeatureRows.of_terms(part.rows.terms[rows])
        else:
            wording = FeatureRows.of(part.rows.dense[np.ix_(rows, columns)])
        sample = FeatureSet(wording, part.groups[rows], np.ones(len(rows)))
        if not sample.has_enough_per_class(outcomes[rows], _MIN_GROUPS_PER_CLASS):
            continue
        auroc = _held_out_auroc(sample, outcomes[rows], seed)
        if auroc >= _DECISIVE_AUROC:
            warnings.append(f"{POSSIBLE_LEAK}the wording of {name} alone has an AUROC of {auroc:.2f}.")
    return warnings


def _wordings(features: TabularFeatures, rows: FeatureRows) -> Iterator[tuple[str, NDArray[np.bool_], Columns | None]]:
    """Yield each thing to audit: its name, the moments that have it, and its dense columns, or None for the terms."""
    for name in features.notes.names if features.notes else ():
        columns = np.flatnonzero([column.source == name for column in features.columns])
        yield f"'{name}'", ~np.isnan(rows.dense[:, columns[0]]), columns
    if features.terms:
        yield "the notes", np.diff(rows.terms.indptr) > 0, None


def _held_out_auroc(sample: FeatureSet, outcomes: Outcomes, seed: int) -> float:
    """Fit a linear model to half of the groups, and return its AUROC on the other half."""
    train, test = grouped_folds(outcomes, sample.groups, 2, seed)[0]
    model = Linear.fit(sample.rows.take(train), outcomes[train], {"C": 1}, sample.weights[train])
    return float(roc_auc_score(outcomes[test], model.predict(sample.rows.take(test))))
