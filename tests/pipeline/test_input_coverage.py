"""Which cutoffs have none of a model's inputs."""

import polars as pl
import pytest

import forechart
from forechart.features.reach import Reach
from forechart.models.haim.settings import HaimSettings
from forechart.models.mihst.settings import MihstSettings
from forechart.pipeline import input_coverage
from support import diagnosis, event, moments_at, note, stay, timeline_of
from ward import moments_of, study_of, ward_of

TERMS = {"family": "haim", "learner": "logistic", "inputs": ["notes"], "text": ["terms"], "search": "none"}
BLIND = "At the cutoff 3h, no moment has any notes that the model reads, so its scores there say nothing of the chart."


@pytest.mark.parametrize(
    ("fact", "name", "settings", "in_haim", "in_mihst"),
    [
        (note("Seen.", 101), "notes", {}, True, True),
        (note("Seen.", 101, known=103), "notes", {}, False, False),
        (note("Seen.", 76), "notes", {}, True, True),
        (note("Seen.", 75), "notes", {}, False, False),
        (note("Seen.", 75), "notes", {"lookback": "2d"}, True, True),
        (note("Seen.", 75, stay="s"), "notes", {}, False, True),
        (note("Seen.", 101), "events", {}, False, False),
        (event("LAB/na", 10, 140), "events", {}, True, False),
        (diagnosis("ICD10CM/I10", 10), "events", {}, True, True),
        (event("LAB/na", 101, 140), "events", {"event_kinds": ["vital"]}, False, False),
    ],
)
def test_a_moment_has_an_input_if_the_model_would_read_it(fact, name, settings, in_haim, in_mihst):
    (charts,) = timeline_of([fact], [stay("s", 100, 200)]).charts(moments_at(102, stay="s"))
    families = [HaimSettings(family="haim", **settings), MihstSettings(family="mihst", **settings)]
    assert [len(Reach.of(one).finds(charts, name)) for one in families] == [in_haim, in_mihst]


@pytest.fixture
def study():
    """The ward's drugs begin at hour 3, and its notes at hour 4."""
    ward = ward_of(60)
    early, late = (moments_of(ward, at).with_columns(cutoff=pl.lit(f"{at}h")) for at in (3, 26))
    labels = pl.concat([early, late]).with_columns(boolean_value=pl.int_range(pl.len()) % 3 == 0)
    return study_of(ward, task={"kind": "labels", "path": labels}, models={"terms": TERMS})


def test_check_gives_the_positives_and_the_inputs(study):
    both = TERMS | {"inputs": ["events", "notes"]}
    checked = forechart.check(study | {"models": {"terms": TERMS, "both": both, "all": {"family": "ensemble"}}})
    assert checked.inputs.filter(model="all", cutoff="3h").select("input", "fraction").sort("input").rows() == [
        ("events", 1),
        ("notes", 0),
    ]
    assert [warning.split(" At")[0] for warning in checked.warnings] == ["terms:", "both, all:"]
    assert checked.warnings[0] == f"terms: {BLIND}"
    assert checked.positives.group_by("cutoff").agg(pl.sum("positive_subjects"))["positive_subjects"].to_list() == [
        20,
        20,
    ]
    assert checked.positives.filter(cutoff="3h")["auroc_width"].is_null().to_list() == [True, False, False]
    assert all(part in checked._repr_html_() for part in ("AUROC of 0.75", "auroc width", "100.0%", BLIND))


def test_a_sample_does_not_claim_that_there_is_none(study, monkeypatch):
    monkeypatch.setattr(input_coverage, "_MOMENTS_PER_CUTOFF", 10)
    checked = forechart.check(study)
    assert checked.inputs.select("fraction", "of").rows() == [(0, 10), (1, 10)]
    assert "hardly any moment" in checked.warnings[0]


@pytest.mark.usefixtures("without_figures")
def test_run_and_validate_warn_too(study, tmp_path):
    run = forechart.run(study, tmp_path / "run")
    validation = forechart.validate(run.model("terms"), study, tmp_path / "again", new_subjects=True)
    assert f"terms: {BLIND}" in set(run.warnings) & set(validation.warnings)
