"""The leak audit of notes: does one note type's wording all but decide the outcome?"""

import numpy as np
from sklearn.metrics import roc_auc_score

from forechart.features.tabular import TabularFeatures
from forechart.models.haim.learners import Linear, Outcomes
from forechart.models.haim.search import FeatureSet, grouped_folds

_DECISIVE_AUROC = 0.95
_MAX_MOMENTS = 5000
_MIN_GROUPS_PER_CLASS = 20


def telling_note_types(features: TabularFeatures, part: FeatureSet, outcomes: Outcomes, seed: int) -> list[str]:
    """Warnings for note types whose wording alone separates the classes, in subjects that it was not fitted on."""
    warnings = []
    for name in features.notes.names if features.notes else ():
        columns = np.flatnonzero([column.source == name for column in features.columns])
        rows = np.flatnonzero(~np.isnan(part.matrix[:, columns[0]]) & (outcomes >= 0))
        rows = np.random.default_rng(seed).permutation(rows)[:_MAX_MOMENTS]
        sample, own = (
            FeatureSet(part.matrix[np.ix_(rows, columns)], part.groups[rows], np.ones(len(rows))),
            outcomes[rows],
        )
        if sample.has_enough_per_class(own, _MIN_GROUPS_PER_CLASS):
            inner, outer = grouped_folds(own, sample.groups, 2, seed)[0]
            scores = Linear.fit(sample.matrix[inner], own[inner], {"C": 1}, sample.weights[inner]).predict(
                sample.matrix[outer]
            )
            if (auroc := roc_auc_score(own[outer], scores)) >= _DECISIVE_AUROC:
                warnings.append(f"Possible leak: the wording of '{name}' alone has an AUROC of {auroc:.2f}.")
    return warnings
