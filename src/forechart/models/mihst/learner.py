"""The module that training updates: MIHST's network and, when it is fine-tuned, the text encoder."""

import torch
from torch import Tensor, nn

from forechart.models.mihst.network.mihst import Batch, Network
from forechart.notes.encoder import TextEncoder

TOKENS_PER_PASS = 8192  # through the text encoder


class Learner(nn.Module):
    """The network and, when it is fine-tuned, the text encoder in front of it.

    With an encoder, `Batch.chunks` holds token ids. Without one, it holds precomputed chunk vectors.
    """

    def __init__(self, network: Network, encoder: TextEncoder | None) -> None:
        super().__init__()
        self.network, self.encoder = network, encoder
        self.text_network = encoder.network if encoder else None  # registers the encoder's weights as a submodule

    def forward(self, batch: Batch) -> Tensor:
        """Return logits with shape [moments, labels]."""
        if self.encoder:
            batch = batch._replace(chunks=_encode_chunks(self.encoder, batch))
        logits: Tensor = self.network(batch)
        return logits


def _encode_chunks(encoder: TextEncoder, batch: Batch) -> Tensor:
    """Turn the batch's token ids, which are padded with -1, into vectors with shape [chunks, text width]."""
    if not len(batch.chunks):
        return batch.hours.new_zeros(0, encoder.width)
    longest = int((batch.chunks >= 0).sum(1).max())
    tokens = batch.chunks[:, :longest]  # [chunks, tokens]
    chunks_per_pass = max(1, TOKENS_PER_PASS // longest)
    return torch.cat([encoder.pool(part) for part in tokens.split(chunks_per_pass)])
