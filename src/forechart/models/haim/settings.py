"""The settings of `family = "haim"`: those of its features, and those of its learner."""

from typing import Annotated, Any, Literal

from pydantic import Field

from forechart.study.models import TabularSettings
from forechart.study.section import OneOrMore


class HaimSettings(TabularSettings):
    family: Literal["haim"] = Field(
        description="Trains a tabular learner on statistics of the chart's history and on features of its notes."
    )

    learner: Literal["xgboost", "logistic", "tree", "forest"] = Field(
        "xgboost",
        description="The learner: boosted trees, a logistic regression, a single decision tree or a random forest.",
    )
    search: Literal["default", "haim", "none"] | dict[str, Annotated[tuple[float, ...], OneOrMore]] = Field(
        "default",
        description='The hyperparameter search. `"default"` is a small search, which is skipped if the task has '
        'several labels. `"haim"` is the published grid, and `"none"` is no search. You may also give your own grid, '
        "such as `{ max_depth = [3, 6] }`.",
    )
    folds: int = Field(
        5,
        ge=2,
        le=20,
        description="The number of cross-validation folds in the search. Each subject, or each matched set, stays "
        "within one fold.",
    )
    search_moments: int = Field(20_000, ge=100, description="The most training moments that the search uses.")

    @classmethod
    def estimator_class(cls) -> type[Any]:
        from forechart.models.haim.estimator import HaimEstimator  # imports XGBoost

        return HaimEstimator
