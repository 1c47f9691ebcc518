"""Only the subjects who are asked for are read, and the checks of new data still hold."""

import pytest

import forechart
from forechart.pipeline import data_fit, inference
from ward import moments_of, replaced, ward_of, without

pytestmark = pytest.mark.filterwarnings("ignore::forechart.ForechartWarning")

WARD = ward_of(120, seed=1)
AT = moments_of(WARD)


@pytest.fixture
def subjects_read(monkeypatch):
    """The number of subjects in each timeline that is read."""
    counts, read = [], inference.read_timeline

    def counting(*arguments):
        timeline = read(*arguments)
        counts.append(timeline.subjects.height)
        return timeline

    monkeypatch.setattr(inference, "read_timeline", counting)
    return counts


def test_each_verb_reads_only_its_subjects(ward_run, subjects_read):
    model = ward_run.model("terms")
    forechart.predict(model, WARD, at=AT.head(50), top=1)
    forechart.features(model, WARD, at=AT.head(2))
    forechart.explain(model, WARD, "1-7", at=AT)
    assert subjects_read == [50, 2, 1]


def test_a_sample_of_others_tells_a_sparse_chart_from_a_broken_feed(ward_run, subjects_read, monkeypatch):
    monkeypatch.setattr(data_fit, "_FEED_SAMPLE_SUBJECTS", 40)
    model, sparse = ward_run.model("terms"), without(WARD, "notes", subject_id="1-0")
    assert forechart.predict(model, sparse, at=AT.head(1))["score"].null_count() == 0
    with pytest.raises(forechart.InputError, match="Notes: absent"):
        forechart.predict(model, without(WARD, "notes"), at=AT.head(1))
    assert subjects_read == [1, 40, 1, 40]


def test_a_renamed_note_type_shows_in_the_list_itself(ward_run, subjects_read):
    renamed = replaced(WARD, "notes", note_type={"Progress": "Progress note"})
    with pytest.raises(forechart.InputError, match='"progress note" = "progress"'):
        forechart.predict(ward_run.model("vectors"), renamed, at=AT.head(50))
    assert subjects_read == [50]
