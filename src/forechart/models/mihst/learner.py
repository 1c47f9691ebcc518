"""All that training changes, and how fast each part of it learns."""

from typing import Any

import torch
from torch import Tensor, nn

from forechart.models.mihst.network.mihst import Batch, Network
from forechart.models.mihst.settings import MihstSettings
from forechart.notes.encoder import TextEncoder

TOKENS_PER_PASS = 8192
_ENCODER_RATE = 5e-5
_VECTOR_RATE = 2e-3
_MATRIX_RATE_TIMES_WIDTH = 0.06
_MATRIX_RATE_FROM_AN_ADDITIVE_START = 0.02
_OWN_VECTORS = ("points", "queries", "readout", "recency", "label_attention.bias")


class Learner(nn.Module):
    """The network and, when it is fine-tuned, the text encoder in front of it."""

    def __init__(self, network: Network, encoder: TextEncoder | None) -> None:
        super().__init__()
        self.network, self.encoder = network, encoder
        self.text_network = encoder.network if encoder else None

    def forward(self, batch: Batch) -> Tensor:
        if self.encoder:
            vectors = batch.hours.new_zeros(0, self.encoder.width)
            if len(batch.chunks):
                tokens = batch.chunks[:, : int((batch.chunks >= 0).sum(1).max())]
                passes = tokens.split(max(1, TOKENS_PER_PASS // tokens.shape[1]))
                vectors = torch.cat([self.encoder.pool(part) for part in passes])
            batch = batch._replace(chunks=vectors)
        logits: Tensor = self.network(batch)
        return logits


def parameter_groups(learner: Learner, settings: MihstSettings) -> list[dict[str, Any]]:
    """By default a label's or a signal's own vectors learn fast, and the matrices that all share learn slowly."""
    named = [(name, own) for name, own in learner.network.named_parameters() if own.requires_grad]
    shape = learner.network.shape
    matrix_rate = _MATRIX_RATE_FROM_AN_ADDITIVE_START if shape.has_a_head_a_pair else _MATRIX_RATE_TIMES_WIDTH
    rates = {True: _VECTOR_RATE, False: matrix_rate / shape.width}
    groups = [
        {
            "params": [own for name, own in named if name.endswith(_OWN_VECTORS) == is_vector],
            "lr": settings.learning_rate or rate,
        }
        for is_vector, rate in rates.items()
    ]
    if learner.text_network:
        groups.append(
            {"params": list(learner.text_network.parameters()), "lr": min(settings.learning_rate or 1, _ENCODER_RATE)}
        )
    return groups
