"""`explain` on one note, and on subjects who have no moment."""

import re
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import forechart
from forechart import InputError
from forechart.cli.printing import print_coded_note
from forechart.models.note_passages import NotePassages, visible_offsets
from forechart.pipeline.explain_note import code_note
from forechart.pipeline.lone_note import Placement
from forechart.reading import Conventions
from forechart.synthetic.illnesses import ILLNESSES
from forechart.tasks.outcome.settings import OutcomeSettings
from forechart.tasks.outcome.task import OutcomeTask
from forechart.tasks.redaction.marking import mark_notes
from forechart.tasks.redaction.notes import redact
from forechart.tasks.redaction.rules import Redaction
from support import command, hour, note, timeline_of
from ward import moments_of, only, ward_of, without

pytestmark = pytest.mark.filterwarnings("ignore::forechart.ForechartWarning")
PLANTED = "Acute kidney injury, septic shock."
NOTE = f"Seen by Dr. Müller 😀 at 38.5.\r\nSlept well.\r\n\r\n  {PLANTED} <b>Rang.</b>\r\n"


@pytest.fixture(scope="module")
def redaction():
    return Redaction.of_condition("ipv")


def passages_of(text):
    return [text[start:end] for start, end in NotePassages.of(text, text, visible_offsets(text)).spans]


def test_a_note_is_divided_into_sentences():
    wrapped = "She has had a cough for three weeks and was seen by\r\nher own doctor twice."
    assert passages_of(f"1. E. coli, 38.5. Dr. Li came!\r{wrapped}\nrest\nfluids") == [
        *["1. E. coli, 38.5.", "Dr. Li came!", wrapped, "rest", "fluids"]
    ]
    assert [len(passage.split()) for passage in passages_of("word " * 130)] == [60, 60, 10]


PIECES = [
    "Her husband hit her.",
    "Pain in her arm",
    "p",
    ". ",
    " | ",
    "\r\n",
    "<p>",
    "\\n",
    "\t",
    "é😀",
    "MRN: 1",
    "\x1f",
]


@settings(max_examples=8)
@given(st.lists(st.sampled_from(PIECES), min_size=4, max_size=14).map("".join))
def test_the_passages_of_a_redacted_note_are_exactly_what_is_kept(redaction, text):
    notes = timeline_of([note(text, 1)]).select()
    for read in redact(notes, redaction.detector)["text_value"]:
        passages = NotePassages.of(text, read, mark_notes(notes, redaction.detector)[0].kept_offsets.tolist())
        in_given = ["".join(text[start:end].replace("\x1f", ".").split()) for start, end in passages.spans]
        assert in_given == ["".join(read[start:end].split()) for start, end in passages.read_spans]
        assert "".join(in_given) == "".join(read.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_offsets_are_those_of_the_file(ward_run, tmp_path, encoding):
    (path := tmp_path / "note.txt").write_bytes(NOTE.encode(encoding))
    text = path.read_bytes().decode(encoding.removesuffix("-sig"))
    top = forechart.explain(ward_run.model("terms"), note=path).evidence.row(0, named=True)
    assert top["passage"] == text[top["start"] : top["end"]] == PLANTED


@pytest.mark.parametrize("name", [pytest.param("terms", marks=pytest.mark.slow), "vectors"])
def test_a_lone_note_scores_as_it_does_on_a_chart(ward_run, name):
    model, ward = ward_run.model(name), only(ward_of(3), 1)
    notes = ward["notes"].head(1).with_columns(time=hour(26), text=pl.lit(NOTE))
    on_chart = forechart.predict(model, ward | {"notes": notes}, at=moments_of(ward))
    coded = forechart.explain(model, note=NOTE)
    assert coded.predictions["probability"].item() == pytest.approx(on_chart["probability"].item())
    other = forechart.explain(model, note="Stable, no pain.")
    assert forechart.explain(model, note=PLANTED).predictions["score"].item() > other.predictions["score"].item()


def test_a_share_of_several_passages_goes_to_those_that_pull_its_way():
    text = "One here. Two here. Three here."
    evidence = pl.DataFrame({"share": [2.0, -1.0, 0.5], "start": [None, None, 10], "stop": [None, None, 19]})
    shares = NotePassages.of(text, text, visible_offsets(text)).shares(evidence, np.array([3.0, 0.0, -1.0]))
    assert shares == pytest.approx([2, 0.5, -1], abs=1e-6)


def test_offsets_pass_over_what_redaction_cuts(ward_run, redaction):
    model = ward_run.model("terms")
    model = replace(model, task=model.task.model_copy(update={"rules": redaction}))
    text = f"\ufeffMRN: 12\r\nHer husband hit her, causing acute kidney injury.\r\nSlept   well.<br>{PLANTED}"
    evidence = forechart.explain(model, note=text).evidence
    assert evidence.select("start", "end", "passage").row(0) == (text.index(PLANTED), len(text), PLANTED)
    assert not evidence["passage"].str.contains("husband|MRN").any()
    with pytest.raises(InputError, match="removes the whole note"):
        forechart.explain(model, note="Her husband hit her.")


@pytest.mark.parametrize(
    "name", [*(pytest.param(name, marks=pytest.mark.slow) for name in ("notes_only", "haim")), "ensemble"]
)
def test_every_family_codes_a_discharge_summary(forecast_run, name):
    model = forecast_run.model(name)
    illness = next(one for one in ILLNESSES if one.code == "5849")
    text = f"Walked in the hall.\r\n{illness.phrases[0]}\r\nFamily visited.\r\n"
    evidence = forechart.explain(model, note=text, labels=["584.9"]).evidence
    assert text[evidence["start"][0] : evidence["end"][0]] == illness.phrases[0]


def test_the_terminal_shows_the_pages_figures_and_any_record_of_the_condition(ward_run, capsys):
    model = ward_run.model("terms")
    card = model.card.model_copy(update={"calibration": model.card.calibration.model_copy(update={"knots": []})})
    model = replace(model, card=card, task=model.task.model_copy(update={"rules": Redaction.of_condition("ipv")}))
    print_coded_note(code_note(model, "Acute kidney injury, septic shock. Her boyfriend hit her.", None, None, 1))
    printed = capsys.readouterr().out
    assert printed.lstrip().startswith('The note records intimate partner violence: a disclosure\n  "Her boyfriend hit')
    assert re.search(r': score \d+ of 100\n  \[0:34\] +"Acute kidney injury, septic shock."\n', printed)
    assert not re.search(r"%|log-odds|\d\.\d", printed)


def test_the_command_prints_and_writes(forecast_run, tmp_path):
    (path := tmp_path / "note.txt").write_text(f"Creatinine is rising <script>\x1b[2J. {PLANTED}")
    model = forecast_run.path / "models" / "haim"
    code, printed = command("explain", model, "--note", path, "--top", 3, "--out", tmp_path / "codes.csv")
    assert code == 0
    assert (
        '"discharge summary" and is scored with nothing else on the chart, at the end of an inpatient stay' in printed
    )
    assert "also relies on events" in printed
    assert (len(re.findall(r"%  \(ICD9", printed)), "\x1b" in printed) == (3, False)
    assert pl.read_csv(tmp_path / "codes.csv")["probability"].is_sorted(descending=True)
    forechart.explain(forecast_run.model("haim"), note=path, out=tmp_path / "note.html")
    page = (tmp_path / "note.html").read_text()
    assert ("<mark" in page, "<script>" in page) == (True, False)
    with pytest.raises(InputError, match=r"(?s)no notes of the type 'letter'.*discharge summary"):
        forechart.explain(forecast_run.model("haim"), note=path, note_type="letter")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no text"),
        (b"\xef\xbb\xbf \r\n", "no text"),
        ("Fièvre".encode("cp1252"), "not UTF-8"),
        ("Fever".encode("utf-16-le"), "not UTF-8"),
        (rb"{\rtf1 Fever}", "is RTF"),
    ],
)
def test_a_file_that_is_no_plain_note_is_refused(tmp_path, content, message):
    (tmp_path / "note.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        forechart.explain("model", note=tmp_path / "note.txt")


def test_what_cannot_code_a_note_is_refused(ward_run, screening_run):
    for model, arguments, message in [
        ("model", {"note": "notes/first note.txt"}, "a string is the note's text"),
        ("model", {"note": NOTE, "subject": "1"}, "Leave out --subject"),
        ("model", {}, "either a subject or a note"),
        (ward_run.model("events"), {"note": NOTE}, "reads no notes"),
        (screening_run.model("fusion"), {"note": NOTE}, "screening model"),
    ]:
        with pytest.raises(InputError, match=message):
            forechart.explain(model, **arguments)


def with_outcome(model, **keys):
    settings = OutcomeSettings.model_validate({"kind": "outcome", **keys})
    return replace(model, task=OutcomeTask.from_settings(settings, Conventions()))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"outcome": "death", "at": ["24h", "48h"]}, "at hour 24 of an inpatient stay"),
        ({"outcome": "death", "every": "6h", "stay_types": "icu"}, "at hour 6 of an ICU stay"),
        ({"outcome": "readmission"}, "at the end of an inpatient stay"),
    ],
)
def test_a_note_is_placed_at_a_moment_that_its_model_scores(ward_run, keys, said):
    model = with_outcome(ward_run.model("terms"), **keys)
    placement = Placement.choose(model, None)
    timeline, moment = placement.charts([NOTE])
    assert (placement.code, said in str(placement)) == ("NOTE/progress", True)
    assert not model.task.is_mistimed(timeline, moment).any()
    assert model.task.exclusion_reasons(timeline, moment).is_null().all()


def test_a_subject_with_no_moment_is_told_why(ward_run):
    model, ward = ward_run.model("terms"), only(ward_of(3), 1)
    with pytest.raises(InputError, match=r"(?s)there is no stay.*row to `stays`.*--note"):
        forechart.explain(model, {"notes": ward["notes"]}, "0-2")
    with pytest.raises(InputError, match=r"(?s)gives no moment.*there is no stay"):
        forechart.predict(model, without(ward, "stays"))
    with pytest.raises(InputError, match="only emergency ones"):
        forechart.explain(model, ward | {"stays": ward["stays"].with_columns(stay_type=pl.lit("emergency"))}, "0-2")
    with pytest.raises(InputError, match="no row for that subject"):
        forechart.explain(model, ward, "0-2", at=moments_of(ward_of(2)))
    with pytest.raises(InputError, match="no stay shows that it has reached"):
        forechart.explain(with_outcome(model, outcome="death", at="48h"), ward, "0-2")
    with pytest.raises(InputError, match="the outcome has already begun"):
        forechart.explain(with_outcome(model, outcome={"code": "DRUG/saline"}, at="12h"), ward, "0-2")
