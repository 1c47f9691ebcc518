"""A leak check for notes: does the wording of one note type almost decide the outcome?"""

import numpy as np
from sklearn.metrics import roc_auc_score

from forechart.features.tabular import TabularFeatures
from forechart.models.haim.learners import Linear, Outcomes
from forechart.models.haim.search import FeatureSet, grouped_folds

_DECISIVE_AUROC = 0.95
_MAX_MOMENTS = 5000
_MIN_GROUPS_PER_CLASS = 20


def note_leak_warnings(features: TabularFeatures, part: FeatureSet, outcomes: Outcomes, seed: int) -> list[str]:
    """Return a warning for each note type whose wording alone separates the classes."""
    warnings = []
    for name in features.notes.names if features.notes else ():
        columns = np.flatnonzero([column.source == name for column in features.columns])
        has_note = ~np.isnan(part.matrix[:, columns[0]])
        rows = np.flatnonzero(has_note & (outcomes >= 0))
        rows = np.random.default_rng(seed).permutation(rows)[:_MAX_MOMENTS]
        sample = FeatureSet(part.matrix[np.ix_(rows, columns)], part.groups[rows], np.ones(len(rows)))
        if not sample.has_enough_per_class(outcomes[rows], _MIN_GROUPS_PER_CLASS):
            continue
        auroc = _held_out_auroc(sample, outcomes[rows], seed)
        if auroc >= _DECISIVE_AUROC:
            warnings.append(f"Possible leak: the wording of '{name}' alone has an AUROC of {auroc:.2f}.")
    return warnings


def _held_out_auroc(sample: FeatureSet, outcomes: Outcomes, seed: int) -> float:
    """Fit a linear model to half of the groups, and return its AUROC on the other half."""
    train, test = grouped_folds(outcomes, sample.groups, 2, seed)[0]
    model = Linear.fit(sample.matrix[train], outcomes[train], {"C": 1}, sample.weights[train])
    return float(roc_auc_score(outcomes[test], model.predict(sample.matrix[test])))
