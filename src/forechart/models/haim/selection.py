"""Choosing the columns that one label's trees read, for a model that has terms.

Among thousands of columns, trees with few positives split on noise. So they get those that go with the outcome on their
own, in a number that grows with the positives, and they try the strongest most often.
"""

import numpy as np
from numpy.typing import NDArray

from forechart.features.rows import Columns, FeatureRows, Matrix
from forechart.models.haim.feature_set import FeatureSet, Labelled
from forechart.models.haim.learners import Selection
from forechart.models.linear import Outcomes, standardise

_MIN_EVENT_COLUMNS = 100  # or one per positive
_MIN_VECTOR_COLUMNS = 8
_POSITIVES_PER_VECTOR_COLUMN = 8
_MAX_Z_SCORE = 2


def with_selected_columns(train: Labelled) -> tuple[Selection | None, Labelled]:
    """Select columns by the rows whose outcome is known, and return the set with just those, all dense."""
    part, outcomes = train
    if not part.rows.terms.shape[1]:
        return None, train
    weights = part.weights * (outcomes >= 0)
    strengths = _chi_squared(part.rows, outcomes, weights)
    positives = int(min(weights @ (outcomes == 1), weights @ (outcomes == 0)))
    events = len(strengths) - part.vector_columns
    of_events = _strongest(strengths[:events], max(_MIN_EVENT_COLUMNS, positives))
    of_vectors = _strongest(strengths[events:], max(_MIN_VECTOR_COLUMNS, positives // _POSITIVES_PER_VECTOR_COLUMN))
    terms = part.rows.select_terms(outcomes, weights, distinct=True)
    selection = Selection(np.append(of_events, events + of_vectors), terms.columns)

    column_weights = np.append(strengths[selection.dense], terms.chi_squared).clip(1)
    selected = FeatureSet(
        FeatureRows.of(selection(part.rows)), part.groups, part.weights, column_weights=column_weights
    )
    return selection, (selected, outcomes)


def _strongest(strengths: NDArray[np.float64], most: int) -> Columns:
    return np.sort(np.argsort(-strengths, kind="stable")[:most])


def _chi_squared(rows: FeatureRows, outcomes: Outcomes, weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each column's score test for the outcome: of its value or of its being missing, whichever is higher."""
    total = weights.sum()
    residuals = (outcomes == 1) - weights @ (outcomes == 1) / total
    weight, pull = weights.astype(np.float32), (weights * residuals).astype(np.float32)

    def test(values: Matrix) -> NDArray[np.float64]:
        scatter = weight @ values**2 - (weight @ values) ** 2 / total
        statistics: NDArray[np.float64] = (pull @ values) ** 2 / (scatter * (pull @ residuals) / total).clip(1e-4)
        return statistics

    (means, stds), blocks = rows.means_and_stds, rows.column_blocks()
    of_values = [test(standardise(rows.dense[:, block], means[block], stds[block], _MAX_Z_SCORE)) for block in blocks]
    of_gaps = [test(np.isnan(rows.dense[:, block]).astype(np.float32)) for block in blocks]
    return np.maximum(np.concatenate(of_values), np.concatenate(of_gaps))
