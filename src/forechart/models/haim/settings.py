"""The settings of `family = "haim"`: those of its features, and those of its learner."""

from typing import Annotated, Any, Literal

from pydantic import Field

from forechart.study.models import TabularSettings
from forechart.study.section import OneOrMore


class HaimSettings(TabularSettings):
    family: Literal["haim"]

    learner: Literal["xgboost", "logistic", "tree", "forest"] = "xgboost"
    search: Literal["default", "haim", "none"] | dict[str, Annotated[tuple[float, ...], OneOrMore]] = "default"
    folds: int = Field(5, ge=2, le=20)
    search_moments: int = Field(20_000, ge=100)

    @classmethod
    def estimator_class(cls) -> type[Any]:
        from forechart.models.haim.estimator import HaimEstimator  # imports XGBoost

        return HaimEstimator
