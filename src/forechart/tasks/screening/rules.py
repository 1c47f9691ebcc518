"""All that a screening model does to a chart before reading it: redaction, code mapping and derived events."""

from collections.abc import Mapping
from typing import Self

import polars as pl

from forechart.codes.icd import icd9_to_icd10
from forechart.reading import Conventions
from forechart.tasks.redaction.classifier import train_classifier
from forechart.tasks.redaction.code_sets import matches
from forechart.tasks.redaction.rules import Redaction, RuleCounts
from forechart.tasks.screening.areas import area_events, read_area
from forechart.tasks.screening.imaging import holiday_calendar, imaging_events
from forechart.tasks.screening.settings import ScreeningSettings
from forechart.timeline import Timeline
from forechart.timeline.records import Transform
from forechart.timeline.schema import ALWAYS, INSTANT, NEVER

_IS_ICD9 = pl.col("code").str.starts_with("ICD9CM/")
_IS_ADDRESS = pl.col("kind") == "address"


def _after_midnight(column: str) -> pl.Expr:
    """Move a time of exactly midnight on by an instant. Facts that are static or held back stay as they are."""
    time = pl.col(column)
    return (
        pl.when(time.is_between(ALWAYS, NEVER, "none"), time.dt.time() == pl.time(0))
        .then(time + INSTANT)
        .otherwise(time)
    )


class ScreeningRules(Redaction, frozen=True):
    icd10_of: dict[str, list[str]]
    holidays: str
    areas: dict[str, dict[str, float]]
    use_undated_zip: bool
    delays_midnight: bool = False  # so that a day's start shows nothing of a visit that is stamped 00:00

    @classmethod
    def from_settings(cls, settings: ScreeningSettings, conventions: Conventions) -> Self:
        holiday_calendar(settings.holidays, [])  # refuses an unknown place before any work is done
        condition = settings.load_condition()
        return cls(
            condition=condition,
            classifier=train_classifier(condition.examples),
            icd10_of=dict(icd9_to_icd10().select("code", "targets").iter_rows()),
            holidays=settings.holidays,
            areas={name: read_area(name, table, conventions) for name, table in settings.areas.items()},
            use_undated_zip=settings.use_undated_zip,
            delays_midnight=settings.moment == "day_start",
        )

    def retimed(self, events: pl.DataFrame) -> pl.DataFrame:
        if not self.delays_midnight:
            return events
        return events.with_columns(_after_midnight("known_at"), _after_midnight("withdrawn_at"))

    def _coded_transform(self, timeline: Timeline) -> Transform:
        descriptions = timeline.descriptions()
        with_undated_zip = timeline.subjects.drop_nulls("zip").filter(self.use_undated_zip)

        def prepare(events: pl.DataFrame) -> pl.DataFrame:
            # A harmless-looking ICD-9 code can map to a give-away, so codes are removed on both sides of the mapping.
            events = self._without_give_aways(events, descriptions)
            events = self._without_give_aways(self._as_icd10(events), descriptions)
            if not self.use_undated_zip:
                events = events.filter(~_IS_ADDRESS | pl.col("time").is_not_null())
            return pl.concat(
                [
                    events.filter(~_IS_ADDRESS),
                    self._group_events(events),
                    imaging_events(events, descriptions, self.holidays),
                    area_events(events, with_undated_zip, self.areas),
                ]
            )

        return prepare

    def _count_coded(self, events: pl.DataFrame, descriptions: Mapping[str, str]) -> RuleCounts:
        kept = self._without_give_aways(events, descriptions)
        mapped = self._as_icd10(kept)
        kept_after_mapping = self._without_give_aways(mapped, descriptions)
        counts = RuleCounts()
        counts["give-away code removed before mapping", "events"] = events.height - kept.height
        counts["give-away code removed after mapping", "events"] = mapped.height - kept_after_mapping.height
        mappings = kept.filter(_IS_ICD9).join(icd9_to_icd10(), on="code", how="left")["mapping"]
        for mapping, rows in mappings.fill_null("no map, kept as ICD-9").value_counts().iter_rows():
            counts[f"ICD-9 to ICD-10: {mapping}", "events"] = rows
        return counts

    def _as_icd10(self, events: pl.DataFrame) -> pl.DataFrame:
        """Map ICD-9 diagnoses to ICD-10. One with no equivalent stays as it is."""
        mappable = [code for code in events.filter(_IS_ICD9)["code"].unique() if code in self.icd10_of]
        pairs = pl.DataFrame(
            [(code, target) for code in mappable for target in self.icd10_of[code]],
            {"code": pl.String, "target": pl.String},
            orient="row",
        )
        return events.join(pairs, on="code", how="left").with_columns(code=pl.coalesce("target", "code")).drop("target")

    def _group_events(self, events: pl.DataFrame) -> pl.DataFrame:
        """Return an event for each diagnosis that falls in one of the condition's groups."""
        codes = events.select(pl.col("code").unique())
        members = [
            codes.filter(matches({"ICD10CM": patterns})).with_columns(group=pl.lit(f"GROUP/{name}"))
            for name, patterns in self.condition.groups.items()
        ]
        if not members:
            return events.clear()
        grouped = events.join(pl.concat(members), on="code")
        return (
            grouped.with_columns(kind=pl.lit("group"), code="group", description=None).drop("group").cast(events.schema)
        )
