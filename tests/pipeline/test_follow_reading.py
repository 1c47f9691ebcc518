"""`follow` reads a row as a batch run does."""

import random
import warnings

import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import forechart
from support import hour

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("without_figures")]
COLUMNS = {"subject_id": pl.String, "stay_id": pl.String, "time": pl.Datetime, "known_at": pl.Datetime}
COLUMNS |= dict.fromkeys(["code", "numeric_value", "text_value", "unit"], pl.String)


def write_extract(folder, subjects, events):
    folder.mkdir()
    stays = pl.DataFrame({"subject_id": subjects, "stay_id": "live", "start": hour(1), "end": None})
    stays.write_csv(folder / "stays.csv")
    pl.DataFrame(events, COLUMNS, orient="row").write_csv(folder / "events.csv")
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory, without_figures):
    folder, draw, events = tmp_path_factory.mktemp("follow"), random.Random(0), []
    subjects = [str(number) for number in range(150)]
    for number, subject in enumerate(subjects):
        is_ill = number % 2
        results = {
            ("BP", "mmHg"): f"{draw.randint(110, 130) + 20 * is_ill}/{draw.randint(70, 90)}",
            ("troponin", "ng/mL"): f"{draw.random() + is_ill:.2f}",
            ("culture", None): "Positive" if draw.random() < 0.2 + 0.6 * is_ill else "negative",
        }
        events += [(subject, "live", hour(2), None, code, value, None, unit) for (code, unit), value in results.items()]
    labels = pl.DataFrame({"subject_id": subjects, "stay_id": "live", "boolean_value": [False, True] * 75})
    labels.join(pl.DataFrame({"prediction_time": [hour(2), hour(60)]}), how="cross").write_csv(folder / "labels.csv")
    mapping = {"files": "events.csv", "code_system": "local", "delay": "2h", "missing": -1}
    study = {
        "data": {"format": "tables", "path": write_extract(folder / "data", subjects, events), "events": mapping},
        "task": {"kind": "labels", "path": folder / "labels.csv"},
        "models": {"linear": {"family": "haim", "learner": "logistic", "inputs": ["events"]}},
        "evaluation": {"resamples": 0},
    }
    return forechart.run(study, folder / "run").model("linear")


results = st.sampled_from(
    [
        ("BP", "120/80", None, "mmHg"),
        ("BP", None, "150/95", "mmHg"),
        ("troponin", 0.25, None, "ng/mL"),
        ("troponin", 2, None, "ng/mL"),
        ("troponin", -1, None, "ng/mL"),
        (" troponin ", "<0.5", None, " NG/ML"),
        ("troponin", float("nan"), None, "ng/mL"),
        ("culture", None, " Positive ", None),
        ("culture", "negative", None, None),
    ]
)
rows = st.tuples(results, st.sampled_from([2, 5, 5.5, 24]), st.sampled_from([None, None, -1, 3]))  # 24 is a midnight


@settings(max_examples=12)
@given(added=st.lists(rows, min_size=1, max_size=6), now=st.sampled_from([6, 30, 55]))
def test_following_equals_a_batch_run_on_the_same_rows(model, tmp_path_factory, added, now):
    stay, events = forechart.follow(model, "p", start=hour(1)), []
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for (code, value, text, unit), at, lag in [(("BP", "120/80", None, "mmHg"), 2, None), *added]:
            known_at = None if lag is None else hour(at + lag)
            stay.add(code, hour(at), value, text_value=text, unit=unit, known_at=known_at)
            events.append(("p", "live", hour(at), known_at, code, value and str(value), text, unit))
        data = write_extract(tmp_path_factory.mktemp("batch") / "data", ["p"], events)
        batch = forechart.predict(model, data, at=pl.DataFrame({"subject_id": "p", "prediction_time": [hour(now)]}))
    assert stay.predict(hour(now))["score"].item() == pytest.approx(batch["score"].item(), abs=1e-7)


def test_an_event_that_the_model_does_not_know_is_counted_and_too_many_are_refused(model):
    stay = forechart.follow(model, "p", start=hour(1))
    with pytest.warns(UserWarning, match="does not know its code"):
        stay.add("troponin", hour(2), 0.3, unit="ng/L")
    stay.add("troponin", hour(3), 0.4, unit="ng/L")
    assert stay.ignored.select("code", "unit", "events").rows() == [("LOCAL/troponin", "ng/L", 2)]
    assert stay.predict(hour(9)).height == 1
    for at in range(4, 12):
        stay.add("troponin", hour(at), 0.3, unit="ng/L")
    with pytest.raises(forechart.InputError, match="recognises 0 of 10"):
        stay.predict()


def test_cells_of_a_pandas_row_can_be_added(model):
    plain, from_pandas = (forechart.follow(model, "p", start=hour(1)) for _ in range(2))
    plain.add("culture", hour(2), text_value="positive")
    from_pandas.add("culture", pd.Timestamp(hour(2)), pd.NA, text_value="positive", known_at=pd.NaT, unit=float("nan"))
    assert from_pandas.predict().equals(plain.predict())


def test_what_a_batch_run_refuses_is_refused(model):
    with pytest.raises(forechart.InputError, match="do not say a sex"):
        forechart.follow(model, "p", start=hour(1), sex="2")
    with pytest.raises(forechart.InputError, match="no kind of event"):
        forechart.follow(model, "p", start=hour(1)).add("troponin", hour(2), 0.3, kind="blood")


def test_a_subject_who_is_not_in_the_data_is_refused_with_the_fix(model, tmp_path):
    extract = write_extract(tmp_path / "extract", ["p"], [("p", "live", hour(2), None, "BP", "120/80", None, "mmHg")])
    with pytest.raises(forechart.InputError, match="Check the subject's id") as raised:
        forechart.follow(model, "stranger", data=extract)
    assert "stranger" not in str(raised.value)
