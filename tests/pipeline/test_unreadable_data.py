"""New data that lacks what a model relies on is refused, with renames that mend it. Sparse charts are scored."""

import base64
import json
import random
import re
import shutil
import tarfile
import tomllib
import warnings
from pathlib import Path

import polars as pl
import pytest
import tomli_w
from polars.testing import assert_frame_equal

import forechart
from forechart.models.compatibility import census
from forechart.models.compatibility.census import Census
from forechart.models.compatibility.spellings import is_same_unit
from forechart.models.compatibility.stops import Calendar
from support import command, event, hour, moments_at, note, timeline_of
from ward import SECRET, moments_of, only, replaced, study_of, ward_of, without

pytestmark = pytest.mark.usefixtures("without_figures")
NEW = ward_of(120, seed=1)
IS_LACTATE = pl.col("code") == "lac"
IN_STANDARD_CODES = replaced(
    NEW,
    "events",
    code_system={"LAB": "LOINC", "DRUG": "RXNORM"},
    code={"lac": "2524-7", "na": "2951-2", "noradrenaline": "7512", "saline": "9863"},
    description={"Lactate": "Lactate [Moles/volume] in Serum or Plasma", "Sodium": "Sodium [Moles/volume] in Serum"},
)


@pytest.fixture(scope="module")
def models(ward_run):
    return {name: ward_run.model(name) for name in ("events", "vectors", "terms")}


def refusal(verb, *arguments, **options):
    with pytest.raises(forechart.InputError, match="lacks what the model relies on") as caught:
        verb(*arguments, **options)
    return str(caught.value)


def pasted(message):
    return message[message.index("[data.rename") :]


def renames_in(message):
    return tomllib.loads(pasted(message))["data"]["rename"]


def quietly(verb, *arguments, **options):
    with warnings.catch_warnings(action="error", category=forechart.ForechartWarning):
        return verb(*arguments, **options)


def write_ward(ward, folder):
    folder.mkdir()
    for name, table in ward.items():
        table.write_csv(folder / f"{name}.csv")
    return folder


RESPELLINGS = {
    "note type": ("vectors", replaced(NEW, "notes", note_type={"Progress": "Progress note"}), 'note type "progress"'),
    "unit": ("events", replaced(NEW, "events", unit={"mmol/L": "mmol/litre"}), "LAB/lac in mmol/L"),
    "case": ("events", replaced(NEW, "events", code={"lac": "LAC"}), "LAB/lac in mmol/L"),
    "system": ("events", replaced(NEW, "events", code_system={"LAB": "LIS", "DRUG": "RX"}), "LAB/lac in mmol/L"),
    "no system": ("events", replaced(NEW, "events", code_system={"LAB": None}), "LAB/lac in mmol/L"),
}


@pytest.mark.parametrize("patients", [120, 1])
@pytest.mark.parametrize("fault", RESPELLINGS)
def test_another_spelling_is_refused_by_name_and_the_suggested_renames_restore_every_score(models, fault, patients):
    name, ward, missing = RESPELLINGS[fault]
    message = refusal(forechart.predict, models[name], only(ward, patients))
    assert missing in message
    rename = renames_in(message)
    if fault == "system" and patients == 1:
        assert rename == {"systems": {"LIS": "LAB", "RX": "DRUG"}}
    mended = quietly(forechart.predict, models[name], only(ward, patients), rename=rename)
    assert_frame_equal(mended, forechart.predict(models[name], only(NEW, patients)))


@pytest.mark.parametrize(
    ("name", "ward", "guess"),
    [
        ("events", IN_STANDARD_CODES, '"LOINC/2524-7" = "LAB/lac"  # a guess from its name'),
        ("events", replaced(NEW, "events", code={"lac": "71"}, description={"Lactate": None}), "unit and values"),
        ("events", replaced(NEW, "events", unit={"mmol/L": None}), '"LAB/lac []" = "mmol/L"'),
        ("vectors", replaced(NEW, "notes", note_type={"Progress": "11506-3"}), '"11506-3" = "progress"'),
        ("vectors", replaced(NEW, "notes", note_type={"Progress": "MD Daily Progress"}), '"md daily progress" = '),
    ],
)
def test_names_that_are_nothing_alike_get_a_guess(models, name, ward, guess):
    message = refusal(forechart.predict, models[name], ward)
    assert guess in message
    with warnings.catch_warnings(action="ignore"):
        mended = forechart.predict(models[name], ward, rename=renames_in(message))
    assert mended.select(pl.corr("score", forechart.predict(models[name], NEW)["score"])).item() > 0.97


def test_a_unit_on_another_scale_is_not_renamed_without_a_factor(models):
    value = pl.when(IS_LACTATE).then((pl.col("numeric_value").cast(float, strict=False) * 9).cast(str))
    events = NEW["events"].with_columns(
        numeric_value=pl.coalesce(value, "numeric_value"),
        unit=pl.when(IS_LACTATE).then(pl.lit("mg/dL")).otherwise("unit"),
    )
    ward, model = NEW | {"events": events}, models["events"]
    message = refusal(forechart.predict, model, ward)
    assert '# "LAB/lac [mg/dL]" = { unit = "mmol/L", factor = ? }' in message
    converted = {"units": {"LAB/lac [mg/dL]": {"unit": "mmol/L", "factor": 1 / 9}}}
    assert_frame_equal(forechart.predict(model, ward, rename=converted), forechart.predict(model, NEW), abs_tol=1e-5)
    with pytest.warns(forechart.ForechartWarning, match="LAB/lac in mmol/L: its median lies outside"):
        forechart.predict(model, ward, rename={"units": {"mg/dL": "mmol/L"}})


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("mmol/litre", "mmol/L", True),
        ("millimoles per liter", "mmol/L", True),
        ("mcg/dl", "µg/dL", True),
        ("mm[Hg]", "mmHg", True),
        ("beats/min", "bpm", True),
        ("10*3/uL", "K/uL", True),
        ("Cel", "deg C", True),
        ("umol/L", "mmol/L", False),
        ("mg/L", "mg/dL", False),
        ("ng/L", "ng/mL", False),
        ("mEq/L", "mmol/L", False),
        ("10*6/uL", "10*3/uL", False),
        ("degF", "degC", False),
    ],
)
def test_units_are_the_same_only_if_they_differ_in_spelling(first, second, is_same):
    assert is_same_unit(first, second) == is_same


@pytest.mark.parametrize(
    ("name", "ward", "missing"),
    [
        ("vectors", without(NEW, "notes"), "Notes: absent"),
        ("terms", without(NEW, "notes"), "Notes: absent"),
        ("terms", without(NEW, "notes", pl.col("note_type") != "Nursing"), 'note type "progress": absent'),
        ("events", without(NEW, "events"), "Labs: absent"),
        ("events", without(NEW, "events", kind="medication"), "Medications: absent"),
        ("events", without(NEW, "events", IS_LACTATE), "LAB/lac in mmol/L (Lactate, mmol/L): absent"),
        ("events", NEW | {"events": only(NEW, 4)["events"]}, "Labs: absent"),
    ],
)
def test_what_is_absent_from_a_feed_is_refused_by_name(models, name, ward, missing):
    assert missing in refusal(forechart.predict, models[name], ward)
    assert missing in refusal(forechart.predict, models[name], ward, at=moments_of(ward))


def test_empty_files_are_refused_though_every_stay_is_open(models):
    stays = NEW["stays"].with_columns(start=pl.lit(hour(1)) + pl.duration(hours=pl.int_range(pl.len())), end=None)
    empty = without(without(NEW, "notes"), "events") | {"stays": stays}
    assert "Notes: absent" in refusal(forechart.predict, models["terms"], empty)


def test_current_inpatients_are_not_asked_for_summaries_or_billing_codes(tmp_path):
    is_ill = pl.int_range(pl.len()) % 3 == 0
    at_the_end = NEW["stays"].select("subject_id", "stay_id", time=hour(20))
    summaries = at_the_end.with_columns(
        note_type=pl.lit("Discharge summary"), text=pl.when(is_ill).then(pl.lit("Sepsis.")).otherwise(pl.lit("Well."))
    )
    codes = at_the_end.with_columns(code=pl.when(is_ill).then(pl.lit("ICD10CM/A41.9")).otherwise(pl.lit("ICD10CM/I10")))
    ward = NEW | {"notes": summaries, "events": pl.concat([NEW["events"], codes], how="diagonal")}
    study = study_of(ward, models={"linear": {"family": "haim", "learner": "logistic", "text": ["terms"]}})
    study["task"]["path"] = study["task"]["path"].drop("stay_id").with_columns(prediction_time=hour(40))
    model, later = forechart.run(study, tmp_path).model("linear"), moments_of(NEW, at=200).drop("stay_id")

    not_yet_written = NEW | {"notes": summaries.clear()}
    message = refusal(forechart.predict, model, not_yet_written, at=later)
    assert "Notes: absent" in message and "Diagnoses: absent" in message
    with warnings.catch_warnings(action="ignore"):
        still_there = not_yet_written | {"stays": NEW["stays"].with_columns(end=None)}
        assert forechart.predict(model, still_there, at=later).height == 120


def test_every_verb_refuses_a_broken_feed_even_for_one_subject(models, tmp_path):
    model, ward = models["events"], without(NEW, "events", IS_LACTATE)
    assert "LAB/lac" in refusal(forechart.predict, model, ward, at=moments_of(ward).tail(1))
    assert "LAB/lac" in refusal(forechart.explain, model, ward, "1-50")
    assert "LAB/lac" in refusal(forechart.features, model, ward)
    assert "LAB/lac" in refusal(forechart.follow, model, "1-50", data=ward)
    assert "LAB/lac" in refusal(forechart.validate, model, study_of(ward), tmp_path, new_subjects=True)


def test_every_verb_takes_the_renames(models, tmp_path):
    model, ward = models["events"], RESPELLINGS["unit"][1]
    rename = {"units": {"mmol/litre": "mmol/L"}}
    assert_frame_equal(forechart.features(model, ward, rename=rename), forechart.features(model, NEW))
    explained = forechart.explain(model, ward, "1-50", rename=rename)
    assert_frame_equal(explained.evidence, forechart.explain(model, NEW, "1-50").evidence)

    mended, plain = forechart.follow(model, "1-50", data=ward, rename=rename), forechart.follow(model, "1-50", data=NEW)
    mended.add("LAB/lac", hour(12), 6, unit="mmol/litre")
    plain.add("LAB/lac", hour(12), 6, unit="mmol/L")
    assert_frame_equal(mended.predict(hour(26)), plain.predict(hour(26)))

    validated = forechart.validate(model, study_of(ward), tmp_path / "a", new_subjects=True, rename=rename)
    expected = forechart.validate(model, study_of(NEW), tmp_path / "b", new_subjects=True)
    assert_frame_equal(validated.predictions, expected.predictions)


def test_follow_converts_every_added_value_and_warns_of_an_unknown_note_type(models):
    rename = {"units": {"mg/dL": {"unit": "mmol/L", "factor": 0.125}}}
    converted, plain = (forechart.follow(models["events"], "p", start=hour(1), rename=one) for one in (rename, None))
    for at, value in [(2, 2.0), (3, 4.0)]:
        converted.add("LAB/lac", hour(at), value * 8, unit="mg/dL")
        plain.add("LAB/lac", hour(at), value, unit="mmol/L")
    assert_frame_equal(converted.predict(hour(26)), plain.predict(hour(26)))
    with pytest.warns(forechart.ForechartWarning, match="has not learnt its note type"):
        forechart.follow(models["vectors"], "p", start=hour(1)).add_note("Progress note", hour(2), "Stable.")


def test_the_commands_exit_2_and_take_the_lines_as_they_are_printed(ward_run, tmp_path):
    model, data = ward_run.path / "models/vectors", write_ward(RESPELLINGS["note type"][1], tmp_path / "data")
    predict = ("predict", model, "--data", data, "--out", tmp_path / "scores.csv")
    code, printed = command(*predict)
    assert (code, (tmp_path / "scores.csv").exists()) == (2, False)
    assert pasted(printed) == '[data.rename.note_types]\n"progress note" = "progress"\n'
    (tmp_path / "rename.toml").write_text(pasted(printed))
    assert command(*predict, "--rename", tmp_path / "rename.toml")[0] == 0
    explain = ("explain", model, "--data", data, "--subject", "1-50", "--out", tmp_path / "page.html")
    assert (command(*explain)[0], command(*explain, "--rename", tmp_path / "rename.toml")[0]) == (2, 0)

    study_of(NEW)["task"]["path"].write_csv(tmp_path / "labels.csv")
    study = tomli_w.dumps(
        {"data": {"format": "tables", "path": "data"}, "task": {"kind": "labels", "path": "labels.csv"}}
    )
    (tmp_path / "study.toml").write_text(study)
    validate = ("validate", model, tmp_path / "study.toml", "--out", tmp_path / "validation")
    code, printed = command(*validate)
    assert code == 2
    (tmp_path / "study.toml").write_text(study + pasted(printed))
    assert command(*validate)[0] == 0
    assert command("predict", model, "--data", tmp_path / "study.toml", "--out", tmp_path / "scores.csv")[0] == 0


@pytest.mark.parametrize(
    ("name", "ward"),
    [
        ("events", NEW),
        ("events", without(NEW, "notes")),
        ("events", RESPELLINGS["note type"][1]),
        ("events", replaced(NEW, "events", unit={"mmol/L": "MMOL / l"})),
        ("terms", RESPELLINGS["note type"][1]),
        ("vectors", without(NEW, "events")),
        ("vectors", replaced(NEW, "notes", note_type={"Progress": "PROGRESS"})),
    ],
)
def test_what_cannot_change_a_score_raises_nothing(models, name, ward):
    at = moments_of(NEW)
    changed = quietly(forechart.predict, models[name], ward, at=at)
    # Reasons call a note by the type that the chart gives it.
    assert_frame_equal(changed.drop("reasons"), forechart.predict(models[name], NEW, at=at).drop("reasons"))


def test_many_new_codes_beside_the_usual_ones_are_no_fault(models):
    more = [NEW["events"].with_columns(code=pl.col("code") + f"-extra{copy}") for copy in range(25)]
    quietly(forechart.predict, models["events"], NEW | {"events": pl.concat([NEW["events"], *more])})


def test_a_unit_that_a_few_training_subjects_had_is_no_fault(tmp_path):
    odd = NEW["events"].filter(IS_LACTATE, subject_id="1-0").with_columns(unit=pl.lit("mg/dL"))
    ward = NEW | {"events": pl.concat([NEW["events"], *[odd] * 50])}
    splits = NEW["stays"].select("subject_id", split=pl.Series(["train"] * 100 + ["held_out"] * 20))
    models = {"linear": {"family": "haim", "learner": "logistic", "inputs": ["events"]}}
    model = forechart.run(study_of(ward, models=models, split={"path": splits}), tmp_path).model("linear")
    assert "mg/d" not in model.card.profile.model_dump_json()
    assert forechart.predict(model, ward).height == 120
    assert "LAB/lac" in refusal(forechart.predict, model, only(RESPELLINGS["unit"][1], 1))


def test_a_lab_that_is_much_rarer_gets_a_warning_and_a_score(models):
    rare = without(NEW, "events", IS_LACTATE & ~pl.col("subject_id").is_in(["1-3", "1-4", "1-5"]))
    with pytest.warns(forechart.ForechartWarning, match="LAB/lac in mmol/L: in far fewer charts"):
        assert forechart.predict(models["events"], rare).height == 120


@pytest.mark.parametrize("patients", [1, 5])
@pytest.mark.parametrize("name", ["events", "vectors"])
def test_a_few_sparse_charts_are_scored_as_they_are_in_a_whole_feed(models, name, patients):
    few = only(NEW, patients)["stays"]["subject_id"].implode()
    is_theirs = pl.col("subject_id").is_in(few)
    ward = without(NEW, "events", is_theirs & (pl.col("code") != "saline"))
    ward = replaced(
        without(ward, "notes", is_theirs, note_type="Progress"), "notes", note_type={"Nursing": "Telephone"}
    )
    ward = ward | {"notes": pl.concat([ward["notes"].filter(is_theirs), NEW["notes"].filter(~is_theirs)])}
    at = moments_of(only(ward, patients))
    with warnings.catch_warnings(action="ignore"):
        alone = forechart.predict(models[name], only(ward, patients), at=at)
        assert_frame_equal(alone, forechart.predict(models[name], ward, at=at))
    assert alone["score"].null_count() == 0


def test_patients_who_have_only_just_arrived_lack_nothing(models):
    with pytest.warns(forechart.ForechartWarning):
        assert forechart.predict(models["events"], NEW, at=moments_of(NEW, at=1.5)).height == 120


def test_an_error_quotes_nothing_that_few_patients_have(models):
    ward = replaced(only(NEW, 6), "events", code={"noradrenaline": "Noradrenaline", "saline": "Saline", "lac": "LAC"})
    ward = replaced(ward, "notes", note_type={"Progress": "Progress for Jane Doe"})
    messages = [refusal(forechart.predict, models[name], ward) for name in ("events", "vectors")]
    messages.append(refusal(forechart.predict, models["events"], IN_STANDARD_CODES))
    assert not re.search(f"(?i)noradrenaline|saline|jane|{SECRET}", messages[0] + messages[1])
    assert SECRET not in messages[2]


def test_a_large_feed_is_judged_on_a_sample(models, monkeypatch):
    monkeypatch.setattr(census, "MAX_SUBJECTS", 50)
    assert "in a sample of 50 subjects" in refusal(
        forechart.predict, models["events"], without(NEW, "events", IS_LACTATE)
    )


def test_the_profile_holds_the_units_and_note_types_and_nothing_that_few_share(models):
    profile = models["events"].card.profile
    lactate = next(signal for signal in profile.signals if signal.code == "LAB/lac")
    assert (lactate.unit, lactate.coverage, lactate.reliance > 0.3) == ("mmol/L", 0.9, True)
    assert {kind.kind for kind in profile.kinds if kind.reliance} == {"lab", "medication"}
    assert {signal.code for signal in profile.signals if signal.kind == "note"} == {"NOTE/progress", "NOTE/nursing"}
    for model in models.values():
        assert not re.search(f"{SECRET}|contact|parquet|tmp", model.card.profile.model_dump_json())


def test_the_profile_is_of_the_training_split_and_follows_suppress_up_to(tmp_path):
    splits = NEW["stays"].select("subject_id", split=pl.Series(["train"] * 80 + ["tuning"] * 20 + ["held_out"] * 20))
    is_other = pl.col("subject_id").is_in(splits["subject_id"][80:].implode())
    notes = NEW["notes"].with_columns(note_type=pl.when(is_other).then(pl.lit("Letter")).otherwise("note_type"))
    models = {"linear": {"family": "haim", "learner": "logistic", "text": ["vectors"], "inputs": ["events"]}}

    def note_types(limit):
        study = study_of(
            NEW | {"notes": notes}, models=models, split={"path": splits}, report={"suppress_up_to": limit}
        )
        profile = forechart.run(study, tmp_path).model("linear").card.profile
        return {signal.code for signal in profile.signals if signal.kind == "note"}

    assert note_types(5) == {"NOTE/progress", "NOTE/nursing", f"NOTE/{SECRET}"}
    assert note_types(6) == {"NOTE/progress", "NOTE/nursing"}


def test_a_file_that_the_study_named_by_its_whole_path_is_looked_for_in_the_new_folder(tmp_path):
    old, new = write_ward(NEW, tmp_path / "old"), write_ward(without(NEW, "events"), tmp_path / "new")
    data = {"format": "tables", "path": old, "events": {"files": str(old / "events.csv")}}
    models = {"linear": {"family": "haim", "learner": "logistic", "inputs": ["events"]}}
    model = forechart.run(study_of(NEW, data=data, models=models), tmp_path / "run").model("linear")
    assert model.card.data["events"] == [{"files": ["events.csv"]}]
    assert "Labs: absent" in refusal(forechart.predict, model, new)


def test_every_verb_says_when_probabilities_are_uncalibrated(tmp_path):
    small = ward_of(40, seed=2)
    models = {"linear": {"family": "haim", "learner": "logistic", "inputs": ["events"]}}
    model = forechart.run(study_of(small, models=models), tmp_path / "run").model("linear")
    for verb, arguments in [(forechart.predict, [NEW]), (forechart.explain, [NEW, "1-50"])]:
        with pytest.warns(forechart.ForechartWarning, match="uncalibrated. Calibration was skipped, as fewer than"):
            verb(model, *arguments)
    with pytest.warns(forechart.ForechartWarning, match="uncalibrated"):
        forechart.follow(model, "p", start=hour(1))
    assert model.calibration_warning in forechart.validate(model, study_of(NEW), tmp_path / "validation").warnings


def test_a_matched_sample_is_uncalibrated_until_it_has_a_prevalence(screening_run):
    model = screening_run.model("tabular")
    assert "uncalibrated. The model was trained on matched cases and controls" in model.calibration_warning
    calibration = model.card.calibration.model_copy(update={"prevalence": 0.02})
    card = model.card.model_copy(update={"calibration": calibration})
    assert forechart.Model(card, model.estimator, model.task, model.codebook, []).calibration_warning is None


def test_a_model_of_format_1_refuses_a_renamed_note_type_and_a_feed_with_nothing(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "stored/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    data, encoder = tmp_path / "screening/data", str(tmp_path / "encoder")
    cards = (tmp_path / "screening/run/models").glob("*/model.json")
    model = next(card.parent for card in sorted(cards) if "notes" in json.loads(card.read_text())["inputs"])
    other = shutil.copytree(data, tmp_path / "other")
    (other / "notes.csv").write_text((data / "notes.csv").read_text().replace(",Progress,", ",Progress note,"))
    rename = renames_in(refusal(forechart.predict, model, other, encoder=encoder))
    assert_frame_equal(
        forechart.predict(model, other, encoder=encoder, rename=rename), forechart.predict(model, data, encoder=encoder)
    )
    for name in ("notes.csv", "events.csv"):
        (other / name).write_text((data / name).read_text().partition("\n")[0])
    assert "Notes: absent" in refusal(forechart.predict, model, other, encoder=encoder)


def clinic_of(patients, seed=0):
    """Return a ward whose patients are tested every 100 days for two years. A screen and a creatinine show illness."""
    draw, ward, events = random.Random(seed), ward_of(patients, seed), []
    for number, subject in enumerate(ward["stays"]["subject_id"]):
        is_ill = number % 3 == 0
        for visit in range(7):
            time = hour(-24 * (100 * visit + draw.randrange(100)))
            result = "positive" if draw.random() < 0.03 + 0.3 * is_ill else "negative"
            events += [
                (subject, time, "UTOX", None, None, result),
                (subject, time, "creat", draw.gauss(1 + 0.2 * is_ill, 0.25), "mg/dL", None),
                (subject, time, "na", draw.gauss(140, 3), "mmol/L", None),
            ]
    columns = ["subject_id", "time", "code", "numeric_value", "unit", "text_value"]
    labs = pl.DataFrame(events, columns, orient="row").with_columns(kind=pl.lit("lab"), code_system=pl.lit("LAB"))
    return ward | {"events": labs}


CLINIC = clinic_of(300, seed=1)
LINEAR_ON_EVENTS = {"linear": {"family": "haim", "learner": "logistic", "inputs": ["events"]}}


@pytest.fixture(scope="module")
def clinic_model(tmp_path_factory):
    study = study_of(clinic_of(450), models=LINEAR_ON_EVENTS)
    return forechart.run(study, tmp_path_factory.mktemp("clinic")).model("linear")


@pytest.mark.parametrize("wording", [{"positive": "DETECTED"}, {"positive": "DETECTED", "negative": "Not detected"}])
def test_a_reworded_result_gets_the_lines_that_restore_every_score(clinic_model, wording):
    ward = replaced(CLINIC, "events", text_value=wording)
    rename = renames_in(refusal(forechart.predict, clinic_model, ward))
    assert rename == {"results": {f"LAB/UTOX = {new}": old for old, new in wording.items()}}
    assert_frame_equal(forechart.predict(clinic_model, ward, rename=rename), forechart.predict(clinic_model, CLINIC))


def test_a_result_in_unknown_words_gets_a_line_to_fill_in_under_results(clinic_model):
    message = refusal(forechart.predict, clinic_model, replaced(CLINIC, "events", text_value={"positive": "see lab"}))
    assert pasted(message) == '[data.rename.results]\n# "LAB/UTOX = its name in your data" = "positive"'


def with_texts(write, ward=NEW, only_type=None):
    """Return the ward with each note's text replaced by `write(text, a random generator)`."""
    draw, rows = random.Random(0), ward["notes"].select("note_type", "text").rows()
    texts = [write(text, draw) if only_type in (None, note_type) else text for note_type, text in rows]
    return ward | {"notes": ward["notes"].with_columns(text=pl.Series(texts))}


def prose(sentences):
    return lambda _, draw: " ".join(draw.sample(sentences.split("|"), 3))


ENGLISH = prose(
    "She was admitted with fever and rigors.|Creatinine has doubled since yesterday.|Pt comfortable overnight.|"
    "The chest is clear.|Abdo soft, BS present.|Will continue antibiotics.|Family updated at the bedside.|Mobilising."
)
SPANISH = prose(
    "Ingresa por fiebre y tiritona.|La creatinina se ha duplicado.|No refiere dolor.|Paciente estable.|"
    "Exploración abdominal normal.|Se mantiene el antibiótico.|Se informa a la familia.|Descansa bien."
)
UNREADABLE = {
    "placeholder": lambda *_: "See scanned document.",
    "numbered placeholder": lambda _, draw: f"The text of this note is in the archive, under D{draw.randrange(9999)}.",
    "base64": lambda text, draw: base64.b64encode(f"{draw.random()} {text}".encode()).decode(),
    "Spanish": SPANISH,
}


@pytest.mark.parametrize("name", ["terms", "vectors"])
@pytest.mark.parametrize("fault", UNREADABLE)
def test_a_feed_of_unreadable_notes_is_refused_without_quoting_them(models, name, fault):
    message = refusal(forechart.predict, models[name], with_texts(UNREADABLE[fault]))
    assert "Notes: the text is unlike any in training" in message
    assert not re.search("scanned|archive|fiebre|data.rename", message)


def test_unreadable_notes_are_refused_for_one_type_and_for_one_subject_of_the_feed(models):
    ward = with_texts(UNREADABLE["placeholder"], only_type="Progress")
    for at in (None, moments_of(ward).tail(1)):
        assert 'note type "progress": the text is unlike' in refusal(forechart.predict, models["terms"], ward, at=at)


def test_a_handful_of_placeholders_is_no_broken_feed(models):
    quietly(forechart.predict, models["terms"], only(with_texts(UNREADABLE["placeholder"]), 8))
    some = with_texts(lambda text, draw: "See scanned document." if draw.random() < 0.2 else text)
    quietly(forechart.predict, models["terms"], some)


@pytest.mark.parametrize("name", ["terms", "vectors"])
def test_another_hospitals_english_notes_are_scored(models, name):
    with pytest.warns(forechart.ForechartWarning, match="few of the words that were common in training"):
        assert forechart.predict(models[name], with_texts(ENGLISH)).height == 120


def test_a_placeholder_in_familiar_words_is_refused_if_the_training_notes_varied(tmp_path):
    varied = with_texts(lambda text, draw: f"{text} {ENGLISH(text, draw)}", ward_of(200))
    models = {"terms": {"family": "haim", "learner": "logistic", "inputs": ["notes"], "text": ["terms"]}}
    model = forechart.run(study_of(varied, models=models), tmp_path).model("terms")
    assert "Notes: the text" in refusal(forechart.predict, model, with_texts(lambda *_: "Family updated."))


def test_the_profile_holds_only_shared_words_and_only_if_the_model_relies_on_notes(models):
    words = ["acute", "injury", "kidney", "pain", "septic", "shock", "slept", "stable", "well"]  # not the six "Rang."
    assert models["terms"].card.profile.note_words == models["vectors"].card.profile.note_words == words
    assert models["events"].card.profile.note_words == []


def recoded_since(days_ago, old, new, ward=CLINIC):
    is_recoded = (pl.col("code") == old) & (pl.col("time") > hour(-24 * days_ago))
    return ward | {"events": ward["events"].with_columns(code=pl.when(is_recoded).then(pl.lit(new)).otherwise("code"))}


@pytest.mark.parametrize("days_ago", [100, 450])
@pytest.mark.parametrize(("old", "new"), [("UTOX", "UTOX2"), ("creat", "70412")])
def test_a_code_that_changes_partway_is_refused_and_its_new_code_suggested(clinic_model, old, new, days_ago):
    ward = recoded_since(days_ago, old, new)
    message = refusal(forechart.predict, clinic_model, ward)
    assert re.search(f"LAB/{old}.*: it stops partway", message)
    assert renames_in(message) == {"codes": {f"LAB/{new}": f"LAB/{old}"}}
    mended = quietly(forechart.predict, clinic_model, ward, rename=renames_in(message))
    assert_frame_equal(mended, forechart.predict(clinic_model, CLINIC))


def test_a_changed_code_is_refused_for_one_subject_and_despite_stragglers(clinic_model):
    ward = recoded_since(300, "creat", "70412")
    assert "LAB/70412" in refusal(forechart.predict, clinic_model, ward, at=moments_of(ward).tail(1))
    stragglers = CLINIC["events"].filter(code="creat").sort("time").tail(5)
    ward = ward | {"events": pl.concat([ward["events"], stragglers])}
    assert "LAB/70412" in refusal(forechart.predict, clinic_model, ward)


def test_a_lab_that_stops_with_nothing_in_its_place_is_named(clinic_model):
    ward = without(CLINIC, "events", pl.col("time") > hour(-24 * 300), code="creat")
    with pytest.warns(forechart.ForechartWarning, match="LAB/creat in mg/dL: it stops partway"):
        assert forechart.predict(clinic_model, ward).height == 300


def test_nothing_has_stopped_because_booked_visits_have_no_results_yet(clinic_model):
    booked = CLINIC["stays"].with_columns(stay_id=pl.lit("booked"), start=hour(24 * 20 + 9), end=None)
    ward = CLINIC | {
        "stays": pl.concat(
            [CLINIC["stays"].with_columns(start=hour(-23), end=hour(-20)), booked], how="vertical_relaxed"
        )
    }
    with warnings.catch_warnings(record=True, action="always") as caught:
        forechart.predict(clinic_model, ward, at=booked.select("subject_id", prediction_time="start"))
    assert not any("stops" in str(one.message) for one in caught)


@pytest.mark.parametrize("has_history", [True, False])
def test_an_unfinished_day_is_compared_only_with_its_like(has_history):
    """Everyone is scored at the pulse. With a history, a note comes after it. Without, one used to come before."""
    rows, moments = [], []
    for number in range(60):
        subject, today = str(number), 24 * (100 + number)
        rows.append(event("pulse", today + 9, 70, subject=subject))
        if has_history:
            rows += [
                event("pulse", 24 * number + 9, 70, subject=subject),
                note("Well.", 24 * number + 12, subject=subject),
            ]
        elif number < 30:
            rows.append(note("Well.", today + 8, subject=subject))
        moments.append(moments_at(today + 9, subject=subject))
    census = Census.take(timeline_of(rows), pl.concat(moments))
    notes = [key for key, found in census.signals.items() if found.kind == "note"]
    assert (Calendar(census).find_stop(notes) is None) == has_history


def test_a_test_on_arrival_has_not_stopped_where_times_are_relative(models):
    later = NEW["events"].filter(IS_LACTATE).with_columns(code=pl.lit("later"), time=hour(300))
    ward = NEW | {"events": pl.concat([NEW["events"], later]), "stays": NEW["stays"].with_columns(end=hour(400))}
    with pytest.warns(forechart.ForechartWarning, match="hours into a stay") as caught:
        forechart.predict(models["events"], ward, at=moments_of(ward, at=350))
    assert not any("stops" in str(one.message) for one in caught)


def test_a_code_that_changed_in_the_training_data_too_is_no_fault(tmp_path):
    ward = recoded_since(300, "creat", "70412")
    model = forechart.run(study_of(ward, models=LINEAR_ON_EVENTS), tmp_path).model("linear")
    assert [signal.code for signal in model.card.profile.signals if signal.had_stopped] == ["LAB/creat"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        forechart.predict(model, ward)
    assert not any("stops" in str(one.message) for one in caught)


def test_a_profile_without_the_later_fields_still_loads(models):
    profile = models["terms"].card.profile
    later = {"__all__": {"wording", "had_stopped"}}
    stored = profile.model_dump(exclude={"note_words": True, "kinds": later, "signals": later})
    assert type(profile).model_validate(stored).note_words == []
