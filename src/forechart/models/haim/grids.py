"""The hyperparameter grids that HAIM searches, and the checks on a grid that the user gives."""

from typing import NamedTuple

from forechart.errors import StudyError
from forechart.study.section import suggestion

Grid = dict[str, tuple[float, ...]]  # the values to try for each hyperparameter

DEFAULT_GRIDS: dict[str, Grid] = {
    "xgboost": {"max_depth": (2, 5)},
    "forest": {"max_depth": (6, 12)},
    "tree": {"max_depth": (3, 5, 8)},
    "logistic": {"C": (0.001, 0.01, 0.1)},
}
# For a model that has terms, these take the place of the default grids.
CANDIDATES_WITH_TERMS: dict[str, list[dict[str, float]]] = {
    "xgboost": [{"max_depth": 6}, {"max_depth": 3, "colsample_bynode": 0.15, "reg_lambda": 1}],
    "logistic": [{"C": c, "term_C": term_c} for c in DEFAULT_GRIDS["logistic"]["C"] for term_c in (0.05, 0.5, 3)],
}
HAIM_GRID: Grid = {
    "max_depth": (5, 6, 7, 8),
    "n_estimators": (200, 300),
    "learning_rate": (0.3, 0.1, 0.05),
    # XGBoost's defaults, in place of ours.
    "subsample": (1.0,),
    "colsample_bytree": (1.0,),
    "colsample_bynode": (1.0,),
    "reg_lambda": (1.0,),
}


class _Range(NamedTuple):
    """The values that a hyperparameter may take. Both ends are included."""

    low: float
    high: float
    whole_numbers: bool = False

    def allows(self, value: float) -> bool:
        return self.low <= value <= self.high and (not self.whole_numbers or value == int(value))


_LOGISTIC_RANGES = dict.fromkeys(["C", "term_C"], _Range(1e-9, 1e9))
_TREE_RANGES = {
    **dict.fromkeys(["max_depth", "n_estimators"], _Range(1, 100_000, whole_numbers=True)),
    **dict.fromkeys(["learning_rate", "subsample", "colsample_bytree", "colsample_bynode"], _Range(1e-6, 1)),
    **dict.fromkeys(["min_child_weight", "reg_lambda", "reg_alpha", "gamma"], _Range(0, 1e9)),
}


def check_grid(grid: Grid, learner: str) -> None:
    """Raise a StudyError if the grid has a hyperparameter that the learner lacks, or a value out of range."""
    ranges = _LOGISTIC_RANGES if learner == "logistic" else _TREE_RANGES
    for name, values in grid.items():
        if name not in ranges:
            raise StudyError(f"search: '{name}' is no setting of {learner}.", suggestion(name, [*ranges]))
        allowed = ranges[name]
        if not values or not all(allowed.allows(value) for value in values):
            kind = "whole values" if allowed.whole_numbers else "values"
            raise StudyError(f"search: {name} needs {kind} from {allowed.low:g} to {allowed.high:g}.")
