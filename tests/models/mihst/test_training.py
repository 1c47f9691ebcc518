import tomllib
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch

import forechart
from forechart.features.vocabulary import Vocabulary
from forechart.models.mihst import fit, training
from forechart.models.mihst.estimator import MihstEstimator
from forechart.models.mihst.lab_selection import LabVariables, score_labs
from forechart.models.mihst.optimization import Plan, patience
from forechart.models.mihst.settings import LabSelection, MihstSettings
from forechart.pipeline.folder import claimed
from forechart.pipeline.preparation import prepare_study
from forechart.pipeline.templates import template
from forechart.pipeline.training import training_data
from forechart.synthetic.hospital import simulate_hospital
from forechart.synthetic.illnesses import ILLNESSES
from support import command, small_mihst, tiny_encoder, tp_berta_folder


@pytest.fixture(scope="module")
def prepared(forecast_study, tmp_path_factory):
    with claimed(tmp_path_factory.mktemp("prepared"), "run") as folder:
        return prepare_study(forechart.load_study(forecast_study), folder)


def fitted(prepared, work, encoder, **settings):
    work.mkdir(exist_ok=True)
    estimator = MihstEstimator(MihstSettings(**small_mihst(encoder, **settings)))
    return estimator, estimator.fit(training_data(prepared, estimator, 0, work))


class Killed(Exception):
    pass


@pytest.mark.parametrize("fine_tune", [False, True])
def test_killed_training_resumes_to_the_same_weights(prepared, encoder, tmp_path, monkeypatch, fine_tune):
    settings = {"fine_tune": fine_tune, "chunk_tokens": 64, "stays_per_update": 64}
    whole, _ = fitted(prepared, tmp_path / "whole", encoder, **settings)
    update, done = training.Trainer._update, []

    def dying(self, *arguments):
        done.append(self.progress.updates)
        if len(done) == 6:
            raise Killed
        update(self, *arguments)

    monkeypatch.setattr(training, "_SECONDS_BETWEEN_CHECKPOINTS", -1)
    monkeypatch.setattr(training.Trainer, "_update", dying)
    with pytest.raises(Killed):
        fitted(prepared, tmp_path / "killed", encoder, **settings)
    resumed, _ = fitted(prepared, tmp_path / "killed", encoder, **settings)
    assert done[:7] == [0, 1, 2, 3, 4, 5, 5]
    torch.testing.assert_close(resumed.network.state_dict(), whole.network.state_dict(), atol=0, rtol=0)
    assert resumed.config == whole.config


def test_training_that_was_killed_on_a_gpu_starts_again_without_one(prepared, encoder, tmp_path, monkeypatch):
    settings = {"fine_tune": None, "epochs": 1, "stays_per_update": 200, "text": ["vectors"], "max_chunks": 1}
    settings |= {"inputs": ["notes"], "early_moments": False}
    save = training.Trainer._save_checkpoint

    def save_and_die(self):
        save(self)
        raise Killed

    with monkeypatch.context() as on_a_gpu:
        on_a_gpu.setattr(fit, "_should_fine_tune", lambda _: True)
        on_a_gpu.setattr(training.Trainer, "_save_checkpoint", save_and_die)
        with pytest.raises(Killed):
            fitted(prepared, tmp_path, encoder, **settings)
    resumed, result = fitted(prepared, tmp_path, encoder, **settings)
    assert not resumed.config.fine_tuned
    assert result.tables.epochs.height == 1


@pytest.mark.parametrize(
    ("settings", "stays", "chunks", "attention_width"),
    [
        ({}, 900, 4, 128),
        ({}, 900, 5, None),
        ({}, 9000, 4, None),
        ({"heads": 1}, 900, 4, None),
        ({"norm": "post"}, 900, 4, None),
    ],
)
def test_only_a_small_cohort_of_mostly_events_gets_a_narrow_transformer(settings, stays, chunks, attention_width):
    settings = MihstSettings(family="mihst", width=384, **settings)
    shape = fit._network_config(settings, 25, Vocabulary(signals=[], scales={}, note_types=[]), None)
    sequences = [SimpleNamespace(hours=range(11), chunks=range(chunks))] * stays
    assert fit._narrowed(shape, settings, sequences).attention_width == attention_width


@pytest.mark.parametrize(
    ("settings", "stays", "losses", "expected"),
    [
        ({}, 900, [0.3, 0.2, 0.201, 0.204], 2),
        ({}, 900, [0.3, 0.2, 0.2005, 0.201], 5),  # a plateau
        ({}, 900, [0.3, 0.2, 0.22, 0.21], 5),  # falling again
        ({}, 900, [None] * 4, 5),  # no tuning split
        ({}, 90, [0.3, 0.2, 0.21, 0.22], 5),
        ({"average_weights": False}, 900, [0.3, 0.2, 0.21, 0.22], 5),
        ({"patience": 7}, 900, [0.3, 0.2, 0.21, 0.22], 7),
    ],
)
def test_patience_is_short_only_when_a_smooth_loss_clearly_rises(settings, stays, losses, expected):
    settings = MihstSettings(family="mihst", **settings)
    assert patience(settings, Plan.of(settings, stays), losses) == expected


def test_a_loss_that_turns_nan_stops_training_and_keeps_the_best_epoch(prepared, encoder, tmp_path, monkeypatch):
    close = training.Trainer._end_epoch

    def poisoning(self, epoch):
        closed = close(self, epoch)
        self.learner.network.empty_state.data.fill_(torch.nan)
        return closed

    monkeypatch.setattr(training.Trainer, "_end_epoch", poisoning)
    estimator, result = fitted(prepared, tmp_path / "late", encoder, inputs=["events"], epochs=4)
    assert "stopped being a number in epoch 2" in result.warnings[0]
    assert all(weights.isfinite().all() for weights in estimator.network.parameters())
    with pytest.raises(forechart.TrainingError, match="Lower learning_rate"):
        fitted(prepared, tmp_path / "early", encoder, inputs=["events"], learning_rate=1e30)


def test_lab_selection_widens_its_search_only_for_hard_labels():
    random = np.random.default_rng(0)

    def stays(count):
        values = random.normal(size=(count, 4, 2))
        outcomes = np.stack([values[:, 0, 0] > 0.5, values[:, 1, 1] > 0.5, values[:, 2, 0] > 0.5], axis=1)
        rare = random.random(count) > 0.4
        values[rare, 2], outcomes[rare, 2] = np.nan, False
        return LabVariables(values, outcomes.astype(np.int8))

    def chosen(**settings):
        selection = LabSelection(
            stays=(500, 100, 10), top_variables=1, hard_codes_to_keep=9, codes_to_carry=9, **settings
        )
        return score_labs(stays(600), stays(300), selection, 0)["chosen"].to_list()

    assert chosen() == [True, True, True, False]
    assert chosen(retry_below_f1=(0, 0))[2] is False


@pytest.mark.slow
def test_events_add_to_notes(forecast_run, forecast_study, tmp_path):
    # The run's own held-out stays have too few of these codes to show it.
    simulate_hospital(tmp_path / "data", patients=400, seed=5)
    study = forecast_study | {
        "data": forecast_study["data"] | {"path": tmp_path / "data"},
        "evaluation": {"resamples": 0},
    }
    study["task"] = study["task"] | {"cutoffs": ["2d", "before_summary"]}
    validations = [
        forechart.validate(forecast_run.path / "models" / name, study, tmp_path / name, new_subjects=True)
        for name in ("mihst", "notes_only")
    ]
    predictions = pl.concat(validation.predictions for validation in validations).unique()
    at = predictions.partition_by("cutoff", as_dict=True)
    still_open = at["2d",].join(at["before_summary",], on=["stay_id", "prediction_time"], how="anti")
    shown_by_labs = [illness.code for illness in ILLNESSES if illness.labs and not illness.chronic]
    codes = pl.col("label").str.replace_all(r"ICD9CM/|\.", "")
    metrics = forechart.evaluate(still_open.filter(codes.is_in(shown_by_labs)), resamples=0)
    early = dict(metrics.filter(metric="macro_auroc").select("model", "value").iter_rows())
    assert early["mihst"] > max(early["notes_only"], early["label_frequency"]) + 0.03


@pytest.mark.slow
def test_the_papers_study_scaled_down_prints_both_tables(tmp_path):
    import tomli_w

    study = tomllib.loads(template("icd-forecast"))
    simulate_hospital(tmp_path / "mimic-iii", patients=40, seed=2)
    (tmp_path / "caml-splits").mkdir()
    admissions = pl.read_csv(tmp_path / "mimic-iii/ADMISSIONS.csv")
    for name, remainders in {"train": [0, 1, 2], "dev": [3], "test": [4]}.items():
        admissions.filter((pl.col("SUBJECT_ID") % 5).is_in(remainders)).select("HADM_ID").write_csv(
            tmp_path / f"caml-splits/{name}_50_hadm_ids.csv", include_header=False
        )
    tp_berta_folder(tmp_path / "tp-berta")
    encoder = tiny_encoder(tmp_path / "encoder", "roberta")
    study["models"]["mihst"] |= {
        "encoder": "encoder",
        "chunk_tokens": 32,
        "feed_forward": 32,
        "epochs": 1,
        "seeds": 1,
        "gradient_checkpointing": True,
    }
    study["models"]["none"] |= {"seeds": 2, "labs": "select"}
    study |= {"evaluation": {"resamples": 0}, "report": {"suppress_up_to": 0}}  # or its tables would be withheld
    (tmp_path / "study.toml").write_text(tomli_w.dumps(study))

    code, printed = command("run", tmp_path / "study.toml", "--out", tmp_path / "run")
    assert code == 0, printed
    for expected in ("Table 1", "Table 2", "lahst", "no_pooling", "equal", "first", "±"):
        assert expected in printed
    report = (tmp_path / "run/report.html").read_text()
    assert "Labs chosen: none" in report
    assert "(published)" not in report
    tuned = forechart.Model.load(tmp_path / "run/models/mihst").estimator.vectors.encoder
    assert (
        tuned.config.weights
        != type(tuned).load(tuned.config.model_copy(update={"source": str(encoder), "weights": None})).config.weights
    )
