"""What `predict` adds to the scores: flags, ranks, reasons, the schedule's own columns, and a clinic's list."""

import csv
from dataclasses import replace

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import forechart
from forechart.pipeline import worklist
from forechart.pipeline.predict import Request
from forechart.tasks.redaction.rules import Redaction
from support import command, hour, write_files
from ward import moments_of, ward_of

pytestmark = pytest.mark.filterwarnings("ignore::forechart.ForechartWarning")

# Ids as a hospital writes them, with leading zeros.
WARD = {
    name: table.with_columns(pl.col("subject_id").str.strip_prefix("1-").str.zfill(4))
    for name, table in ward_of(30, seed=1).items()
}
AT = moments_of(WARD).reverse()


@pytest.fixture(scope="module")
def model(ward_run):
    return ward_run.model("events")


@pytest.fixture(scope="module")
def whole(model):
    return forechart.predict(model, WARD, at=AT)


def listed(ward_run, folder, schedule, *options):
    """Run the command on a schedule's text, and return the rows of its CSV file and what it printed."""
    (data := folder / "data").mkdir(exist_ok=True)
    for name, table in WARD.items():
        table.write_parquet(data / f"{name}.parquet")
    at, out = write_files(folder, schedule=schedule) / "schedule.csv", folder / "list.csv"
    code, printed = command(
        "predict", ward_run.path / "models/events", "--data", data, "--at", at, "--out", out, *options
    )
    assert code == 0, printed
    return list(csv.reader(out.read_text(encoding="utf-8").splitlines())), printed


def left_out(count):
    return pl.lit(count, pl.Int64)


def test_rows_keep_their_order_and_gain_a_flag_a_rank_and_reasons(model, whole):
    assert whole.columns == [*model.columns, "flag", "rank", "reasons", "unscored_reason"]
    assert whole["subject_id"].equals(AT["subject_id"])
    assert whole["flag"].to_list() == [value >= model.card.calibration.threshold for value in whole["probability"]]
    assert 0 < whole["flag"].sum() < 30
    in_order = whole.sort("rank")
    assert in_order["rank"].to_list() == list(range(1, 31))
    assert in_order["probability"].is_sorted(descending=True)

    first = in_order.row(0, named=True)
    lactate = WARD["events"].filter(subject_id=first["subject_id"], code="lac")["numeric_value"][-1]
    assert f"Lactate, mmol/L: latest {float(lactate):g}" in first["reasons"]
    assert "noradrenaline: ordered once" in first["reasons"].lower()


def test_ties_are_broken_by_subject_whatever_the_schedules_order(ward_run):
    model = ward_run.model("terms")
    lists = [forechart.predict(model, WARD, at=at, top=5) for at in (AT, AT.reverse())]
    assert_frame_equal(*lists)
    assert lists[0]["score"].n_unique() == 1 and lists[0]["subject_id"].is_sorted()
    assert lists[0]["reasons"][0] == 'Progress, 01 Jan 2020 04:00: "Acute kidney injury, septic shock."'


def test_a_list_has_each_patient_once_and_leaves_out_the_excluded_before_ranking(model, whole):
    twice = pl.concat([AT, AT, moments_of(WARD, at=1.5)])
    everything = forechart.predict(model, WARD, at=twice)
    enrolled = whole.sort("rank").head(2).select("subject_id")
    with pytest.warns(forechart.ForechartWarning, match="2 of 30 subjects are excluded"):
        top = forechart.predict(model, WARD, at=twice, top=12, exclude=enrolled)
    expected = (
        everything.join(enrolled, on="subject_id", how="anti").sort("rank").unique("subject_id", maintain_order=True)
    )
    assert_frame_equal(top, expected.head(12).with_columns(rank=pl.int_range(1, 13), left_out_by_top=left_out(56 - 12)))


def test_a_cut_list_is_not_evaluated_and_an_uncut_one_is(model, whole, tmp_path):
    outcomes = whole.select("subject_id", outcome=pl.col("rank") % 3 == 0)

    def sensitivity(predictions):
        return forechart.evaluate(predictions, outcomes=outcomes, resamples=2).filter(metric="sensitivity")["value"][0]

    cut, uncut = (forechart.predict(model, WARD, at=pl.concat([AT, AT]), top=top) for top in (29, 30))
    whole.write_csv(tmp_path / "monday.csv")
    cut.write_csv(tmp_path / "tuesday.csv")
    for predictions in (cut, tmp_path, pl.concat([whole, cut], how="diagonal")):
        with pytest.raises(forechart.InputError, match="29 rows are from a list that `predict --top` cut short"):
            sensitivity(predictions)
    rescored = forechart.predict(model, WARD, at=uncut.with_columns(left_out_by_top=5))
    assert sensitivity(uncut) == sensitivity(rescored) == sensitivity(tmp_path / "monday.csv")
    with pytest.raises(forechart.InputError, match="Leave out --top or --schema"):
        Request(None, False, 3, None, None, None, as_meds=True)


def test_a_list_in_which_nobody_has_a_score_still_lists_them(model):
    at = pl.DataFrame({"subject_id": ["0001", "new"], "prediction_time": [None, hour(26)]})
    assert forechart.predict(model, WARD, at=at, top=1).select("rank", "left_out_by_top").rows() == [(None, 0)] * 2


def test_an_exclusion_table_whose_ids_have_another_form_does_not_pass_in_silence(model, whole):
    def without(*ids, ward=WARD):
        return forechart.predict(model, ward, at=AT, exclude=pl.DataFrame({"subject_id": ids}))

    with pytest.raises(forechart.InputError, match=r"2 ids of the exclusion table .* leading zeros"):
        without(3, 12)
    for spoilt, cause in (("3-Mar", "dates"), ("1E+11", "scientific notation")):
        with pytest.raises(forechart.InputError, match=cause):
            without(spoilt)
    with pytest.warns(forechart.ForechartWarning, match="1 of 30 subjects are excluded"):
        without(f"Patient/{AT['subject_id'][0]}")
    with pytest.warns(forechart.ForechartWarning, match="have another form"):
        without("MRN-3")
    namesake = WARD["stays"].head(1).with_columns(subject_id=pl.lit("3"), stay_id=pl.lit("other"))
    assert_frame_equal(without("3", ward=WARD | {"stays": pl.concat([WARD["stays"], namesake])}), whole)
    assert without(*AT["subject_id"]).schema == whole.schema


def test_an_unknown_patient_gets_a_row_and_a_schedule_of_strangers_is_refused(model, whole):
    strangers = pl.DataFrame({"subject_id": ["new", None], "prediction_time": hour(26)})
    at = pl.concat([strangers, AT], how="diagonal")
    with pytest.warns(forechart.ForechartWarning, match="1 of 32 moments get no score: the subject is not in the data"):
        rows = forechart.predict(model, WARD, at=at)
    assert_frame_equal(rows[2:], whole)
    assert rows["unscored_reason"][:2].to_list() == ["the subject is not in the data", "the row names no subject"]
    assert rows[:2].select("score", "probability", "flag", "rank", "reasons").rows() == [(None,) * 5] * 2
    expected = pl.concat([whole.sort("rank")[:3], rows[:2]]).with_columns(left_out_by_top=left_out(27))
    assert_frame_equal(forechart.predict(model, WARD, at=at, top=3), expected)
    with pytest.raises(forechart.InputError, match=r"not in the data.*leading zeros"):
        forechart.predict(model, WARD, at=AT.with_columns(pl.col("subject_id").cast(int)))
    with pytest.raises(forechart.InputError, match="1 moments are of subjects who are not in the data"):
        forechart.features(model, WARD, at=at.drop_nulls("subject_id"))


@pytest.mark.parametrize("options", [(), ("--top", 2)])
def test_a_row_with_no_time_does_not_stop_the_list(ward_run, model, tmp_path, options):
    schedule = f"subject_id,prediction_time\n0001,{hour(26)}\n0002,\n0003,TBD\nTotal: 3,\n"
    (header, *rows), _ = listed(ward_run, tmp_path, schedule, *options)
    reasons = [row[header.index("unscored_reason")] for row in rows]
    assert reasons == ["", "the row has no time", "the row has no time", "the subject is not in the data"]
    with pytest.raises(forechart.InputError, match="1 cells are empty"):
        forechart.features(model, WARD, at=pl.DataFrame({"subject_id": "0001", "prediction_time": [hour(26), None]}))
    with pytest.raises(forechart.InputError, match="No row of the table of moments has a time"):
        forechart.predict(model, WARD, at=AT.with_columns(prediction_time=None))


def test_the_schedules_own_columns_pass_through_as_text(ward_run, tmp_path):
    schedule = """
        room,subject_id,prediction_time,Score,=note,room,
        007,0003,2020-01-02 02:00,NA,=1+1,a,
        ,,,,Lunch,,
        ,0003,2020-01-02 02:00,1.50,"x, y",b,
    """
    (header, *rows), printed = listed(ward_run, tmp_path, schedule)
    assert header[-5:] == ["unscored_reason", "room", "Score_given", "'=note", "room_given"]
    assert [row[-4:] for row in rows] == [["007", "NA", "'=1+1", "a"], ["", "1.50", "x, y", "b"]]
    assert "1 of 3 rows dropped: no subject or time" in printed


def test_a_frames_own_columns_keep_their_types(model):
    at = AT.head(2).with_columns(slot=pl.Series([2, 1], dtype=pl.Int8), needs=[["interpreter"], []], blank=pl.lit(""))
    for rows in (at, at.clear()):
        assert_frame_equal(forechart.predict(model, WARD, at=rows)[:, -3:], rows[:, -3:])


def test_an_empty_schedule_gives_an_empty_list(ward_run, whole, tmp_path):
    rows, printed = listed(ward_run, tmp_path, "subject_id,prediction_time,room\n", "--top", 5)
    assert rows == [[*whole.columns, "left_out_by_top", "room"]] and "no rows" in printed


def test_bulk_scoring_explains_only_the_highest_rows(model, whole, monkeypatch):
    monkeypatch.setattr(worklist, "_MAX_ROWS_ALL_EXPLAINED", 20)
    monkeypatch.setattr(worklist, "_ROWS_EXPLAINED_IN_BULK", 4)
    monkeypatch.setattr(worklist, "_ROWS_PER_BATCH", 7)
    expected = whole.with_columns(reasons=pl.when(pl.col("rank") <= 4).then("reasons"))
    assert_frame_equal(forechart.predict(model, WARD, at=AT), expected)
    assert_frame_equal(forechart.predict(model, WARD, at=AT, top=30).drop("left_out_by_top"), whole.sort("rank"))


def test_reasons_never_quote_what_redaction_removed(ward_run):
    model, disclosure = ward_run.model("terms"), "Acute kidney injury, septic shock after domestic violence."
    notes = pl.concat(
        [WARD["notes"], WARD["notes"].filter(note_type="Progress").with_columns(time=hour(9), text=pl.lit(disclosure))]
    )
    redacting = replace(model, task=model.task.model_copy(update={"rules": Redaction.of_condition("ipv")}))
    lists = [forechart.predict(one, WARD | {"notes": notes}, at=AT) for one in (model, redacting)]
    assert ["chart_records" in rows.columns for rows in lists] == [False, False]  # it is no screen
    plain, redacted = (rows["reasons"] for rows in lists)
    assert plain.str.contains("violence").all()
    assert redacted.str.contains("septic").any() and not redacted.str.contains("violence|09:00").any()


class HighestLactate:
    """It has no `explain`."""

    def predict(self, charts):
        return [(chart.events.filter(code="LAB/lac")["numeric_value"].max() or 0) / 10 for chart in charts]


def test_a_model_without_attributions_is_explained_by_deleting_codes(model):
    at = pl.concat([AT.head(3), moments_of(WARD, at=6).head(1), moments_of(WARD, at=0).head(1)])
    reasons = forechart.predict(replace(model, estimator=HighestLactate()), WARD, at=at)["reasons"]
    lactates = WARD["events"].filter(code="lac")
    assert reasons.to_list() == [
        *(
            f"Lactate, mmol/L, 01 Jan 2020 {time:%H:%M}: latest {float(value):g}"
            for time, value in lactates.select("time", "numeric_value")[[-1, -3, -5, 0]].rows()
        ),
        "Nothing in the chart raises this score.",
    ]


class NeedsLactate:
    def predict(self, charts):
        return [chart.events.filter(code="LAB/lac")["numeric_value"][-1] / 10 for chart in charts]


def test_a_model_that_needs_every_code_is_still_scored(model):
    rows = forechart.predict(replace(model, estimator=NeedsLactate()), WARD, at=AT.head(2))
    assert rows["score"].null_count() == 0 and rows["reasons"].str.contains("gives no reasons").all()


@pytest.mark.parametrize("name", ["mihst", "ensemble"])
def test_with_several_labels_each_is_ranked_and_a_list_has_each_patients_likeliest(forecast_run, hospital, name):
    model = forecast_run.model(name)
    at = forecast_run.predictions.filter(model=name, cutoff="end").select("subject_id", "stay_id", "prediction_time")
    at = at.unique(maintain_order=True).head(8)
    rows = forechart.predict(model, hospital, at=at)
    assert rows["reasons"].null_count() == 0
    assert (
        rows.select(pl.col("probability").rank("ordinal", descending=True).over("label")).to_series() == rows["rank"]
    ).all()
    likeliest = rows.sort("probability", descending=True).unique("subject_id", maintain_order=True).head(4)
    likeliest = likeliest.with_columns(left_out_by_top=left_out(rows.height - 4))
    assert_frame_equal(forechart.predict(model, hospital, at=at, top=4).drop("rank"), likeliest.drop("rank"))
    assert_frame_equal(forechart.predict(model, hospital, at=at, labels=["4019"]), rows.filter(label="ICD9CM/401.9"))
