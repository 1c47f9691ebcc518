"""Redaction: removing a condition's codes and disclosures from charts. The rules are saved with the model.

Each event is judged by its own row and by frozen rules, so no event can change what happens to another.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import polars as pl
from pydantic import BaseModel

from forechart.codes.icd import icd9_to_icd10
from forechart.errors import InputError
from forechart.tasks.redaction.classifier import DisclosureClassifier, train_classifier
from forechart.tasks.redaction.condition import Condition, Wording, load_condition
from forechart.tasks.redaction.detector import Detector
from forechart.tasks.redaction.events import split_hidden
from forechart.tasks.redaction.memory import memory_in_use
from forechart.tasks.redaction.notes import redact, sentences, with_kept_sentences
from forechart.timeline import Timeline
from forechart.timeline.records import Transform
from forechart.timeline.schema import IS_NOTE

RuleCounts = Counter[tuple[str, str]]  # by rule and unit


def hidden_icd9_codes(condition: Condition) -> list[str]:
    """Return the ICD-9 codes whose ICD-10 equivalent the condition hides."""
    pairs = icd9_to_icd10().explode("targets").select(icd9="code", code="targets")
    return pairs.filter(condition.is_hidden_code())["icd9"].unique().sort().to_list()


class Redaction(BaseModel, frozen=True):
    condition: Condition
    classifier: DisclosureClassifier | None = None  # None if the condition has no examples
    equivalent_codes: list[str] = []  # ICD-9 codes whose ICD-10 equivalent is hidden

    @staticmethod
    def of_condition(name: str) -> "Redaction":
        condition = load_condition(name)
        classifier = train_classifier(condition.examples)
        return Redaction(condition=condition, classifier=classifier, equivalent_codes=hidden_icd9_codes(condition))

    @property
    def detector(self) -> Detector:
        return Detector(self.condition, self.classifier)

    @property
    def bundled_twin(self) -> Condition | None:
        """Today's bundled condition of the same name, which has what an older model's own copy lacks."""
        bundled = load_condition("ipv")
        return bundled if bundled.name == self.condition.name else None

    @property
    def wording(self) -> Wording:
        """What the patient page says of the condition."""
        own, twin = self.condition.wording, self.bundled_twin
        return twin.wording.model_copy(update=own.model_dump(exclude_defaults=True)) if twin else own

    @property
    def sign_detector(self) -> Detector:
        """The detector that finds signs. A model of format 1 has no classifier to tell them from other mentions."""
        if self.classifier is None and (twin := self.bundled_twin):
            condition = twin.model_copy(update={"case_codes": self.condition.case_codes})
            return Detector(condition, train_classifier(twin.examples))
        return self.detector

    def apply(self, timeline: Timeline, folder: Path | None, subjects: pl.Series | None = None) -> Timeline:
        """Return the timeline of these subjects, or of everyone, as a model may read it."""
        _refuse_bare_concepts(timeline, subjects)
        prepare_coded = self._coded_transform(timeline)

        def prepare(events: pl.DataFrame) -> pl.DataFrame:
            notes = self._redacted(events.filter(IS_NOTE))
            return self.retimed(pl.concat([prepare_coded(events.filter(~IS_NOTE)), notes]))

        return timeline.transformed(prepare, folder, subjects)

    def apply_and_find(
        self,
        timeline: Timeline,
        folder: Path | None,
        subjects: pl.Series | None,
        find: Callable[[pl.DataFrame, pl.DataFrame], pl.DataFrame],
    ) -> tuple[Timeline, pl.DataFrame]:
        """Return what `apply` does, and apart from it the rows that `find` makes of what the model may not read.

        `find` is given each shard's original events and its notes' `sentences`, so that no note is judged twice.
        """
        _refuse_bare_concepts(timeline, subjects)
        prepare_coded = self._coded_transform(timeline)

        def prepare(events: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
            notes = events.filter(IS_NOTE)
            judged = sentences(notes, self.detector)
            prepared = pl.concat([prepare_coded(events.filter(~IS_NOTE)), with_kept_sentences(notes, judged)])
            return self.retimed(prepared), find(events, judged)

        return timeline.transformed_and_searched(prepare, folder, subjects)

    def retimed(self, events: pl.DataFrame) -> pl.DataFrame:
        """Return the events with the `known_at` and `withdrawn_at` that the model's moments go by."""
        return events

    def count_changes(self, timeline: Timeline, subjects: pl.Series) -> pl.DataFrame:
        """Count what each rule removes or changes in these subjects' charts."""
        counts = RuleCounts()
        descriptions = timeline.descriptions()
        for events in timeline.events(subjects=subjects):
            counts.update(self._count_coded(events.filter(~IS_NOTE), descriptions))
            rules = sentences(events.filter(IS_NOTE), self.detector)["rule"].drop_nulls()
            for rule, removed in rules.value_counts().iter_rows():
                counts[f"removed from notes: {rule}", "sentences"] += removed
        rows = [(rule, unit, count) for (rule, unit), count in sorted(counts.items())]
        return pl.DataFrame(rows, {"rule": pl.String, "unit": pl.String, "count": pl.Int64}, orient="row")

    def removed_text(self, events: pl.DataFrame) -> pl.DataFrame:
        """Return each sentence that is removed from these events' notes, with the rule that removes it."""
        notes = events.filter(IS_NOTE)
        removed = sentences(notes, self.detector).drop_nulls("rule")
        return (
            notes[removed["note"]]
            .select("subject_id", "time", note_type=pl.col("code").str.strip_prefix("NOTE/"))
            .hstack(removed.select("rule", "text"))
        )

    def split_hidden(self, events: pl.DataFrame, descriptions: Mapping[str, str]) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Divide events other than notes into those that a model may read and those that give the condition away."""
        return split_hidden(events, descriptions, self.detector, self.equivalent_codes)

    def _redacted(self, notes: pl.DataFrame) -> pl.DataFrame:
        if not (memory := memory_in_use()):
            return redact(notes, self.detector)

        def redact_rows(rows: list[int]) -> pl.Series:
            kept = redact(notes[rows].with_row_index("number"), self.detector).sort("number")
            nothing_left = pl.repeat(None, len(rows), dtype=pl.String, eager=True)
            return nothing_left.scatter(kept["number"], kept["text_value"])

        texts = memory.recall("note", notes.select("code", "text_value"), redact_rows)
        return notes.with_columns(text_value=pl.Series(texts, dtype=pl.String)).drop_nulls("text_value")

    def _coded_transform(self, timeline: Timeline) -> Transform:
        """Return what is done to a shard's events other than notes."""
        descriptions = timeline.descriptions()
        return lambda events: self._without_give_aways(events, descriptions)

    def _count_coded(self, events: pl.DataFrame, descriptions: Mapping[str, str]) -> RuleCounts:
        return Counter({("give-away code removed", "events"): self.split_hidden(events, descriptions)[1].height})

    def _without_give_aways(self, events: pl.DataFrame, descriptions: Mapping[str, str]) -> pl.DataFrame:
        if not (memory := memory_in_use()):
            return self.split_hidden(events, descriptions)[0]

        def are_kept(rows: list[int]) -> pl.Series:
            numbered = events[rows].with_row_index("number")
            return numbered["number"].is_in(self.split_hidden(numbered, descriptions)[0]["number"].implode())

        in_dictionary = pl.Series("in_dictionary", [descriptions.get(code) for code in events["code"]], pl.String)
        keys = events.select("kind", "code", "description", "text_value", in_dictionary)
        return events.filter(pl.Series(memory.recall("event", keys, are_kept), dtype=pl.Boolean))


def _refuse_bare_concepts(timeline: Timeline, subjects: pl.Series | None) -> None:
    is_bare_concept = pl.col("code").str.starts_with("OMOP/") & (pl.col("kind") == "diagnosis")
    if timeline.select(is_bare_concept, subjects=subjects).height:
        raise InputError(
            "Some conditions are bare OMOP concept ids, so give-away codes cannot be found among them.",
            "Add the vocabulary's concept table to the data.",
        )
