"""The settings of `family = "ensemble"`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from forechart.study.models import ModelSection, ModelSettings
from forechart.study.section import OneOrMore, suggestion


class EnsembleSettings(ModelSection):
    family: Literal["ensemble"] = Field(description="Blends the scores of other models of the study.")

    of: Annotated[tuple[str, ...], OneOrMore] | None = Field(
        None,
        min_length=1,
        description="The names of the models to blend, each with all of its seeds. By default, the ensemble blends "
        "every model that is not itself an ensemble.",
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_settings_of_members(cls, given: Any) -> Any:
        for key in given if isinstance(given, Mapping) else ():
            if key in ModelSettings.model_fields and key not in cls.model_fields:
                raise ValueError(
                    f"an ensemble has no '{key}'. Set it on the models that it blends, and name those in `of`."
                )
        return given

    @classmethod
    def estimator_class(cls) -> type[Any]:
        from forechart.models.ensemble.estimator import EnsembleEstimator

        return EnsembleEstimator

    def members(self, sections: Mapping[str, ModelSection]) -> tuple[str, ...]:
        eligible = [name for name, settings in sections.items() if isinstance(settings, ModelSettings)]
        if not eligible:
            raise ValueError("an ensemble needs other models. Add their sections.")
        for name in self.of or ():
            if name not in eligible:
                raise ValueError(f"'{name}' is no model that an ensemble can blend. {suggestion(name, eligible)}")
        return tuple(dict.fromkeys(self.of or eligible))
