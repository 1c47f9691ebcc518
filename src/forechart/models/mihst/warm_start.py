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

_QUERY_SPREAD = 0.6
_READOUT_LENGTH = 0.5
_EVENT_GAIN = 3  # an event fills four channels, and a chunk of text all of them


@torch.no_grad()
def warm_start(
    network: Network,
    data: TrainingData,
    sequences: SequenceStore,
    encoder: TextEncoder | None,
    *,
    describe_labels: bool,
) -> None:
    attention, shape = network.label_attention, network.shape
    if shape.label_bias:
        positives, negatives = data.train_at_cutoffs.class_counts()
        attention.bias.copy_(torch.from_numpy(np.log((positives + 0.5) / (negatives + 0.5))))
    if not shape.pre_norm:
        return
    identity = torch.eye(shape.width)
    attention.attention.in_proj_weight.copy_(identity.repeat(3, 1))
    attention.attention.out_proj.weight.copy_(identity)
    attention.queries.normal_(std=_QUERY_SPREAD)
    attention.readout.normal_(std=0.01)
    if isinstance(network.lab_encoder, CurveEncoder):
        gain = 1 if shape.has_one_head_per_channel_pair else _EVENT_GAIN
        network.modality_mapper.load_state_dict({"0.weight": gain * identity, "0.bias": torch.zeros(shape.width)})
        if shape.has_one_head_per_channel_pair:
            _give_each_signal_two_heads(network)
    if encoder:
        _standardise_text(network, sequences, encoder)
        if describe_labels:
            _look_for_descriptions(network, data, encoder)


def _give_each_signal_two_heads(network: Network) -> None:
    """A head is a signal's pair of channels. One head reads its latest results, and one its mean and frequency."""
    attention, half = network.label_attention, network.shape.width // 2
    attention.readout.zero_()
    attention.queries[:, :half], attention.queries[:, half:] = 4.0, 0.8
    attention.recency[:, : half // 2] = 4.0
    # A pair's difference is the value, and its sum says that there was one.
    pairs = [torch.tensor([[0.5, -0.5], [presence, presence]]) for presence in (0.05, 0.25) for _ in range(half // 2)]
    attention.attention.in_proj_weight[-2 * half :] = torch.block_diag(*pairs)


def _standardise_text(network: Network, sequences: SequenceStore, encoder: TextEncoder) -> None:
    chunks = np.concatenate([sequences[number].chunks[:32] for number in range(min(500, len(sequences)))])
    if chunks.dtype.kind == "i":  # tokens, for fine-tuning
        chunks = encoder.encode([tuple(row[row >= 0]) for row in chunks[:: len(chunks) // 256 + 1]])
    if len(chunks) > 1:
        sample = torch.from_numpy(chunks).float()
        network.text_mean.copy_(sample.mean(0))
        network.text_scale.copy_((sample - network.text_mean).std().clamp(min=1e-3))
    if isinstance(network.text_mapper, torch.nn.Linear):
        torch.nn.init.orthogonal_(network.text_mapper.weight)


def _look_for_descriptions(network: Network, data: TrainingData, encoder: TextEncoder) -> None:
    """Each label attends to, and is raised by, text that resembles its description."""
    labels, attention = data.train.labels, network.label_attention
    descriptions = describe(labels, data.timeline.descriptions())
    chunked = zip(descriptions, encoder.chunk([*descriptions.values()]), strict=True)
    if described := {labels.index(label): chunks[0].tokens for label, chunks in chunked if chunks}:
        vectors = torch.from_numpy(encoder.encode([*described.values()])).float()
        directions = torch.nn.functional.normalize(network.text_mapper(vectors - network.text_mean), dim=1)
        attention.queries[[*described]] = directions * _QUERY_SPREAD * network.shape.width**0.5
        attention.readout[[*described]] = directions * _READOUT_LENGTH
