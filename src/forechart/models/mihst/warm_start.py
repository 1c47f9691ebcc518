"""Starting weights with which the network is already a sensible simple model.

A few thousand stays cannot undo a random start: the network fits their noise first. From this start,
training has only to find corrections. With `norm = "post"`, the paper's random start is kept.
"""

import numpy as np
import torch

from forechart.codes.icd import describe
from forechart.models.estimator import TrainingData
from forechart.models.mihst.network.lab_encoders import CurveEncoder
from forechart.models.mihst.network.mihst import Network
from forechart.models.mihst.store import SequenceStore
from forechart.notes.encoder import TextEncoder

_PSEUDOCOUNT = 0.5  # added to each class, so that the log-odds are finite
_QUERY_STD = 0.6
_READOUT_STD = 0.01
_READOUT_NORM = 0.5  # for a label that has a description
_EVENT_GAIN = 3  # an event fills four channels, and a chunk of text all of them

# The starting values of a signal's two heads. A large query and recency make a head attend to the latest results.
_LATEST_QUERY, _LATEST_RECENCY, _LATEST_PRESENCE_WEIGHT = 4.0, 4.0, 0.05
_MEAN_QUERY, _MEAN_PRESENCE_WEIGHT = 0.8, 0.25

# The sample of text from which its mean and scale are estimated.
_MAX_SAMPLED_SEQUENCES = 500
_MAX_CHUNKS_PER_SEQUENCE = 32
_MAX_CHUNKS_TO_ENCODE = 256
_MIN_TEXT_SCALE = 1e-3


@torch.no_grad()
def warm_start(
    network: Network,
    data: TrainingData,
    sequences: SequenceStore,
    encoder: TextEncoder | None,
    *,
    describe_labels: bool,
) -> None:
    """Set the network's starting weights, in place."""
    attention, shape = network.label_attention, network.shape
    if shape.label_bias:
        positives, negatives = data.train_at_cutoffs.class_counts()
        log_odds = np.log((positives + _PSEUDOCOUNT) / (negatives + _PSEUDOCOUNT))
        attention.bias.copy_(torch.from_numpy(log_odds))
    if not shape.pre_norm:
        return
    identity = torch.eye(shape.width)
    attention.attention.in_proj_weight.copy_(identity.repeat(3, 1))
    attention.attention.out_proj.weight.copy_(identity)
    attention.queries.normal_(std=_QUERY_STD)
    attention.readout.normal_(std=_READOUT_STD)
    if isinstance(network.lab_encoder, CurveEncoder):
        gain = 1 if shape.has_one_head_per_channel_pair else _EVENT_GAIN
        network.modality_mapper.load_state_dict({"0.weight": gain * identity, "0.bias": torch.zeros(shape.width)})
        if shape.has_one_head_per_channel_pair:
            _give_each_signal_two_heads(network)
    if encoder:
        _standardise_text(network, sequences, encoder)
        if describe_labels:
            _point_labels_at_descriptions(network, data, encoder)


def _give_each_signal_two_heads(network: Network) -> None:
    """Start one head at reading each signal's latest results, and another at reading its mean and frequency.

    Each head covers one pair of channels. The first half of the heads read the latest results.
    """
    attention, width = network.label_attention, network.shape.width
    signal_slots = width // 4  # two heads of two channels each
    attention.readout.zero_()
    attention.queries[:, : width // 2] = _LATEST_QUERY
    attention.queries[:, width // 2 :] = _MEAN_QUERY
    attention.recency[:, :signal_slots] = _LATEST_RECENCY
    # A pair's difference is the value, and its sum says that there was one.
    blocks = []
    for presence_weight in (_LATEST_PRESENCE_WEIGHT, _MEAN_PRESENCE_WEIGHT):
        blocks += [torch.tensor([[0.5, -0.5], [presence_weight, presence_weight]])] * signal_slots
    value_projection = attention.attention.in_proj_weight[-width:]
    value_projection.copy_(torch.block_diag(*blocks))


def _standardise_text(network: Network, sequences: SequenceStore, encoder: TextEncoder) -> None:
    """Set the mean and scale of chunk vectors from a sample, and start their linear map as an orthogonal one."""
    sampled = range(min(_MAX_SAMPLED_SEQUENCES, len(sequences)))
    chunks = np.concatenate([sequences[index].chunks[:_MAX_CHUNKS_PER_SEQUENCE] for index in sampled])
    if chunks.dtype.kind == "i":  # padded tokens, for fine-tuning
        stride = len(chunks) // _MAX_CHUNKS_TO_ENCODE + 1
        chunks = encoder.encode([tuple(tokens[tokens >= 0]) for tokens in chunks[::stride]])
    if len(chunks) > 1:
        sample = torch.from_numpy(chunks).float()
        network.text_mean.copy_(sample.mean(0))
        network.text_scale.copy_((sample - network.text_mean).std().clamp(min=_MIN_TEXT_SCALE))
    if isinstance(network.text_mapper, torch.nn.Linear):
        torch.nn.init.orthogonal_(network.text_mapper.weight)


def _point_labels_at_descriptions(network: Network, data: TrainingData, encoder: TextEncoder) -> None:
    """Make each label attend to, and be raised by, text that resembles its description."""
    labels, attention = data.train.labels, network.label_attention
    descriptions = describe(labels, {**data.timeline.descriptions(), **data.train.descriptions})
    chunked = zip(descriptions, encoder.chunk(list(descriptions.values())), strict=True)
    tokens_by_label = {labels.index(label): chunks[0].tokens for label, chunks in chunked if chunks}
    if not tokens_by_label:
        return
    vectors = torch.from_numpy(encoder.encode(list(tokens_by_label.values()))).float()
    directions = torch.nn.functional.normalize(network.text_mapper(vectors - network.text_mean), dim=1)
    described = list(tokens_by_label)
    attention.queries[described] = directions * _QUERY_STD * network.shape.width**0.5  # as long as a random query
    attention.readout[described] = directions * _READOUT_NORM
