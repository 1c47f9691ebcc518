"""Read OMOP's notes."""

from functools import partial

import polars as pl

from forechart.reading import Rows
from forechart.sources.context import SourceContext
from forechart.sources.facts import note_codes
from forechart.sources.omop import ids
from forechart.sources.omop.columns import id_columns, map_ids, paired_times, table_spec
from forechart.sources.omop.concepts import Concepts
from forechart.sources.results import is_report
from forechart.sources.workers import add_rows
from forechart.study.data import Data
from forechart.timeline.death_events import DEATH_SUMMARY
from forechart.timeline.schema import SUMMARY


def read_notes(context: SourceContext, concepts: Concepts) -> None:
    optional = ["note_type_concept_id", "note_class_concept_id", "note_title", "visit_occurrence_id"]
    add_rows(context, "note", table_spec(["person_id", "note_text"], optional, "note"), partial(_add_notes, concepts))


def _add_notes(concepts: Concepts, context: SourceContext, rows: Rows) -> None:
    standard_type = map_ids(rows.ids("note_type_concept_id"), ids.NOTE_TYPES)
    notes = id_columns(rows).with_columns(
        *paired_times(rows, "note"),
        note_type=_note_types(rows, concepts, standard_type, context.data),
        wording=standard_type,
        text_value=rows.note_text("note_text"),
    )
    notes = notes.with_columns(
        code="note_type",
        known_at=pl.lit(None, notes["time"].dtype),
        is_result=is_report(pl.concat_str("note_type", "wording", separator=" ", ignore_nulls=True)),
    )
    context.add_notes(rows.table, context.with_known_at(rows.table, notes))


def _note_types(rows: Rows, concepts: Concepts, standard_type: pl.Series, data: Data) -> pl.Expr:
    """Name each note's type by its class and title, or else by its type concept. Discharge summaries get one name."""
    class_name = concepts.look_up(rows, "note_class_concept_id")["name"]
    type_name = concepts.look_up(rows, "note_type_concept_id")["name"]
    title = rows.text("note_title")
    class_and_title = pl.when(class_name.str.to_lowercase() != title.str.to_lowercase()).then(class_name + ": " + title)
    says_summary = [note_codes(name, data.summary_types) == SUMMARY for name in (standard_type, title, class_name)]
    is_of_death = pl.any_horizontal(name.str.contains(DEATH_SUMMARY) for name in (title, class_name))
    summary_name = pl.when(is_of_death).then(pl.lit("death summary")).otherwise(pl.lit("discharge summary"))
    summary = pl.when(pl.any_horizontal(says_summary)).then(summary_name)
    return pl.coalesce(summary, class_and_title, class_name, title, type_name, standard_type)
