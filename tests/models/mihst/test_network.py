"""The fast network against the paper's equations written literally."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import literal
from forechart import StudyError
from forechart.models.mihst import tp_berta
from forechart.models.mihst.batching import collate
from forechart.models.mihst.examples import cutoff_weights
from forechart.models.mihst.network import label_attention, mihst
from forechart.models.mihst.network.lab_encoders import CurveEncoder
from forechart.models.mihst.network.label_attention import LabelAttention, running_softmax
from forechart.models.mihst.network.transformer import CausalLayer, Dropout
from forechart.tasks.moments import cutoff_moments
from support import read, tp_berta_folder


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module


@pytest.mark.parametrize("heads", [1, 4])
def test_the_running_softmax_equals_multi_head_attention_at_every_time_point(heads):
    module, hidden = randomised(LabelAttention(7, 16, heads, bias=True)), torch.randn(40, 16)
    fast = module(hidden, torch.zeros(40), torch.tensor([0]), torch.arange(40))
    torch.testing.assert_close(fast, literal.label_attention(module, hidden, list(range(40))), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("scale", [1, 1000])
def test_each_moment_attends_to_its_own_stay_however_large_the_scores(scale):
    module = randomised(LabelAttention(7, 16, 4, bias=True)).double()
    hidden, starts = scale * torch.randn(40, 16).double(), torch.tensor([0, 1, 12])
    moments = [[0], [0, 4, 4], [20, 3, 27]]  # repeated, out of order, and not always at the stay's end
    positions = torch.cat([start + torch.tensor(own) for start, own in zip(starts, moments, strict=True)])
    stays = zip(hidden.tensor_split(starts[1:]), moments, strict=True)
    expected = torch.cat([literal.label_attention(module, *stay) for stay in stays])
    torch.testing.assert_close(module(hidden, torch.zeros(40).double(), starts, positions), expected)


@given(st.lists(st.sampled_from([-1e4, -90.0, -1.0, 0.0, 29.0, 31.0, 95.0, 1e4]), min_size=1, max_size=12))
def test_a_huge_later_score_does_not_round_away_the_earlier_ones(scores):
    scores, values = torch.tensor(scores, requires_grad=True), torch.arange(len(scores), dtype=torch.float32)
    fast = running_softmax(scores, values)
    torch.testing.assert_close(
        fast, torch.stack([scores[:n].softmax(0) @ values[:n] for n in range(1, len(scores) + 1)])
    )
    fast.sum().backward()
    assert scores.grad.isfinite().all()


@pytest.mark.parametrize(("pre_norm", "in_pieces"), [(False, False), (True, False), (True, True)])
def test_a_batch_gives_the_loss_and_gradients_of_each_stay_alone(
    forecast_run, hospital, pre_norm, in_pieces, monkeypatch
):
    if in_pieces:
        monkeypatch.setattr(mihst, "_POSITIONS_PER_GROUP", 20)
        monkeypatch.setattr(label_attention, "_CELLS_PER_BLOCK", 20)
    estimator, timeline = forecast_run.model("mihst").estimator, read(hospital, "mimic3")
    (charts,) = timeline.charts(cutoff_moments(timeline.stays.head(4).with_columns(clock="start"), ["1h", "2d", "end"]))
    stays = list(estimator.sequences(charts))
    shape = replace(estimator.config.shape, pre_norm=pre_norm, time_embedding=False, dropout=0, layers=2)
    fast = randomised(mihst.Network(shape, CurveEncoder(len(estimator.vocabulary()), 16))).double()
    slow = copy.deepcopy(fast)
    outcomes, weights = (torch.arange(shape.labels) % 2).expand(3, -1), torch.tensor([0.1, 0.3, 0.6])

    logits = fast(collate(stays, shape.max_chunks, torch.device("cpu"), torch.float64)) / 50
    loss = mihst.weighted_temporal_loss(logits, outcomes.repeat(4, 1), weights.repeat(4))
    expected = sum(
        literal.stay_loss(literal.stay_logits(slow, stay, slow.lab_encoder) / 50, outcomes, weights) for stay in stays
    )
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    for (name, ours), theirs in zip(fast.named_parameters(), slow.parameters(), strict=True):
        if theirs.grad is not None:
            torch.testing.assert_close(ours.grad, theirs.grad, msg=name)
    assert max(len(stay.chunks) for stay in stays) > shape.max_chunks


def test_the_published_lab_encoder_loads_and_equals_the_literal_one(tmp_path):
    saved, vocabulary = tp_berta_folder(tmp_path)
    names = ["pH", "Creatinine", "PT"]
    encoder = tp_berta.from_checkpoint(tmp_path, names)
    signals, bins, values = (
        torch.tensor([0, 1, 1, 2]),
        torch.tensor([0, 255, 7, 7]),
        torch.tensor([-2.5, 3.0, 0.0, 0.4]),
    )
    tokens = [
        [
            0,
            *[vocabulary.index(letter) for letter in names[signal][:5]],
            *[1] * (5 - len(names[signal])),
            len(vocabulary) + magnitude,
        ]
        for signal, magnitude in zip(signals.tolist(), bins.tolist(), strict=True)
    ]
    torch.testing.assert_close(
        encoder(signals, values, bins),
        literal.tp_berta(saved, 12, torch.tensor(tokens), values),
        atol=2e-5,
        rtol=1e-4,
    )


@pytest.mark.parametrize("results", [3, 100])
@pytest.mark.parametrize("encoder", [CurveEncoder(4, 8), tp_berta.from_scratch(["pH", "PT", "a b", "c"], 8, 2)])
def test_folding_the_mapper_into_a_lab_encoder_changes_nothing(encoder, results):
    encoder, linear = randomised(encoder).double(), torch.nn.Linear(8, 5).double()
    labs = torch.randint(1, 4, (results,)), torch.randn(results).double(), torch.randint(-1, 256, (results,))
    torch.testing.assert_close(encoder.mapped(linear, *labs), linear(encoder(*labs)))


def test_a_narrow_layer_is_a_whole_one_whose_other_heads_are_silent():
    narrow = randomised(CausalLayer(16, 8, 2, 8, 0, pre_norm=True))
    whole, state = CausalLayer(16, 16, 4, 8, 0, pre_norm=True), narrow.state_dict()
    for name in ("projections.weight", "projections.bias"):
        state[name] = torch.cat([torch.cat([part, torch.zeros_like(part)]) for part in state[name].chunk(3)])
    whole.load_state_dict(state | {"output.weight": torch.cat([state["output.weight"], torch.zeros(16, 8)], dim=1)})
    hidden, lengths = torch.randn(14, 16), [1, 4, 4, 5]
    expected = torch.cat([literal.transformer_layer(whole, window) for window in hidden.split(lengths)])
    torch.testing.assert_close(narrow(hidden, lengths), expected)


@pytest.mark.parametrize("rate", [0.1, 0.75])
def test_dropout_drops_units_independently_at_its_rate_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    dropout, ones = Dropout(rate), torch.ones(50_001, 4)
    dropped = dropout(ones)
    assert (dropped == 0).float().mean(0) == pytest.approx([rate] * 4, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.02)
    torch.testing.assert_close(dropped.T.corrcoef(), torch.eye(4), atol=0.02, rtol=0)
    assert dropout.eval()(ones).equal(ones)


def test_a_checkpoint_that_would_run_code_is_refused(tmp_path):
    saved, _ = tp_berta_folder(tmp_path)
    torch.save({**saved, "extra": np.random.default_rng(0)}, tmp_path / "pytorch_models/best/pytorch_model.bin")
    with pytest.raises(StudyError, match="not a TP-BERTa checkpoint"):
        tp_berta.from_checkpoint(tmp_path, ["pH"])


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("last", [0.1, 0.1, 0.1, 0.1, 0.6]),
        ("first", [0.6, 0.1, 0.1, 0.1, 0.1]),
        ("equal", [0.2] * 5),
        ("none", [0, 0, 0, 0, 1]),
        ({"a": 3, "e": 1}, [0.75, 0, 0, 0, 0.25]),
    ],
)
def test_the_loss_weights(scheme, expected):
    assert list(cutoff_weights(scheme, tuple("abcde")).values()) == pytest.approx(expected)


@pytest.mark.parametrize("heads", [1, 4])
def test_many_labels_get_the_logits_that_few_do(heads):
    torch.manual_seed(0)
    attention = LabelAttention(300, 8, heads, bias=True)
    for parameter in attention.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    hidden, clock = torch.randn(10, 8), torch.rand(10)
    in_halves = [attention.scores_and_values(hidden, clock, half) for half in (slice(150), slice(150, None))]
    for whole, *halves in zip(attention.scores_and_values(hidden, clock), *in_halves, strict=True):
        torch.testing.assert_close(whole, torch.cat(halves, dim=min(1, whole.dim() - 1)))
