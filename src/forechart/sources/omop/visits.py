"""Read OMOP's visits as stays, and its visit details as ICU stays."""

from functools import partial

import polars as pl

from forechart.reading import Rows
from forechart.sources.context import SourceContext
from forechart.sources.omop import ids
from forechart.sources.omop.columns import id_columns, paired_times, table_spec
from forechart.sources.omop.concepts import Concepts
from forechart.sources.omop.people import CareSites
from forechart.sources.visits import VisitClasses
from forechart.sources.workers import add_rows
from forechart.timeline.death_events import is_fatal

_DISCHARGED_TO = ("discharged_to", "discharge_to")  # in version 5.4, and in 5.3


def read_visits(context: SourceContext, concepts: Concepts) -> None:
    """Add the visits as stays, classified by their concept, its name or their source value."""
    required = ["person_id", "visit_occurrence_id", "visit_concept_id"]
    optional = ["visit_type_concept_id", "visit_source_value", "care_site_id"]
    optional += [f"{prefix}_{name}" for prefix in _DISCHARGED_TO for name in ("concept_id", "source_value")]
    spec = table_spec(required, optional, "visit_start", "visit_end")
    add_rows(context, "visit_occurrence", spec, partial(_add_visits, concepts))


def _add_visits(concepts: Concepts, context: SourceContext, rows: Rows) -> None:
    classes = VisitClasses(context.data.encounter_types, ids.VISIT_NAMES)
    start, end = paired_times(rows, "visit_start"), paired_times(rows, "visit_end")
    concept = concepts.look_up(rows, "visit_concept_id")
    is_still_patient = (rows.ids("visit_type_concept_id") == ids.STILL_PATIENT).fill_null(False)
    rows.account.remark("are of patients who are still there: read as open", is_still_patient.sum())
    names = (rows.ids("visit_concept_id"), concept["name"], rows.text("visit_source_value"))
    stays = (
        id_columns(rows)
        .hstack(classes.columns(*names))
        .with_columns(
            start=start["time"],
            start_known_at=start["latest"],
            end=end["latest"],
            is_open=is_still_patient | (end["is_placeholder"] & end["latest"].is_null()),
            died=_ended_in_death(rows, concepts),
            site=rows.ids("care_site_id").replace("0", None),
        )
    )
    context.add_stays(rows.table, stays)


def _ended_in_death(rows: Rows, concepts: Concepts) -> pl.Expr:
    """Read from where each visit was discharged to whether it ended in death. It is null where that is not given."""
    readings = []
    for prefix in _DISCHARGED_TO:
        is_death = pl.when(rows.ids(f"{prefix}_concept_id") == ids.PATIENT_DIED).then(True)
        words = (concepts.look_up(rows, f"{prefix}_concept_id")["name"], rows.text(f"{prefix}_source_value"))
        readings += [is_death, *(is_fatal(pl.lit(written)) for written in words)]
    return pl.max_horizontal(readings)


def read_icu_details(context: SourceContext, concepts: Concepts, care_sites: CareSites) -> None:
    """Add the visit details that are intensive care by their concept, their source value or their care site."""
    context.writer.coverage.icu_stays_fix = "Give them in visit_detail, with the concept 32037, Intensive Care."
    optional = [
        *("visit_detail_id", "visit_occurrence_id", "visit_detail_concept_id", "visit_detail_source_value"),
        *(f"visit_detail_{bound}_{name}" for bound in ("start", "end") for name in ("date", "datetime")),
        "care_site_id",
    ]
    add_rows(
        context, "visit_detail", table_spec(["person_id"], optional), partial(_add_icu_details, concepts, care_sites)
    )


def _add_icu_details(concepts: Concepts, care_sites: CareSites, context: SourceContext, batch: Rows) -> None:
    classes = VisitClasses(context.data.encounter_types)
    concept_ids, concept = batch.ids("visit_detail_concept_id"), concepts.look_up(batch, "visit_detail_concept_id")
    is_icu = concept_ids.is_in(ids.ICU_DETAILS) | batch.ids("care_site_id").is_in(care_sites.icus)
    for names in (concept_ids, concept["name"], batch.text("visit_detail_source_value")):
        is_icu |= classes.columns(names)["is_icu"]
    rows = batch.drop(~is_icu.fill_null(False), "not intensive care")
    start, end = paired_times(rows, "visit_detail_start"), paired_times(rows, "visit_detail_end")
    details = id_columns(rows).with_columns(
        icu_stay_id="detail/" + rows.ids("visit_detail_id"),
        start=start["time"],
        start_known_at=start["latest"],
        end=end["latest"],
        is_part=True,
    )
    context.writer.add_icu_stays(rows.table, details)
