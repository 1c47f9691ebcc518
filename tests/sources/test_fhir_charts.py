"""The quick ways in which one chart is read, against the general ones; and notes in RTF."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fhir_resources import ICD10, IN_STAY, PATIENT, at, concept, encoded, encounter, lab, read_export, resource
from forechart.reading import ColumnSpec, Conventions, read_rows, times
from forechart.service.timelines import Timelines
from forechart.sources.fhir.documents import entries
from forechart.sources.fhir.notes import has_many_unread_notes
from forechart.study.data import Data


def note(name, content_type, text):
    content = [{"attachment": {"contentType": content_type, "data": encoded(text)}}]
    return resource("DocumentReference", name, date=at(2, 9), content=content)


CHART = [
    encounter(),
    encounter("visit", {"code": "EMER"}, period={"start": at(1, 2), "end": at(1, 8)}),
    lab(1.5),
    lab(2.5, "late", issued=None, effectiveDateTime="2022-03"),
    resource("Condition", code=concept(ICD10, "I10"), **IN_STAY),
    resource("MedicationRequest", medicationCodeableConcept={"text": "Saline"}, authoredOn="2022-03-02"),
    note("rtf", "application/rtf", r"{\rtf1\ansi Caf\'e9\par closed}"),
    note("mislabelled", "text/plain", r"{\rtf1 Fell.}"),
    note("scan", "application/pdf", "%PDF-1.4"),
]


def test_a_chart_reads_as_an_export_of_it_does_also_when_it_changes(tmp_path):
    timelines = Timelines(Data(format="fhir", path=tmp_path, timezone="UTC"))
    corrected = lab(9.5, status="corrected")
    for chart in (CHART, [*CHART[:2], corrected, *CHART[3:]], [corrected, *CHART]):
        found = timelines.read([entry for one in (PATIENT, *chart) for entry in entries(one, "chart", 1)])
        expected = read_export(tmp_path, *chart, timezone="UTC")
        assert_frame_equal(found.select().drop("table"), expected.select().drop("table"))
        assert_frame_equal(found.stays, expected.stays)
    assert sorted(expected.select(pl.col("kind") == "note")["text_value"]) == ["Café\nclosed", "Fell."]
    assert has_many_unread_notes(expected.ledger)


@pytest.mark.parametrize("odd", [None, "0001-01-01T00:00:00Z", "2016-12-31T23:59:60Z", "2021-03-04T24:00:00+01:00"])
def test_iso_times_are_read_as_any_others_are(odd, monkeypatch):
    def read():
        (batch,) = read_rows(cells, ColumnSpec(["time"]), Conventions(timezone="America/New_York"), "times")
        return [column.to_list() for column in batch.times("time")]

    clocks = ("00:00:00", "05:00:00", "23:59:59.9999999", "05:30:07.25", "06:30:00")
    zones = ("", "Z", "+05:30", "-04:00", "-00:30")
    instants = [f"2021-11-07T{clock}{zone}" for clock in clocks for zone in zones]
    cells = pl.DataFrame({"time": [None, *instants, "2020-02-29", "1900-01-01", odd], "row": 1})
    assert (times._parse_iso_8601(cells["time"]) is None) == bool(odd)
    fast = read()
    monkeypatch.setattr(times, "_parse_iso_8601", lambda _: None)
    assert fast == read()
