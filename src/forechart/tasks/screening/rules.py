"""All that a screening model does to a chart before reading it. The model's folder carries these rules."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import polars as pl
from pydantic import BaseModel

from forechart.codes.icd import gem
from forechart.errors import InputError
from forechart.reading import Conventions
from forechart.study.tasks import Screening
from forechart.tasks.redaction.condition import Condition, load_condition, matches
from forechart.tasks.redaction.notes import names_a_disclosure, redact, sentences
from forechart.tasks.screening.areas import area_events, read_area
from forechart.tasks.screening.imaging import holiday_calendar, imaging_events
from forechart.timeline import Timeline

_IS_NOTE = pl.col("kind") == "note"
_IS_ICD9 = pl.col("code").str.starts_with("ICD9CM/")


class ChartRules(BaseModel, frozen=True):
    condition: Condition
    icd10_of: dict[str, list[str]]
    holidays: str
    areas: dict[str, dict[str, float]]
    use_undated_zip: bool

    @classmethod
    def of(cls, task: Screening, conventions: Conventions) -> Self:
        holiday_calendar(task.holidays, [])
        return cls(
            condition=load_condition(task),
            icd10_of=dict(gem().select("code", "targets").iter_rows()),
            holidays=task.holidays,
            areas={name: read_area(name, table, conventions) for name, table in task.areas.items()},
            use_undated_zip=task.use_undated_zip,
        )

    def apply(self, timeline: Timeline, folder: Path | None, subjects: pl.Series | None = None) -> Timeline:
        """The timeline as the model may read it. Each event is prepared by itself, so none affects another."""
        descriptions = timeline.descriptions()
        if timeline.select(
            pl.col("code").str.starts_with("OMOP/"), pl.col("kind") == "diagnosis", subjects=subjects
        ).height:
            raise InputError(
                "Some conditions are bare OMOP concept ids, so give-away codes cannot be found among them.",
                "Add the vocabulary's concept table to the data.",
            )
        undated = timeline.subjects.drop_nulls("zip").filter(self.use_undated_zip)

        def prepare(events: pl.DataFrame) -> pl.DataFrame:
            coded = self._mapped(self._without_give_aways(events.filter(~_IS_NOTE), descriptions))
            coded = self._without_give_aways(coded, descriptions)
            if not self.use_undated_zip:
                coded = coded.filter((pl.col("kind") != "address") | pl.col("time").is_not_null())
            return pl.concat(
                [
                    coded.filter(pl.col("kind") != "address"),
                    self._group_events(coded),
                    imaging_events(coded, descriptions, self.holidays),
                    area_events(coded, undated, self.areas),
                    redact(events.filter(_IS_NOTE), self.condition.notes),
                ]
            )

        return timeline.transformed(prepare, folder, subjects)

    def account(self, timeline: Timeline, subjects: pl.Series) -> pl.DataFrame:
        """What each rule removes or changes in these subjects' charts."""
        counts: Counter[tuple[str, str]] = Counter()
        descriptions = timeline.descriptions()
        for events in timeline.events(subjects=subjects):
            coded = events.filter(~_IS_NOTE)
            kept = self._without_give_aways(coded, descriptions)
            mapped = self._mapped(kept)
            counts["give-away code removed before mapping", "events"] += coded.height - kept.height
            counts["give-away code removed after mapping", "events"] += (
                mapped.height - self._without_give_aways(mapped, descriptions).height
            )
            mappings = (
                kept.filter(_IS_ICD9).join(gem(), on="code", how="left")["mapping"].fill_null("no map, kept as ICD-9")
            )
            counts.update(
                {
                    (f"ICD-9 to ICD-10: {mapping}", "events"): rows
                    for mapping, rows in mappings.value_counts().iter_rows()
                }
            )
            removed = sentences(events.filter(_IS_NOTE), self.condition.notes)["rule"].drop_nulls()
            counts.update(
                {
                    (f"removed from notes: {rule}", "sentences"): rows
                    for rule, rows in removed.value_counts().iter_rows()
                }
            )
        rows = [(rule, unit, count) for (rule, unit), count in sorted(counts.items())]
        return pl.DataFrame(rows, {"rule": pl.String, "unit": pl.String, "count": pl.Int64}, orient="row")

    def removed_text(self, events: pl.DataFrame) -> pl.DataFrame:
        notes = events.filter(_IS_NOTE)
        removed = sentences(notes, self.condition.notes).drop_nulls("rule")
        return (
            notes[removed["note"]]
            .select("subject_id", "time", note_type=pl.col("code").str.strip_prefix("NOTE/"))
            .hstack(removed.select("rule", "text"))
        )

    def _without_give_aways(self, events: pl.DataFrame, descriptions: Mapping[str, str]) -> pl.DataFrame:
        # ICD codes go by the lists alone: their titles say "strangulation" of hernias and "abuse" of laxatives.
        codes = events.select(pl.col("code").unique())
        own = {code: descriptions[code] for code in codes["code"] if code in descriptions}
        rules = self.condition.notes
        worded = names_a_disclosure(pl.col("code") + " " + pl.col("code").replace(own), rules) & ~pl.col(
            "code"
        ).str.contains(r"^ICD(9|10)(CM|PCS)/")
        hidden = codes.filter(self.condition.is_hidden_code() | worded)["code"]
        return events.filter(~pl.col("code").is_in(hidden.implode()), ~names_a_disclosure(pl.col("text_value"), rules))

    def _mapped(self, events: pl.DataFrame) -> pl.DataFrame:
        """ICD-9 diagnoses as ICD-10. One with no equivalent stays as it is."""
        old = [code for code in events.filter(_IS_ICD9)["code"].unique() if code in self.icd10_of]
        pairs = pl.DataFrame(
            [(code, new) for code in old for new in self.icd10_of[code]],
            {"code": pl.String, "new": pl.String},
            orient="row",
        )
        return events.join(pairs, on="code", how="left").with_columns(code=pl.coalesce("new", "code")).drop("new")

    def _group_events(self, events: pl.DataFrame) -> pl.DataFrame:
        codes = events.select(pl.col("code").unique())
        members = [
            codes.filter(matches({"ICD10CM": patterns})).with_columns(group=pl.lit(f"GROUP/{name}"))
            for name, patterns in self.condition.groups.items()
        ]
        if not members:
            return events.clear()
        return events.join(pl.concat(members), on="code").with_columns(kind=pl.lit("group"), code="group").drop("group")
